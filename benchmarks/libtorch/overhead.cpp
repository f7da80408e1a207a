// What recording adds to a training step of a residual CNN in LibTorch.
//
//     cmake --build build/dev --target benchmark_libtorch
//     build/dev/benchmarks/libtorch/benchmark_libtorch [rounds]
//
// In each round every recorder trains one step, in a new order, and flushes. The figure is the
// median over rounds of (recorded time / plain time) - 1. Time is the CPU time of the process with
// one torch thread, so the writer thread counts.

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
#include <span>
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

nn::Sequential cnn() {
  nn::Sequential model;
  for (const auto [in, out, stride] : {std::array{3, 64, 1}, {64, 128, 2}, {128, 256, 2}}) {
    model->push_back(nn::Conv2d(nn::Conv2dOptions(in, out, 3).stride(stride).padding(1)));
    model->push_back(Residual(out));
    model->push_back(Residual(out));
  }
  model->push_back(nn::AdaptiveAvgPool2d(1));
  model->push_back(nn::Flatten());
  model->push_back(nn::Linear(256, 10));
  return model;
}

class Trainer {
 public:
  Trainer(std::string label, const fs::path& scratch,
          const std::optional<tensortap::Options>& options)
      : name(std::move(label)) {
    if (!options) return;
    hook_.emplace(scratch / name, *options);
    hook_->register_module(model_);
  }

  /// In seconds.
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

  std::string name;
  std::vector<double> times;

 private:
  nn::Sequential model_ = (torch::manual_seed(0), cnn());
  Tensor x_ = torch::randn({8, 3, 32, 32});
  Tensor y_ = torch::randint(10, {8}, torch::kLong);
  torch::optim::AdamW optimizer_{model_->parameters(), 1e-5};
  std::optional<tensortap::Hook> hook_;
};

/// The median, and the ends of its 95% confidence interval.
std::array<double, 3> median_of(std::vector<double> values) {
  std::ranges::sort(values);
  const std::size_t middle = values.size() / 2;
  const auto reach = static_cast<std::size_t>(std::ceil(0.98 * std::sqrt(values.size())));
  return {values[middle], values[middle - std::min(reach, middle)],
          values[std::min(middle + reach, values.size() - 1)]};
}

void measure(const fs::path& scratch, int rounds) {
  const tensortap::Options idle{.save_config = {.save_interval = 1'000'000'000}, .watch = false};
  const tensortap::Options stats{
      .save_config = {.save_interval = 1},
      .reduction_config = tensortap::ReductionConfig{{"min", "max", "mean", "std", "l1", "l2",
                                                      "abs_max", "isnan", "isinf", "zeros"}},
      .include_collections = {"outputs", "weights", "biases", "gradients"},
      .watch = false};
  std::array<Trainer, 4> trainers = {
      Trainer("plain", scratch, {}), Trainer("plain-again", scratch, {}),
      Trainer("idle", scratch, idle), Trainer("stats", scratch, stats)};

  constexpr int warm_up = 3;
  std::array<std::size_t, 4> order = {0, 1, 2, 3};
  std::mt19937 random(std::random_device{}());
  for (int round = -warm_up; round < rounds; ++round) {
    std::ranges::shuffle(order, random);
    for (const auto index : order) {
      const double time = trainers[index].time_step();
      if (round >= 0) trainers[index].times.push_back(time);
    }
  }

  const auto& plain = trainers[0].times;
  std::printf("%.1f ms a step, %d rounds\n", 1e3 * median_of(plain)[0], rounds);
  for (const auto& trainer : std::span(trainers).subspan(1)) {
    std::vector<double> added(plain.size());
    std::ranges::transform(trainer.times, plain, added.begin(),
                           [](double time, double base) { return 100 * (time / base - 1); });
    const auto [median, low, high] = median_of(added);
    std::printf("%-12s %+6.2f%%  (95%%: %+.2f to %+.2f)\n", trainer.name.c_str(), median, low,
                high);
  }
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
