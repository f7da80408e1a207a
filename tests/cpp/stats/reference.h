#pragma once

// What the reductions should give, computed the slow and obvious way.

#include <cstdint>
#include <string>
#include <vector>

#include "tensortap/stats/reduce.h"

namespace tensortap::test {

/// Every reduction but `dead_units`, of the values and of their absolute values.
const detail::Request& everything();

detail::Request request_for(const std::vector<std::string>& names);

/// The value of the reduction `name`, which `request` holds.
double value_of(const detail::Result& result, const detail::Request& request,
                const std::string& name);

/// Holds every reduction of `request` against long double sums and a sort of `values`, to the
/// accuracy that the manual states. `dead_units` is the value expected of it. Returns the
/// differences, one a line.
std::string differences(const detail::Result& result, const detail::Request& request,
                        const std::vector<double>& values, double dead_units = 0);

/// Seeded values of one of several awkward kinds. `single` keeps them within float's range.
constexpr int kinds_of_values = 16;
std::vector<double> awkward_values(int kind, std::size_t count, bool single, unsigned seed);

std::vector<double> normal_values(std::size_t count, double mean, double deviation, unsigned seed);

}  // namespace tensortap::test
