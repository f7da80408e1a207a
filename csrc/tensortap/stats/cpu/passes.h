#pragma once

// The passes over a CPU tensor that give its summary, its histogram, its quantiles, its outliers
// and its sketch.

#include <array>
#include <cstdint>
#include <vector>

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

/// At least one element must be finite. For a sparse tensor, the position is one among the stored
/// elements.
template <typename T>
Outliers find_outliers(const Elements<T>& elements, const Summary& summary);

/// The root mean square of the finite elements of each channel. It ignores implicit zeros.
template <typename T>
std::vector<double> channel_rms(const Elements<T>& elements);

/// It ignores implicit zeros, so it is wrong for a sparse tensor.
template <typename T>
std::vector<double> sketch(const Elements<T>& elements);

}  // namespace tensortap::detail::cpu
