#include "tensortap/stats/cpu/dead_units.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <vector>

#include "tensortap/stats/cpu/elements.h"
#include "tensortap/stats/cpu/layout.h"

namespace tensortap::detail::cpu {
namespace {

/// The bits of an element, or of each half of a complex128, that are clear in a zero.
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

/// Visits the tensor in memory order, and stops looking at a channel once it has shown a value.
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
      const std::uint64_t bits = element<Word>(at, 0) | element<Word>(at, words - 1);
      if ((bits & mask) != 0) return true;
    }
    return false;
  };

  std::vector<std::int64_t> dead(channels.size);
  std::iota(dead.begin(), dead.end(), 0);
  std::int64_t rows = 1;
  for (const Axis& axis : others) rows *= axis.size;
  for (std::int64_t row = 0; row < rows && !dead.empty(); ++row) {
    const std::int64_t offset = offset_of(others, row);
    std::size_t left = 0;
    for (const std::int64_t channel : dead) {
      dead[left] = channel;
      left += has_value(offset + channel * channels.stride) ? 0 : 1;
    }
    dead.resize(left);
  }
  return dead.size();
}

}  // namespace

double dead_units(const View& view, const Summary& summary) {
  const std::int64_t zeros = summary.zeros - view.implicit_zeros;
  const std::int64_t count = summary.finite + summary.nans + summary.infs - view.implicit_zeros;
  if (zeros == count) return 1;
  if (zeros == 0 || view.sizes.empty()) return 0;

  std::vector<Axis> axes = axes_of(view);
  const auto at = axes.end() - 1 - static_cast<std::ptrdiff_t>(channel_dimension(axes.size()));
  const Axis channels = *at;
  if (channels.size == count) return static_cast<double>(zeros) / static_cast<double>(count);
  if (zeros < count / channels.size) return 0;
  axes.erase(at);
  axes = in_memory_order(std::move(axes));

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

}  // namespace tensortap::detail::cpu
