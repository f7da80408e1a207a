#include "tensortap/torch/reducer.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/store/records.h"
#include "tensortap/torch/host.h"
#include "tensortap/torch/on_device.h"

namespace tensortap::detail {
namespace {

void require_elements(const at::Tensor& tensor) {
  if (has_elements(tensor)) return;
  fail(Error::Kind::argument,
       "The elements of a meta, fake, freed or wrapped tensor, or of this dtype, cannot be read. "
       "Record only its shape, or pass a plain tensor.");
}

Result reduce_on_host(const at::Tensor& tensor, const Request& request, const Indices& indices) {
  View view = view_of(tensor);
  view.indices = indices;
  return reduce(view, request, on_torch_threads);
}

}  // namespace

struct Reducer::State {
  /// Measures a CPU tensor now. Adds a tensor on a device to `tasks`.
  void start(const at::Tensor& tensor, bool raw, Measurement& out,
             std::vector<OnDevice::Task>& tasks, const Indices& indices = {}) {
    const Request* request = out.request.get();
    if (!request && !raw) return;
    if (!treats_cpu_as_device && is_plain_cpu(tensor)) {
      if (request) out.result = reduce_on_host(tensor, *request, indices);
      if (raw) out.raw = raw_copy(tensor, pool);
      return;
    }

    require_elements(tensor);
    const Unobserved unobserved;
    if (tensor.is_cpu() && !treats_cpu_as_device) {
      convert_and_measure(tensor, raw, indices, out);
    } else if (!on_device.can_queue(tensor.device())) {
      out.request = nullptr;
    } else if (at::Tensor plain = plain_form(tensor); plain.numel() > 0) {
      tasks.push_back({std::move(plain), &out, indices});
    } else {
      if (request) out.result = reduce({nullptr, out.dtype, out.shape}, *request);
      if (raw) out.raw = Bytes{pool.take(0), 0};
    }
  }

  /// Measures a CPU tensor that cannot be read in place, such as a sparse or a quantized one.
  void convert_and_measure(const at::Tensor& tensor, bool raw, const Indices& indices,
                           Measurement& out) {
    const bool sparse = is_sparse(tensor);
    const at::Tensor plain = raw || !sparse ? plain_form(tensor) : at::Tensor();
    if (out.request) {
      out.result = sparse ? reduce_sparse(tensor, *out.request)
                          : reduce_on_host(plain, *out.request, indices);
    }
    if (raw) out.raw = raw_copy(plain, pool);
  }

  void queue(std::span<const OnDevice::Task> tasks, const std::shared_ptr<const Request>& request,
             bool raw) {
    if (tasks.empty()) return;
    const Unobserved unobserved;
    on_device.measure(tasks, request, raw);
  }

  bool treats_cpu_as_device;
  OnDevice on_device;
  BufferPool pool{256U << 20U};
};

Reducer::Reducer() : Reducer([](const std::string& message) { TORCH_WARN(message); }) {}

Reducer::Reducer(Warn warn) : Reducer(std::move(warn), torch_device_api()) {}

Reducer::Reducer(Warn warn, std::shared_ptr<DeviceApi> api, std::size_t max_staged_bytes)
    : state_(new State{api->treats_cpu_as_device(),
                       {std::move(api), std::move(warn), max_staged_bytes}}) {}

Reducer::~Reducer() = default;

Measurement Reducer::measure(const at::Tensor& tensor,
                             const std::shared_ptr<const Request>& request, bool raw,
                             const Indices& indices) {
  std::vector<OnDevice::Task> tasks;
  Measurement out{dtype_of(tensor), shape_of(tensor), request};
  const bool skips_repeats = request && !raw && repeats_of(tensor) > 1 && request->can_repeat();
  const at::Tensor once = skips_repeats ? without_repeats(tensor) : at::Tensor();
  state_->start(skips_repeats ? once : tensor, raw, out, tasks, indices);
  state_->queue(tasks, request, raw);
  if (skips_repeats) expand(out, shape_of(once));
  return out;
}

std::vector<Measurement> Reducer::measure(std::span<const at::Tensor> tensors,
                                          const std::shared_ptr<const Request>& request, bool raw) {
  std::vector<OnDevice::Task> tasks;
  std::vector<Measurement> out;
  out.reserve(tensors.size());  // The tasks point into it.
  for (const at::Tensor& tensor : tensors) {
    out.push_back({dtype_of(tensor), shape_of(tensor), request});
    state_->start(tensor, raw, out.back(), tasks);
  }
  state_->queue(tasks, request, raw);
  return out;
}

std::optional<Summary> Reducer::summarize_on_host(const at::Tensor& tensor) const {
  if (state_->treats_cpu_as_device || !is_plain_cpu(tensor)) return std::nullopt;
  const std::int64_t times = tensor.is_contiguous() ? 1 : repeats_of(tensor);
  if (times == 1) return summarize(view_of(tensor), on_torch_threads);
  Result result{summarize(view_of(without_repeats(tensor)), on_torch_threads)};
  repeat(result, times);
  return result.summary;
}

std::vector<Measurement> Reducer::check(std::span<const at::Tensor> tensors, const Check& check) {
  const Unobserved unobserved;
  std::vector<OnDevice::Task> tasks;
  std::vector<Measurement> out;
  out.reserve(tensors.size());  // The tasks point into it.
  std::vector<std::pair<Measurement*, std::vector<std::int64_t>>> expanded;
  for (const at::Tensor& tensor : tensors) {
    out.push_back({dtype_of(tensor), shape_of(tensor)});
    const std::int64_t times = tensor.is_contiguous() ? 1 : repeats_of(tensor);
    // `after_replay` takes only the measurements that a kernel fills directly.
    if (times > 1 && !capture_on(tensor.device())) {
      tasks.push_back({plain_form(without_repeats(tensor)), &out.back()});
      expanded.emplace_back(&out.back(), shape_of(tasks.back().tensor));
    } else if (tensor.numel() > 0) {
      tasks.push_back({plain_form(tensor), &out.back()});
    }
  }
  state_->on_device.check(tasks, check);
  for (const auto& [measurement, once] : expanded) expand(*measurement, once);
  return out;
}

bool Reducer::is_on_host(const at::Tensor& tensor) const {
  return tensor.is_cpu() && !state_->treats_cpu_as_device;
}

bool Reducer::has_kernels(const at::Tensor& tensor) {
  return state_->on_device.has_kernels(tensor.device(), dtype_of(tensor));
}

std::optional<std::uint64_t> Reducer::capture_on(c10::Device device) {
  return state_->on_device.capture_on(device);
}

void Reducer::after_replay(c10::Device device, std::uint64_t capture,
                           std::span<Measurement* const> measurements, bool clears) {
  if (std::ranges::none_of(measurements,
                           [](auto* measurement) { return measurement->pending != nullptr; }))
    return;
  const Staged results = state_->on_device.after_replay(device, capture, clears);
  for (Measurement* measurement : measurements) {
    if (!measurement->pending) continue;  // Only its shape was taken.
    measurement->pending =
        static_cast<const StagedMeasurement&>(*measurement->pending).for_replay(results);
  }
}

void Reducer::commit() { state_->on_device.commit(); }

}  // namespace tensortap::detail
