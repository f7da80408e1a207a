#pragma once

#include <ATen/Context.h>
#include <dlfcn.h>

#include <cstdlib>
#include <string_view>

namespace tensortap::test {

/// Loads torch's CUDA library, if this torch has one, and tells whether there is a GPU.
inline bool find_gpu() {
  return dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_GLOBAL) != nullptr && at::hasCUDA();
}

inline bool gpu_is_required() {
  const char* value = std::getenv("TENSORTAP_REQUIRE_CUDA");
  return value != nullptr && std::string_view(value) == "1";
}

}  // namespace tensortap::test
