#pragma once

#include <array>
#include <optional>

#include "tensortap/base/options.h"
#include "tensortap/base/step.h"

namespace tensortap::detail {

/// A checked SaveConfig.
class Schedule {
 public:
  /// Throws an argument error.
  explicit Schedule(const SaveConfig& config);

  /// `inherited` decides where the config gives neither an interval nor steps.
  bool is_due(const Step& step, bool inherited) const;

 private:
  ModeSaveConfig all_modes_;
  std::array<std::optional<ModeSaveConfig>, 4> by_mode_;
};

}  // namespace tensortap::detail
