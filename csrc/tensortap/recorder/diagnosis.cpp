#include "tensortap/recorder/cause.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <iomanip>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

using Phase = Cause::Phase;

// Returns a clause such as "96 of 3072 outputs are Inf".
std::string count_nonfinite(const Event& event, std::string_view things) {
  const Summary& summary = event.summary;
  const std::int64_t bad = summary.nans + summary.infs;
  const std::string_view what = summary.infs == 0   ? "NaN"
                                : summary.nans == 0 ? "Inf"
                                                    : "NaN or Inf";
  if (!event.has_counts()) return concat(printable(event.entry->name()), " holds ", what);
  if (bad == 1 && summary.finite == 0) return concat(printable(event.entry->name()), " is ", what);
  return concat(bad, " of ", bad + summary.finite, " ", things, bad == 1 ? " is " : " are ", what);
}

std::string count_nonfinite_in(const Event& event) {
  return count_nonfinite(event, "values of " + printable(event.entry->name()));
}

std::string place_of(const Cause& cause) {
  const std::string layer = cause.layer != nullptr ? printable(cause.layer->name) : "";
  return cause.call ? concat(layer, " (call ", *cause.call, ")") : layer;
}

std::string explain(const Cause& cause) {
  const Event& evidence = *cause.evidence;
  const std::string place = place_of(cause);
  switch (cause.phase) {
    case Phase::input:
      return concat("in the input of ", place, ": ", count_nonfinite_in(evidence),
                    ". Check the data.");
    case Phase::parameter:
      return concat("in a ", name_of(evidence.kind()), " of ", place, ": ",
                    count_nonfinite_in(evidence),
                    ". Check the last update, or the loaded weights.");
    case Phase::forward: {
      const bool is_output = evidence.kind() == TensorKind::output;
      return concat("in the forward pass of ", place, ": ",
                    is_output ? count_nonfinite(evidence, "outputs") : count_nonfinite_in(evidence),
                    "; its inputs were finite.");
    }
    case Phase::loss:
      return concat("in the loss", place.empty() ? "" : " " + place, ": ",
                    count_nonfinite_in(evidence), "; the model's outputs were finite.");
    case Phase::backward:
      return concat("in the backward pass of ", place, ": ", count_nonfinite_in(evidence),
                    "; the gradients before it were finite.");
    case Phase::unknown:
      break;
  }
  return {};
}

std::string explain_roughly(const Cause& cause) {
  const Event& evidence = *cause.evidence;
  const std::string place = place_of(cause);
  std::string where;
  if (cause.phase == Phase::forward || cause.phase == Phase::backward) {
    where = concat("in the ", cause.phase == Phase::forward ? "forward" : "backward", " pass",
                   place.empty() ? "" : " of " + place + " or of a layer within it");
  } else if (evidence.is_gradient()) {
    where = "in the backward pass or before it";
  } else if (evidence.entry->is_loss()) {
    where = "in the loss or before it";
  } else {
    where = "in the forward pass or before it";
  }
  const std::string last = cause.last_finite == nullptr
                               ? ""
                               : concat(": the last finite tensor that it read was ",
                                        printable(cause.last_finite->entry->name()));
  return concat(where, ": ", count_nonfinite_in(evidence),
                ". The light watch knows the place no more exactly", last,
                ". Record with watch=\"full\" to learn the layer.");
}

std::string explain_light(const Cause& cause) {
  const std::string unread = cause.parameters_are_unread ? " It did not read the parameters." : "";
  if (!cause.is_exact) return explain_roughly(cause) + unread;
  return explain(cause) + " The light watch knows this place exactly." + unread;
}

// Shows whether the tensor grew towards the fault, or broke at once.
std::string history(const std::deque<Trace>& traces, std::size_t last, const Event& evidence) {
  constexpr std::size_t shown = 4;
  std::string numbers;
  std::size_t count = 0;
  for (std::size_t t = last; t-- > 0 && count < shown;) {
    const auto earlier = std::ranges::find(traces[t].events, evidence.entry, &Event::entry);
    if (earlier == traces[t].events.end() || earlier->summary.finite == 0) continue;
    const double largest = std::max(std::abs(earlier->summary.min), std::abs(earlier->summary.max));
    numbers = concat(std::setprecision(3), largest, count++ > 0 ? ", " : "", numbers);
  }
  if (count == 0) return {};
  const std::string_view what = evidence.is_gradient()                  ? "gradient"
                                : evidence.kind() == TensorKind::output ? "output"
                                                                        : "value";
  return concat(" Largest ", what, " over the last steps: ", numbers, ".");
}

}  // namespace

Finding diagnose(const std::deque<Trace>& traces, std::size_t trace, const Cause& cause,
                 const std::string& worker) {
  constexpr std::array<const char*, 6> phases{"input", "parameter", "forward",
                                              "loss",  "backward",  ""};
  constexpr std::array<const char*, 4> modes{"train", "eval", "predict", "global"};
  const Step& step = traces[trace].step;
  return {.rule = "nonfinite",
          .step = step.number,
          .mode = step.mode,
          .phase = phases[static_cast<std::size_t>(cause.phase)],
          .layer = cause.layer != nullptr ? cause.layer->name : "",
          .call = cause.call,
          .tensor = cause.evidence->entry->name(),
          .message = concat("first non-finite value at ", modes[index_of(step.mode)], " step ",
                            step.number, worker.empty() ? "" : " on " + worker, ", ",
                            traces[trace].is_light ? explain_light(cause) : explain(cause),
                            history(traces, trace, *cause.evidence))};
}

}  // namespace tensortap::detail
