#pragma once

// Writes and reads sample runs. Each value follows from its name and step, so a test can check it.

#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "tensortap/store/tensor_reader.h"
#include "tensortap/store/writer.h"

namespace tensortap::detail {

inline const std::vector<std::shared_ptr<const TensorInfo>>& sample_tensors() {
  static const std::vector<std::shared_ptr<const TensorInfo>> tensors{
      std::make_shared<const TensorInfo>(TensorInfo{.name = "a"}),
      std::make_shared<const TensorInfo>(TensorInfo{.name = "b"})};
  return tensors;
}

inline std::string sample_bytes(const std::string& name, std::int64_t step) {
  return name + " at step " + std::to_string(step);
}

inline Measurement raw_measurement(const std::string& bytes) {
  const auto owner = std::make_shared<std::string>(bytes);
  return {.dtype = DType::uint8,
          .shape = {std::ssize(bytes)},
          .raw = Bytes{{owner, reinterpret_cast<const std::byte*>(owner->data())}, bytes.size()}};
}

inline std::string text_of(const Measurement& measurement) {
  return {reinterpret_cast<const char*>(measurement.raw->data.get()), measurement.raw->size};
}

inline Batch sample_step(std::int64_t step) {
  Batch batch{.step = {Mode::TRAIN, step, step}, .ends_step = true};
  for (const auto& tensor : sample_tensors()) {
    batch.values.push_back(
        {tensor, batch.values.size(), raw_measurement(sample_bytes(tensor->name, step))});
  }
  return batch;
}

inline void write_sample(const LogOptions& options, std::int64_t steps) {
  LogWriter log(options, {});
  log.start();
  for (std::int64_t step = 0; step < steps; ++step) {
    log.write(sample_step(step));
    log.flush();
  }
  log.finish(SegmentEnd::closed);
}

struct Reading {
  std::int64_t right = 0;
  std::int64_t wrong = 0;
  std::vector<std::string> warnings;
};

inline Reading read_sample(const std::filesystem::path& folder) {
  const auto run = std::make_shared<RunReader>(folder);
  Reading reading;
  for (const auto& name : run->tensor_names({})) {
    TensorReader(run, name).for_each_value({}, [&](std::int64_t step, const Measurement& value) {
      ++(text_of(value) == sample_bytes(name, step) ? reading.right : reading.wrong);
    });
  }
  reading.warnings = run->warnings().take();
  return reading;
}

inline std::string read_file(const std::filesystem::path& path) {
  std::ifstream in(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(in), {}};
}

inline void write_file(const std::filesystem::path& path, const std::string& bytes) {
  std::filesystem::remove(path);  // Some file systems sync a file that is truncated and rewritten.
  std::ofstream(path, std::ios::binary) << bytes;
}

}  // namespace tensortap::detail
