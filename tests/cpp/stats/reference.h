#pragma once

// What the reductions should give, computed the slow and obvious way.

#include <cstdint>
#include <string>
#include <vector>

#include "tensortap/stats/reduce.h"

namespace tensortap::test {

/// Every reduction in the table, with its `abs_` form. It leaves out `dead_units` and
/// `channel_rms`, which depend on the shape, and `sketch`, which test_sketch.py checks.
const detail::Request& everything();

detail::Request request_for(const std::vector<std::string>& names);

/// Returns the value of the reduction `name`, which must be in `request`.
double value_of(const detail::Result& result, const detail::Request& request,
                const std::string& name);

/// Compares every reduction of `request` with long double sums and a sort of `values`, to the
/// accuracy that docs/reductions.md states. `dead_units` is the expected value of that reduction.
/// Returns the differences, one on each line.
std::string differences(const detail::Result& result, const detail::Request& request,
                        const std::vector<double>& values, double dead_units = 0);

/// Returns seeded values of one of several kinds that are hard to reduce accurately. `single`
/// rounds them to float32, and keeps them within its range.
constexpr int kinds_of_values = 16;
std::vector<double> awkward_values(int kind, std::size_t count, bool single, unsigned seed);

std::vector<double> normal_values(std::size_t count, double mean, double deviation, unsigned seed);

}  // namespace tensortap::test
