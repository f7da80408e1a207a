// Times the reductions on a GPU, as a share of the bandwidth that a device-to-device copy reaches.
// Without a GPU it does nothing, unless TENSORTAP_REQUIRE_CUDA=1 makes that an error.

#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/randn.h>

#include <chrono>
#include <cstdio>
#include <string>

#include "find_gpu.h"
#include "tensortap/device/reducer.h"
#include "timing.h"

using namespace tensortap::detail;

namespace {

/// The time once the GPU has caught up.
double gpu_seconds() {
  at::accelerator::synchronizeDevice(0);
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// Prints one row, and returns the statistics' share of the copy's bandwidth.
double row(const char* name, at::ScalarType type, std::int64_t tensor_count, std::int64_t each) {
  const at::Tensor all = at::randn({tensor_count, each}, at::device(at::kCUDA).dtype(type));
  const at::Tensor target = all.clone();
  const std::vector<at::Tensor> tensors = all.unbind();
  Reducer reducer;
  const auto measuring = [&](const std::vector<std::string>& names) {
    return [&, request = std::make_shared<const Request>(names)] {
      reducer.measure(tensors, request, false);
      reducer.commit();
    };
  };
  const std::vector<double> seconds = tensortap::benchmark::time_in_turns(
      {[&] { target.copy_(all); }, measuring({}), measuring({"histogram"}),
       measuring({"histogram", "median"})},
      10, gpu_seconds);
  // A copy both reads and writes each byte.
  const double share = seconds[0] / 2 / seconds[1];
  std::printf("%-26s", name);
  for (const double time : seconds) std::printf("%12.1f", 1e6 * time);
  std::printf("%12.0f%11.0f%%\n", 1e-9 * static_cast<double>(all.nbytes()) / seconds[1],
              100 * share);
  return share;
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape)
  if (!tensortap::test::find_gpu()) {
    std::puts("Torch finds no GPU, so nothing was measured.");
    return tensortap::test::gpu_is_required() ? 1 : 0;
  }
  std::printf("%-26s", "Microseconds");
  for (const char* title : {"copy", "statistics", "+histogram", "+median", "GB/s", "of copy"})
    std::printf("%12s", title);
  std::printf("\n");
  const double share = row("float32, 2^28", at::kFloat, 1, 1U << 28U);
  row("bfloat16, 2^28", at::kBFloat16, 1, 1U << 28U);
  row("float16, 2^28", at::kHalf, 1, 1U << 28U);
  row("float64, 2^27", at::kDouble, 1, 1U << 27U);
  row("float32, 256 of 2^18", at::kFloat, 256, 1U << 18U);
  row("float32, 256 of 768", at::kFloat, 256, 768);
  std::printf("\nThe statistics of float32 reach %.0f%% of a copy's bandwidth (target: 80%%).\n",
              100 * share);
  return share >= 0.8 ? 0 : 1;
}
