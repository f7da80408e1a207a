#pragma once

#include "tensortap/stats/cpu/binning.h"

namespace tensortap::detail::cpu {

/// An exact quantile. The histogram serves as the first digit of the selection.
template <typename T>
double quantile(const Elements<T>& elements, const Summary& summary, const Binned& binned,
                double percent);

}  // namespace tensortap::detail::cpu
