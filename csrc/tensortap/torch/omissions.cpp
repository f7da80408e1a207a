#include "tensortap/torch/omissions.h"

#include <algorithm>

#include "tensortap/base/text.h"

namespace tensortap::detail {

void Omissions::end_followed_step(Mode mode, bool had_backward) {
  followed_a_step_ = true;
  // A forward alone, such as a first look at the output's shape, is no sign of a lost gradient yet.
  if (!trains(mode) || !had_backward) {
    if (trains(mode) && !expected_.empty()) expected_without_backward_ = expected_;
    expected_.clear();
  }
  const bool layers_due =
      selection_.is_due(TensorKind::output) || selection_.is_due(TensorKind::input);
  warn({layers_due ? unseen_modules() : "", missing_gradients()});
}

void Omissions::close(bool has_optimizer) {
  const auto& layers = catalog_.layers();
  const bool none_seen =
      std::ranges::none_of(layers, [](const Layer& l) { return l.last_step >= 0; });
  expected_ = std::move(expected_without_backward_);
  std::vector<std::string> parts{followed_a_step_ || none_seen ? unseen_modules() : "",
                                 missing_gradients()};
  if (!has_optimizer && selection_.asks_for_optimizer()) {
    parts.emplace_back(
        "Optimizer state and updates need an optimizer: register it with the hook, or in C++ call "
        "step_optimizer.");
  }
  if (const auto empty = selection_.empty_collections(); !empty.empty() && followed_a_step_) {
    parts.push_back(concat("No tensor joined the collection ", quote_some(empty),
                           ": check its name and its include_regex."));
  }
  warn(parts);
}

std::string Omissions::unseen_modules() {
  if (std::exchange(checked_modules_, true)) return {};
  std::vector<std::string> names;
  for (Layer& layer : catalog_.layers()) {
    const auto is_selected = [&](TensorKind kind) {
      return !catalog_.current(catalog_.of_call(layer, 0, kind, "0")).route->collections.empty();
    };
    if (layer.expects_calls && layer.last_step < 0 &&
        (is_selected(TensorKind::output) || is_selected(TensorKind::input))) {
      names.push_back(layer.name);
    }
  }
  if (names.empty()) return {};
  return concat("No call was seen of ", quote_some(names), ". If they do run, ", remedy_, ".");
}

std::string Omissions::missing_gradients() {
  // An unused output beside a used one, such as an LSTM's last state, is no omission.
  const auto had_one = [](const Layer& layer) {
    return std::ranges::any_of(layer.calls, [](const Layer::CallSlots& call) {
      return std::ranges::any_of(call.outputs, [](const auto& output) {
        return output.second->gradient != nullptr && output.second->gradient->last_step >= 0;
      });
    });
  };
  std::vector<std::string> names;
  for (const Slot* slot : std::exchange(expected_, {})) {
    if (slot->last_step < 0 && !(slot->base.call && had_one(*slot->layer))) {
      names.push_back(slot->source->base.name);
    }
  }
  if (names.empty() || std::exchange(told_of_gradients_, true)) return {};
  return concat("No gradient came for ", quote_some(names),
                ". Check that the loss depends on them, and that backward runs within their step.");
}

void Omissions::warn(const std::vector<std::string>& parts) {
  if (!selection_.scheme().names_omissions) return;
  std::string message;
  for (const auto& part : parts) message += part.empty() ? "" : " " + part;
  if (!message.empty()) warnings_.once(message, "not all that was selected is recorded." + message);
}

}  // namespace tensortap::detail
