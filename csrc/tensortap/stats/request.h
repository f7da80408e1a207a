#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tensortap::detail {

/// One parsed reduction name, such as `abs_quantile99.9`.
struct Reduction {
  enum class Op : std::uint8_t {
    min,
    max,
    mean,
    std,
    l1,
    l2,
    isnan,
    isinf,
    zeros,
    sum,
    variance,
    prod,
    quantile,
    dead_units,
    histogram,
  };

  /// Throws an argument error, with the nearest known name, if `name` is no reduction.
  static Reduction parse(std::string_view name);

  /// Whether it is a number that no Summary gives: prod, a quantile or dead_units.
  bool is_extra() const;
  bool is_count() const;

  /// Spellings of one reduction are equal: `median` and `quantile50`.
  bool operator==(const Reduction& other) const {
    return op == other.op && absolute == other.absolute && percent == other.percent;
  }

  std::string name;  ///< As the user spelled it.
  Op op = Op::min;
  bool absolute = false;
  double percent = 0;  ///< Of a quantile.
};

/// min, max, mean, std, l1, l2, abs_max, isnan, isinf, zeros.
std::span<const std::string> ten_statistics();

/// The reductions to take of a tensor, and the passes that they need.
class Request {
 public:
  Request() = default;
  /// Keeps the order, and drops a name that is repeated.
  explicit Request(std::span<const std::string> names);

  const std::vector<Reduction>& reductions() const { return reductions_; }
  /// The reductions that fill `Result::extras`, in its order.
  const std::vector<Reduction>& extras() const { return extras_; }
  bool empty() const { return reductions_.empty(); }

  /// Only abs_min, abs_std and abs_variance need the summary of the absolute values.
  bool needs_abs_summary() const { return abs_summary_; }
  bool needs_histogram() const { return histogram_; }
  bool needs_abs_histogram() const { return abs_histogram_; }

 private:
  std::vector<Reduction> reductions_;
  std::vector<Reduction> extras_;
  bool abs_summary_ = false;
  bool histogram_ = false;
  bool abs_histogram_ = false;
};

}  // namespace tensortap::detail
