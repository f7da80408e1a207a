#pragma once

#include "tensortap/stats/reduce.h"
#include "tensortap/stats/summary.h"

namespace tensortap::detail::cpu {

/// The share of channels that are all zero, among the stored elements of a view that has some.
double dead_units(const View& view, const Summary& summary);

}  // namespace tensortap::detail::cpu
