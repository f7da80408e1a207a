#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "tensortap/base/mode.h"

namespace tensortap::detail {

/// The modes that a step can run in.
constexpr std::array<Mode, 3> step_modes{Mode::TRAIN, Mode::EVAL, Mode::PREDICT};

constexpr std::size_t index_of(Mode mode) { return static_cast<std::size_t>(mode); }

constexpr std::string_view name_of(Mode mode) {
  constexpr std::array<std::string_view, 4> names{"TRAIN", "EVAL", "PREDICT", "GLOBAL"};
  return names[index_of(mode)];
}

/// Identifies one step of a run.
struct Step {
  Mode mode = Mode::TRAIN;
  std::int64_t number = 0;  ///< Counts the steps of its mode.
  std::int64_t global = 0;  ///< Counts the steps of all modes.

  bool operator==(const Step&) const = default;

  /// Returns the step's number in `counting`, which must be GLOBAL or the step's own mode.
  std::int64_t number_in(Mode counting) const { return counting == Mode::GLOBAL ? global : number; }
  /// Whether `counting` gives this step a number.
  bool is_in(Mode counting) const { return counting == Mode::GLOBAL || counting == mode; }
};

/// Returns a phrase such as "train step 12".
inline std::string describe(const Step& step) {
  constexpr std::array<const char*, 4> modes{"train", "eval", "predict", "global"};
  return modes[index_of(step.mode)] + (" step " + std::to_string(step.number));
}

/// The number of the next step in each mode, including GLOBAL. Index it with `index_of`.
using StepCounts = std::array<std::int64_t, 4>;

}  // namespace tensortap::detail
