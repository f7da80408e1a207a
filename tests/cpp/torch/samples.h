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

/// Returns seeded values from N(0, 1), without using torch's generator.
at::Tensor normal(at::IntArrayRef sizes, unsigned seed = 0);

/// Tensors on `device` of every dtype and of many layouts, some with dead channels, NaN and Inf.
std::vector<at::Tensor> strided_samples(at::Device device = at::kCPU);

/// Finishes a measurement that is pending.
detail::Measurement finished(detail::Measurement measurement);

/// Compares a finished measurement with `dense`, a plain CPU tensor, converted to float64 by torch.
/// Returns the differences, one on each line.
std::string differences(const detail::Measurement& measurement, const at::Tensor& dense);

}  // namespace tensortap::test
