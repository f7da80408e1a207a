#pragma once

// Marks arithmetic that the CPU and CUDA kernels share. It is always inlined, because the linker
// could otherwise give every caller the copy that was compiled for the widest instruction set.
#ifdef __CUDACC__
#define TENSORTAP_SHARED __host__ __device__ __forceinline__
#else
#define TENSORTAP_SHARED [[gnu::always_inline]] inline
#endif

namespace tensortap::detail {

template <typename T>
TENSORTAP_SHARED T lesser(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
TENSORTAP_SHARED T greater(T a, T b) {
  return a > b ? a : b;
}

}  // namespace tensortap::detail
