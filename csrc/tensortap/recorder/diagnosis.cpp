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
using Unseen = Cause::Unseen;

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

// `advice` says how to let the watch see the calls of modules.
std::string explain_unseen(const Cause& cause, const std::string& advice) {
  const std::string counts = count_nonfinite_in(*cause.evidence);
  const std::string remedy = advice.empty() ? "" : " To let it see modules, " + advice + ".";
  switch (cause.unseen) {
    case Unseen::model_call:
      return concat("in the loss or in the code before it: ", counts,
                    ". The watch did not see a call of the model itself.", remedy);
    case Unseen::earlier_code:
      if (cause.phase == Phase::input) {
        return concat("in the input of ", place_of(cause), ": ", counts,
                      ". The watch did not see where it came from. Check that code, and its data.");
      }
      return concat("in code that the watch did not see: ", counts,
                    ", and no earlier output that it saw was non-finite.", remedy);
    case Unseen::later_calls:
      return concat("in or before a late call of the step: ", counts,
                    ". The watch followed only the first ", max_events,
                    " calls and tensors, so it does not know the layer.");
    case Unseen::second_backward:
      return concat("in a second backward pass: ", counts,
                    ". An earlier pass ran with create_graph, and the watch does not see how its "
                    "gradients are differentiated. Check that term of the loss first: a gradient "
                    "penalty that takes the square root of 0 gives NaN.");
    case Unseen::nothing:
      break;
  }
  return {};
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
                    count_nonfinite_in(evidence), ". Check the ",
                    evidence.kind() == TensorKind::buffer ? "code that sets it" : "last update",
                    ", or the loaded weights.");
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
                    "; the gradients before it were finite.",
                    evidence.kind() == TensorKind::gradient
                        ? " A term of the loss that uses this parameter directly, such as a "
                          "penalty on its norm, would look the same."
                        : "");
    case Phase::unknown:
      break;
  }
  return {};
}

std::string advice_for_exact_place(const Setup& setup) {
  // Only a CUDA graph has the light watch although the options ask for the full one.
  if (!setup.options.watch.is_light(/*on_accelerator=*/true)) {
    return "Run the step without its CUDA graph";
  }
  return setup.is_python ? "Record with watch=\"full\"" : "Record with .watch = \"full\"";
}

std::string explain_roughly(const Cause& cause, const Setup& setup) {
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
  const std::string_view masked =
      evidence.is_gradient()
          ? " It did not read the layers' outputs, so the cause may also be a NaN "
            "of the forward pass that the loss left out."
          : "";
  return concat(where, ": ", count_nonfinite_in(evidence),
                ". The light watch knows the place no more exactly", last, ".", masked, " ",
                advice_for_exact_place(setup), " to learn the layer.");
}

std::string explain_light(const Cause& cause, const Setup& setup) {
  const std::string unread = cause.parameters_are_unread ? " It did not read the parameters." : "";
  if (!cause.is_exact) return explain_roughly(cause, setup) + unread;
  return explain(cause) + " The light watch knows this place exactly." + unread;
}

std::string describe_skips(const Cause& cause) {
  if (cause.skipped_updates == 0) return {};
  return concat(" This is no overflow: the GradScaler has met such a gradient in ",
                cause.skipped_updates, " steps in a row, and has skipped their updates.");
}

// The weights may be sound, since a scaler skips the update. Nothing ever repairs a buffer.
std::string describe_buffers(const Trace& trace, const Cause& cause) {
  std::vector<std::string> names;
  for (const Event& event : trace.events) {
    if (is_spoiled_buffer(event) && event.entry != cause.evidence->entry) {
      names.push_back(event.entry->name());
    }
  }
  if (names.empty()) return {};
  return concat(
      " These buffers are now non-finite too, which spoils each forward pass that uses "
      "them: ",
      quote_some(names), ".");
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
                 const Setup& setup, const std::string& worker) {
  constexpr std::array<const char*, 6> phases{"input", "parameter", "forward",
                                              "loss",  "backward",  ""};
  const Step& step = traces[trace].step;
  const std::string where =
      cause.unseen != Unseen::nothing
          ? explain_unseen(cause, setup.advice_for_unseen_modules.value_or(""))
      : traces[trace].is_light ? explain_light(cause, setup)
                               : explain(cause);
  return {.rule = "nonfinite",
          .step = step.number,
          .mode = step.mode,
          .phase = phases[static_cast<std::size_t>(cause.phase)],
          .layer = cause.layer != nullptr ? cause.layer->name : "",
          .call = cause.call,
          .tensor = cause.evidence->entry->name(),
          .message = concat("first non-finite value at ", describe(step),
                            worker.empty() ? "" : " on " + worker, ", ", where,
                            describe_skips(cause), history(traces, trace, *cause.evidence),
                            describe_buffers(traces[trace], cause))};
}

}  // namespace tensortap::detail
