#include "tensortap/store/step_table.h"

#include <algorithm>

namespace tensortap::detail {
namespace {

std::int64_t global_of(const StepTable::Entry& entry) { return entry.step.global; }

}  // namespace

void StepTable::add(const Entry& entry) {
  if (entry.step.global >= count(Mode::GLOBAL)) {
    extend_ranges(entry.step);
    if (sorted_ == entries_.size()) ++sorted_;
  }
  entries_.push_back(entry);
  for (const Mode mode : {entry.step.mode, Mode::GLOBAL}) {
    auto& count = counts_[index_of(mode)];
    count = std::max(count, entry.step.number_in(mode) + 1);
  }
  has_saved_[index_of(entry.step.mode)] |= entry.has_values;
}

void StepTable::sort_late_entries() {
  const auto late = entries_.begin() + static_cast<std::ptrdiff_t>(sorted_);
  if (late == entries_.end()) return;
  const auto earliest = global_of(*std::ranges::min_element(late, entries_.end(), {}, global_of));
  std::ranges::stable_sort(
      std::ranges::upper_bound(entries_.begin(), late, earliest, {}, global_of), entries_.end(), {},
      global_of);
  sorted_ = entries_.size();
}

void StepTable::extend_ranges(const Step& step) {
  auto& all = ranges_[index_of(Mode::GLOBAL)];
  if (!all.empty()) {
    const Step first = all.back().first;
    const std::int64_t distance = step.global - first.global;
    const bool same = step.mode == first.mode && step.number - first.number == distance;
    // A step with no mode has its global number, so that says nothing about the steps in between.
    if (records_mode_changes_ || (same && step.mode != Mode::GLOBAL)) {
      const std::int64_t length = distance + (same ? 1 : 0);
      all.back().length = ranges_[index_of(first.mode)].back().length = length;
      counts_[index_of(first.mode)] = first.number + length;
      if (same) return;
    }
  }
  all.push_back({step});
  if (step.mode != Mode::GLOBAL) ranges_[index_of(step.mode)].push_back({step});
}

std::vector<std::int64_t> StepTable::saved(Mode mode) const {
  std::vector<std::int64_t> numbers;
  for (const auto& entry : entries_) {
    if (!entry.has_values || !entry.step.is_in(mode)) continue;
    const auto number = entry.step.number_in(mode);
    if (numbers.empty() || numbers.back() != number) numbers.push_back(number);
  }
  return numbers;
}

std::optional<Step> StepTable::find(Mode mode, std::int64_t number) const {
  const auto& ranges = ranges_[index_of(mode)];
  const auto start_of = [&](const StepRange& range) { return range.first.number_in(mode); };
  const auto after = std::ranges::upper_bound(ranges, number, {}, start_of);
  if (after == ranges.begin()) return std::nullopt;
  const StepRange& range = *std::prev(after);
  const std::int64_t distance = number - start_of(range);
  if (distance >= range.length) return std::nullopt;
  return Step{range.first.mode, range.first.number + distance, range.first.global + distance};
}

std::span<const StepTable::Entry> StepTable::blocks_of(const Step& step) const {
  return std::ranges::equal_range(entries_, step.global, {}, global_of);
}

StepCounts StepTable::counts_before_train_step(std::int64_t number) const {
  constexpr auto train = index_of(Mode::TRAIN);
  constexpr auto global = index_of(Mode::GLOBAL);
  StepCounts counts{};
  for (const auto& [first, length] : ranges_[global]) {
    const std::int64_t kept = first.mode == Mode::TRAIN
                                  ? std::clamp<std::int64_t>(number - first.number, 0, length)
                                  : length;
    if (kept == 0) {
      // If the run began after step `number`, resuming there hides all of it.
      counts[global] = std::min(first.global, counts[global] + number - counts[train]);
      counts[train] = number;
      return counts;
    }
    counts[index_of(first.mode)] = first.number + kept;
    counts[global] = first.global + kept;
    if (kept < length) break;
  }
  counts[global] += number - counts[train];
  counts[train] = number;
  return counts;
}

}  // namespace tensortap::detail
