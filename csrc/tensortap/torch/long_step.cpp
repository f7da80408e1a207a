#include "tensortap/torch/long_step.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/store/answers.h"

namespace tensortap::detail {
namespace {

constexpr std::int64_t first_pass_to_compare = 4;
constexpr int changes_without_optimizer = 3;
// One update of LBFGS changes the weights up to 25 times.
constexpr int most_changes = 32;
constexpr std::int64_t most_passes = 1000;
constexpr std::int64_t most_calls = 2 * max_events;

}  // namespace

void LongStep::count(bool is_backward) {
  const bool has_graph = is_backward || c10::GradMode::is_enabled();
  const std::int64_t calls = calls_.calls_in_step();
  if (std::exchange(state_.calls, calls) != calls) {
    state_.calls_with_graph += has_graph ? 1 : 0;
    if (calls == most_calls || state_.calls_with_graph == most_calls) {
      calls_.stop_saving(/*with_graph_too=*/state_.calls_with_graph == most_calls);
      warn(concat(most_calls, " module calls, and its later calls are not saved"));
    }
  }
  state_.backward_passes += is_backward ? 1 : 0;
  const std::int64_t passes = std::max(steps_.forwards(), state_.backward_passes);
  if (std::exchange(state_.passes, passes) == passes) return;
  state_.passes_with_graph += has_graph ? 1 : 0;
  state_.needs_weights =
      passes >= first_pass_to_compare && state_.changes < most_changes && !steps_.any_stepping();
  if (passes > most_passes) calls_.stop_saving(state_.passes_with_graph > most_passes);
  if (passes == most_passes + 1) {
    warn(concat(most_passes, steps_.forwards() == passes ? " forwards" : " backward passes",
                ", and its later calls are not saved"));
  }
}

void LongStep::read_weights() {
  state_.needs_weights = false;
  if (!state_.next.settle()) return;
  compare_weights();
  const TensorEntry* chosen = nullptr;
  at::Tensor smallest;
  for (const auto& [entry, tensor] : model_.tensors()) {
    const at::Tensor part =
        tensor->requires_grad() ? observer_.readable_part(*tensor) : at::Tensor();
    if (!part.defined() || part.is_nested() || part.numel() == 0) continue;
    if (chosen == nullptr || part.numel() <= smallest.numel()) {
      chosen = entry;
      smallest = part;
    }
  }
  if (std::exchange(state_.parameter, chosen) != chosen) state_.last = state_.before_last = {};
  if (chosen == nullptr) return;
  observer_.if_memory_allows([&] {
    state_.next.take(observer_.reducer().measure(smallest, unowned(plain_request()), false));
    observer_.reducer().commit();
  });
  if (state_.next.settle()) compare_weights();
}

void LongStep::compare_weights() {
  if (!state_.next.was_read()) return;
  const Summary now = std::exchange(state_.next, {}).summary;
  const auto distance_to = [&](const Summary& earlier) {
    return std::abs(now.sum - earlier.sum) + std::abs(now.l2 - earlier.l2);
  };
  const double change = state_.last ? distance_to(*state_.last) : 0;
  if (state_.last && change == 0) return;
  const auto before_last = std::exchange(state_.before_last, std::exchange(state_.last, now));
  if (!state_.before_last) return;
  // SAM moves the weights for one pass, and then moves them back. Neither move is an update.
  if (before_last && distance_to(*before_last) < change / 100) {
    state_.changes = std::max(state_.changes - 1, 0);
    state_.before_last.reset();
    return;
  }
  if (++state_.changes >= changes_without_optimizer && steps_.give_up_on_optimizers()) {
    warnings_.once(
        "unseen updates",
        "the weights change, but no registered optimizer steps. From now on each forward "
        "pass is a step. Register the optimizer whose step() the loop calls.");
  } else if (state_.changes == most_changes) {
    warn(concat(most_changes, " updates of the weights"));
  }
}

void LongStep::warn(const std::string& evidence) {
  const char* remedy = setup_.step_policy->follows_updates()
                           ? "It ends only when every registered optimizer has stepped, or at "
                             "step(). Call step(), or put the model in eval mode to evaluate."
                           : "Call the hook's step() at the end of each iteration.";
  warnings_.once("long step", concat("one step has passed ", evidence, ". ", remedy));
}

}  // namespace tensortap::detail
