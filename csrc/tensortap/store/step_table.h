#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "tensortap/base/step.h"

namespace tensortap::detail {

/// The steps of one worker, and their blocks.
///
/// Steps that saved nothing have no block, except the first step of each stretch of one mode and
/// the last step before a flush. The numbers of all other steps follow from those.
class StepTable {
 public:
  struct Entry {
    Step step;
    std::uint32_t segment = 0;
    std::uint32_t block = 0;
    bool has_values = false;
  };

  /// Without `marks_stretches`, nothing is known of the steps between two of different modes.
  explicit StepTable(bool marks_stretches = true) : marks_stretches_(marks_stretches) {}

  void add(const Entry& entry);
  /// Call it after adding, before any other method.
  void sort_late_entries();

  /// The steps that hold values, rising.
  std::vector<std::int64_t> saved(Mode mode) const;
  /// Whether a step that ran in this very mode holds values. For GLOBAL, a modeless one.
  bool has_saved(Mode mode) const { return has_saved_[index_of(mode)]; }
  /// How many steps of the mode are known to have ended.
  std::int64_t count(Mode mode) const { return counts_[index_of(mode)]; }

  /// Any step that has ended, saved or not.
  std::optional<Step> find(Mode mode, std::int64_t number) const;
  std::span<const Entry> blocks_of(const Step& step) const;

  /// Where each mode's count stood when that TRAIN step began, or would have begun.
  StepCounts counts_before_train_step(std::int64_t number) const;

 private:
  /// Consecutive steps of one mode.
  struct Stretch {
    Step first;
    std::int64_t length = 1;
  };
  void extend_stretches(const Step& step);

  bool marks_stretches_;
  std::vector<Entry> entries_;                     // By global number.
  std::array<std::vector<Stretch>, 4> stretches_;  // Of each mode, and of all.
  std::size_t sorted_ = 0;
  StepCounts counts_{};
  std::array<bool, 4> has_saved_{};
};

}  // namespace tensortap::detail
