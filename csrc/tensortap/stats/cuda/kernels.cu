// The entry points of the CUDA kernels. NVRTC compiles this file once for each dtype, which it
// passes as TENSORTAP_DTYPE. See Note [Kernels as templates].

#include "tensortap/stats/cuda/count_kernels.h"
#include "tensortap/stats/cuda/moment_kernels.h"
#include "tensortap/stats/cuda/outlier_kernels.h"
#include "tensortap/stats/cuda/sketch_kernel.h"

namespace tensortap::detail::cuda {

struct GpuBlock {
  static constexpr int threads = block_threads;
  static constexpr int warp_size = 32;

  __device__ int thread() const { return static_cast<int>(threadIdx.x); }
  __device__ int index() const { return static_cast<int>(blockIdx.x); }
  __device__ void sync() const { __syncthreads(); }

  /// Returns the value of the thread `distance` lanes higher in the warp. All threads must call it.
  template <typename T>
  __device__ T shuffle_down(T value, int distance) const {
    unsigned words[sizeof(T) / 4];
    memcpy(words, &value, sizeof(T));
    TENSORTAP_UNROLL
    for (unsigned& word : words) word = __shfl_down_sync(0xffffffffU, word, distance);
    memcpy(&value, words, sizeof(T));
    return value;
  }

  __device__ static void add(unsigned& count, unsigned more) { atomicAdd(&count, more); }
  __device__ static void add(std::int64_t& count, unsigned more) {
    atomicAdd(reinterpret_cast<unsigned long long*>(&count), static_cast<unsigned long long>(more));
  }

  /// Returns true to the last of `expected` callers, and resets the count to zero. That caller sees
  /// everything that the others wrote before their calls.
  __device__ static bool arrive(unsigned& count, unsigned expected) {
    __threadfence();
    const bool is_last = atomicInc(&count, expected - 1) == expected - 1;
    __threadfence();
    return is_last;
  }

  /// Once the host sees this value, it also sees everything that this thread wrote before.
  __device__ static void store_for_host(std::uint32_t& place, std::uint32_t value) {
    __threadfence_system();
    *static_cast<volatile std::uint32_t*>(&place) = value;
  }

  __device__ static float widen_float16(std::uint16_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

using F = Format<DType::TENSORTAP_DTYPE>;

template <typename Kernel, typename Arguments>
TENSORTAP_DEVICE void run(const Arguments& launch) {
  __shared__ typename Kernel::Shared shared;
  Kernel::run(GpuBlock{}, shared, launch);
}

#define TENSORTAP_KERNEL(name, Arguments, ...)                                          \
  extern "C" __global__ void __launch_bounds__(block_threads, resident_blocks(F::wide)) \
      name(const __grid_constant__ Arguments launch) {                                  \
    run<__VA_ARGS__>(launch);                                                           \
  }

TENSORTAP_KERNEL(summarize_one, LaunchOf<1>, Summarize<F, GpuBlock, 1>)
TENSORTAP_KERNEL(summarize_many, Launch, Summarize<F, GpuBlock, max_jobs>)
TENSORTAP_KERNEL(count_bins, Launch, CountBins<F, GpuBlock>)
TENSORTAP_KERNEL(count_digits, Launch, CountDigits<F, GpuBlock>)
TENSORTAP_KERNEL(choose_digits, Launch, ChooseDigits<F, GpuBlock>)
TENSORTAP_KERNEL(find_outliers, Launch, FindOutliers<F, GpuBlock>)
TENSORTAP_KERNEL(sum_channels, Launch, SumChannels<F, GpuBlock>)
TENSORTAP_KERNEL(add_to_sketch, Launch, AddToSketch<F, GpuBlock>)

}  // namespace tensortap::detail::cuda
