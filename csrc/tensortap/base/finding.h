#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tensortap/base/mode.h"

namespace tensortap {

/// Where training went wrong.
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
