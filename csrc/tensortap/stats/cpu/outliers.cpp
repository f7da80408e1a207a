// The passes that show where a tensor's outliers are: among all elements, and by channel.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <utility>
#include <vector>

#include "tensortap/stats/cpu/passes.h"

namespace tensortap::detail::cpu {
namespace {

/// A pass counts only a window of exponents, because counting fewer digits is faster. The first
/// window begins at the largest element, and holds all others in most tensors.
constexpr unsigned first_window = 31;
constexpr unsigned later_windows = digit_values - 1;

struct OfChunk {
  Powers<double> sums{};
  Counts counts{};
  std::int64_t first_with_largest = -1;  // The start of a block.
};

/// Counts a window of exponents in each chunk, and also calls visit(chunk, data, begin, size).
template <typename T, typename Visit>
std::vector<OfChunk> count_window(const Elements<T>& elements, int top, unsigned size_of_window,
                                  const Visit& visit) {
  std::vector<OfChunk> chunks(elements.chunks());
  elements.for_each_chunk([&](std::int64_t index) {
    Block<T> block;
    alignas(64) std::array<std::uint8_t, tally_size> digits;
    std::size_t held = 0;
    OfChunk own;
    const auto tally = [&] {
      kernels().tally(digits.data(), std::exchange(held, 0), size_of_window + 1, own.counts.data());
    };
    elements.for_each_block(index, [&](std::int64_t begin, std::size_t size) {
      if (held + size > tally_size) tally();
      const void* data = elements.read_reals(begin, size, block.data);
      visit(own, data, begin, size);
      loops_for<T>().exponents(data, size, top, size_of_window, digits.data() + held);
      held += size;
    });
    tally();
    chunks[index] = own;
  });
  return chunks;
}

/// Returns the first element from `begin` on that has this magnitude.
template <typename T>
std::int64_t position_of(const Elements<T>& elements, T magnitude, std::int64_t begin) {
  Block<T> block;
  for (; begin < elements.layout.count(); begin += block_size) {
    const auto size = std::min<std::size_t>(block_size, elements.layout.count() - begin);
    const void* data = elements.read_reals(begin, size, block.data);
    for (std::size_t i = 0; i < size; ++i) {
      if (std::abs(load<T>(data, i)) == magnitude) return begin + static_cast<std::int64_t>(i);
    }
  }
  return 0;  // Only implicit zeros are finite, or another thread has changed the tensor.
}

}  // namespace

template <typename T>
Outliers find_outliers(const Elements<T>& elements, const Summary& summary) {
  const auto count = static_cast<double>(summary.finite);
  const auto standardizer =
      standardizer_for<T>(summary.sum / count, summary.spread / std::sqrt(count));
  const auto largest = static_cast<T>(std::max(std::abs(summary.min), std::abs(summary.max)));
  int top = exponent_bin(std::bit_cast<WordOf<T>>(largest));
  auto chunks =
      count_window(elements, top, first_window,
                   [&](OfChunk& own, const void* data, std::int64_t begin, std::size_t size) {
                     const T of_block = loops_for<T>().powers(data, size, standardizer, own.sums);
                     if (of_block == largest && own.first_with_largest < 0)
                       own.first_with_largest = begin;
                   });

  Powers<double> sums{};
  add_powers<double>(sums, -standardizer.shift);
  const std::int64_t implicit_zeros = elements.view.implicit_zeros;
  for (double& sum : sums.of)
    sum = implicit_zeros > 0 ? sum * static_cast<double>(implicit_zeros) : 0;
  std::int64_t begin = -1;
  for (const OfChunk& own : chunks) {
    for (int i = 0; i < 4; ++i) sums.of[i] += own.sums.of[i];
    if (begin < 0) begin = own.first_with_largest;
  }
  Outliers out{higher_moments_of(summary, sums), 0, std::vector<std::int64_t>(exponent_bins)};
  // Several elements may be equally large, and the first in memory need not be the first by index.
  const Layout in_order(elements.view, /*keeps_order=*/true);
  out.abs_argmax = position_of(Elements<T>{{elements.view, in_order}}, largest,
                               in_order.is_row_major() ? std::max<std::int64_t>(begin, 0) : 0);

  // Bin 0 gets what the windows leave, since they cannot tell its elements from zeros.
  std::int64_t left = summary.finite - summary.zeros;
  for (unsigned size = first_window;; size = later_windows) {
    for (unsigned digit = 0; digit < size && top > 0; ++digit, --top) {
      for (const OfChunk& own : chunks) out.exponents[top] += own.counts[digit];
      left -= out.exponents[top];
    }
    if (left <= 0 || top == 0) break;
    chunks = count_window(elements, top, later_windows, [](auto&&...) {});
  }
  out.exponents[0] = std::max<std::int64_t>(left, 0);
  return out;
}

template Outliers find_outliers(const Elements<float>&, const Summary&);
template Outliers find_outliers(const Elements<double>&, const Summary&);

template <typename T>
std::vector<double> channel_rms(const Elements<T>& elements) {
  const View& view = elements.view;
  const std::int64_t channels = channels_of(view.sizes);
  if (channels > max_channels) return {};
  // This many neighbouring elements belong to one channel.
  std::int64_t run = 1;
  const bool is_dense = elements.layout.dense();
  if (const auto axes = axes_of(view); channels > 1) {
    const auto own = axes.end() - 1 - static_cast<std::ptrdiff_t>(channel_dimension(axes.size()));
    for (auto later = axes.begin(); later != own; ++later) run *= later->size;
    if (is_dense) run = own->stride;
  }
  const Layout layout(view, /*keeps_order=*/!is_dense);
  const Elements<T> in_runs{{view, layout}};

  std::vector<double> squares(channels);
  std::vector<double> counts(channels);
  const auto add = [](double x, double& to_squares, double& to_count) {
    const bool is_finite = std::abs(x) < HUGE_VAL;
    to_squares += is_finite ? x * x : 0;
    to_count += is_finite ? 1 : 0;
  };
  Block<T> block;
  for (std::int64_t begin = 0; begin < layout.count(); begin += block_size) {
    const auto size = std::min<std::int64_t>(block_size, layout.count() - begin);
    const void* data = in_runs.read_reals(begin, size, block.data);
    for (std::int64_t at = 0, length = 0; at < size; at += length) {
      const std::int64_t channel = (begin + at) / run % channels;
      length = std::min(size - at, run == 1 ? channels - channel : run - (begin + at) % run);
      if (run == 1) {
        for (std::int64_t i = 0; i < length; ++i)
          add(load<T>(data, at + i), squares[channel + i], counts[channel + i]);
      } else {
        std::array own{squares[channel], counts[channel]};
        for (std::int64_t i = 0; i < length; ++i) add(load<T>(data, at + i), own[0], own[1]);
        squares[channel] = own[0];
        counts[channel] = own[1];
      }
    }
  }
  for (std::int64_t i = 0; i < channels; ++i) squares[i] = std::sqrt(squares[i] / counts[i]);
  return squares;
}

template std::vector<double> channel_rms(const Elements<float>&);
template std::vector<double> channel_rms(const Elements<double>&);

}  // namespace tensortap::detail::cpu
