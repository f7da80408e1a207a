#include <algorithm>
#include <cmath>
#include <type_traits>
#include <vector>

#include "tensortap/stats/cpu/passes.h"

namespace tensortap::detail::cpu {
namespace {

/// Sums a block whose first `sums` were not accurate. As needed, it drops NaN and Inf, scales the
/// elements into range, and moves the shift to the block's mean. See Note [Shifted sums].
template <typename T>
[[gnu::noinline]] Moments sum_block_again(const void* data, std::size_t size, Sums<T, int> sums,
                                          T& shift) {
  const Loops<T>& loops = loops_for<T>();
  Block<T> block;
  Moments rest;
  if (!std::isfinite(sums.l1)) {
    const auto keep = [&](WordOf<T> low, WordOf<T> high) {
      return loops.keep(data, size, magnitude_bits<T>, low, high, block.data);
    };
    // If l1 is infinite and not NaN, the block has no NaN, so that pass is skipped.
    const std::size_t nans =
        std::isnan(sums.l1) ? keep(infinity_bits<T> + 1, magnitude_bits<T>) : 0;
    const std::size_t finite = keep(0, infinity_bits<T> - 1);
    rest.nans = static_cast<std::int64_t>(nans);
    rest.infs = static_cast<std::int64_t>(size - finite) - rest.nans;
    if (finite == 0) return rest;
    data = block.data;
    size = finite;
    sums = loops.sums(data, size, shift);
  }

  const int count = static_cast<int>(size);
  const Sums<T, int> unscaled = sums;
  const T largest = std::max(-sums.min, sums.max);
  int exponent = 0;
  if (largest != 0 && (largest < 0x1p-20 || largest > 0x1p40)) {
    constexpr int limit = std::numeric_limits<T>::max_exponent - 2;
    exponent = std::clamp(std::ilogb(largest), -limit, limit);
    const T factor = std::ldexp(T{1}, -exponent);
    for (std::size_t i = 0; i < size; ++i) block.data[i] = load<T>(data, i) * factor;
    data = block.data;
    shift = 0;
    sums = loops.sums(data, size, shift);
  }
  for (int tries = 0; tries < 4 && !is_accurate(sums, count, shift); ++tries) {
    shift = lesser(greater(shift + sums.shifted / static_cast<T>(count), sums.min), sums.max);
    sums = loops.sums(data, size, shift);
  }

  Moments out = to_moments(sums, count, shift);
  out.nans = rest.nans;
  out.infs = rest.infs;
  out.zeros = unscaled.zeros;
  out.min = unscaled.min;
  out.max = unscaled.max;
  out.exponent = exponent;
  if (exponent != 0) shift = 0;
  if (exponent != 0 && std::is_same_v<T, float>) set_exponent(out, 0);
  return out;
}

template <typename T>
Moments summarize_chunk(const Elements<T>& elements, std::int64_t chunk) {
  Block<T> block;
  Moments total;
  T shift = 0;  // A shift that suited one block is likely to suit the next.
  elements.for_each_block(chunk, [&](std::int64_t begin, std::size_t size) {
    const int count = static_cast<int>(size);
    const LoadedBlock<T> loaded = elements.read(begin, size, block.data);
    const Sums<T, int> sums = loaded.loops.sums(loaded.data, size, shift);
    if (is_accurate(sums, count, shift)) return merge_into(total, to_moments(sums, count, shift));
    const bool real = &loaded.loops == &loops_for<T>();
    const void* data = real ? loaded.data : elements.read_reals(begin, size, block.data);
    merge_into(total, sum_block_again(data, size, sums, shift));
  });
  return total;
}

}  // namespace

template <typename T>
Summary summarize(const Elements<T>& elements) {
  Moments total;
  if (elements.chunks() == 1) {
    total = summarize_chunk(elements, 0);
  } else {
    std::vector<Moments> parts(elements.chunks());
    elements.for_each_chunk([&](std::int64_t i) { parts[i] = summarize_chunk(elements, i); });
    for (const Moments& part : parts) merge_into(total, part);
  }
  if (elements.view.implicit_zeros > 0) {
    merge_into(total, moments_of_zeros(elements.view.implicit_zeros));
  }
  return summary_of(total);
}

template Summary summarize(const Elements<float>&);
template Summary summarize(const Elements<double>&);

}  // namespace tensortap::detail::cpu
