#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensortap/stats/reductions.h"

namespace tensortap::detail {

/// One parsed reduction name, such as `abs_quantile99.9`.
struct Reduction {
  using Op = ReductionKind::Op;

  /// Throws an argument error that suggests the nearest known name if `name` is unknown.
  static Reduction parse(std::string_view name);

  /// Whether it is a number that does not follow from a Summary, and so is kept in Result::extras.
  bool is_extra() const { return op != Op::statistic && !is_vector(); }
  bool is_vector() const { return op >= Op::histogram; }
  /// Whether its value is an index into the flattened tensor.
  bool is_position() const { return kind->name == "abs_argmax"; }
  /// Whether its value is an integer.
  bool is_count() const { return kind->count != nullptr; }
  /// Whether the values of several ranks can be merged into one.
  bool can_merge() const { return !is_extra() || op == Op::outliers || kind->merge != nullptr; }

  /// Two spellings of one reduction, such as `median` and `quantile50`, are equal.
  bool operator==(const Reduction& other) const {
    // Each shared library has its own copy of the table, so rows are compared by name.
    return kind->name == other.kind->name && absolute == other.absolute && percent == other.percent;
  }

  std::string name;                     ///< The name as the user spelled it.
  const ReductionKind* kind = nullptr;  ///< Its row in the table of reductions.
  Op op = Op::statistic;                ///< A copy of `kind->op`.
  bool absolute = false;
  double percent = 0;  ///< Only a quantile uses it.
};

/// Returns the default reductions: min, max, mean, std, l1, l2, abs_max, isnan, isinf and zeros.
std::span<const std::string> ten_statistics();

/// The reductions to compute for a tensor, and the passes over the tensor that they need.
class Request {
 public:
  Request() = default;
  /// Parses the names in order, and drops a name that is repeated. Throws for an unknown name.
  explicit Request(std::span<const std::string> names);

  const std::vector<Reduction>& reductions() const { return reductions_; }
  /// The reductions whose values are in `Result::extras`, in the same order. Each kurtosis is
  /// followed by its skewness.
  const std::vector<Reduction>& extras() const { return extras_; }
  bool empty() const { return reductions_.empty(); }

  /// Whether a reduction, such as abs_std, needs the Summary of the absolute values.
  bool needs_abs_summary() const { return abs_summary_; }
  bool needs_histogram() const { return histogram_; }
  bool needs_abs_histogram() const { return abs_histogram_; }
  bool needs_exponents() const { return exponents_; }
  bool needs_channel_rms() const { return channel_rms_; }
  bool needs_sketch() const { return sketch_; }
  bool needs_vectors() const {
    return histogram_ || abs_histogram_ || exponents_ || channel_rms_ || sketch_;
  }
  /// Whether the values, or their absolute values, need the pass that outliers.h describes.
  bool needs_outliers(bool absolute) const { return outliers_[absolute ? 1 : 0]; }

  /// Whether `divide` can turn the result for a tensor into the result for that tensor divided by
  /// a number. If it cannot, the caller must divide the tensor itself.
  bool can_divide() const;
  /// The same for `repeat`, and a tensor that is expanded along some dimensions.
  bool can_repeat() const;

 private:
  std::vector<Reduction> reductions_;
  std::vector<Reduction> extras_;
  bool abs_summary_ = false;
  bool histogram_ = false;
  bool abs_histogram_ = false;
  bool exponents_ = false;
  bool channel_rms_ = false;
  bool sketch_ = false;
  bool outliers_[2] = {};
};

}  // namespace tensortap::detail
