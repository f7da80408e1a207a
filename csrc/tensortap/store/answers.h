#pragma once

// Gets reductions from a measurement: from its saved numbers, or from its raw value.

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "tensortap/store/measurement.h"

namespace tensortap::detail {

using NamedNumbers = std::vector<std::pair<std::string, Number>>;

/// Returns the request for the ten default statistics.
const Request& plain_request();
/// Returns the request for abs_max, and for l2 if `with_l2` is set. The light watch computes only
/// these on a device for which tensortap has no kernels.
const Request& norms_request(bool with_l2);
/// Wraps one of the requests above, which are never destroyed. Copying the pointer changes no
/// reference count.
inline std::shared_ptr<const Request> unowned(const Request& request) {
  return {std::shared_ptr<void>(), &request};
}

/// Returns the result for `request` if the measurement holds every reduction that it asks for.
std::optional<Result> stored_answer(const Measurement& measurement, const Request& request);

/// Computes the result from the raw value, with the same kernel that recording uses.
Result computed_answer(const Measurement& measurement, const Request& request);

/// Whether the measurement has a raw value of exactly one element.
bool is_single(const Measurement& measurement);
/// Returns that one element, or its magnitude if it is complex.
double single_value(const Measurement& measurement);

/// Returns the name and the value of each reduction of `request`, except for vectors.
NamedNumbers numbers_of(const Result& result, const Request& request);
/// The same for the reductions that the measurement holds, which may be none.
NamedNumbers numbers_of(const Measurement& measurement);

}  // namespace tensortap::detail
