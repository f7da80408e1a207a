#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tensortap/mode.h"

namespace tensortap {

/// Where training went wrong.
struct Finding {
  std::string rule;
  std::int64_t step = 0;
  Mode mode = Mode::TRAIN;
  std::string worker;
  std::string phase;  ///< "input", "parameter", "forward", "loss" or "backward".
  std::string layer;
  std::optional<std::int64_t> call;
  std::string tensor;
  std::string message;
};

}  // namespace tensortap
