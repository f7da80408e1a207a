#pragma once

#include <cstdint>

namespace tensortap::detail {

/// Whether the program's built-in modules run through our forwards. See Note [Interception].
enum class Interception : std::uint8_t {
  off,  ///< The program was linked to do without them.
  on,
  shadowed,  ///< The dynamic linker finds LibTorch's forwards before ours.
};

}  // namespace tensortap::detail

/// Both forwards.cpp and off.cpp define this. The linker flag `-u` pulls in one of the two.
extern "C" tensortap::detail::Interception tensortap_interception();
