#pragma once

#include <vector>

#include "tensortap/store/records.h"

namespace tensortap::detail {

/// Takes the findings of all workers, each worker's in the order in which they were written.
/// Returns one for each incident, in step order: that of the rank on which the incident began.
std::vector<Finding> one_for_each_incident(std::vector<FindingRecord> records);

}  // namespace tensortap::detail
