#include "tensortap/recorder/harm.h"

#include <algorithm>
#include <utility>

namespace tensortap::detail {
namespace {

// A scaler that starts at 2^16 halves its scale 20 times to get here. No overflow is that large.
constexpr double hopeless_scale = 0x1p-4;
constexpr std::int64_t fewest_hopeless_skips = 8;
constexpr std::int64_t most_skips = 64;  // This many are hopeless at any scale.

constexpr std::int64_t sound_steps_to_recover = 4;

}  // namespace

bool can_do_harm(const TensorEntry& entry) {
  return entry.kind() == TensorKind::gradient || entry.is_loss() ||
         (entry.kind() == TensorKind::output && entry.layer()->is_root);
}

bool Harm::is_done_by(const std::deque<Trace>& traces, const Trace& trace, const Event& event) {
  if (event.is_finite()) {
    if (event.entry == still_bad_) still_bad_ = nullptr;
    return false;
  }
  if (!can_do_harm(*event.entry)) return false;
  if (event.kind() == TensorKind::gradient) return !event.scaled || scaler_is_stuck(traces, trace);
  return event.entry->is_loss() || event.summary.nans > 0;
}

// A scaler skips the update and lowers its scale, which cures an overflow but no other fault.
bool Harm::scaler_is_stuck(const std::deque<Trace>& traces, const Trace& trace) {
  const std::int64_t last = std::exchange(last_skipped_step_, trace.step.number);
  if (last != trace.step.number) {
    skipped_updates_ = last + 1 == trace.step.number ? skipped_updates_ + 1 : 1;
  }
  if (skipped_updates_ < fewest_hopeless_skips) return false;
  const auto had_hopeless_scale = [&](const Trace& earlier) {
    return earlier.step.global < trace.step.global && earlier.loss_scale &&
           earlier.loss_scale->was_read() && earlier.loss_scale->summary.max <= hopeless_scale;
  };
  return skipped_updates_ >= most_skips || std::ranges::any_of(traces, had_hopeless_scale);
}

// A fault of training also spoils the evaluations, but not the other way round.
bool Harm::is_new(const Trace& trace, const Event& event) const {
  return steps_to_recover_[index_of(trace.step.mode)] == 0 &&
         steps_to_recover_[index_of(Mode::TRAIN)] == 0 &&
         (event.entry != still_bad_ || trace.step.mode != mode_of_incident_);
}

void Harm::note(const Step& step) {
  steps_to_recover_[index_of(step.mode)] = sound_steps_to_recover;
}

void Harm::note_sound(const Step& step) {
  std::int64_t& left = steps_to_recover_[index_of(step.mode)];
  left = std::max<std::int64_t>(left - 1, 0);
}

}  // namespace tensortap::detail
