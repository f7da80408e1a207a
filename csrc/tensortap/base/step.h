#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "tensortap/base/mode.h"

namespace tensortap::detail {

constexpr std::array<Mode, 3> step_modes{Mode::TRAIN, Mode::EVAL, Mode::PREDICT};

constexpr std::size_t index_of(Mode mode) { return static_cast<std::size_t>(mode); }

constexpr std::string_view name_of(Mode mode) {
  constexpr std::array<std::string_view, 4> names{"TRAIN", "EVAL", "PREDICT", "GLOBAL"};
  return names[index_of(mode)];
}

struct Step {
  Mode mode = Mode::TRAIN;
  std::int64_t number = 0;  ///< Within the mode.
  std::int64_t global = 0;  ///< Among all steps.

  bool operator==(const Step&) const = default;

  /// Its number as `counting` counts: GLOBAL or its own mode.
  std::int64_t number_in(Mode counting) const { return counting == Mode::GLOBAL ? global : number; }
  bool is_in(Mode counting) const { return counting == Mode::GLOBAL || counting == mode; }
};

/// The next step number of each mode, and last of GLOBAL.
using StepCounts = std::array<std::int64_t, 4>;

}  // namespace tensortap::detail
