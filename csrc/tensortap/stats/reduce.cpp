#include "tensortap/stats/reduce.h"

#include <limits>
#include <optional>

#include "tensortap/base/text.h"
#include "tensortap/stats/cpu/binning.h"
#include "tensortap/stats/cpu/dead_units.h"
#include "tensortap/stats/cpu/quantile.h"
#include "tensortap/stats/cpu/summarize.h"

namespace tensortap::detail {
namespace {

/// The passes over the values or over their absolute values. Each runs once, when first needed.
template <typename T>
class Passes {
 public:
  explicit Passes(const cpu::Elements<T>& elements) : elements_(elements) {}

  const Summary& summary() {
    if (!summary_) summary_ = cpu::summarize(elements_);
    return *summary_;
  }

  Histogram histogram() {
    if (summary().finite == 0) return {};
    return histogram_of(binned().grid, binned().counts, summary().min, summary().max);
  }

  double extra(const Reduction& reduction) {
    if (summary().finite == 0) return std::numeric_limits<double>::quiet_NaN();
    if (reduction.op == Reduction::Op::dead_units)
      return cpu::dead_units(elements_.view, summary());
    if (reduction.op == Reduction::Op::prod)
      return summary().zeros > 0 ? 0 : cpu::product(elements_);
    return cpu::quantile(elements_, summary(), binned(), reduction.percent);
  }

 private:
  const cpu::Binned& binned() {
    if (!binned_) binned_ = cpu::bin(elements_, summary());
    return *binned_;
  }

  cpu::Elements<T> elements_;
  std::optional<Summary> summary_;
  std::optional<cpu::Binned> binned_;
};

template <typename T>
Result reduce_as(const View& view, const Request& request, ParallelFor parallel) {
  const cpu::Layout layout(view);
  Passes<T> plain({view, layout, parallel, false});
  Passes<T> absolute({view, layout, parallel, true});
  const auto passes = [&](bool of_absolute) -> Passes<T>& {
    return of_absolute && plain.summary().min < 0 ? absolute : plain;
  };

  Result result{plain.summary()};
  if (request.needs_abs_summary()) result.abs_summary = passes(true).summary();
  if (request.needs_histogram()) result.histogram = plain.histogram();
  if (request.needs_abs_histogram()) result.abs_histogram = passes(true).histogram();
  for (const Reduction& extra : request.extras()) {
    result.extras.push_back(passes(extra.absolute).extra(extra));
  }
  return result;
}

void require_known(DType dtype) {
  if (size_of(dtype) == 0) {
    fail(Error::Kind::argument, "A tensor of this dtype cannot be reduced. Record only its shape.");
  }
}

}  // namespace

Result reduce(const View& view, const Request& request, ParallelFor parallel) {
  require_known(view.dtype);
  return cpu::fits_float(view.dtype) ? reduce_as<float>(view, request, parallel)
                                     : reduce_as<double>(view, request, parallel);
}

Summary summarize(const View& view, ParallelFor parallel) {
  require_known(view.dtype);
  const cpu::Layout layout(view);
  return cpu::fits_float(view.dtype) ? cpu::summarize<float>({view, layout, parallel, false})
                                     : cpu::summarize<double>({view, layout, parallel, false});
}

}  // namespace tensortap::detail
