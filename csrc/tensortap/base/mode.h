#pragma once

#include <cstdint>

namespace tensortap {

/// A step runs in one of the first three. GLOBAL, for reading, numbers all steps as they ran.
enum class Mode : std::uint8_t { TRAIN, EVAL, PREDICT, GLOBAL };

}  // namespace tensortap
