#include "tensortap/device/fused.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include <cmath>
#include <vector>

#include "tensortap/device/aten_reduce.h"
#include "tensortap/device/tensors.h"
#include "tensortap/text.h"

namespace tensortap::detail {
namespace {

/// Only a histogram's sample depends on the order of the elements.
bool readable_in_place(const at::Tensor& tensor, const Pass& pass) {
  if (!pass.histogram) return tensor.is_non_overlapping_and_dense();
  return tensor.is_contiguous() || is_channels_last(tensor);
}

cuda::Job job_for(const at::Tensor& tensor) {
  cuda::Job job{tensor.const_data_ptr(), tensor.numel()};
  if (!tensor.is_contiguous() && is_channels_last(tensor)) {
    job.channels = tensor.size(1);
    job.pixels = job.count / (tensor.size(0) * job.channels);
  }
  return job;
}

/// Spans several blocks, starts off a 16-byte boundary, and has zeros, a NaN and an Inf.
at::Tensor check_values(c10::Device device, at::ScalarType type) {
  const at::Tensor values =
      at::arange(20'004, at::device(device).dtype(at::kFloat)).sin_().mul_(3).add_(1).to(type);
  values.slice(0, 100, 150).fill_(0);
  values.slice(0, 9000, 9001).fill_(std::nan(""));
  values.slice(0, 17'000, 17'002).fill_(-HUGE_VAL);
  return values.slice(0, 1);
}

bool agree(const PassResult& a, const PassResult& b) {
  const Summary& x = a.summary;
  const Summary& y = b.summary;
  const auto near = [](double p, double q, double scale) {
    return std::abs(p - q) <= 1e-4 * scale;
  };
  return x.finite == y.finite && x.nans == y.nans && x.infs == y.infs && x.zeros == y.zeros &&
         x.min == y.min && x.max == y.max && near(x.sum, y.sum, y.l1) && near(x.l1, y.l1, y.l1) &&
         near(x.spread, y.spread, y.spread) && a.quantiles == b.quantiles &&
         a.histogram.edges == b.histogram.edges && a.histogram.counts == b.histogram.counts;
}

}  // namespace

Launched launch_fused(DeviceApi& api, Staging& staging, std::span<const at::Tensor> tensors,
                      const Pass& pass) {
  const c10::Device device = tensors.front().device();
  const DType dtype = dtype_of(tensors.front());
  const c10::DeviceGuard on_device(device);
  // The copies and the scratch may be freed at once: the allocator reuses them in stream order.
  std::vector<at::Tensor> copies;
  std::vector<cuda::Job> jobs;
  jobs.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    jobs.push_back(job_for(
        readable_in_place(tensor, pass) ? tensor : copies.emplace_back(tensor.contiguous())));
  }
  const cuda::Kernels& kernels = *api.kernels(device);
  const at::Tensor scratch =
      at::empty({static_cast<std::int64_t>(kernels.scratch_bytes(jobs, dtype))},
                at::device(device).dtype(at::kByte));
  Launched out;
  out.outputs =
      staging.put(device, jobs.size() * cuda::output_bytes(pass), [&](const at::Tensor& slot) {
        out.error =
            kernels.launch({jobs, dtype, pass, static_cast<std::byte*>(slot.mutable_data_ptr()),
                            static_cast<std::byte*>(scratch.mutable_data_ptr()), device.index(),
                            api.native_handle(api.current_stream(device))});
      });
  return out;
}

std::string check_fused(const std::shared_ptr<DeviceApi>& api, c10::Device device) {
  const Pass pass{false, true, {37.3}};
  Staging staging(api, 1U << 16U);
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf, at::kDouble}) {
    const at::Tensor values = check_values(device, type);
    const Launched fused = launch_fused(*api, staging, {&values, 1}, pass);
    if (fused.error != nullptr) return fused.error;
    const auto expected = aten::queue_pass(values, pass, api->has_float64(device));
    const Staged staged = staging.put_copy(expected.bytes);
    if (!agree(cuda::read_output(fused.outputs.wait().get(), pass),
               expected.read(staged.wait().get()))) {
      return concat("they disagree with ATen on ", name_of(dtype_of(type)));
    }
  }
  return {};
}

}  // namespace tensortap::detail
