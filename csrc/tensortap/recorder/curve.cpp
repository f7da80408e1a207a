#include "tensortap/recorder/curve.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

namespace tensortap::detail {
namespace {

using Values = std::span<const double>;

constexpr std::size_t fewest_values = 16;
constexpr std::size_t most_values = 128;
constexpr std::size_t values_of_level = 9;
constexpr std::size_t recent_values = 32;
/// A rise over this many steps is compared with the history before it.
constexpr std::size_t steps_of_slow_rise = 8;
/// After this many steps, the values of a spike are the curve's new history.
constexpr std::size_t longest_spike = 256;
/// After this many spikes at equal and short intervals, the next ones are more of the same.
constexpr std::size_t spikes_of_a_schedule = 4;
constexpr std::int64_t longest_interval = 32;
constexpr double least_rise_of_loss = 0.2;

template <typename Numbers>
double quantile(const Numbers& numbers, double share) {
  std::vector<double> sorted(numbers.begin(), numbers.end());
  const auto place =
      sorted.begin() + static_cast<std::ptrdiff_t>(share * static_cast<double>(sorted.size()));
  std::ranges::nth_element(sorted, place);
  return *place;
}

Values last(Values values, std::size_t count) {
  return values.last(std::min(count, values.size()));
}
double level_of(Values values) { return quantile(last(values, values_of_level), 0.5); }
double raised(double value, double share) { return value + share * std::abs(value); }

// How much a curve varies.
struct Variation {
  /// The standard deviation. It comes from the differences between neighbours, so that a falling
  /// curve does not count as a noisy one.
  double noise = 0;
  double largest_rise = 0;  ///< The furthest that a value lay above the ones just before it.

  double allowed_rise(double deviations, double factor) const {
    return std::max(deviations * noise, factor * largest_rise);
  }
};

Variation variation_of(Values values) {
  std::vector<double> differences;
  double largest_rise = 0;
  for (std::size_t i = 1; i < values.size(); ++i) {
    differences.push_back(std::abs(values[i] - values[i - 1]));
    largest_rise = std::max(largest_rise, values[i] - quantile(last(values.first(i), 5), 0.5));
  }
  // For Gaussian noise, 80% of the differences are below 1.81 standard deviations.
  return {quantile(differences, 0.8) / 1.81, largest_rise};
}

}  // namespace

double Curve::limit_after(const std::vector<double>& values) const {
  const auto [bottom, top] = std::ranges::minmax(values);
  const double level = level_of(values);
  const double caution = 1 + 8.0 / static_cast<double>(values.size());  // For a short history.
  const double recent_top = std::ranges::max(last(values, recent_values));
  const double least = std::max(raised(level, is_loss_ ? least_rise_of_loss : 5),
                                raised(recent_top, is_loss_ ? 0.25 * caution : 1.5));
  if (bottom < 0)
    return std::max(least, level + caution * variation_of(values).allowed_rise(10, 3));
  if (top == 0) return peak_ > 0 ? 2 * peak_ : std::numeric_limits<double>::infinity();

  // The noise of a positive curve is in proportion to its level.
  const auto logarithm = [floor = top / 1000](double value) {
    return std::log(std::max(value, floor));
  };
  std::vector<double> logarithms(values.size());
  std::ranges::transform(values, logarithms.begin(), logarithm);
  const Variation variation = variation_of(logarithms);
  const auto above_level = [&](double deviations) {
    return std::exp(logarithm(level) + caution * variation.allowed_rise(deviations, 1.25));
  };
  double limit = above_level(6.5);
  // A converged curve jitters by large factors, while it stays far below its start.
  limit = std::max(limit, std::min(start_ / 5, 5 * top));
  // A curve that falls and jumps back, as it does when DQN renews its targets, has been there
  // before.
  if (level < top / 10) limit = std::max(limit, top * (is_loss_ ? 1.2 : 5));
  // However noisy the curve is, a value far above all earlier ones is a spike.
  const double far = caution * std::clamp(std::exp(2.5 * variation.noise), 5.0, 12.0);
  limit = std::min(limit, std::max(far * top, peak_));
  // It takes less to convince if the loss is much worse than it has ever been.
  if (is_loss_) limit = std::min(limit, std::max(1.5 * peak_, above_level(4)));
  return std::max(limit, least);
}

double Curve::limit_for(const Point& point) const {
  double limit = limit_after(values_);
  if (values_.size() >= fewest_values + steps_of_slow_rise && std::ranges::min(values_) > 0) {
    const std::vector<double> earlier(values_.begin(), values_.end() - steps_of_slow_rise);
    const double far_above = std::max((is_loss_ ? 3 : 10) * std::ranges::max(earlier), 2 * start_);
    if (far_above < limit) limit = std::min(limit, std::max(limit_after(earlier), far_above));
  }
  // In a healthy fine-tune with small batches, one odd token can make the norm 8 times as large.
  if (point.loss_is_as_usual) limit = std::max(limit, 15 * level_of(values_));
  // A larger learning rate may undo some of the training, as at a warm restart.
  return point.learning_rate_has_risen ? std::max(limit, raised(peak_, is_loss_ ? 1 : 4)) : limit;
}

// The last batch of an epoch may be a few hard samples, and a summed loss grows with its batch.
double Curve::at_usual_batch_size(const Point& point, double usual) const {
  if (point.batch_size == 0 || batch_sizes_.empty() || point.value <= usual) return point.value;
  const auto size = static_cast<double>(point.batch_size);
  const auto largest = static_cast<double>(std::ranges::max(batch_sizes_));
  const double factor = std::max({quantile(batch_sizes_, 0.5) / size, size / largest, 1.0});
  return usual + (point.value - usual) / factor;
}

Curve::Verdict Curve::judge(const Point& point) const {
  if (values_.size() < fewest_values) return {point.value, point.value};
  Verdict verdict{point.value, spike_ ? spike_->usual : level_of(values_)};
  const double value = at_usual_batch_size(point, verdict.usual);
  if (spike_) {
    verdict.limit = spike_->limit;
  } else if (value > raised(verdict.usual, least_rise_of_loss)) {
    verdict.limit = limit_for(point);
  }
  verdict.is_spike = value > verdict.limit;
  verdict.is_high = value > std::midpoint(verdict.usual, verdict.limit);
  verdict.is_regular = verdict.is_spike && !spike_ && is_due_for_regular_spike();
  verdict.earlier_values = spike_ ? spike_->length : verdict.is_regular ? regular_spikes_ : 0;
  return verdict;
}

bool Curve::is_due_for_regular_spike() const {
  if (steps_of_spikes_.size() < spikes_of_a_schedule) return false;
  const std::int64_t interval = steps_ - steps_of_spikes_.back();
  const auto differs = [&](std::int64_t one, std::int64_t next) { return next - one != interval; };
  return interval <= longest_interval &&
         std::ranges::adjacent_find(steps_of_spikes_, differs) == steps_of_spikes_.end();
}

Curve::Verdict Curve::add(const Point& point) {
  Verdict verdict = judge(point);
  if (!verdict.is_spike) remember(at_usual_batch_size(point, verdict.usual));
  if (point.batch_size > 0) batch_sizes_.push_back(point.batch_size);
  if (batch_sizes_.size() > values_of_level) batch_sizes_.pop_front();
  if (verdict.is_spike && !spike_) {
    spike_ = Spike{verdict.usual, verdict.limit};
    regular_spikes_ = verdict.is_regular ? regular_spikes_ + 1 : std::int64_t{spikes_of_a_schedule};
    if (steps_of_spikes_.size() == spikes_of_a_schedule) steps_of_spikes_.pop_front();
    steps_of_spikes_.push_back(steps_);
  }
  ++steps_;
  if (!spike_) return verdict;

  spike_->values.push_back(point.value);
  spike_->length += verdict.is_spike ? 1 : 0;
  spike_->calm_steps = verdict.is_spike ? 0 : spike_->calm_steps + 1;
  // A diverged model has calm steps too, so a longer spike needs more of them to end.
  const bool has_calmed = spike_->calm_steps >= (spike_->length > 1 ? 16 : 4);
  if (spike_->values.size() >= longest_spike) {
    for (const double value : spike_->values) remember(value);
  } else if (!has_calmed) {
    return verdict;
  }
  spike_.reset();
  return verdict;
}

void Curve::remember(double value) {
  if (values_.size() == most_values) values_.erase(values_.begin());
  values_.push_back(value);
  peak_ = std::max(peak_, value);
  if (values_.size() != fewest_values) return;
  start_ = quantile(values_, 0.5);
  // A spike among the first values could not be told, and would hide those of the next 128 steps.
  const auto highest = std::ranges::max_element(values_);
  const double second = quantile(values_, 1 - 1.5 / fewest_values);
  if (highest != values_.begin() && second > 0 && *highest > 3 * second) {
    *highest = *(highest - 1);
    peak_ = second;
  }
}

}  // namespace tensortap::detail
