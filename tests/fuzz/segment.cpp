// Fuzzes the frames, records and chunks of both formats. A line `==` ends a file. The input makes
// two segments of one worker, one of another, and the arrays of the first. The seeds' chunks are
// stored without compression, so that a changed byte changes a column.

#include "harness.h"

void fuzz::run(std::string_view input) {
  for (const char* name : {"worker_0.000000.tensortap", "worker_0.000001.tensortap",
                           "worker_1.000000.tensortap", "worker_0.000000.tensortap-arrays"}) {
    const auto contents = take(input, "\n==\n");
    // Input that begins with a frame's marker is written unchanged, to test damaged frames.
    const auto write = contents.starts_with("\xF7t") ? write_file : write_frames;
    write(name, contents);
  }
  read_run();
}
