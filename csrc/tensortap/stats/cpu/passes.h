#pragma once

// The passes over a CPU tensor that give its summary, its histogram and its quantiles.

#include <array>
#include <cstdint>

#include "tensortap/stats/cpu/elements.h"
#include "tensortap/stats/grid.h"

namespace tensortap::detail::cpu {

/// The statistics pass. It counts the view's implicit zeros too.
template <typename T>
Summary summarize(const Elements<T>& elements);

using Counts = std::array<std::int64_t, digit_values>;

/// The finite elements, counted on a grid.
struct Binned {
  Grid grid;
  Counts counts{};
};

/// The histogram pass. `summary` is that of `elements`, and has a finite element.
template <typename T>
Binned bin(const Elements<T>& elements, const Summary& summary);

/// An exact quantile. The histogram serves as the first digit of the selection.
template <typename T>
double quantile(const Elements<T>& elements, const Summary& summary, const Binned& binned,
                double percent);

}  // namespace tensortap::detail::cpu
