// The kernels on an NVIDIA GPU. See Note [Kernels as templates].

#include <cuda_runtime.h>

#include "tensortap/stats/cuda/launches.h"

namespace tensortap::detail::cuda {
namespace {

struct GpuBlock {
  static constexpr int threads = 256;

  __device__ int thread() const { return static_cast<int>(threadIdx.x); }
  __device__ int index() const { return static_cast<int>(blockIdx.x); }
  __device__ void sync() const { __syncthreads(); }

  __device__ static void add(unsigned& count, unsigned more) { atomicAdd(&count, more); }
  __device__ static void add(std::int64_t& count, unsigned more) {
    atomicAdd(reinterpret_cast<unsigned long long*>(&count), static_cast<unsigned long long>(more));
  }

  __device__ static float widen_float16(std::uint16_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

template <typename Kernel>
__global__ void __launch_bounds__(GpuBlock::threads, 2)
    entry(const __grid_constant__ Launch launch) {
  __shared__ typename Kernel::Shared shared;
  Kernel::run(GpuBlock{}, shared, launch);
}

const char* message_of(cudaError_t status) {
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

struct Gpu {
  using Block = GpuBlock;
  static constexpr int most_blocks = 2048;

  // This runtime is linked statically, apart from torch's. Both use the device's primary context.
  static const char* select(int device) { return message_of(cudaSetDevice(device)); }

  template <typename Kernel>
  static const char* launch(int blocks, Launch& launch, void* stream) {
    void* arguments[] = {&launch};
    return message_of(cudaLaunchKernel(entry<Kernel>, dim3(blocks), dim3(Block::threads), arguments,
                                       0, static_cast<cudaStream_t>(stream)));
  }
};

}  // namespace

const Kernels& gpu_kernels() {
  static const KernelsOn<Gpu> kernels;
  return kernels;
}

}  // namespace tensortap::detail::cuda
