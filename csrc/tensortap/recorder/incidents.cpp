#include "tensortap/recorder/incidents.h"

#include <algorithm>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

/// Each rule has its own limit, so that many spikes leave room for a NaN.
constexpr std::int64_t most_incidents_of_a_rule = 32;

template <typename Item>
std::optional<Item> take_first(std::deque<Item>& items, std::atomic<bool>& has_any) {
  std::optional<Item> first;
  if (!items.empty()) {
    first = std::move(items.front());
    items.pop_front();
  }
  has_any = !items.empty();
  return first;
}

}  // namespace

bool Incidents::add(Incident incident) {
  Finding& finding = incident.record.finding;
  finding.worker = worker_name(*setup_.rank);
  incident.is_stored = ++counts_[finding.rule] <= most_incidents_of_a_rule;
  if (!incident.is_stored) {
    warnings_.once("incidents " + finding.rule,
                   concat("the run has ", most_incidents_of_a_rule, " incidents of the kind ",
                          quote(finding.rule),
                          ", so later ones are not stored and give no warning. "
                          "The first of those is at ",
                          describe(incident.step()), "."));
  }
  if (setup_.has_logger) {
    unlogged_["incidents/" + finding.rule] = static_cast<double>(finding.step);
  }
  return new_.emplace_back(std::move(incident)).is_stored;
}

void Incidents::repeat(Incident incident) {
  incident.record.finding.worker = worker_name(*setup_.rank);
  incident.is_stored = false;
  new_.push_back(std::move(incident));
}

void Incidents::announce(const std::string& advice) {
  Incident incident = std::move(new_.front());
  new_.pop_front();
  Finding& finding = incident.record.finding;
  std::string ending = advice.empty() ? "" : " " + advice;
  if (incident.is_stored && run_.is_writing()) {
    ending += " See: tensortap report " + shell_word(setup_.out_dir.string());
    if (!setup_.is_python) ending += " (a command of the Python package)";
  }
  if (finding.rule == "spike" && incident.is_stored) ending_of_spike_ = ending;
  if (finding.rule != "manual") finding.message += ending;
  if (incident.is_stored) run_.add(incident.record);
  const bool has_callback =
      finding.rule == "spike" ? setup_.has_spike_callback : setup_.has_nonfinite_callback;
  const bool is_told = incident.is_stored || has_callback || action_for(finding) == Action::raise;
  if (finding.rule == "manual" || !is_told) return;
  alarms_.push_back(std::move(finding));
  has_alarm_ = true;
}

void Incidents::revise_spike(FindingRecord record) {
  record.finding.worker = worker_name(*setup_.rank);
  // A device may deliver the later steps along with the spike's own.
  for (Incident& incident : new_) {
    if (incident.record.finding.rule != "spike" || incident.step().global != record.global_step)
      continue;
    incident.record = std::move(record);
    return;
  }
  record.finding.message += ending_of_spike_;
  run_.add(record);
}

Action Incidents::action_for(const Finding& finding) const {
  return (finding.rule == "spike" ? action_on_spike : action_on_nonfinite)(setup_.options);
}

bool Incidents::next_alarm_raises() const {
  return !alarms_.empty() && action_for(alarms_.front()) == Action::raise;
}

std::optional<Finding> Incidents::take_alarm() { return take_first(alarms_, has_alarm_); }

void Incidents::log(std::int64_t step, const Metrics& vitals) {
  std::erase_if(unlogged_, [](const auto& metric) { return metric.first.starts_with("vitals/"); });
  unlogged_.insert(vitals.begin(), vitals.end());
  step_of_vitals_ = step;
}

void Incidents::release_log(std::int64_t step_in_progress) {
  if (unlogged_.empty() || step_in_progress <= last_logged_step_) return;
  const bool has_vitals = unlogged_.rbegin()->first.starts_with("vitals/");
  if (has_vitals && step_of_vitals_ != step_in_progress) {
    unlogged_["vitals/step"] = static_cast<double>(step_of_vitals_);
  }
  log_calls_.push_back({std::exchange(unlogged_, {}), step_in_progress});
  last_logged_step_ = step_in_progress;
  has_log_call_ = true;
}

std::optional<LogCall> Incidents::take_log_call() { return take_first(log_calls_, has_log_call_); }

}  // namespace tensortap::detail
