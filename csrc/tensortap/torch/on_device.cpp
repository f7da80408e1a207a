#include "tensortap/torch/on_device.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/stats/cuda/compiler.h"
#include "tensortap/stats/reduce.h"
#include "tensortap/store/answers.h"
#include "tensortap/torch/aten_reduce.h"
#include "tensortap/torch/tensors.h"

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

/// The channels and the pixels of an image, as cuda::Work takes them.
std::pair<std::int64_t, std::int64_t> layout_of(const at::Tensor& tensor) {
  if (tensor.is_contiguous() || !is_channels_last(tensor)) return {1, 1};
  return {tensor.size(1), tensor.numel() / (tensor.size(0) * tensor.size(1))};
}

/// Only a histogram's sample depends on the order of the elements.
bool readable_in_place(const at::Tensor& tensor, const Pass& pass) {
  if (!pass.histogram) return tensor.is_non_overlapping_and_dense();
  return tensor.is_contiguous() || is_channels_last(tensor);
}

void keep_only_shape(Measurement& measurement) {
  measurement = {measurement.dtype, std::move(measurement.shape)};
}

}  // namespace

OnDevice::OnDevice(std::shared_ptr<DeviceApi> api, std::function<void(const std::string&)> warn,
                   std::size_t most_staged_bytes)
    : api_(std::move(api)), warn_(std::move(warn)), staging_(api_, most_staged_bytes) {}

bool OnDevice::available(c10::Device device) {
  if (!api_->capturing(api_->current_stream(device))) return true;
  if (!std::exchange(warned_of_capture_, true)) {
    warn_("A CUDA graph is being captured on " + device.str() +
          ", so only the shapes of some tensors are recorded. Save your own values after the "
          "replay, and run the steps that you want to save without the graph.");
  }
  return false;
}

OnDevice::Known& OnDevice::known(c10::Device device) {
  const auto [found, is_new] = known_.try_emplace(device);
  if (!is_new) return found->second;
  try {
    found->second.gpu = api_->gpu(device);
    found->second.has_kernels = found->second.gpu != nullptr;
  } catch (const Error& error) {
    give_up_kernels(device, error.what());
  }
  return found->second;
}

void* OnDevice::stream_of(c10::Device device) const {
  return api_->native_handle(api_->current_stream(device));
}

bool OnDevice::has_kernels(c10::Device device, DType dtype) {
  const Known& it = known(device);
  if (!it.has_kernels || !cuda::supports(dtype)) return false;
  if (const std::string fault = it.gpu->prepare(dtype); !fault.empty()) {
    give_up_kernels(device, fault);
  }
  return it.has_kernels;
}

void OnDevice::give_up_kernels(c10::Device device, const std::string& why) {
  Known& it = known_[device];
  it.has_kernels = false;
  // If the GPU itself has failed, the writer says so, and nothing goes on.
  if (it.gpu != nullptr && !it.gpu->error().empty()) return;
  warn_(
      concat("The GPU kernels cannot run on ", device.str(), ": ", why,
             ". Recording goes on with ATen ops, which are much slower, and the watch sees less."));
}

std::vector<OnDevice::Group> OnDevice::group(std::span<const Task> tasks, bool by_layout) {
  std::vector<Group> groups;
  for (const Task& task : tasks) {
    const at::Tensor& tensor = task.tensor;
    const auto found = std::ranges::find_if(groups, [&](const Group& group) {
      const at::Tensor& first = group.tensors[0];
      return first.device() == tensor.device() && first.scalar_type() == tensor.scalar_type() &&
             (!by_layout || layout_of(first) == layout_of(tensor));
    });
    Group& group = found != groups.end() ? *found : groups.emplace_back();
    auto pending = std::make_shared<StagedMeasurement>();
    group.tensors.push_back(tensor);
    group.measurements.push_back(task.measurement);
    group.pending.push_back(pending.get());
    task.measurement->pending = std::move(pending);
  }
  return groups;
}

template <typename Queue>
void OnDevice::guarded(const Group& group, const Queue& queue) {
  const c10::Device device = group.tensors[0].device();
  try {
    queue();
  } catch (const c10::OutOfMemoryError&) {
    for (Measurement* measurement : group.measurements) keep_only_shape(*measurement);
    if (std::exchange(warned_of_memory_, true)) return;
    warn_(concat("The device ", device.str(),
                 " had no memory left to reduce or copy a tensor, so only its shape is recorded. "
                 "Use a smaller batch, or save fewer tensors."));
  } catch (const std::exception&) {
    cuda::Gpu* gpu = known(device).gpu;
    if (gpu != nullptr) gpu->ask_for_error();
    if (gpu == nullptr || gpu->error().empty()) throw;
    for (StagedMeasurement* pending : group.pending) pending->add(gpu->nothing(), {});
  }
}

void OnDevice::measure(std::span<const Task> tasks, const std::shared_ptr<const Request>& request,
                       bool raw) {
  const std::vector<Pass> passes = request ? passes_for(*request) : std::vector<Pass>();
  for (const Task& task : tasks) {
    if (raw) task.measurement->raw = Bytes{nullptr, task.tensor.nbytes()};
  }
  for (const Group& one : group(tasks, std::ranges::any_of(passes, &Pass::histogram))) {
    guarded(one, [&] {
      // A single number, such as a loss, takes one op to copy and dozens to reduce.
      if (one.tensors.size() == 1 && one.tensors[0].numel() == 1) {
        return queue_copy(one.tensors[0], request, raw, *one.pending[0]);
      }
      for (const Pass& pass : passes) {
        if (!queue_kernels(one, pass, request)) queue_by_aten(one, pass, request);
      }
      for (std::size_t i = 0; i < one.tensors.size(); ++i) {
        if (request) queue_custom(one.tensors[i], *request, *one.pending[i]);
        if (raw) queue_copy(one.tensors[i], nullptr, true, *one.pending[i]);
      }
    });
  }
}

void OnDevice::check(std::span<const Task> tasks, const Check& check) {
  for (const Group& one : group(tasks, false)) {
    for (Measurement* measurement : one.measurements)
      measurement->request = unowned(plain_request());
    guarded(one, [&] {
      if (queue_kernels(one, {}, unowned(plain_request()), check)) return;
      const at::Tensor& first = one.tensors[0];
      // ATen ops cannot be skipped on the device, and torch has no norms of float8 or integers.
      const bool has_norms = first.element_size() > 1 && !is_integral(dtype_of(first));
      if (check.needs != nullptr || !has_norms || !available(first.device())) {
        for (Measurement* measurement : one.measurements) keep_only_shape(*measurement);
      } else if (one.tensors.size() == 1 && first.numel() == 1) {
        queue_copy(first, unowned(plain_request()), false, *one.pending[0]);
      } else {
        queue_norms(one, check.wants_norm);
      }
    });
  }
}

bool OnDevice::queue_kernels(const Group& group, const Pass& pass,
                             const std::shared_ptr<const Request>& request, const Check& check) {
  const c10::Device device = group.tensors[0].device();
  const DType dtype = dtype_of(group.tensors[0]);
  if (!has_kernels(device, dtype)) return false;
  // The copies may be freed at once: the allocator reuses their memory in stream order.
  std::vector<at::Tensor> copies;
  std::vector<cuda::Job> jobs;
  jobs.reserve(group.tensors.size());
  for (const at::Tensor& given : group.tensors) {
    const at::Tensor& tensor =
        readable_in_place(given, pass) ? given : copies.emplace_back(given.contiguous());
    jobs.push_back({tensor.const_data_ptr(), tensor.numel()});
  }
  const auto [channels, pixels] = layout_of(group.tensors[0]);
  std::vector<Staged> rows;
  try {
    rows = known(device).gpu->reduce(
        {jobs, dtype, pass, stream_of(device), channels, pixels, check.sets, check.needs});
  } catch (const Error& error) {
    // Once other code has broken a capture, every launch fails until that capture ends.
    if (available(device)) give_up_kernels(device, error.what());
    return false;
  }
  for (std::size_t i = 0; i < rows.size(); ++i) {
    group.pending[i]->add(std::move(rows[i]),
                          [pass, request](const HostBytes& row, Measurement& out) {
                            if (auto found = cuda::read_row(row.get(), pass)) {
                              fill_in(out.result, *request, pass.absolute, std::move(*found));
                            } else {
                              out.request = nullptr;
                            }
                          });
  }
  return true;
}

void OnDevice::queue_by_aten(const Group& group, const Pass& pass,
                             const std::shared_ptr<const Request>& request) {
  for (std::size_t i = 0; i < group.tensors.size(); ++i) {
    const at::Tensor& tensor = group.tensors[i];
    auto queued = aten::queue_pass(tensor, pass, api_->has_float64(tensor.device()));
    group.pending[i]->add(send(queued.bytes),
                          [read = std::move(queued.read), absolute = pass.absolute, request](
                              const HostBytes& bytes, Measurement& out) {
                            fill_in(out.result, *request, absolute, read(bytes.get()));
                          });
  }
}

void OnDevice::queue_norms(const Group& group, bool with_l2) {
  const c10::Device device = group.tensors[0].device();
  const aten::Norms norms(group.tensors, with_l2);
  const Staged staged = known(device).gpu != nullptr
                            ? send(norms.stacked())
                            : staging_.put(device, norms.bytes(),
                                           [&](const at::Tensor& slot) { norms.stack_into(slot); });
  for (std::size_t i = 0; i < group.tensors.size(); ++i) {
    group.measurements[i]->request = unowned(norms_request(with_l2));
    group.pending[i]->add(staged,
                          [read = norms.reader(i)](const HostBytes& bytes, Measurement& out) {
                            out.result.summary = read(bytes.get());
                          });
  }
}

void OnDevice::queue_custom(const at::Tensor& tensor, const Request& request,
                            StagedMeasurement& pending) {
  for (std::size_t i = 0; i < request.extras().size(); ++i) {
    if (request.extras()[i].op != Reduction::Op::custom) continue;
    auto queued =
        aten::queue_custom(tensor, request.extras()[i], api_->has_float64(tensor.device()));
    pending.add(send(queued.bytes),
                [read = std::move(queued.read), i](const HostBytes& bytes, Measurement& out) {
                  if (out.result.summary.finite > 0) out.result.extras.at(i) = read(bytes.get());
                });
  }
}

void OnDevice::queue_copy(const at::Tensor& tensor,
                          const std::shared_ptr<const Request>& reduced_on_host, bool raw,
                          StagedMeasurement& pending) {
  pending.add(send(tensor), [size = tensor.nbytes(), request = reduced_on_host, raw](
                                const HostBytes& bytes, Measurement& out) {
    if (request) out.result = reduce({bytes.get(), out.dtype, out.shape}, *request);
    if (raw) out.raw = Bytes{own_if_small(bytes, size), size};
  });
}

Staged OnDevice::send(const at::Tensor& tensor) {
  cuda::Gpu* gpu = known(tensor.device()).gpu;
  if (gpu == nullptr) return staging_.put_copy(tensor);
  const at::Tensor dense = tensor.contiguous();
  return gpu->copy_to_host(dense.const_data_ptr(), dense.nbytes(), stream_of(tensor.device()));
}

std::optional<std::uint64_t> OnDevice::capture_on(c10::Device device) {
  if (!api_->capturing(api_->current_stream(device))) return std::nullopt;
  cuda::Gpu* gpu = known(device).gpu;
  // Without NVIDIA's driver captures cannot be told apart, and nothing of ours is in them.
  return gpu != nullptr ? gpu->capture_on(stream_of(device)) : 0;
}

Staged OnDevice::after_replay(c10::Device device, std::uint64_t capture, bool clears) {
  cuda::Gpu& gpu = *known(device).gpu;
  try {
    return gpu.after_replay(capture, stream_of(device), clears);
  } catch (const Error&) {
    if (gpu.error().empty()) throw;
    return gpu.nothing();
  }
}

}  // namespace tensortap::detail
