#include "tensortap/recorder/schedule.h"

#include <algorithm>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

constexpr auto argument = Error::Kind::argument;

ModeSaveConfig checked(ModeSaveConfig config) {
  if (config.save_interval.value_or(1) < 1) {
    fail(argument, "save_interval must be 1 or more, not ", *config.save_interval,
         ". Use 1 to save at every step.");
  }
  if (config.start_step < 0)
    fail(argument, "start_step must be 0 or more, not ", config.start_step, ".");
  if (config.end_step && *config.end_step <= config.start_step) {
    fail(argument, "end_step (", *config.end_step, ") must be above start_step (",
         config.start_step, "), since end_step itself is not saved.");
  }
  if (auto& steps = config.save_steps; steps && !steps->empty()) {
    std::ranges::sort(*steps);
    if (steps->front() < 0)
      fail(argument, "save_steps must be 0 or more, not ", steps->front(), ".");
  }
  return config;
}

bool is_due_by(const ModeSaveConfig& config, std::int64_t step, bool inherited) {
  if (config.save_steps && std::ranges::binary_search(*config.save_steps, step)) return true;
  if (step < config.start_step || (config.end_step && step >= *config.end_step)) return false;
  if (config.save_interval) return step % *config.save_interval == 0;
  return inherited && !config.save_steps;
}

}  // namespace

Schedule::Schedule(const SaveConfig& config)
    : all_modes_(
          checked({config.save_interval, config.start_step, config.end_step, config.save_steps})) {
  for (const auto& [mode, own] : config.mode_save_configs) {
    if (mode == Mode::GLOBAL) {
      fail(argument,
           "mode_save_configs takes TRAIN, EVAL and PREDICT. For all modes, set the "
           "fields of the SaveConfig itself.");
    }
    by_mode_[index_of(mode)] = checked(own);
  }
}

bool Schedule::is_due(const Step& step, bool inherited) const {
  const bool due = is_due_by(all_modes_, step.number, inherited);
  const auto& own = by_mode_[index_of(step.mode)];
  return own ? is_due_by(*own, step.number, due) : due;
}

}  // namespace tensortap::detail
