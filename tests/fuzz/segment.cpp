// Fuzzes frames and records. A line `==` ends a file. The input makes two segments of one worker,
// and then one of another.

#include "harness.h"

void fuzz::run(std::string_view input) {
  for (const char* name : {"worker_0.000000", "worker_0.000001", "worker_1.000000"}) {
    const auto contents = take(input, "\n==\n");
    // Input that begins with a frame's marker is written unchanged, to test damaged frames.
    const auto write = contents.starts_with("\xF7t") ? write_file : write_frames;
    write(std::string(name) + ".tensortap", contents);
  }
  read_run();
}
