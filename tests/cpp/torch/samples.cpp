#include "samples.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/view_as_complex.h>

#include <cmath>
#include <cstring>

#include "reference.h"
#include "tensortap/torch/tensors.h"

namespace tensortap::test {
namespace {

at::Tensor as_float64(const at::Tensor& dense) {
  return (dense.is_complex() ? dense.to(at::kComplexDouble).abs() : dense.to(at::kDouble))
      .contiguous();
}

double share_of_dead_channels(const at::Tensor& values) {
  if (!values.isfinite().any().item<bool>()) return std::nan("");
  const at::Tensor channels =
      values.dim() == 0 ? values.view({1, 1})
                        : values.movedim(values.dim() == 4 || values.dim() == 5 ? 1 : -1, 0);
  return channels.reshape({channels.size(0), -1})
      .eq(0)
      .all(1)
      .to(at::kDouble)
      .mean()
      .item<double>();
}

}  // namespace

std::shared_ptr<const detail::Request> shared_request(const std::vector<std::string>& names) {
  return std::make_shared<detail::Request>(names);
}

const std::shared_ptr<const detail::Request>& all_reductions() {
  static const auto request = [] {
    std::vector<std::string> names{"dead_units"};
    for (const auto& reduction : everything().reductions()) names.push_back(reduction.name);
    return shared_request(names);
  }();
  return request;
}

at::Tensor tensor_of(const std::vector<double>& values, at::ScalarType type) {
  return at::tensor(at::ArrayRef<double>(values), at::kDouble).to(type);
}

at::Tensor normal(at::IntArrayRef sizes, unsigned seed) {
  return tensor_of(normal_values(c10::multiply_integers(sizes), 0, 1, seed)).view(sizes);
}

std::vector<at::Tensor> strided_samples(at::Device device) {
  const at::Tensor images = normal({3, 5, 8, 9}).relu();
  images.select(1, 2).zero_();
  images.select(3, 4).zero_();
  std::vector<at::Tensor> out;
  for (int i = 1; i <= static_cast<int>(detail::last_dtype); ++i) {
    const auto dtype = static_cast<detail::DType>(i);
    const at::ScalarType type = detail::scalar_type_of(dtype);
    at::Tensor values = images.mul(20);
    if (c10::isSignedType(type)) values.select(0, 0).neg_();
    if (!detail::is_integral(dtype))
      values.view(-1).slice(0, 1, 3).copy_(tensor_of({std::nan(""), HUGE_VAL}));
    // Multiples of 3 and 4, so that a magnitude is the same however it is computed.
    if (c10::isComplexType(type)) values = values.round().unsqueeze(-1).mul(tensor_of({3, -4}));
    const at::Tensor typed =
        (c10::isComplexType(type) ? at::view_as_complex(values) : values).to(type).to(device);
    out.push_back(typed);
    out.push_back(typed.slice(2, 1, 8, 2).select(0, 1));
  }
  const at::Tensor base = images.to(device);
  for (const at::Tensor& view :
       {base.contiguous(at::MemoryFormat::ChannelsLast),
        base.unsqueeze(2).contiguous(at::MemoryFormat::ChannelsLast3d), base.transpose(0, 3),
        base[0][0][0].expand({7, 9}), base[1][1][1][1], base.slice(1, 0, 0),
        base.view(-1).slice(0, 3), base.mul(std::nan(""))}) {
    out.push_back(view);
  }
  return out;
}

detail::Measurement finished(detail::Measurement measurement) {
  if (const auto pending = std::move(measurement.pending)) pending->finish(measurement);
  return measurement;
}

std::string differences(const detail::Measurement& measurement, const at::Tensor& dense) {
  std::string out;
  if (measurement.shape != dense.sizes().vec()) out += "shape\n";
  if (detail::scalar_type_of(measurement.dtype) != dense.scalar_type()) out += "dtype\n";
  if (const auto& raw = measurement.raw) {
    const at::Tensor expected = dense.contiguous();
    if (raw->size != expected.nbytes() ||
        (raw->size > 0 &&
         std::memcmp(raw->data.get(), expected.const_data_ptr(), raw->size) != 0)) {
      out += "raw bytes\n";
    }
  }
  if (measurement.request) {
    const at::Tensor values = as_float64(dense);
    const double* first = values.const_data_ptr<double>();
    out += differences(measurement.result, *measurement.request, {first, first + values.numel()},
                       share_of_dead_channels(values));
  }
  return out;
}

}  // namespace tensortap::test
