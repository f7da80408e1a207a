#pragma once

#include <cstdint>

namespace tensortap {

/// Each step runs in TRAIN, EVAL or PREDICT mode, and each mode numbers its own steps. GLOBAL is
/// for reading a run: it numbers the steps of all modes in the order in which they ran.
enum class Mode : std::uint8_t { TRAIN, EVAL, PREDICT, GLOBAL };

}  // namespace tensortap
