#pragma once

// Tensors to measure, and what a measurement of one should hold.

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

#include "tensortap/store/measurement.h"

namespace tensortap::test {

/// Every reduction there is.
const std::shared_ptr<const detail::Request>& all_reductions();
std::shared_ptr<const detail::Request> shared_request(const std::vector<std::string>& names);

at::Tensor tensor_of(const std::vector<double>& values, at::ScalarType type = at::kFloat);

/// Seeded N(0, 1), which leaves torch's generator alone.
at::Tensor normal(at::IntArrayRef sizes, unsigned seed = 0);

/// Tensors on `device` of every dtype and of many layouts, some with dead channels, NaN and Inf.
std::vector<at::Tensor> strided_samples(at::Device device = at::kCPU);

/// Finishes a measurement that is pending.
detail::Measurement finished(detail::Measurement measurement);

/// Holds a finished measurement against `dense`, a plain CPU tensor, as torch converts it to
/// float64. Returns the differences, one a line.
std::string differences(const detail::Measurement& measurement, const at::Tensor& dense);

}  // namespace tensortap::test
