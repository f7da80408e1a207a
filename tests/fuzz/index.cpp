// Fuzzes the index file of a valid segment.

#include "harness.h"

void fuzz::run(std::string_view input) {
  static const std::string segment = read_file(TEST_DATA "/format-1/worker_0.000001.tensortap");
  write_file("worker_0.000000.tensortap", segment);
  write_frames("worker_0.000000.tensortap-index", input);
  read_run();
}
