#include "tensortap/recorder/vitals.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <ranges>

namespace tensortap::detail {
namespace {

constexpr std::size_t most_losses = 16;

// The outputs of a layer's calls are one loss, with a value for each micro-batch.
bool is_same_loss(const TensorEntry& a, const TensorEntry& b) {
  return &a == &b || (a.layer() != nullptr && a.layer() == b.layer() && a.key() == b.key());
}

bool is_optimized(const StepLoss& loss) {
  return loss.entry->name() == "loss" || loss.entry->key() == "output_loss";
}

double mean_of(const Event& event) {
  if (!event.is_finite()) return std::numeric_limits<double>::quiet_NaN();
  if (!event.has_counts()) return event.summary.max;
  return event.summary.sum / static_cast<double>(std::max<std::int64_t>(event.summary.finite, 1));
}

std::vector<StepLoss> losses_of(const Trace& trace) {
  std::vector<StepLoss> losses;
  for (const Event& event : trace.events) {
    const TensorEntry& entry = *event.entry;
    if (!entry.is_loss() || !event.was_read()) continue;
    if (entry.layer() == nullptr && names_a_validation(entry.name())) continue;
    const auto is_it = [&](const StepLoss& loss) { return is_same_loss(*loss.entry, entry); };
    if (const auto known = std::ranges::find_if(losses, is_it); known != losses.end()) {
      known->values.push_back(mean_of(event));
    } else if (losses.size() < most_losses) {
      losses.push_back({&entry, {mean_of(event)}});
    }
  }
  // One term of a loss may jump, as when it is switched on, while the whole stays as it was.
  if (std::ranges::any_of(losses, is_optimized)) std::erase_if(losses, std::not_fn(is_optimized));
  return losses;
}

// A gradient has an event for each backward pass. The one that its optimizer used counts, or else
// the last.
void mark_superseded(Trace& trace) {
  std::vector<Event*> chosen;
  for (Event& event : trace.events) {
    if (event.kind() != TensorKind::gradient) continue;
    event.is_superseded = event.is_cleared && !event.is_used;
    if (event.is_superseded) continue;
    const std::size_t number = event.entry->number();
    if (number >= chosen.size()) chosen.resize(2 * number);
    Event*& earlier = chosen[number];
    // Once the sum is not finite, the full watch reads only what each later pass adds to it.
    const bool is_spoiled =
        earlier != nullptr && !trace.is_light && !earlier->is_finite() && !event.reduced;
    event.is_superseded = earlier != nullptr && (earlier->is_used ? !event.is_used : is_spoiled);
    if (event.is_superseded) continue;
    if (earlier != nullptr) earlier->is_superseded = true;
    earlier = &event;
  }
}

void add_gradient_norm(const Trace& trace, Vitals& vitals) {
  double squares = 0;
  bool is_shared = true;
  for (const Event& event : trace.events) {
    if (event.kind() != TensorKind::gradient || event.is_superseded || !event.was_read()) continue;
    const auto scale = trace.scale_of(event);
    if (!scale) return;
    const double norm = event.summary.nans > 0   ? std::numeric_limits<double>::quiet_NaN()
                        : event.summary.infs > 0 ? std::numeric_limits<double>::infinity()
                                                 : event.summary.l2 / *scale;
    squares += norm * norm;
    is_shared = is_shared && event.reduced && event.entry->layer()->root->parallelism.is_replicated;
    ++vitals.gradient_count;
  }
  if (vitals.gradient_count == 0) return;
  vitals.gradient_norm = std::sqrt(squares);
  vitals.is_shared = is_shared;
}

}  // namespace

double StepLoss::whole() const {
  const double sum = std::accumulate(values.begin(), values.end(), 0.0);
  return entry != nullptr ? sum / static_cast<double>(values.size()) : sum;
}

Vitals take_vitals(Trace& trace) {
  Vitals vitals{.losses = losses_of(trace)};
  mark_superseded(trace);
  add_gradient_norm(trace, vitals);
  StepLoss of_backward;
  for (const Event& loss : trace.backward_losses) {
    const auto scale = trace.scale_of(loss);
    if (loss.was_read() && scale) of_backward.values.push_back(mean_of(loss) / *scale);
  }
  if (!of_backward.values.empty()) vitals.losses.push_back(std::move(of_backward));
  return vitals;
}

Measurement as_scalar(double number) {
  const auto kept = std::make_shared<const double>(number);
  return {.dtype = DType::float64,
          .raw = Bytes{{kept, reinterpret_cast<const std::byte*>(kept.get())}, sizeof number}};
}

}  // namespace tensortap::detail
