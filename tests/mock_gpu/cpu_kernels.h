#pragma once

// The source of the CUDA kernels, compiled for the CPU. See Note [Kernels as templates].

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "tensortap/stats/cuda/launch.h"

namespace tensortap::mock {

struct Kernel {
  std::string_view name;
  std::size_t element_bytes;
  /// Whether it takes the short form of the arguments.
  bool takes_one_job;
  /// Returns when all blocks have run.
  void (*run)(int blocks, const detail::cuda::Launch& launch);
};

/// Returns the kernels that kernels.cu defines for the dtype of this name, or none for another
/// name.
std::span<const Kernel> kernels_for(std::string_view dtype);

}  // namespace tensortap::mock
