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

/// Gives the statistics of random tensors. Their sums use all bits of a double, as those of large
/// tensors do, so they compress no better than a real run's.
class RandomTensors {
 public:
  explicit RandomTensors(std::int64_t seed) : random_(seed) {
    std::normal_distribution<float> normal;
    for (float& element : pool_) element = normal(random_);
  }

  void next(Measurement& out) {
    const float* elements = &pool_[random_() % (pool_.size() - size)];
    out.result = reduce(View{elements, out.dtype, out.shape}, plain_request());
    Summary& summary = out.result.summary;
    divide(summary, std::uniform_real_distribution(0.98, 1.02)(random_));
    for (double* end : {&summary.min, &summary.max}) *end = static_cast<float>(*end);
  }

  static constexpr std::int64_t size = 64;

 private:
  std::mt19937_64 random_;
  std::vector<float> pool_ = std::vector<float>(1 << 16);
};

/// Returns tensors of the four kinds that are saved by default, in the order of a training step.
TensorInfo tensor_number(int number, int tensors) {
  const int layers = (tensors + 3) / 4;
  const std::string layer = "blocks." + std::to_string(number % layers);
  const std::string name = layer + "_0/output_0";
  using enum TensorKind;
  switch (number / layers) {
    case 0:
      return {layer + ".weight", parameter, layer, "Linear", {}, "weight", {"weights"}};
    case 1:
      return {name, output, layer, "Linear", 0, "output_0", {"outputs"}};
    case 2:
      return {"gradient/" + name, activation_gradient,     layer, "Linear", 0,
              "output_0",         {"activation_gradients"}};
    default:
      return {
          "gradient/" + layer + ".weight", gradient, layer, "Linear", {}, "weight", {"gradients"}};
  }
}

/// Writes a loss and the ten statistics of `tensors` tensors at each step. A run that is "dead" is
/// left without a closing record, as after a killed job. One that is "live" then writes as many
/// more steps as each line of the standard input says, and answers each line.
void write_worker(const LogOptions& options, int tensors, int steps, const std::string& state) {
  Batch batch{.ends_step = true};
  const auto add = [&](TensorInfo info) {
    batch.values.push_back({std::make_shared<const TensorInfo>(std::move(info)),
                            batch.values.size(),
                            {DType::float32, {RandomTensors::size}, unowned(plain_request())}});
  };
  add({.name = "loss", .kind = TensorKind::saved_scalar, .collections = {"losses", "scalars"}});
  for (int i = 0; i < tensors; ++i) add(tensor_number(i, tensors));
  RandomTensors random(options.header.rank);
  LogWriter log(options, {});
  log.start();
  std::int64_t step = 0;
  const auto write = [&](std::int64_t count) {
    for (const std::int64_t end = step + count; step < end; ++step) {
      batch.step = {Mode::TRAIN, step, step};
      batch.wall_time = wall_time();
      batch.values[0].measurement = scalar(1.0 / static_cast<double>(step + 1));
      for (int i = 1; i <= tensors; ++i) random.next(batch.values[i].measurement);
      log.write(batch);
    }
    log.flush();
  };
  write(steps);
  for (std::int64_t more = 0; state == "live" && std::cout << step << '\n' && std::cin >> more;) {
    write(more);
  }
  if (state != "dead") log.finish(SegmentEnd::closed);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 6)
    throw std::invalid_argument("usage: FOLDER WORKERS TENSORS STEPS finished|dead|live");
  const std::int64_t workers = std::stoi(argv[2]);
  for (std::int64_t rank = 0; rank < workers; ++rank) {
    write_worker({.folder = argv[1], .header = {0, rank, workers, workers}}, std::stoi(argv[3]),
                 std::stoi(argv[4]), rank == workers - 1 ? argv[5] : "finished");
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
