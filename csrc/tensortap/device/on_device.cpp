#include "tensortap/device/on_device.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "tensortap/device/aten_reduce.h"
#include "tensortap/device/fused.h"
#include "tensortap/device/tensors.h"
#include "tensortap/text.h"

namespace tensortap::detail {
namespace {

using HostBytes = std::shared_ptr<const std::byte>;

/// A small value may be kept for long, and must not hold a whole pinned buffer meanwhile.
HostBytes own_if_small(const HostBytes& bytes, std::size_t size) {
  if (size > 64U << 10U) return bytes;
  std::shared_ptr<std::byte> copy(new std::byte[size], std::default_delete<std::byte[]>());
  std::memcpy(copy.get(), bytes.get(), size);
  return copy;
}

}  // namespace

OnDevice::OnDevice(std::shared_ptr<DeviceApi> api, std::function<void(const std::string&)> warn,
                   std::size_t most_staged_bytes)
    : api_(std::move(api)), warn_(std::move(warn)), staging_(api_, most_staged_bytes) {}

bool OnDevice::available(c10::Device device) {
  if (!api_->capturing(api_->current_stream(device))) return true;
  if (!std::exchange(warned_of_capture_, true)) {
    warn_("A CUDA graph is being captured on " + device.str() +
          ", so only shapes are recorded, and nothing when the graph is replayed. Run the steps "
          "that you want to record without the graph.");
  }
  return false;
}

void OnDevice::measure(std::span<const Task> tasks, const std::shared_ptr<const Request>& request,
                       bool raw) {
  std::vector<Group> groups;
  for (const auto& [tensor, measurement] : tasks) {
    const auto fits = [&, &tensor = tensor](const Group& group) {
      return group.tensors.size() < cuda::most_jobs &&
             group.tensors[0].device() == tensor.device() &&
             group.tensors[0].scalar_type() == tensor.scalar_type();
    };
    const auto found = std::find_if(groups.begin(), groups.end(), fits);
    Group& group = found != groups.end() ? *found : groups.emplace_back();
    auto pending = std::make_shared<StagedMeasurement>();
    group.tensors.push_back(tensor);
    group.pending.push_back(pending.get());
    measurement->pending = std::move(pending);
    if (raw) measurement->raw = Bytes{nullptr, tensor.nbytes()};
  }

  const std::vector<Pass> passes = request ? passes_for(*request) : std::vector<Pass>();
  for (const Group& group : groups) {
    for (const Pass& pass : passes) {
      if (!queue_fused(group, pass, request)) queue_by_aten(group, pass, request);
    }
    for (std::size_t i = 0; i < group.tensors.size(); ++i) {
      if (request) queue_extras(group.tensors[i], *request, *group.pending[i]);
      if (raw) queue_raw(group.tensors[i], *group.pending[i]);
    }
  }
}

bool OnDevice::fused_for(const at::Tensor& tensor) {
  const c10::Device device = tensor.device();
  if (!cuda::supports(dtype_of(tensor)) || api_->kernels(device) == nullptr) return false;
  if (!fused_works_.contains(device)) {
    const std::string fault = check_fused(api_, device);
    fused_works_[device] = true;
    if (!fault.empty()) give_up_fused(device, fault);
  }
  return fused_works_[device];
}

void OnDevice::give_up_fused(c10::Device device, const std::string& why) {
  fused_works_[device] = false;
  warn_(concat("The fused kernels do not work on ", device.str(), ": ", why,
               ". Recording goes on with ATen ops, which are slower. Building tensortap with the "
               "nvcc of torch's own CUDA version may mend this."));
}

bool OnDevice::queue_fused(const Group& group, const Pass& pass,
                           const std::shared_ptr<const Request>& request) {
  if (!fused_for(group.tensors[0])) return false;
  auto [output, error] = launch_fused(*api_, staging_, group.tensors, pass);
  if (error != nullptr) {
    give_up_fused(group.tensors[0].device(), error);
    return false;
  }
  for (StagedMeasurement* pending : group.pending) {
    pending->add(output, [pass, request](const HostBytes& bytes, Measurement& out) {
      fill_in(out.result, *request, pass.absolute, cuda::read_output(bytes.get(), pass));
    });
    output.offset += cuda::output_bytes(pass);
  }
  return true;
}

void OnDevice::queue_by_aten(const Group& group, const Pass& pass,
                             const std::shared_ptr<const Request>& request) {
  for (std::size_t i = 0; i < group.tensors.size(); ++i) {
    const at::Tensor& tensor = group.tensors[i];
    auto queued = aten::queue_pass(tensor, pass, api_->has_float64(tensor.device()));
    group.pending[i]->add(staging_.put_copy(queued.bytes),
                          [read = std::move(queued.read), absolute = pass.absolute, request](
                              const HostBytes& bytes, Measurement& out) {
                            fill_in(out.result, *request, absolute, read(bytes.get()));
                          });
  }
}

void OnDevice::queue_extras(const at::Tensor& tensor, const Request& request,
                            StagedMeasurement& pending) {
  for (std::size_t i = 0; i < request.extras().size(); ++i) {
    if (request.extras()[i].op == Reduction::Op::quantile) continue;
    auto queued =
        aten::queue_extra(tensor, request.extras()[i], api_->has_float64(tensor.device()));
    pending.add(staging_.put_copy(queued.bytes),
                [read = std::move(queued.read), i](const HostBytes& bytes, Measurement& out) {
                  if (out.result.summary.finite > 0) out.result.extras.at(i) = read(bytes.get());
                });
  }
}

void OnDevice::queue_raw(const at::Tensor& tensor, StagedMeasurement& pending) {
  pending.add(staging_.put_copy(tensor),
              [size = tensor.nbytes()](const HostBytes& bytes, Measurement& out) {
                out.raw = Bytes{own_if_small(bytes, size), size};
              });
}

}  // namespace tensortap::detail
