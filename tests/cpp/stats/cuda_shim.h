#pragma once

// The source of the CUDA kernels, run on CPU threads.

#include "tensortap/stats/cuda/kernels.h"

namespace tensortap::test {

/// Blocks of 4 threads, and few of them, so that small tensors take every path.
const detail::cuda::Kernels& small_cpu_gpu();

/// Blocks of 256 threads, as on a GPU. Slow.
const detail::cuda::Kernels& full_cpu_gpu();

}  // namespace tensortap::test
