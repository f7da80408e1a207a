// Times the statistics kernel on a GPU, as a share of the bandwidth that a device-to-device copy
// reaches in the same run. It prints each figure as one line of JSON, for scripts/gpu-check.
// Without a GPU it does nothing, unless TENSORTAP_REQUIRE_CUDA=1 makes that an error.

#include <ATen/ops/empty.h>
#include <ATen/ops/randn.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "find_gpu.h"
#include "tensortap/torch/reducer.h"

using namespace tensortap::detail;

namespace {

/// Times work with CUDA events, so that the host's time to queue it does not count.
class GpuTimer {
 public:
  /// Returns each job's median seconds. The jobs alternate, so changes in GPU speed affect all.
  std::array<double, 2> time(const std::array<std::function<void()>, 2>& jobs) const {
    constexpr std::size_t rounds = 41;
    std::array<std::vector<double>, 2> times;
    for (std::size_t round = 0; round < rounds; ++round) {
      for (std::size_t i = 0; i < jobs.size(); ++i) times[i].push_back(time_once(jobs[i]));
    }
    for (std::vector<double>& each : times) std::ranges::sort(each);
    return {times[0][rounds / 2], times[1][rounds / 2]};
  }

 private:
  double time_once(const std::function<void()>& job) const {
    const c10::Stream stream = c10::impl::VirtualGuardImpl(at::kCUDA).getStream(filler_.device());
    c10::Event start(at::kCUDA, c10::EventFlag::BACKEND_DEFAULT);
    c10::Event end(at::kCUDA, c10::EventFlag::BACKEND_DEFAULT);
    // These reads push the job's tensors out of the L2 cache, and leave nothing there to be written
    // back. They also keep the GPU busy until the host has queued the job.
    for (int i = 0; i < 4; ++i) filler_.sum();
    start.record(stream);
    job();
    end.record(stream);
    end.synchronize();
    return 1e-3 * start.elapsedTime(end);
  }

  at::Tensor filler_ = at::randn({1U << 28U}, at::device(at::kCUDA));
};

/// The element counts of the 148 parameters of GPT-2 small.
std::vector<std::int64_t> gpt2_sizes() {
  constexpr std::int64_t width = 768;
  std::vector<std::int64_t> sizes{50'257 * width, 1024 * width, width, width};
  for (int block = 0; block < 12; ++block) {
    sizes.insert(sizes.end(), 4, width);  // These are the weights and biases of two layer norms.
    for (const auto [in, out] : {std::array{1, 3}, {1, 1}, {1, 4}, {4, 1}}) {
      sizes.push_back(in * width * out * width);
      sizes.push_back(out * width);
    }
  }
  return sizes;
}

/// Prints one figure, and returns whether the kernel ran. A target of 0 means that there is none.
bool report(const GpuTimer& timer, const char* name, at::ScalarType type,
            const std::vector<std::int64_t>& sizes, int target) {
  const at::TensorOptions options = at::device(at::kCUDA).dtype(type);
  std::vector<at::Tensor> tensors;
  tensors.reserve(sizes.size());
  for (const std::int64_t size : sizes) tensors.push_back(at::randn({size}, options));
  const at::Tensor source = at::randn({std::reduce(sizes.begin(), sizes.end())}, options);
  const at::Tensor copy = at::empty(source.sizes(), options);

  bool has_fallen_back = false;
  Reducer reducer([&](const std::string& message) {
    std::puts(message.c_str());
    has_fallen_back = true;
  });
  const auto [copying, reducing] =
      timer.time({[&] { copy.copy_(source); }, [&] { reducer.check(tensors, {}); }});

  // A copy both reads and writes each byte.
  const double percent = 100 * copying / 2 / reducing;
  const double gigabytes = 1e-9 * static_cast<double>(source.nbytes());
  const char* outcome = percent >= target ? "met" : "missed";
  if (target == 0) outcome = "";
  if (has_fallen_back) outcome = "FAILED";
  const std::string aim = target == 0 ? "" : ", target " + std::to_string(target) + "%";
  std::printf(R"({"name": "%s", "outcome": "%s", "detail": "%.0f%% of a copy's bandwidth%s: )"
              R"(%.1f us, %.0f GB/s against %.0f GB/s"})"
              "\n",
              name, outcome, percent, aim.c_str(), 1e6 * reducing, gigabytes / reducing,
              2 * gigabytes / copying);
  return !has_fallen_back;
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape)
  if (!tensortap::test::find_gpu()) {
    std::puts("Torch finds no GPU, so nothing was measured.");
    return tensortap::test::gpu_is_required() ? 1 : 0;
  }
  const GpuTimer timer;
  const std::array ran{
      report(timer, "statistics of 2^24 bfloat16", at::kBFloat16, {1U << 24U}, 70),
      report(timer, "GPT-2's 148 gradients, float32", at::kFloat, gpt2_sizes(), 85),
      report(timer, "GPT-2's 148 gradients, bfloat16", at::kBFloat16, gpt2_sizes(), 85),
      report(timer, "statistics of 2^28 bfloat16", at::kBFloat16, {1U << 28U}, 0)};
  return std::ranges::count(ran, false) == 0 ? 0 : 1;
}
