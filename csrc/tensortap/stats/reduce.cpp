#include "tensortap/stats/reduce.h"

#include <limits>
#include <optional>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/stats/cpu/passes.h"

namespace tensortap::detail {
namespace {

double value_in(const Outliers& outliers, const Reduction& reduction) {
  if (reduction.is_position()) return static_cast<double>(outliers.abs_argmax);
  return reduction.kind->name == "kurtosis" ? outliers.moments.kurtosis : outliers.moments.skewness;
}

/// The CPU passes over the values, or over the absolute values. Each runs once, when first needed.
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
    if (reduction.op == Reduction::Op::custom) return reduction.kind->on_cpu(elements_, summary());
    if (reduction.op == Reduction::Op::outliers) return value_in(outliers(), reduction);
    return cpu::quantile(elements_, summary(), binned(), reduction.percent);
  }

  const Outliers& outliers() {
    if (!outliers_)
      outliers_ = summary().finite > 0 ? cpu::find_outliers(elements_, summary()) : Outliers{};
    return *outliers_;
  }

 private:
  const cpu::Binned& binned() {
    if (!binned_) binned_ = cpu::bin(elements_, summary());
    return *binned_;
  }

  cpu::Elements<T> elements_;
  std::optional<Summary> summary_;
  std::optional<cpu::Binned> binned_;
  std::optional<Outliers> outliers_;
};

template <typename T>
Result reduce_elements(const cpu::Elements<T>& elements, const Request& request) {
  Passes<T> plain(elements);
  Passes<T> absolute(cpu::Elements<T>{{elements.view, elements.layout, elements.parallel, true}});
  const auto passes = [&](bool of_absolute) -> Passes<T>& {
    return of_absolute && plain.summary().min < 0 ? absolute : plain;
  };

  Result result{plain.summary()};
  if (request.needs_abs_summary()) result.abs_summary = passes(true).summary();
  if (request.needs_histogram()) result.histogram = plain.histogram();
  if (request.needs_abs_histogram()) result.abs_histogram = passes(true).histogram();
  if (request.needs_exponents()) result.exponents = plain.outliers().exponents;
  if (request.needs_channel_rms()) result.channel_rms = cpu::channel_rms(elements);
  if (request.needs_sketch()) result.sketch = cpu::sketch(elements);
  for (const Reduction& extra : request.extras()) {
    result.extras.push_back(passes(extra.absolute).extra(extra));
  }
  return result;
}

template <typename Use>
auto read_view(const View& view, ParallelFor parallel, const Use& use) {
  if (size_of(view.dtype) == 0) {
    fail(Error::Kind::argument, "A tensor of this dtype cannot be reduced. Record only its shape.");
  }
  return cpu::with_elements({view, cpu::Layout(view), parallel, false}, use);
}

}  // namespace

Result reduce(const View& view, const Request& request, ParallelFor parallel) {
  return read_view(view, parallel,
                   [&](const auto& elements) { return reduce_elements(elements, request); });
}

Summary summarize(const View& view, ParallelFor parallel) {
  return read_view(view, parallel, [](const auto& elements) { return cpu::summarize(elements); });
}

std::vector<Pass> passes_for(const Request& request) {
  std::vector<Pass> passes{{false, request.needs_histogram(), {}, request.needs_outliers(false)},
                           {true, request.needs_abs_histogram(), {}, request.needs_outliers(true)}};
  for (const Reduction& extra : request.extras()) {
    if (extra.op == Reduction::Op::quantile)
      passes[extra.absolute ? 1 : 0].percents.push_back(extra.percent);
  }
  if (!request.needs_abs_summary() && !passes[1].needs_order() && passes[1].percents.empty()) {
    passes.pop_back();
  }
  return passes;
}

void fill_in(Result& result, const Request& request, bool absolute, PassResult found) {
  if (!absolute) result.summary = found.summary;
  if (absolute && request.needs_abs_summary()) result.abs_summary = found.summary;
  (absolute ? result.abs_histogram : result.histogram) = std::move(found.histogram);
  result.extras.resize(request.extras().size(), std::numeric_limits<double>::quiet_NaN());
  if (found.summary.finite == 0) return;
  if (!absolute && request.needs_exponents())
    result.exponents = std::move(found.outliers.exponents);
  std::size_t next = 0;
  for (std::size_t i = 0; i < result.extras.size(); ++i) {
    const Reduction& extra = request.extras()[i];
    if (extra.absolute != absolute) continue;
    if (extra.op == Reduction::Op::quantile) result.extras[i] = found.quantiles.at(next++);
    if (extra.op == Reduction::Op::outliers) result.extras[i] = value_in(found.outliers, extra);
  }
}

}  // namespace tensortap::detail
