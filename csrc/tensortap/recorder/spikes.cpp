#include "tensortap/recorder/spikes.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

constexpr std::size_t most_loss_curves = 32;
/// A learning rate has jumped if it grows by this factor in one step. Its effect lasts a while.
constexpr double jump_of_learning_rate = 1.5;
constexpr std::int64_t steps_after_jump = 32;
/// In these first steps, a warm-up that starts near zero grows by such factors too.
constexpr std::int64_t steps_of_warm_up = 4;
/// If the data has changed for good, skipping all its updates would end the training.
constexpr std::int64_t most_prevented_updates = 32;
constexpr std::uint64_t last_precedence = std::uint64_t{1} << 40;

std::string compare(std::string_view name, const Curve::Verdict& verdict) {
  return concat(name, " rose from about ", roughly(verdict.usual), " to ", roughly(verdict.value));
}

void add_numbers(const std::string& name, const std::optional<Curve::Verdict>& verdict,
                 Incident& incident) {
  if (!verdict) return;
  incident.numbers[name] = verdict->value;
  incident.numbers["usual_" + name] = verdict->usual;
  if (verdict->is_spike) incident.numbers["limit_of_" + name] = verdict->limit;
}

}  // namespace

bool Spikes::is_in_spike() const {
  // A loss that is no longer saved would stay in its spike for ever, so this counts only the
  // others.
  return gradient_norm_.is_in_spike() ||
         std::ranges::any_of(losses_ | std::views::values, [&](const Loss& loss) {
           const bool is_in_spike =
               loss.curve.is_in_spike() || (loss.micro_batches > 1 && loss.of_worst.is_in_spike());
           return is_in_spike && steps_ - loss.last_step <= steps_after_jump;
         });
}

Spikes::Verdicts Spikes::judge(const Trace& trace, const Vitals& vitals, bool learns) {
  const bool has_risen = step_of_rise_ && steps_ - *step_of_rise_ <= steps_after_jump;
  Verdicts verdicts;
  const auto ask = [&](Curve& curve, std::optional<double> value, std::int64_t batch_size,
                       bool loss_is_as_usual = false) {
    std::optional<Curve::Verdict> verdict;
    if (!value || !std::isfinite(*value)) return verdict;
    const Curve::Point point{*value, batch_size, has_risen, loss_is_as_usual};
    verdict = learns ? curve.add(point) : curve.judge(point);
    verdicts.is_high |= verdict->is_high;
    if (verdict->is_spike) {
      verdicts.height = std::max(
          verdicts.height, (verdict->value - verdict->usual) / (verdict->limit - verdict->usual));
    }
    return verdict;
  };
  const auto add_loss = [&](const auto& verdict, const StepLoss& of, bool is_of_worst) {
    if (!verdict || verdicts.has_loss_spike() || (verdicts.loss && !verdict->is_spike)) return;
    verdicts.loss = verdict;
    verdicts.of_loss = &of;
    verdicts.is_of_worst_micro_batch = is_of_worst;
  };

  for (const StepLoss& one : vitals.losses) {
    if (losses_.size() == most_loss_curves && !losses_.contains(one.entry)) continue;
    Loss& loss = losses_[one.entry];
    if (!learns && one.values.size() < loss.micro_batches) continue;  // Some are yet to come.
    if (learns) std::tie(loss.micro_batches, loss.last_step) = std::pair(one.values.size(), steps_);
    const auto of_whole = ask(loss.curve, one.whole(), trace.batch_size);
    // The tensor that `backward` is given grows when a short step has fewer micro-batches.
    const bool has_worst =
        one.values.size() > 1 && one.entry != nullptr && std::isfinite(one.whole());
    const auto of_worst = has_worst
                              ? ask(loss.of_worst, std::ranges::max(one.values), trace.batch_size)
                              : std::nullopt;
    if (one.entry != nullptr && one.entry->key() == "output_loss") {
      std::tie(verdicts.own_loss, verdicts.own_worst_loss) = std::tie(of_whole, of_worst);
    }
    add_loss(of_whole, one, false);
    add_loss(of_worst, one, true);
  }

  // If parameters are unfrozen, the norm is that of other tensors from then on.
  if (vitals.gradient_count > most_gradients_) {
    if (!learns) return verdicts;
    most_gradients_ = vitals.gradient_count;
    gradient_norm_ = Curve(Curve::Kind::gradient_norm);
  }
  // Ranks that skip updates must judge alike, and their batch sizes and losses may differ.
  const bool must_agree = *setup_.world_size > 1 && action_on_spike(setup_.options) == Action::skip;
  const bool loss_is_as_usual = verdicts.loss && !verdicts.is_high && !must_agree;
  verdicts.gradient_norm = ask(gradient_norm_, vitals.gradient_norm,
                               must_agree ? 0 : trace.batch_size, loss_is_as_usual);
  return verdicts;
}

void Spikes::note_learning_rates(const Trace& trace) {
  learning_rates_.resize(std::max(learning_rates_.size(), trace.learning_rates.size()), -1);
  for (std::size_t i = 0; i < trace.learning_rates.size(); ++i) {
    const double now = trace.learning_rates[i].second;
    if (std::isnan(now)) continue;
    const double before = std::exchange(learning_rates_[i], now);
    if (before >= 0 && now > jump_of_learning_rate * before && steps_ > steps_of_warm_up) {
      step_of_rise_ = steps_;
    }
  }
}

// Returns whether the action "skip" or "raise" applies to this step.
bool Spikes::prevents_update(const Step& step, const Verdicts& verdicts) {
  const Action action = action_on_spike(setup_.options);
  // Only the gradient norm is the same on all ranks.
  const bool counts_loss =
      verdicts.has_loss_spike() && (*setup_.world_size == 1 || action == Action::raise);
  if (action == Action::tell || !(counts_loss || verdicts.has_norm_spike())) return false;
  const std::int64_t earlier =
      std::max(counts_loss ? verdicts.loss->earlier_values : 0,
               verdicts.has_norm_spike() ? verdicts.gradient_norm->earlier_values : 0);
  if (earlier < most_prevented_updates) return true;
  warnings_.once("lasting spike",
                 concat("a spike has lasted or recurred for ", most_prevented_updates, " steps by ",
                        detail::describe(step), ", so its updates are no longer ",
                        action == Action::skip ? "skipped." : "stopped."));
  return false;
}

Spikes::Outcome Spikes::judge_open_step(const std::deque<Trace>& traces, std::size_t index,
                                        const Vitals& vitals) {
  const Trace& trace = traces[index];
  const Verdicts verdicts = judge(trace, vitals, /*learns=*/false);
  const bool prevents = prevents_update(trace.step, verdicts);
  const bool raises = action_on_spike(setup_.options) == Action::raise;
  Outcome outcome{.skips_update = prevents && !raises};
  if (trace.has_harm || step_of_incident_ == trace.step.global) return outcome;
  if (verdicts.is_new() && !is_in_spike()) {
    finish();
    update_ = prevents ? Update::skipped : Update::shared_norm_is_usual;
    outcome.stores_incident = begin_incident(traces, index, verdicts);
  } else if (prevents && raises &&
             std::exchange(step_of_repeat_, trace.step.global) != trace.step.global) {
    // A loop that catches the error and goes on must not be given the next bad update.
    incidents_.repeat(incident_of(describe(traces, index, verdicts), trace, verdicts));
  }
  return outcome;
}

Spikes::Outcome Spikes::add_step(const std::deque<Trace>& traces, std::size_t index,
                                 const Vitals& vitals) {
  const Trace& trace = traces[index];
  const bool was_in_spike = is_in_spike();
  const Verdicts verdicts = judge(trace, vitals, /*learns=*/true);
  const bool skips = action_on_spike(setup_.options) == Action::skip;
  Outcome outcome{
      .is_in_spike = is_in_spike(),
      .skips_update = skips && !trace.has_had_update && prevents_update(trace.step, verdicts)};
  if (step_of_incident_ == trace.step.global) {
    // The loss may have been saved after the update.
    if (latest_ && verdicts.is_new()) latest_ = describe(traces, index, verdicts);
  } else if (verdicts.is_new() && !was_in_spike && !trace.has_harm) {
    finish();
    update_ = outcome.skips_update     ? Update::skipped
              : *setup_.world_size > 1 ? Update::shared_norm_is_usual
                                       : Update::came_first;
    outcome.stores_incident = begin_incident(traces, index, verdicts);
  } else if (latest_ && (verdicts.loss || verdicts.gradient_norm || trace.has_harm)) {
    follow(trace, verdicts);
  }
  // Without a registered optimizer, the hook does not see the updates.
  const bool may_have_updated = action_on_spike(setup_.options) == Action::tell ||
                                (trace.has_had_update && !trace.has_skipped_update);
  if (latest_ && may_have_updated) latest_->course.has_had_update = true;
  note_learning_rates(trace);
  ++steps_;
  return outcome;
}

Incident Spikes::incident_of(const Latest& spike, const Trace& trace,
                             const Verdicts& verdicts) const {
  Incident incident{spike.record, spike.record.precedence == last_precedence};
  add_numbers("grad_norm", verdicts.gradient_norm, incident);
  add_numbers("loss", verdicts.own_loss, incident);
  add_numbers("worst_loss", verdicts.own_worst_loss, incident);
  if (const auto scale = trace.scale_of({.scaled = true})) incident.numbers["loss_scale"] = *scale;
  return incident;
}

bool Spikes::begin_incident(const std::deque<Trace>& traces, std::size_t index,
                            const Verdicts& verdicts) {
  step_of_incident_ = traces[index].step.global;
  latest_ = describe(traces, index, verdicts);
  Incident incident = incident_of(*latest_, traces[index], verdicts);
  incident.record.finding.message = message_of(*latest_);
  if (!incidents_.add(std::move(incident))) latest_.reset();
  return latest_.has_value();
}

Spikes::Latest Spikes::describe(const std::deque<Trace>& traces, std::size_t index,
                                const Verdicts& verdicts) const {
  const Trace& trace = traces[index];
  const StepLoss* loss = verdicts.has_loss_spike() ? verdicts.of_loss : nullptr;
  const SpikeCause cause = find_spike_cause(traces, index, magnitudes_, loss);
  const TensorEntry* of_loss = loss != nullptr ? loss->entry : nullptr;

  std::string what;
  double own_change = cause.own_change;
  if (loss != nullptr) {
    const bool is_plain =
        of_loss == nullptr || of_loss->name() == "loss" || of_loss->layer() != nullptr;
    what = compare(concat(is_plain ? "the loss" : printable(of_loss->name()),
                          verdicts.is_of_worst_micro_batch ? " of the worst micro-batch" : ""),
                   *verdicts.loss);
    own_change += std::log((verdicts.loss->value - verdicts.loss->usual) /
                           (verdicts.loss->limit - verdicts.loss->usual)) +
                  1;
  }
  if (verdicts.has_norm_spike()) {
    what += (what.empty() ? "" : ", and ") + compare("the gradient norm", *verdicts.gradient_norm);
  }
  const bool has_peers = *setup_.world_size > 1;
  const bool is_received = has_peers && own_change == 0;
  const TensorEntry* tensor = cause.tensor != nullptr ? cause.tensor : of_loss;
  const Layer* layer = tensor != nullptr ? tensor->layer() : nullptr;
  Finding finding{
      .rule = "spike",
      .step = trace.step.number,
      .mode = trace.step.mode,
      .phase = cause.phase,
      .layer = layer != nullptr ? layer->name : "",
      .call = cause.tensor != nullptr && cause.tensor->call() && cause.phase != "loss"
                  ? cause.tensor->call()
                  : cause.micro_batch,
      .tensor = tensor != nullptr ? tensor->name() : "",
      .message = concat("spike at ", detail::describe(trace.step),
                        has_peers ? " on " + worker_name(*setup_.rank) : "",
                        cause.micro_batch ? concat(", in micro-batch ", *cause.micro_batch) : "",
                        ": ", what, ".", cause.explanation.empty() ? "" : " " + cause.explanation,
                        is_received ? " It may have come from another rank." : "")};
  // Of the ranks that share a spike, the one whose own tensors have changed most has made it.
  const auto lead = static_cast<std::uint64_t>(std::ceil(std::min(own_change, 1e6) * 1e3));
  const std::uint64_t precedence = is_received ? last_precedence : last_precedence - 1 - lead;
  const bool has_risen = step_of_rise_ && steps_ - *step_of_rise_ <= steps_after_jump;
  return {{std::move(finding), trace.step.global, wall_time(), precedence},
          cause,
          {has_risen},
          verdicts.height};
}

void Spikes::follow(const Trace& trace, const Verdicts& verdicts) {
  SpikeCourse& course = latest_->course;
  course.is_still_high = verdicts.is_high || trace.has_harm;
  course.high_steps += course.is_still_high ? 1 : 0;
  if (course.later_steps == 0) course.is_next_step_high = course.is_still_high;
  // The weights that this step has used are the ones that count.
  if (course.is_still_high) course.may_be_from_update = course.has_had_update;
  course.has_grown = trace.has_harm || verdicts.height > 2 * latest_->height;
  course.latest_change = find_forward_change(trace, magnitudes_);
  if (++course.later_steps == following_steps) finish();
}

void Spikes::finish() {
  if (!latest_) return;
  latest_->record.finding.message = message_of(*latest_);
  incidents_.revise_spike(std::exchange(latest_, std::nullopt)->record);
}

std::string Spikes::message_of(const Latest& latest) const {
  std::string message =
      latest.record.finding.message + " " + describe_course(latest.cause, latest.course);
  if (action_on_spike(setup_.options) != Action::skip) return message;
  switch (update_) {
    case Update::skipped:
      return message + " Its update was skipped.";
    case Update::shared_norm_is_usual:
      return message +
             " Its update was not skipped, since the ranks decide by the gradient norm, which they "
             "share.";
    case Update::came_first:
      break;
  }
  return message +
         " Its update was not skipped, since that came first. Save the loss before the optimizer "
         "steps.";
}

}  // namespace tensortap::detail
