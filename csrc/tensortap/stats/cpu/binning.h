#pragma once

#include <array>
#include <cstdint>
#include <mutex>

#include "tensortap/stats/cpu/elements.h"
#include "tensortap/stats/grid.h"
#include "tensortap/stats/summary.h"

namespace tensortap::detail::cpu {

using Counts = std::array<std::int64_t, digit_values>;

/// The finite elements, counted on a grid.
struct Binned {
  Grid grid;
  Counts counts{};
};

/// The histogram pass. `summary` is that of `elements`, and has a finite element.
template <typename T>
Binned bin(const Elements<T>& elements, const Summary& summary);

/// Counts the digits, all below `values`, that write(reading, out) gives for each block. It
/// returns how many it wrote.
template <typename T, typename Write>
Counts count_digits(const Elements<T>& elements, std::size_t values, const Write& write) {
  Counts total{};
  std::mutex mutex;
  elements.for_each_chunk([&](std::int64_t chunk) {
    Block<T> block;
    alignas(64) std::array<std::uint8_t, tally_size> digits;
    std::size_t held = 0;
    Counts counts{};
    elements.for_each_block(chunk, [&](std::int64_t begin, std::size_t size) {
      if (held + size > tally_size) {
        kernels().tally(digits.data(), held, values, counts.data());
        held = 0;
      }
      held += write(elements.read(begin, size, block.data), digits.data() + held);
    });
    kernels().tally(digits.data(), held, values, counts.data());
    const std::scoped_lock lock(mutex);
    for (std::size_t i = 0; i < digit_values; ++i) total[i] += counts[i];
  });
  return total;
}

}  // namespace tensortap::detail::cpu
