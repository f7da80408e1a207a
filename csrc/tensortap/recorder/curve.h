#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <optional>
#include <vector>

namespace tensortap::detail {

/// The recent history of a loss or of the gradient norm, which tells when a value is a spike.
/// docs/incidents.md gives the rules, and benchmarks/spikes measures them.
class Curve {
 public:
  enum class Kind : std::uint8_t { loss, gradient_norm };

  struct Point {
    double value = 0;             ///< It must be finite.
    std::int64_t batch_size = 0;  ///< It is 0 if that is not known.
    bool learning_rate_has_risen = false;
    bool loss_is_as_usual = false;  ///< Only for a gradient norm. It is false without a loss.
  };

  struct Verdict {
    double value = 0;
    double usual = 0;
    /// A value above this is a spike. It is worked out only for a value well above the usual.
    double limit = std::numeric_limits<double>::infinity();
    bool is_spike = false;
    /// During a spike: the value is nearer to the limit than to the usual value, or above it.
    bool is_high = false;
    /// It comes on the schedule of the spikes before it, as a second task's batch does.
    bool is_regular = false;
    /// How many earlier values of this spike, or of these regular spikes, were above the limit.
    std::int64_t earlier_values = 0;
  };

  explicit Curve(Kind kind) : is_loss_(kind == Kind::loss) {}

  Verdict judge(const Point& point) const;
  /// Judges the point, and adds it to the history unless it is a spike.
  Verdict add(const Point& point);

  /// Whether a spike has begun, and the curve has not yet calmed down.
  bool is_in_spike() const { return spike_.has_value(); }

 private:
  struct Spike {
    double usual = 0;
    double limit = 0;
    std::int64_t length = 0;
    std::int64_t calm_steps = 0;
    std::vector<double> values;  // All since it began.
  };

  double at_usual_batch_size(const Point& point, double usual) const;
  double limit_for(const Point& point) const;
  double limit_after(const std::vector<double>& values) const;
  bool is_due_for_regular_spike() const;
  void remember(double value);

  bool is_loss_;
  std::vector<double> values_;
  std::deque<std::int64_t> batch_sizes_;
  double start_ = 0;  // The median of the first values, which gives the curve's scale.
  double peak_ = -std::numeric_limits<double>::infinity();
  std::optional<Spike> spike_;
  std::int64_t steps_ = 0;
  std::deque<std::int64_t> steps_of_spikes_;  // Where the last few began.
  std::int64_t regular_spikes_ = 0;
};

}  // namespace tensortap::detail
