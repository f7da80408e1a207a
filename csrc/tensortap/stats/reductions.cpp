// The table of reductions, and the CPU functions of the custom ones. See Note [Adding a reduction].

#include "tensortap/stats/reductions.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

#include "tensortap/stats/cpu/elements.h"

namespace tensortap::detail {
namespace {

using cpu::Axis;

double deviation(const Summary& summary) {
  if (summary.finite < 2) return std::numeric_limits<double>::quiet_NaN();
  return summary.spread / std::sqrt(static_cast<double>(summary.finite - 1));
}

/// A real number with an exponent that does not overflow.
struct Product {
  void multiply(double factor) {
    fraction *= in_range(factor);
    fraction = in_range(fraction);
  }

  /// Moves the exponent of a very large or very small `x` into `exponent`, and returns the rest.
  double in_range(double x) {
    if (std::abs(x) > 0x1p-500 && std::abs(x) < 0x1p500) return x;
    int moved = 0;
    x = std::frexp(x, &moved);
    exponent += moved;
    return x;
  }

  double fraction = 1;
  std::int64_t exponent = 0;
};

/// The product of the finite elements. It overflows only if the whole product does.
double product(const cpu::Input& input, const Summary& summary) {
  if (summary.zeros > 0) return 0;
  const auto multiply = [](Product& part, double x) { part.multiply(x); };
  Product total;
  for (const Product& part : cpu::accumulate_finite<Product>(input, multiply)) {
    total.multiply(part.fraction);
    total.exponent += part.exponent;
  }
  return std::ldexp(total.fraction,
                    static_cast<int>(std::clamp<std::int64_t>(total.exponent, -4096, 4096)));
}

/// Returns the bits that are clear in a zero, for an element or for each half of a complex128.
std::uint64_t value_bits(DType dtype) {
  switch (dtype) {
    case DType::float8_e4m3fn:
    case DType::float8_e5m2:
      return 0x7f;
    case DType::float16:
    case DType::bfloat16:
      return 0x7fff;
    case DType::float32:
      return 0x7fffffff;
    case DType::complex32:
      return 0x7fff7fff;
    case DType::complex64:
      return 0x7fffffff7fffffff;
    case DType::float64:
    case DType::complex128:
      return 0x7fffffffffffffff;
    default:
      return ~std::uint64_t{0};
  }
}

/// Reads the tensor in memory order, and stops reading a channel once it has a nonzero element.
template <typename Word, int words = 1>
std::size_t count_dead(const View& view, Axis channels, std::vector<Axis> others) {
  const std::uint64_t mask = value_bits(view.dtype);
  Axis run{1, 0};
  if (std::abs(others[0].stride) < std::abs(channels.stride)) {
    run = others[0];
    others.erase(others.begin());
  }
  const auto has_value = [&](std::int64_t offset) {
    constexpr std::int64_t bytes = words * sizeof(Word);
    const char* first = static_cast<const char*>(view.data) + offset * bytes;
    for (std::int64_t i = 0; i < run.size; ++i) {
      const char* at = first + i * run.stride * bytes;
      const std::uint64_t bits = cpu::load<Word>(at) | cpu::load<Word>(at, words - 1);
      if ((bits & mask) != 0) return true;
    }
    return false;
  };

  std::vector<std::int64_t> dead(channels.size);
  std::iota(dead.begin(), dead.end(), 0);
  std::int64_t rows = 1;
  for (const Axis& axis : others) rows *= axis.size;
  for (std::int64_t row = 0; row < rows && !dead.empty(); ++row) {
    const std::int64_t offset = cpu::offset_of(others, row);
    std::size_t left = 0;
    for (const std::int64_t channel : dead) {
      dead[left] = channel;
      left += has_value(offset + channel * channels.stride) ? 0 : 1;
    }
    dead.resize(left);
  }
  return dead.size();
}

/// The share of channels that are all zero. Of a sparse tensor it sees only the stored elements.
double dead_units(const cpu::Input& input, const Summary& summary) {
  const View& view = input.view;
  const std::int64_t zeros = summary.zeros - view.implicit_zeros;
  const std::int64_t count = summary.finite + summary.nans + summary.infs - view.implicit_zeros;
  if (zeros == count) return 1;
  if (zeros == 0 || view.sizes.empty()) return 0;

  std::vector<Axis> axes = cpu::axes_of(view);
  const auto at = axes.end() - 1 - static_cast<std::ptrdiff_t>(channel_dimension(axes.size()));
  const Axis channels = *at;
  if (channels.size == count) return static_cast<double>(zeros) / static_cast<double>(count);
  if (zeros < count / channels.size) return 0;
  axes.erase(at);
  axes = cpu::in_memory_order(std::move(axes));

  const std::size_t dead = [&] {
    switch (size_of(view.dtype)) {
      case 1:
        return count_dead<std::uint8_t>(view, channels, axes);
      case 2:
        return count_dead<std::uint16_t>(view, channels, axes);
      case 4:
        return count_dead<std::uint32_t>(view, channels, axes);
      case 8:
        return count_dead<std::uint64_t>(view, channels, axes);
      default:
        return count_dead<std::uint64_t, 2>(view, channels, axes);
    }
  }();
  return static_cast<double>(dead) / static_cast<double>(channels.size);
}

using Op = ReductionKind::Op;
using Scaling = ReductionKind::Scaling;

constexpr ReductionKind kinds[] = {
    {.name = "min", .formula = [](const Summary& s) { return s.min; }, .abs_needs_pass = true},
    {.name = "max", .formula = [](const Summary& s) { return s.max; }},
    {.name = "mean",
     .formula = [](const Summary& s) { return s.sum / static_cast<double>(s.finite); }},
    {.name = "std", .formula = deviation, .abs_needs_pass = true},
    {.name = "l1", .formula = [](const Summary& s) { return s.l1; }},
    {.name = "l2", .formula = [](const Summary& s) { return s.l2; }},
    {.name = "isnan", .count = &Summary::nans},
    {.name = "isinf", .count = &Summary::infs},
    {.name = "zeros", .count = &Summary::zeros},
    {.name = "sum", .formula = [](const Summary& s) { return s.sum; }},
    {.name = "variance",
     .formula = [](const Summary& s) { return std::pow(deviation(s), 2); },
     .abs_needs_pass = true},
    {.name = "prod",
     .op = Op::custom,
     .on_cpu = product,
     .merge = [](double a, double b) { return a * b; }},
    // Every `quantile<percent>` uses this row too.
    {.name = "median", .op = Op::quantile, .scaling = Scaling::divided},
    {.name = "dead_units", .op = Op::custom, .on_cpu = dead_units, .scaling = Scaling::unchanged},
    {.name = "histogram", .op = Op::histogram},
    {.name = "kurtosis", .op = Op::outliers, .abs_needs_pass = true, .scaling = Scaling::unchanged},
    {.name = "abs_argmax", .op = Op::outliers, .scaling = Scaling::unchanged},
    {.name = "exponents", .op = Op::exponents},
    {.name = "channel_rms", .op = Op::channel_rms},
    {.name = "sketch", .op = Op::sketch},
};

constexpr ReductionKind skewness{
    .name = "skewness", .op = Op::outliers, .abs_needs_pass = true, .scaling = Scaling::unchanged};

// This is compiled for each row, so that the loop loads only the fields that its formula reads.
template <std::size_t row>
void evaluate_row(SummaryColumns fields, bool derives_abs, std::span<double> out) {
  constexpr const ReductionKind& kind = kinds[row];
  for (std::size_t i = 0; i < out.size(); ++i) {
    const auto count = [&](int field) { return static_cast<std::int64_t>(fields[field][i]); };
    const auto real = [&](int field) { return std::bit_cast<double>(fields[field][i]); };
    [[maybe_unused]] const Summary summary{count(0), count(1), count(2), count(3), real(4),
                                           real(5),  real(6),  real(7),  real(8),  real(9)};
    if constexpr (kind.count != nullptr) {
      out[i] = static_cast<double>(summary.*kind.count);
    } else if constexpr (kind.op == Op::statistic) {
      out[i] = evaluate(kind.formula, summary, derives_abs);
    }
  }
}

template <std::size_t... rows>
constexpr auto evaluators(std::index_sequence<rows...> /*rows*/) {
  return std::array{evaluate_row<rows>...};
}

}  // namespace

std::span<const ReductionKind> reduction_kinds() { return kinds; }

const ReductionKind& skewness_kind() { return skewness; }

void evaluate_all(const ReductionKind& kind, const SummaryColumns& summaries, bool derives_abs,
                  std::span<double> out) {
  static constexpr auto all = evaluators(std::make_index_sequence<std::size(kinds)>());
  all[&kind - kinds](summaries, derives_abs, out);
}

}  // namespace tensortap::detail
