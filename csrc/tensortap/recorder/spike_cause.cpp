#include "tensortap/recorder/spike_cause.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <unordered_map>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

using Change = UsualMagnitudes::Change;

constexpr std::int32_t fewest_steps = 6;
constexpr std::int32_t most_steps = 32;
constexpr double least_deviations = 6;
constexpr double least_change = 0.4;  // Of the logarithm, so a factor of 1.5.
/// This stands for the factor 0, which has no logarithm.
constexpr double factor_of_zeros = 1e-6;
/// A change that is smaller than this share of the largest one is taken for chance.
constexpr double least_share = 0.25;

bool is_model_input(const Trace& trace, const Event& event) {
  return event.kind() == TensorKind::input && event.call >= 0 &&
         trace.calls[event.call].parent < 0 && !event.needs_gradient && !event.is_computed;
}

bool is_of_forward(const Event& event) {
  const bool is_of_call = event.kind() == TensorKind::input || event.kind() == TensorKind::output;
  return is_of_call && !event.entry->is_loss();
}

// Whether it is the gradient that the loss has given to an output of the model.
bool is_of_models_output(const Trace& trace, const Event& gradient) {
  return gradient.entry->layer()->is_root ||
         std::ranges::any_of(trace.events, [&](const Event& event) {
           return event.kind() == TensorKind::output && event.entry->layer()->is_root &&
                  event.origin >= 0 && event.origin == gradient.origin;
         });
}

// Returns the changes of the chosen tensors, in execution order.
template <typename Choose>
std::vector<Change> changes_in(const Trace& trace, const UsualMagnitudes& usual, Choose choose) {
  std::vector<Change> changes;
  double largest = 0;
  for (const Event& event : trace.events) {
    if (const auto change = choose(event) ? usual.change_of(trace, event) : std::nullopt) {
      changes.push_back(*change);
      largest = std::max(largest, change->size());
    }
  }
  std::erase_if(changes, [&](const Change& one) {
    // The layers may amplify a bad input many times.
    const bool is_bad_input = is_model_input(trace, *one.event) && one.size() > std::numbers::ln2;
    return one.size() < least_share * largest && !is_bad_input;
  });
  return changes;
}

// Counts the steps in a row before `index` in which the tensor had changed in the same direction.
std::int64_t steps_changed_before(const std::deque<Trace>& traces, std::size_t index,
                                  const UsualMagnitudes& usual, const Change& now) {
  std::int64_t steps = 0;
  while (index-- > 0) {
    const Trace& trace = traces[index];
    if (!trains(trace.step.mode)) continue;
    const auto event = std::ranges::find(trace.events, now.event->entry, &Event::entry);
    const auto change = event != trace.events.end() ? usual.change_of(trace, *event) : std::nullopt;
    if (!change || (change->factor > 1) != (now.factor > 1) ||
        change->size() < least_share * now.size()) {
      break;
    }
    ++steps;
  }
  return steps;
}

// Returns which call of its model an input, an output or the gradient of one belongs to.
std::optional<std::int64_t> micro_batch_of(const Trace& trace, const Event& event) {
  const bool is_gradient = event.is_gradient();
  std::int32_t call =
      is_gradient && event.origin >= 0 ? trace.events[event.origin].call : event.call;
  if (call < 0) {
    const TensorEntry* output = event.entry->source();
    return output != nullptr && output->layer()->is_root ? output->call() : std::nullopt;
  }
  while (trace.calls[call].parent >= 0) call = trace.calls[call].parent;
  return trace.calls[call].index;
}

// The gradients are read after each backward pass, so their growth shows what each pass has added.
std::vector<double> growth_in_each_pass(const Trace& trace) {
  const bool are_reduced = std::ranges::any_of(trace.events, &Event::reduced);
  std::unordered_map<const TensorEntry*, std::size_t> passes;
  std::vector<double> squares;
  for (const Event& event : trace.events) {
    if (event.kind() != TensorKind::gradient || event.reduced != are_reduced) continue;
    const std::size_t pass = passes[event.entry]++;
    if (pass == squares.size()) squares.push_back(0);
    squares[pass] += std::pow(event.summary.l2 / trace.scale_of(event).value_or(1), 2);
  }
  std::vector<double> growth(squares.size());
  for (std::size_t i = 0; i < squares.size(); ++i) {
    growth[i] = std::sqrt(squares[i]) - (i > 0 ? std::sqrt(squares[i - 1]) : 0);
  }
  return growth;
}

// A GAN also has several losses and backward passes, but its models are called unequally often.
std::int64_t count_micro_batches(const Trace& trace) {
  std::unordered_map<const Layer*, std::int64_t> counts;
  for (const TracedCall& call : trace.calls) {
    if (call.parent < 0 && !call.layer->is_loss) ++counts[call.layer];
  }
  if (counts.empty()) return 1;
  return std::ranges::min_element(counts, {}, [](const auto& one) { return one.second; })->second;
}

std::optional<std::int64_t> worst_of(const std::vector<double>& values, std::int64_t count) {
  if (std::ssize(values) != count) return std::nullopt;
  return std::ranges::max_element(values) - values.begin();
}

std::string describe_size(const Change& change) {
  if (change.factor == factor_of_zeros)
    return printable(change.event->entry->name()) + " is all zeros";
  return concat(printable(change.event->entry->name()), " is ", roughly(change.factor),
                " times its usual size");
}

void blame_forward(const std::deque<Trace>& traces, std::size_t index, const UsualMagnitudes& usual,
                   const std::vector<Change>& changes, SpikeCause& cause, Change& first) {
  const Trace& trace = traces[index];
  const auto is_input = [&](const Change& one) { return is_model_input(trace, *one.event); };
  if (const auto input = std::ranges::find_if(changes, is_input); input != changes.end()) {
    first = *input;
    cause.phase = "input";
    cause.explanation =
        concat("It began in the input of ", printable(first.event->entry->layer()->name), ": ",
               describe_size(first), ". Check the data.");
    return;
  }
  cause.steps_earlier = -1;
  for (const Change& change : changes) {
    const std::int64_t steps = steps_changed_before(traces, index, usual, change);
    if (steps > cause.steps_earlier) std::tie(first, cause.steps_earlier) = std::tie(change, steps);
  }
  const Layer& layer = *first.event->entry->layer();
  cause.phase = "forward";
  // Token ids are not read, but bad ones change the layers' outputs only a little.
  const auto is_read_input = [&](const Event& event) {
    return is_model_input(trace, event) && event.entry->layer()->is_root &&
           !event.entry->layer()->is_loss;
  };
  cause.is_of_weights =
      std::ranges::any_of(changes, [](const Change& one) { return one.factor > 3; }) ||
      (first.factor > 1 && std::ranges::any_of(trace.events, is_read_input));
  cause.explanation =
      concat(first.event->kind() == TensorKind::input ? "It began just before " : "It began in ",
             printable(layer.name),
             cause.steps_earlier > 0 ? concat(", ", cause.steps_earlier, " steps earlier") : "",
             ": ", describe_size(first), ".");
}

}  // namespace

double Change::size() const { return std::abs(std::log(factor)); }

void UsualMagnitudes::learn(const Trace& trace) {
  for (const Event& event : trace.events) {
    const double magnitude = event.is_superseded ? 0 : trace.magnitude_of(event);
    if (event.is_superseded || !event.was_read() || !std::isfinite(magnitude) || !event.is_finite())
      continue;
    const std::size_t number = event.entry->number();
    if (number >= by_entry_.size()) by_entry_.resize(2 * number);
    Usual& usual = by_entry_[number];
    usual.was_zero |= magnitude <= 0;
    if (magnitude <= 0) continue;
    usual.count = std::min(usual.count + 1, most_steps);
    const float weight = 1 / static_cast<float>(usual.count);
    const float deviation = static_cast<float>(std::log(magnitude)) - usual.mean;
    // The mean follows quickly, so that a tensor which grows steadily does not count as noisy.
    usual.mean += std::max(weight, 0.25F) * deviation;
    // An outlier, such as the small last batch of an epoch, must not hide later changes.
    const float most = usual.count > fewest_steps ? 9 * usual.variance + 1e-4F : INFINITY;
    if (usual.count > 1)
      usual.variance += weight * (std::min(deviation * deviation, most) - usual.variance);
  }
}

std::optional<Change> UsualMagnitudes::change_of(const Trace& trace, const Event& event) const {
  const std::size_t number = event.entry->number();
  const double magnitude = event.is_superseded ? 0 : trace.magnitude_of(event);
  if (number >= by_entry_.size() || by_entry_[number].count < fewest_steps) return std::nullopt;
  const Usual& usual = by_entry_[number];
  if (magnitude <= 0) {
    const bool is_zeros = event.summary.finite > 0 && event.summary.zeros == event.summary.finite;
    return is_zeros && !usual.was_zero && !event.is_gradient()
               ? std::optional(Change{&event, factor_of_zeros})
               : std::nullopt;
  }
  const Change change{&event, magnitude / std::exp(double{usual.mean})};
  const double limit = std::max(least_change, least_deviations * std::sqrt(usual.variance));
  return change.size() > limit ? std::optional(change) : std::nullopt;
}

ForwardChange find_forward_change(const Trace& trace, const UsualMagnitudes& usual) {
  const auto changes = changes_in(trace, usual, is_of_forward);
  const auto is_input = [&](const Change& one) { return is_model_input(trace, *one.event); };
  if (std::ranges::any_of(changes, is_input)) return ForwardChange::input;
  if (trace.is_light) return ForwardChange::unknown;
  return changes.empty() ? ForwardChange::none : ForwardChange::layer;
}

SpikeCause find_spike_cause(const std::deque<Trace>& traces, std::size_t index,
                            const UsualMagnitudes& usual, const StepLoss* loss) {
  const Trace& trace = traces[index];
  const auto of_kind = [&](TensorKind kind) {
    auto changes = changes_in(trace, usual, [&](const Event& one) { return one.kind() == kind; });
    std::erase_if(changes, [](const Change& change) { return change.factor < 1; });
    return changes;
  };
  const auto forward = changes_in(trace, usual, is_of_forward);
  const auto backward = of_kind(TensorKind::activation_gradient);
  const auto gradients = of_kind(TensorKind::gradient);
  // A saved step gives the light watch more tensors, but it has no history of them.
  const bool knows_forward =
      !trace.is_light || (!forward.empty() && is_model_input(trace, *forward.front().event));

  SpikeCause cause;
  Change first;
  if (knows_forward && !forward.empty()) {
    blame_forward(traces, index, usual, forward, cause, first);
  } else if (knows_forward && !backward.empty() && loss == nullptr &&
             !is_of_models_output(trace, *backward.front().event)) {
    first = backward.front();
    cause.phase = "backward";
    cause.explanation = concat("The forward pass was as usual. It began in the backward pass: ",
                               describe_size(first), ".");
  } else if (knows_forward && (loss != nullptr || !backward.empty())) {
    if (!backward.empty()) first = backward.front();
    cause.phase = "loss";
    cause.explanation =
        "It seems to have begun in the loss, since no layer's output changed markedly. Check the "
        "batch and its labels.";
  } else if (!gradients.empty()) {
    first = *std::ranges::max_element(gradients, {}, &Change::factor);
    cause.explanation = concat("The gradient of ", printable(first.event->entry->layer()->name),
                               " changed most: ", describe_size(first), ".");
  }
  if (!knows_forward) {
    cause.explanation += concat(cause.explanation.empty() ? "" : " ",
                                "The light watch does not read the layers' outputs, so it cannot "
                                "tell where the spike began.");
  }
  for (const auto* own : {&forward, &backward}) {
    for (const Change& change : *own) cause.own_change = std::max(cause.own_change, change.size());
  }
  if (first.event != nullptr) cause.tensor = first.event->entry;

  if (const std::int64_t count = count_micro_batches(trace); count > 1) {
    if (first.event != nullptr) cause.micro_batch = micro_batch_of(trace, *first.event);
    if (loss != nullptr && (!cause.micro_batch || cause.phase == "loss")) {
      if (const auto worst = worst_of(loss->values, count)) cause.micro_batch = worst;
    }
    if (!cause.micro_batch) cause.micro_batch = worst_of(growth_in_each_pass(trace), count);
  }
  return cause;
}

std::string describe_course(const SpikeCause& cause, const SpikeCourse& course) {
  const bool is_of_input = cause.phase == "input";
  std::string of_model = is_of_input                      ? ""
                         : course.learning_rate_has_risen ? "the learning rate has just risen"
                         : cause.steps_earlier > 0        ? "it built up over several steps"
                                                          : "";
  if (course.later_steps == 0) {
    if (!of_model.empty()) return concat("So far it looks like a diverging model: ", of_model, ".");
    if (cause.phase == "forward")
      return "The next steps will show whether the batch or the model is at fault.";
    return "So far it looks like one bad batch: the steps before it were as usual.";
  }
  const std::string later = concat(course.high_steps, " of the next ", course.later_steps,
                                   " steps ", course.high_steps == 1 ? "was" : "were", " high too");
  const bool is_of_model = !of_model.empty() || (cause.is_of_weights && course.is_next_step_high);
  if (!is_of_input && !is_of_model && course.has_grown && course.may_be_from_update &&
      course.latest_change != ForwardChange::none) {
    of_model = "it is growing";
  }
  if (is_of_model || !of_model.empty()) {
    return concat("It looks like a diverging model",
                  course.is_still_high ? ": " : " that has recovered for now: ", later,
                  of_model.empty() ? "" : ", and " + of_model, ". Try a smaller learning rate.");
  }
  if (course.high_steps == 0)
    return "It looks like one bad batch: the next steps were as usual again.";
  const bool data_is_still_bad =
      course.latest_change == ForwardChange::input ||
      (course.latest_change == ForwardChange::none && course.is_still_high &&
       course.high_steps == course.later_steps && cause.phase == "loss");
  if (data_is_still_bad || !course.may_be_from_update || !course.is_next_step_high) {
    return concat("It looks like a run of bad batches, or a lasting change of the data: ", later,
                  ".");
  }
  if (is_of_input || !course.is_still_high) {
    return concat("It looks like one bad batch that has upset the model, or else a few: ", later,
                  ".");
  }
  return concat("It is lasting: ", later,
                ". The watch cannot tell whether the batches are bad or the model is diverging.");
}

}  // namespace tensortap::detail
