#pragma once

#include <c10/util/Exception.h>

#include <string>
#include <type_traits>

#include "tensortap/base/warnings.h"

namespace tensortap::detail {

/// Warns through LibTorch's handler, so that a program can redirect our warnings with LibTorch's.
inline void warn(const std::string& message) { TORCH_WARN("tensortap: ", message); }

/// Issues the collected warnings, and clears them.
inline void pass_on(Warnings& warnings) {
  for (const auto& message : warnings.take()) warn(message);
}

/// Runs `action`, and then issues the collected warnings, even if `action` throws.
template <typename Action>
auto with_warnings(Warnings& warnings, const Action& action) {
  try {
    if constexpr (std::is_void_v<decltype(action())>) {
      action();
      pass_on(warnings);
    } else {
      auto result = action();
      pass_on(warnings);
      return result;
    }
  } catch (...) {
    pass_on(warnings);
    throw;
  }
}

}  // namespace tensortap::detail
