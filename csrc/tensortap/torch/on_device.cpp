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

/// Copies a small value, which may be kept for a long time and would hold a whole pinned buffer.
HostBytes copy_if_small(const HostBytes& bytes, std::size_t size) {
  if (size > 64U << 10U) return bytes;
  std::shared_ptr<std::byte> copy(new std::byte[size], std::default_delete<std::byte[]>());
  std::memcpy(copy.get(), bytes.get(), size);
  return copy;
}

/// Returns the channels and the pixels of one image, as cuda::Work takes them.
std::pair<std::int64_t, std::int64_t> layout_of(const at::Tensor& tensor) {
  if (tensor.is_contiguous() || !is_channels_last(tensor)) return {1, 1};
  return {tensor.size(1), tensor.numel() / (tensor.size(0) * tensor.size(1))};
}

bool readable_in_place(const at::Tensor& tensor, const Pass& pass) {
  if (!pass.needs_order()) return tensor.is_non_overlapping_and_dense();
  return tensor.is_contiguous() || is_channels_last(tensor);
}

void keep_only_shape(Measurement& measurement) {
  measurement = {measurement.dtype, std::move(measurement.shape)};
}

}  // namespace

OnDevice::OnDevice(std::shared_ptr<DeviceApi> api, std::function<void(const std::string&)> warn,
                   std::size_t max_staged_bytes)
    : api_(std::move(api)), warn_(std::move(warn)), staging_(api_, max_staged_bytes) {}

bool OnDevice::can_queue(c10::Device device) {
  if (!api_->capturing(api_->current_stream(device))) return true;
  if (!std::exchange(warned_about_capture_, true)) {
    warn_("A CUDA graph is being captured on " + device.str() +
          ", so only the shapes of some tensors are recorded. Save your own values after the "
          "replay, and run the steps that you want to save without the graph.");
  }
  return false;
}

OnDevice::DeviceState& OnDevice::state_of(c10::Device device) {
  const auto [found, is_new] = devices_.try_emplace(device);
  if (!is_new) return found->second;
  try {
    found->second.gpu = api_->gpu(device);
    found->second.has_kernels = found->second.gpu != nullptr;
  } catch (const Error& error) {
    disable_kernels(device, error.what());
  }
  return found->second;
}

void* OnDevice::stream_of(c10::Device device) const {
  return api_->native_handle(api_->current_stream(device));
}

bool OnDevice::has_kernels(c10::Device device, DType dtype) {
  const DeviceState& state = state_of(device);
  if (!state.has_kernels || !cuda::supports(dtype)) return false;
  if (const std::string problem = state.gpu->prepare(dtype); !problem.empty()) {
    disable_kernels(device, problem);
  }
  return state.has_kernels;
}

void OnDevice::disable_kernels(c10::Device device, const std::string& why) {
  DeviceState& state = devices_[device];
  state.has_kernels = false;
  // If the GPU itself has failed, recording stops and the writer reports it, so do not warn here.
  if (state.gpu != nullptr && !state.gpu->error().empty()) return;
  warn_(
      concat("The GPU kernels cannot run on ", device.str(), ": ", why,
             ". Recording goes on with ATen ops, which are much slower, and the watch sees less."));
}

std::vector<OnDevice::Group> OnDevice::make_groups(std::span<const Task> tasks, bool by_layout) {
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
    group.indices.push_back(task.indices);
    task.measurement->pending = std::move(pending);
  }
  return groups;
}

template <typename Queue>
void OnDevice::queue_guarded(const Group& group, const Queue& queue) {
  const c10::Device device = group.tensors[0].device();
  try {
    queue();
  } catch (const c10::OutOfMemoryError&) {
    for (Measurement* measurement : group.measurements) keep_only_shape(*measurement);
    if (std::exchange(warned_about_memory_, true)) return;
    warn_(concat("The device ", device.str(),
                 " had no memory left to reduce or copy a tensor, so only its shape is recorded. "
                 "Use a smaller batch, or save fewer tensors."));
  } catch (const std::exception&) {
    cuda::Gpu* gpu = state_of(device).gpu;
    if (gpu != nullptr) gpu->ask_for_error();
    if (gpu == nullptr || gpu->error().empty()) throw;
    for (StagedMeasurement* pending : group.pending) pending->add(gpu->failed_result(), {});
  }
}

void OnDevice::measure(std::span<const Task> tasks, const std::shared_ptr<const Request>& request,
                       bool raw) {
  const std::vector<Pass> passes = request ? passes_for(*request) : std::vector<Pass>();
  for (const Task& task : tasks) {
    if (raw) task.measurement->raw = Bytes{nullptr, task.tensor.nbytes()};
  }
  for (const Group& group : make_groups(tasks, std::ranges::any_of(passes, &Pass::needs_order))) {
    queue_guarded(group, [&] {
      // A single number, such as a loss, takes one op to copy and dozens to reduce.
      if (group.tensors.size() == 1 && group.tensors[0].numel() == 1 &&
          group.indices[0].first == 0) {
        return queue_copy(group.tensors[0], request, raw, *group.pending[0]);
      }
      for (const Pass& pass : passes) {
        if (!queue_kernels(group, pass, request)) queue_aten_ops(group, pass, request);
      }
      for (std::size_t i = 0; i < group.tensors.size(); ++i) {
        if (request) queue_custom(group.tensors[i], *request, *group.pending[i]);
        if (request && request->needs_channel_rms())
          queue_channel_rms(group.tensors[i], *group.pending[i]);
        if (request && request->needs_sketch())
          queue_sketch(group.tensors[i], group.indices[i], *group.pending[i]);
        if (raw) queue_copy(group.tensors[i], nullptr, true, *group.pending[i]);
      }
    });
  }
}

void OnDevice::check(std::span<const Task> tasks, const Check& check) {
  for (const Group& group : make_groups(tasks, false)) {
    for (Measurement* measurement : group.measurements)
      measurement->request = unowned(plain_request());
    queue_guarded(group, [&] {
      if (queue_kernels(group, {}, unowned(plain_request()), check)) return;
      const at::Tensor& first = group.tensors[0];
      // ATen ops cannot be made conditional, and torch has no norms for float8 or integers.
      const bool has_norms = first.element_size() > 1 && !is_integral(dtype_of(first));
      if (check.needs != nullptr || !has_norms || !can_queue(first.device())) {
        for (Measurement* measurement : group.measurements) keep_only_shape(*measurement);
      } else if (group.tensors.size() == 1 && first.numel() == 1) {
        queue_copy(first, unowned(plain_request()), false, *group.pending[0]);
      } else {
        queue_norms(group, check.wants_norm);
      }
    });
  }
}

bool OnDevice::queue_kernels(const Group& group, const Pass& pass,
                             const std::shared_ptr<const Request>& request, const Check& check) {
  const c10::Device device = group.tensors[0].device();
  const DType dtype = dtype_of(group.tensors[0]);
  if (!has_kernels(device, dtype)) return false;
  // The copies can be freed after the launch, since the allocator reuses memory in stream order.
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
    rows = state_of(device).gpu->reduce(
        {jobs, dtype, pass, stream_of(device), channels, pixels, check.sets, check.needs});
  } catch (const Error& error) {
    // If other code has broken a capture, every launch fails until the capture ends. That is no
    // reason to disable the kernels.
    if (can_queue(device)) disable_kernels(device, error.what());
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

void OnDevice::queue_aten_ops(const Group& group, const Pass& pass,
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
  const Staged staged = state_of(device).gpu != nullptr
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

void OnDevice::queue_channel_rms(const at::Tensor& tensor, StagedMeasurement& pending) {
  const std::int64_t channels = channels_of(sizes_of(tensor));
  if (channels > max_channels) return;
  aten::Queued<std::vector<double>> queued;
  if (has_kernels(tensor.device(), dtype_of(tensor))) {
    const at::Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
    const std::int64_t run =
        channels > 1 ? dense.strides()[channel_dimension(dense.dim())] : dense.numel();
    const cuda::ChannelWork work{
        {dense.const_data_ptr(), dense.numel()}, dtype_of(dense), channels, run};
    queued = {dense.new_empty({static_cast<std::int64_t>(work.result_bytes())},
                              dense.options().dtype(at::kByte)),
              [work](const std::byte* bytes) { return work.read_channels(bytes); }};
    state_of(dense.device())
        .gpu->sum_by_channel(work, queued.bytes.data_ptr(), stream_of(dense.device()));
  } else {
    queued = aten::queue_channel_rms(tensor, api_->has_float64(tensor.device()));
  }
  pending.add(send(queued.bytes),
              [read = std::move(queued.read)](const HostBytes& bytes, Measurement& out) {
                out.result.channel_rms = read(bytes.get());
              });
}

void OnDevice::queue_sketch(const at::Tensor& tensor, Indices indices, StagedMeasurement& pending) {
  if (indices.first < 0) return;
  if (indices.length == 0) indices.length = tensor.numel();
  const at::Tensor dense = tensor.contiguous();
  at::Tensor sums;
  if (has_kernels(dense.device(), dtype_of(dense))) {
    const cuda::SketchWork work{{dense.const_data_ptr(), dense.numel()}, dtype_of(dense), indices};
    sums = dense.new_empty({work.blocks(), sketch_size}, dense.options().dtype(at::kDouble));
    state_of(dense.device()).gpu->sketch(work, sums.data_ptr(), stream_of(dense.device()));
    if (work.blocks() > 1) sums = sums.sum(0);
  } else {
    sums = aten::sketch(dense, indices, api_->has_float64(dense.device()));
  }
  const bool is_float64 = sums.scalar_type() == at::kDouble;
  pending.add(send(sums), [is_float64](const HostBytes& bytes, Measurement& out) {
    aten::Unpacker in{bytes.get(), is_float64};
    out.result.sketch.resize(sketch_size);
    for (double& sum : out.result.sketch) sum = in.real();
  });
}

void OnDevice::queue_copy(const at::Tensor& tensor,
                          const std::shared_ptr<const Request>& reduced_on_host, bool raw,
                          StagedMeasurement& pending) {
  pending.add(send(tensor),
              [size = tensor.nbytes(), shape = tensor.sizes().vec(), request = reduced_on_host,
               raw](const HostBytes& bytes, Measurement& out) {
                if (request) out.result = reduce({bytes.get(), out.dtype, shape}, *request);
                if (raw) out.raw = Bytes{copy_if_small(bytes, size), size};
              });
}

Staged OnDevice::send(const at::Tensor& tensor) {
  cuda::Gpu* gpu = state_of(tensor.device()).gpu;
  if (gpu == nullptr) return staging_.put_copy(tensor);
  const at::Tensor dense = tensor.contiguous();
  return gpu->copy_to_host(dense.const_data_ptr(), dense.nbytes(), stream_of(tensor.device()));
}

std::optional<std::uint64_t> OnDevice::capture_on(c10::Device device) {
  if (!api_->capturing(api_->current_stream(device))) return std::nullopt;
  cuda::Gpu* gpu = state_of(device).gpu;
  // Without NVIDIA's driver, captures have no ids. They also contain none of our kernels.
  return gpu != nullptr ? gpu->capture_on(stream_of(device)) : 0;
}

Staged OnDevice::after_replay(c10::Device device, std::uint64_t capture, bool clears) {
  cuda::Gpu& gpu = *state_of(device).gpu;
  try {
    return gpu.after_replay(capture, stream_of(device), clears);
  } catch (const Error&) {
    if (gpu.error().empty()) throw;
    return gpu.failed_result();
  }
}

}  // namespace tensortap::detail
