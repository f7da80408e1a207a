// Times the CPU reductions against at::sum, on one thread.
//
//     benchmark_cpu_kernels [avx512 | avx2 | portable]

#include <ATen/Parallel.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>

#include <cstdio>
#include <string>
#include <string_view>

#include "tensortap/stats/cpu/kernels.h"
#include "tensortap/torch/reducer.h"
#include "timing.h"

using namespace tensortap::detail;
using tensortap::benchmark::time_in_turns;

namespace {

std::shared_ptr<const Request> statistics_and(std::vector<std::string> names) {
  names.insert(names.end(), ten_statistics().begin(), ten_statistics().end());
  return std::make_shared<Request>(names);
}

/// Prints one row, and returns the cost of the statistics as a multiple of that of at::sum.
double row(const char* name, const std::function<at::Tensor()>& make, std::int64_t count) {
  // Rotate through several small tensors, so that the branch predictor cannot learn their values.
  std::vector<at::Tensor> tensors(std::clamp<std::int64_t>((1U << 18U) / count, 1, 256));
  for (at::Tensor& tensor : tensors) tensor = make();
  const auto on_each = [&](const auto& job) -> std::function<void()> {
    return [&tensors, job] {
      for (const at::Tensor& tensor : tensors) job(tensor);
    };
  };
  Reducer reducer;
  const auto measuring = [&](const std::shared_ptr<const Request>& request) {
    return on_each(
        [&reducer, request](const at::Tensor& x) { reducer.measure(x, request, !request); });
  };
  const auto each = static_cast<std::int64_t>(tensors.size());
  const std::vector<double> seconds = time_in_turns(
      {on_each([](const at::Tensor& x) { x.sum(); }), measuring(statistics_and({})),
       measuring(statistics_and({"histogram"})), measuring(statistics_and({"histogram", "median"})),
       measuring(statistics_and({"kurtosis", "abs_argmax", "exponents"})),
       measuring(statistics_and({"sketch"})), measuring(nullptr)},
      static_cast<int>(std::max<std::int64_t>(1, (1U << 22U) / (each * (count + 2000)))));
  std::printf("%-24s%10lld", name, static_cast<long long>(count));
  for (const double time : seconds) std::printf("%12.2f", 1e6 * time / static_cast<double>(each));
  std::printf("%12.2f\n", seconds[1] / seconds[0]);
  return seconds[1] / seconds[0];
}

void other_kinds() {
  const auto images = [] { return at::randn({16, 64, 32, 32}); };
  const auto large = [](const char* name, const std::function<at::Tensor()>& make) {
    row(name, make, 1U << 20U);
  };
  large("channels-last", [&] { return images().contiguous(at::MemoryFormat::ChannelsLast); });
  large("after ReLU", [&] { return images().relu(); });
  large("mean 1e4, std 1e-2", [&] { return images().mul(1e-2).add(1e4); });
  large("near 1e-30", [&] { return images().mul(1e-30); });
  large("half -inf", [&] { return images().masked_fill(images().gt(0), -HUGE_VAL); });
  large("a third of each row", [] { return at::randn({4096, 768}).slice(1, 0, 256); });
  large("every other element", [] { return at::randn({1U << 21U}).slice(0, 0, 1U << 21U, 2); });
  large("bfloat16", [&] { return images().to(at::kBFloat16); });
  large("float16", [&] { return images().to(at::kHalf); });
  large("float64", [&] { return images().to(at::kDouble); });
  large("int64", [] { return at::randint(50257, {1U << 20U}, at::kLong); });
  large("bool", [&] { return images().gt(0); });
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  if (argc > 1) {
    for (const cpu::Kernels* table : cpu::supported_kernels()) {
      if (std::string_view(argv[1]) == table->name) cpu::use_kernels(*table);
    }
    if (std::string_view(argv[1]) != cpu::kernels().name) {
      std::fprintf(stderr, "This processor has no kernels '%s'. Name avx512, avx2 or portable.\n",
                   argv[1]);
      return 2;
    }
  }
  at::set_num_threads(1);
  std::printf("Microseconds a tensor, with the %s kernels\n%-24s%10s", cpu::kernels().name, "",
              "elements");
  for (const char* title : {"at::sum", "statistics", "+histogram", "+median", "+outliers",
                            "+sketch", "raw copy", "stats/sum"}) {
    std::printf("%12s", title);
  }
  std::printf("\n");

  const auto float32 = [](std::int64_t count) {
    return row("float32", [count] { return at::randn({count}); }, count);
  };
  for (const std::int64_t count : {128, 4096, 16384, 131072}) float32(count);
  const double medium = float32(1U << 20U);
  const double large = float32(1U << 24U);
  other_kinds();
  std::printf(
      "\nThe ten statistics cost %.2f times at::sum at 2^20 elements (target: 2.5),\n"
      "and %.2f times at 2^24 (target: 1.5).\n",
      medium, large);
  return medium <= 2.5 && large <= 1.5 ? 0 : 1;
}
