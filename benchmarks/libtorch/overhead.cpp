// Measures the time that recording adds to a training step of a residual CNN in LibTorch.
//
//     cmake --build build/dev --target benchmark_libtorch
//     build/dev/benchmarks/libtorch/benchmark_libtorch [rounds]
//
// In each round each set-up trains one step and flushes, in a new order. The figure is the
// median over rounds of (recorded time / plain time) - 1. Time is the CPU time of the process with
// one torch thread, so the writer thread counts.
//
// A hook that saves nothing costs less than that figure's noise. Its cost does not depend on the
// tensors' sizes, so it is timed again, in microseconds, on the same layers with tiny tensors.

#include <ATen/Parallel.h>
#include <tensortap/tensortap.h>
#include <torch/nn.h>
#include <torch/optim/adamw.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <ctime>
#include <filesystem>
#include <optional>
#include <random>
#include <string>
#include <vector>

namespace {

namespace fs = std::filesystem;
namespace nn = torch::nn;
using torch::Tensor;

struct Residual : nn::Module {
  explicit Residual(int64_t width)
      : conv1(register_module("conv1", convolution(width))),
        conv2(register_module("conv2", convolution(width))),
        norm1(register_module("norm1", nn::BatchNorm2d(width))),
        norm2(register_module("norm2", nn::BatchNorm2d(width))) {}

  static nn::Conv2d convolution(int64_t width) {
    return nn::Conv2d(nn::Conv2dOptions(width, width, 3).padding(1).bias(false));
  }

  Tensor forward(const Tensor& x) {
    return tensortap::traced(
        *this, [&] { return relu(x + norm2(conv2(relu(norm1(conv1(x)))))); }, x);
  }

  nn::Conv2d conv1, conv2;
  nn::BatchNorm2d norm1, norm2;
  nn::ReLU relu = register_module("relu", nn::ReLU(nn::ReLUOptions(/*inplace=*/true)));
};

struct Size {
  int64_t width;
  int64_t pixels;
};
constexpr Size full{64, 32};
constexpr Size tiny{1, 4};

nn::Sequential cnn(int64_t w) {
  nn::Sequential model;
  for (const auto [in, out, stride] :
       {std::array<int64_t, 3>{3, w, 1}, {w, 2 * w, 2}, {2 * w, 4 * w, 2}}) {
    model->push_back(nn::Conv2d(nn::Conv2dOptions(in, out, 3).stride(stride).padding(1)));
    model->push_back(Residual(out));
    model->push_back(Residual(out));
  }
  model->push_back(nn::AdaptiveAvgPool2d(1));
  model->push_back(nn::Flatten());
  model->push_back(nn::Linear(4 * w, 10));
  return model;
}

class Trainer {
 public:
  explicit Trainer(Size size)
      : model_(cnn(size.width)), x_(torch::randn({8, 3, size.pixels, size.pixels})) {}
  Trainer(Size size, const fs::path& out_dir, const tensortap::Options& options) : Trainer(size) {
    hook_.emplace(out_dir, options);
    hook_->register_module(model_);
  }

  /// Trains one step, and returns its CPU time in seconds.
  double time_step() {
    const std::clock_t start = std::clock();
    optimizer_.zero_grad();
    nn::functional::cross_entropy(model_->forward(x_), y_).backward();
    optimizer_.step();
    if (hook_) {
      hook_->step();
      hook_->flush();
    }
    return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  }

  std::vector<double> times;

 private:
  nn::Sequential model_;
  Tensor x_;
  Tensor y_ = torch::randint(10, {8}, torch::kLong);
  torch::optim::AdamW optimizer_{model_->parameters(), 1e-5};
  std::optional<tensortap::Hook> hook_;
};

void take_turns(std::vector<Trainer*> trainers, int rounds) {
  constexpr int warm_up = 3;
  std::mt19937 random(std::random_device{}());
  for (int round = -warm_up; round < rounds; ++round) {
    std::ranges::shuffle(trainers, random);
    for (Trainer* trainer : trainers) {
      const double time = trainer->time_step();
      if (round >= 0) trainer->times.push_back(time);
    }
  }
}

/// Prints the median over rounds of `figure`, and its 95% confidence interval.
void report(const char* label, const Trainer& trainer, const Trainer& plain,
            double (*figure)(double time, double plain_time)) {
  std::vector<double> values(plain.times.size());
  std::ranges::transform(trainer.times, plain.times, values.begin(), figure);
  std::ranges::sort(values);
  const std::size_t middle = values.size() / 2;
  const auto reach = static_cast<std::size_t>(std::ceil(0.98 * std::sqrt(values.size())));
  std::printf("%-32s %8.2f  (%.2f to %.2f)\n", label, values[middle],
              values[middle - std::min(reach, middle)],
              values[std::min(middle + reach, values.size() - 1)]);
}

void measure(const fs::path& scratch, int rounds) {
  const tensortap::Options idle{.save_config = {.save_interval = 1'000'000'000}, .watch = false};
  const tensortap::Options stats{
      .save_config = {.save_interval = 1},
      .reduction_config = tensortap::ReductionConfig{{"min", "max", "mean", "std", "l1", "l2",
                                                      "abs_max", "isnan", "isinf", "zeros"}},
      .include_collections = {"outputs", "weights", "biases", "gradients"},
      .watch = false};

  Trainer plain(full);
  Trainer with_idle(full, scratch / "idle", idle);
  Trainer with_stats(full, scratch / "stats", stats);
  take_turns({&plain, &with_idle, &with_stats}, rounds);
  const auto percent = [](double time, double base) { return 100 * (time / base - 1); };
  report("plain step, ms", plain, plain, [](double time, double) { return 1e3 * time; });
  report("not due, watch off, % added", with_idle, plain, percent);
  report("ten statistics, % added", with_stats, plain, percent);

  Trainer tiny_plain(tiny);
  Trainer tiny_idle(tiny, scratch / "tiny", idle);
  take_turns({&tiny_plain, &tiny_idle}, 10 * rounds);
  report("not due, tiny tensors, us added", tiny_idle, tiny_plain,
         [](double time, double base) { return 1e6 * (time - base); });
}

}  // namespace

int main(int argc, char** argv) try {
  const int rounds = argc > 1 ? std::max(1, std::stoi(argv[1])) : 100;
  at::set_num_threads(1);
  const auto scratch =
      fs::temp_directory_path() / ("tensortap-benchmark-" + std::to_string(getpid()));
  measure(scratch, rounds);
  fs::remove_all(scratch);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\nUsage: benchmark_libtorch [rounds]\n", error.what());
  return 1;
}
