#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tensortap/base/mode.h"

namespace tensortap {

/// A problem that the watch or a rule found in a run, and the step, layer and tensor where it
/// arose.
struct Finding {
  std::string rule;
  std::int64_t step = 0;
  Mode mode = Mode::TRAIN;
  std::string worker;
  /// "input", "parameter", "forward", "loss" or "backward". Empty if the light watch cannot tell.
  std::string phase;
  std::string layer;
  std::optional<std::int64_t> call;
  std::string tensor;
  std::string message;
};

}  // namespace tensortap
