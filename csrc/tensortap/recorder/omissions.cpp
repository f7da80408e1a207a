#include "tensortap/recorder/omissions.h"

#include <algorithm>
#include <array>

#include "tensortap/base/text.h"

namespace tensortap::detail {

void Omissions::after_saved_step(Mode mode, bool had_backward) {
  had_saved_step_ = true;
  // A script may run one forward pass just to see the output's shape, so that is no omission yet.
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
  std::vector<std::string> sentences{had_saved_step_ || none_seen ? unseen_modules() : "",
                                     missing_gradients()};
  if (!has_optimizer && selection_.asks_for_optimizer()) {
    sentences.emplace_back(
        "Optimizer state and updates need an optimizer: register it with the hook, or in C++ call "
        "step_optimizer.");
  }
  if (const auto empty = selection_.empty_collections(); !empty.empty() && had_saved_step_) {
    sentences.push_back(concat("No tensor joined the collection ", quote_some(empty),
                               ": check its name and its include_regex."));
  }
  warn(sentences);
}

// Stock models have modules that they never call, such as the dropout of a fused attention, or an
// embedding that only lends its weight to others. Nobody can act on those.
bool Omissions::is_missed(Layer& layer) {
  const auto was_called = [](const auto& place) { return place.first->last_step >= 0; };
  const bool has_own_state = std::ranges::any_of(layer.state, [&](const auto& state) {
    return std::ranges::none_of(state.second->tied(), was_called);
  });
  const auto is_programs_own = [](const std::string& collection) {
    return collection == "default" ||
           std::ranges::count(built_in_collections, collection, &BuiltInCollection::name) == 0;
  };
  return std::ranges::any_of(std::array{TensorKind::output, TensorKind::input}, [&](auto kind) {
    TensorEntry& entry = catalog_.of_call(layer, 0, kind, "0");
    return catalog_.is_selected(entry) &&
           (has_own_state || layer.has_children || layer.is_root ||
            std::ranges::any_of(catalog_.info(entry)->collections, is_programs_own));
  });
}

std::string Omissions::unseen_modules() {
  if (!advice_ || std::exchange(checked_modules_, true)) return {};
  std::vector<std::string> names;
  std::size_t seen = 0;
  for (Layer& layer : catalog_.layers()) {
    if (layer.last_step >= 0) {
      seen += layer.is_root ? 0 : 1;
    } else if (layer.expects_calls && is_missed(layer)) {
      names.push_back(layer.name);
    }
  }
  // The defaults ask for no module in particular, so a few that do not run are no omission.
  if (names.empty() || (selection_.uses_defaults() && seen > 0)) return {};
  return concat("No call was seen of ", quote_some(names), ". If they do run, ", *advice_, ".");
}

std::string Omissions::missing_gradients() {
  // An unused output beside a used one, such as an LSTM's last state, is no omission.
  const auto had_one = [](const Layer& layer) {
    return std::ranges::any_of(layer.calls, [](const Layer::CallEntries& call) {
      return std::ranges::any_of(call.outputs, [](const auto& output) {
        return output.second->gradient() != nullptr && output.second->gradient()->last_step() >= 0;
      });
    });
  };
  std::vector<std::string> names;
  for (const TensorEntry* entry : std::exchange(expected_, {})) {
    had_gradient_ |= entry->last_step() >= 0;
    if (entry->last_step() < 0 &&
        !(entry->kind() == TensorKind::activation_gradient && had_one(*entry->layer()))) {
      names.push_back(entry->source()->name());
    }
  }
  // With the defaults, the rule no_gradient reports single parameters, once it has seen more steps.
  if (selection_.uses_defaults() && had_gradient_) return {};
  if (names.empty() || std::exchange(warned_of_gradients_, true)) return {};
  return concat("No gradient came for ", quote_some(names),
                ". Check that the loss depends on them, and that backward runs within their step.");
}

void Omissions::warn(const std::vector<std::string>& sentences) {
  if (!advice_) return;
  std::string message;
  for (const auto& sentence : sentences) message += sentence.empty() ? "" : " " + sentence;
  if (!message.empty()) warnings_.once(message, "not all that was selected is recorded." + message);
}

}  // namespace tensortap::detail
