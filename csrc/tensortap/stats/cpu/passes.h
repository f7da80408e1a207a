#pragma once

// The passes over a CPU tensor that give its summary, its histogram and its quantiles.

#include <array>
#include <cstdint>

#include "tensortap/stats/cpu/elements.h"
#include "tensortap/stats/grid.h"

namespace tensortap::detail::cpu {

/// Computes the Summary, including the view's implicit zeros.
template <typename T>
Summary summarize(const Elements<T>& elements);

using Counts = std::array<std::int64_t, digit_values>;

/// The number of finite elements in each bin of a grid.
struct Binned {
  Grid grid;
  Counts counts{};
};

/// Chooses a grid and counts the elements in its bins. `summary` must be that of `elements`, and at
/// least one element must be finite.
template <typename T>
Binned bin(const Elements<T>& elements, const Summary& summary);

/// Computes an exact quantile by radix selection. The bins serve as the first digit.
template <typename T>
double quantile(const Elements<T>& elements, const Summary& summary, const Binned& binned,
                double percent);

}  // namespace tensortap::detail::cpu
