#pragma once

// Reductions from stored measurements.

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "tensortap/store/measurement.h"

namespace tensortap::detail {

using NamedNumbers = std::vector<std::pair<std::string, Number>>;

/// The ten statistics.
const Request& plain_request();
/// abs_max and perhaps l2, which is all that the light watch learns on a device without kernels.
const Request& norms_request(bool with_l2);
/// For one of those, which live for ever. Copies of the pointer touch no reference count.
inline std::shared_ptr<const Request> unowned(const Request& request) {
  return {std::shared_ptr<void>(), &request};
}

/// The answer to `request` from what is stored, if all of it is.
std::optional<Result> stored_answer(const Measurement& measurement, const Request& request);

/// The answer from the raw value, by the kernel that recording uses.
Result computed_answer(const Measurement& measurement, const Request& request);

/// The answer for all parts together. Throws for a reduction that cannot be merged.
Result merged_answer(std::span<const Result> parts, const Request& request);

/// Whether it is raw, and has one element.
bool is_single(const Measurement& measurement);
/// That element; of a complex number, its magnitude.
double single_value(const Measurement& measurement);

/// Returns the name and the value of each reduction of `request`, except for histograms.
NamedNumbers numbers_of(const Result& result, const Request& request);
/// The same for the reductions that the measurement holds, which may be none.
NamedNumbers numbers_of(const Measurement& measurement);

}  // namespace tensortap::detail
