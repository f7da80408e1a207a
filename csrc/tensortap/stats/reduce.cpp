#include "tensortap/stats/reduce.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <optional>

#include "tensortap/stats/cpu/binning.h"
#include "tensortap/stats/cpu/dead_units.h"
#include "tensortap/stats/cpu/quantile.h"
#include "tensortap/stats/cpu/summarize.h"
#include "tensortap/text.h"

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

/// In each element of a 64-bit word: the bits that are all set in NaN and Inf, and the lowest of
/// them. Adding that one then carries into the sign. Zero for a dtype with no such bits.
struct Exponents {
  std::uint64_t mask = 0;
  std::uint64_t lowest = 0;
};

Exponents exponents_of(DType dtype) {
  switch (dtype) {
    case DType::float64:
      return {0x7ff0000000000000, 0x0010000000000000};
    case DType::float32:
    case DType::complex64:
      return {0x7f8000007f800000, 0x0080000000800000};
    case DType::bfloat16:
      return {0x7f807f807f807f80, 0x0080008000800080};
    case DType::float16:
    case DType::complex32:
      return {0x7c007c007c007c00, 0x0400040004000400};
    case DType::float8_e5m2:
      return {0x7c7c7c7c7c7c7c7c, 0x0404040404040404};
    case DType::float8_e4m3fn:
      return {0x7f7f7f7f7f7f7f7f, 0x0101010101010101};
    default:
      return {};
  }
}

}  // namespace

Result reduce(const View& view, const Request& request, ParallelFor parallel) {
  if (size_of(view.dtype) == 0) {
    fail(Error::Kind::argument, "A tensor of this dtype cannot be reduced. Record only its shape.");
  }
  return cpu::fits_float(view.dtype) ? reduce_as<float>(view, request, parallel)
                                     : reduce_as<double>(view, request, parallel);
}

bool all_finite(const View& view, ParallelFor parallel) {
  if (is_integral(view.dtype)) return true;
  const cpu::Layout layout(view);
  const auto [mask, lowest] = exponents_of(view.dtype);
  if (mask == 0 || !layout.dense()) {
    const Summary summary = reduce(view, {}, parallel).summary;
    return summary.nans + summary.infs == 0;
  }

  const cpu::Elements<float> elements{view, layout, parallel, false};
  const auto bytes = static_cast<std::int64_t>(size_of(view.dtype));
  std::atomic<bool> finite = true;
  elements.for_each_chunk([&, mask = mask, lowest = lowest](std::int64_t chunk) {
    const std::int64_t begin = chunk * cpu::chunk_size;
    const std::int64_t size = std::min(cpu::chunk_size, layout.count() - begin);
    const std::uint64_t carries = cpu::kernels().carries(
        static_cast<const char*>(view.data) + begin * bytes, size * bytes, mask, lowest);
    if ((carries & (mask + lowest)) != 0) finite.store(false, std::memory_order_relaxed);
  });
  return finite.load();
}

}  // namespace tensortap::detail
