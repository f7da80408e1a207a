// Fuzzes one record of smdebug's event files, which is read both as a value and as a reduction.
// Input that does not look like a framed record gets valid framing first.

#include "harness.h"
#include "tensortap/store/crc32c.h"

namespace {

std::string bytes_of(std::uint64_t number, std::size_t count) {
  return {reinterpret_cast<const char*>(&number), count};
}

std::string framed(std::string_view message) {
  const std::string length = bytes_of(message.size(), 8);
  return length + bytes_of(tensortap::detail::masked_crc(length), 4) + std::string(message) +
         "\xB3\xC0\x2D\x06";
}

}  // namespace

void fuzz::run(std::string_view input) {
  const bool is_framed = input.size() > 12 && input.substr(4, 4) == bytes_of(0, 4);
  const std::string record = is_framed ? std::string(input) : framed(input);
  const std::string extent = R"(", "start_idx": 0, "length": )" + std::to_string(record.size());
  write_file("events/000000000000/000000000000_worker_0.tfevents", record);
  write_file("index/000000000/000000000000_worker_0.json",
             R"({"meta": {"mode": "TRAIN", "mode_step": 0}, "tensor_payload": [{"tensorname": "x)" +
                 extent + R"(}, {"tensorname": "smdebug/reductions/max/y)" + extent +
                 R"(}, {"tensorname": "smdebug/reductions/isnan/z)" + extent + "}]}");
  read_run();
}
