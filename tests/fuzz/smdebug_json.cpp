// Fuzzes smdebug's index and collections files, beside a valid event file. A line `==` ends a file.

#include "harness.h"

void fuzz::run(std::string_view input) {
  const std::string events = "events/000000000003/000000000003_worker_0.tfevents";
  static const std::string records = read_file(TEST_DATA "/smdebug-run/" + events);
  write_file(events, records);
  write_file("index/000000000/000000000003_worker_0.json", take(input, "\n==\n"));
  write_file("collections/000000000/worker_0_collections.json", take(input, "\n==\n"));
  write_file("index/000000000/000000000005_worker_0.json", input);
  read_run();
}
