#include "tensortap/stats/cpu/kernels.h"

#include <array>
#include <atomic>

namespace tensortap::detail::cpu {
namespace {

std::atomic<const Kernels*> chosen{nullptr};

}  // namespace

std::span<const Kernels* const> supported_kernels() {
#ifdef TENSORTAP_X86
  static constexpr std::array all{&avx512_kernels, &avx2_kernels, &portable_kernels};
  __builtin_cpu_init();
  // Older compilers cannot test for F16C, but every processor with AVX2 has it.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("popcnt");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512vpopcntdq");
  return std::span(all).last(1 + (avx2 ? 1 : 0) + (avx512 ? 1 : 0));
#else
  static constexpr std::array all{&portable_kernels};
  return all;
#endif
}

const Kernels& kernels() {
  const Kernels* table = chosen.load(std::memory_order_relaxed);
  if (table == nullptr) {
    table = supported_kernels().front();
    use_kernels(*table);
  }
  return *table;
}

void use_kernels(const Kernels& table) { chosen.store(&table, std::memory_order_relaxed); }

}  // namespace tensortap::detail::cpu
