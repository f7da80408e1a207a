// Frames and records. A line `==` ends a file: two segments of one worker, then one of another.

#include "harness.h"

void fuzz::run(std::string_view input) {
  for (const char* name : {"worker_0.000000", "worker_0.000001", "worker_1.000000"}) {
    const auto contents = take(input, "\n==\n");
    // What begins with a frame's marker is taken as it is, to reach the search for the next frame.
    const auto write = contents.starts_with("\xF7t") ? write_file : write_frames;
    write(std::string(name) + ".tensortap", contents);
  }
  read_run();
}
