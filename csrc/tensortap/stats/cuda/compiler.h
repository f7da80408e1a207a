#pragma once

// Compiles the kernels with NVRTC, which comes with torch's CUDA builds. No user needs nvcc.

#include <span>
#include <string>

#include "tensortap/stats/dtype.h"

namespace tensortap::detail::cuda {

/// Whether there are kernels for it: all floating-point dtypes have them.
bool supports(DType dtype);

struct Compiled {
  std::string cubin;
  std::string log;  ///< It has each kernel's registers and spills.
};

/// `architecture` is 90 for a GPU of compute capability 9.0. Throws an Error that says what failed.
Compiled compile_kernels(DType dtype, int architecture);

/// The same cubin, from the folder tensortap/kernels in the user's cache if it was compiled before.
std::string cached_kernels(DType dtype, int architecture);

struct SourceFile {
  const char* name;
  const char* text;
};

/// The build generates this from kernels.cu, standard_library.cu and then the kernels' headers.
std::span<const SourceFile> kernel_sources();

}  // namespace tensortap::detail::cuda
