#pragma once

// Compiles the kernels at run time with the NVRTC of torch's CUDA builds, so users need no nvcc.

#include <span>
#include <string>

#include "tensortap/stats/dtype.h"

namespace tensortap::detail::cuda {

/// Whether there are kernels for the dtype. All real floating-point dtypes have them.
bool supports(DType dtype);

struct Compiled {
  std::string cubin;
  std::string log;  ///< Lists each kernel's registers and spills.
};

/// Compiles the kernels for one dtype. `architecture` is 90 for compute capability 9.0. Throws an
/// Error that says what failed.
Compiled compile_kernels(DType dtype, int architecture);

/// Returns the cubin from the user's cache folder, tensortap/kernels, compiling it first if needed.
std::string cached_kernels(DType dtype, int architecture);

struct SourceFile {
  const char* name;
  const char* text;
};

/// Returns kernels.cu, standard_library.cu and then the headers. The build generates it.
std::span<const SourceFile> kernel_sources();

}  // namespace tensortap::detail::cuda
