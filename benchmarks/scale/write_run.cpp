// Writes a synthetic run through the real writer, faster than any training could.

#include <iostream>
#include <random>
#include <string>

#include "tensortap/stats/reduce.h"
#include "tensortap/store/answers.h"
#include "tensortap/store/log_writer.h"

namespace {

using namespace tensortap;
using namespace tensortap::detail;

Measurement scalar(double number) {
  const auto owner = std::make_shared<double>(number);
  return {.dtype = DType::float64,
          .raw = Bytes{{owner, reinterpret_cast<const std::byte*>(owner.get())}, sizeof number}};
}

Measurement statistics(std::mt19937& random) {
  Measurement out{DType::float32, {64}, {std::shared_ptr<void>(), &plain_request()}};
  std::vector<float> elements(64);
  std::normal_distribution<float> normal;
  for (float& element : elements) element = normal(random);
  out.result = reduce(View{elements.data(), out.dtype, out.shape}, plain_request());
  return out;
}

/// Writes a loss and the ten statistics of `tensors` outputs at each step. If `dies` is set, the
/// files are left without a closing record, as after a killed job.
void write_worker(const LogOptions& options, int tensors, int steps, bool dies) {
  Batch batch{.ends_step = true};
  const auto add = [&](TensorInfo info) {
    batch.values.push_back(
        {std::make_shared<const TensorInfo>(std::move(info)), batch.values.size()});
  };
  add({.name = "loss", .kind = TensorKind::saved_scalar, .collections = {"losses", "scalars"}});
  for (int i = 0; i < tensors; ++i) {
    const std::string layer = "blocks." + std::to_string(i);
    add({layer + "_0/output_0", TensorKind::output, layer, "Linear", 0, "output_0", {"outputs"}});
  }
  std::mt19937 random(options.header.rank);
  LogWriter log(options, {});
  log.start();
  for (int step = 0; step < steps; ++step) {
    batch.step = {Mode::TRAIN, step, step};
    batch.wall_time = wall_time();
    batch.values[0].measurement = scalar(1.0 / (step + 1));
    const Measurement measurement = tensors > 0 ? statistics(random) : Measurement{};
    for (int i = 1; i <= tensors; ++i) batch.values[i].measurement = measurement;
    log.write(batch);
  }
  dies ? log.flush() : log.finish(SegmentEnd::closed);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 6) throw std::invalid_argument("usage: FOLDER WORKERS TENSORS STEPS finished|dead");
  const std::int64_t workers = std::stoi(argv[2]);
  for (std::int64_t rank = 0; rank < workers; ++rank) {
    write_worker({.folder = argv[1], .header = {0, rank, workers, workers}}, std::stoi(argv[3]),
                 std::stoi(argv[4]), rank == workers - 1 && std::string(argv[5]) == "dead");
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
