#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "tensortap/base/step.h"

namespace tensortap::detail {

/// Lists the steps of one worker and their blocks, and converts between a mode's step numbers and
/// global ones.
///
/// A step that saved nothing has a block only if it is the first after a change of mode, or the
/// last before a flush. The table infers the numbers of the other steps from those.
class StepTable {
 public:
  struct Entry {
    Step step;
    std::uint32_t segment = 0;
    std::uint32_t block = 0;
    bool has_values = false;
  };

  /// `records_mode_changes` says that the first step after each change of mode has a block. If it
  /// is false, the table does not know the steps between two saved steps of different modes.
  explicit StepTable(bool records_mode_changes = true)
      : records_mode_changes_(records_mode_changes) {}

  void add(const Entry& entry);
  /// Sorts the blocks that were added to earlier steps. Call it after `add`, before any query.
  void sort_late_entries();

  /// Returns the steps that hold values, in ascending order.
  std::vector<std::int64_t> saved(Mode mode) const;
  /// Whether any step of exactly this mode holds values. GLOBAL means steps that ran with no mode.
  bool has_saved(Mode mode) const { return has_saved_[index_of(mode)]; }
  /// Returns how many steps of the mode are known to have ended.
  std::int64_t count(Mode mode) const { return counts_[index_of(mode)]; }

  /// Returns the step if it has ended, whether or not it saved anything.
  std::optional<Step> find(Mode mode, std::int64_t number) const;
  std::span<const Entry> blocks_of(const Step& step) const;

  /// Returns how many steps of each mode ran before this TRAIN step. A resumed run continues from
  /// these numbers. The step itself need not have run.
  StepCounts counts_before_train_step(std::int64_t number) const;

 private:
  /// Consecutive steps of one mode.
  struct StepRange {
    Step first;
    std::int64_t length = 1;
  };
  void extend_ranges(const Step& step);

  bool records_mode_changes_;
  std::vector<Entry> entries_;                    // Sorted by global step.
  std::array<std::vector<StepRange>, 4> ranges_;  // For each mode; GLOBAL has all of them.
  std::size_t sorted_ = 0;
  StepCounts counts_{};
  std::array<bool, 4> has_saved_{};
};

}  // namespace tensortap::detail
