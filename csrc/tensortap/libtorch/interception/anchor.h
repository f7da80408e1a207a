#pragma once

#include <cstdint>

namespace tensortap::detail {
enum class Interception : std::uint8_t { off, on, overruled };
}

/// Defined by both forwards.cpp and off.cpp. The link line's `-u` pulls in one of the two.
extern "C" tensortap::detail::Interception tensortap_interception();
