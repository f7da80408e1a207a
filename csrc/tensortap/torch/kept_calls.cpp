#include "tensortap/torch/kept_calls.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "tensortap/torch/proxy_tensor.h"

namespace tensortap::detail {
namespace {

constexpr std::size_t most_kept_calls = 1024;
/// A step of training may begin with many rollouts, which need not fill the room.
constexpr std::size_t most_calls_without_graph = 16;
/// A device finishes a step before the host has queued this many more.
constexpr std::size_t most_steps = 3;
/// The version of a gradient that will come from a compiled graph.
constexpr std::int64_t must_be_copied = -1;

std::optional<at::ScalarType> autocast_on(c10::DeviceType device) {
  if (!at::autocast::is_autocast_available(device) || !at::autocast::is_autocast_enabled(device)) {
    return std::nullopt;
  }
  return at::autocast::get_autocast_dtype(device);
}

KeptTensor random_state_of(c10::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  return {c10::DeviceTypeName(device.type(), /*lower_case=*/true), generator.get_state()};
}

at::Tensor copy_of(const at::Tensor& tensor) {
  return repeats_of(tensor) > 1 ? without_repeats(tensor).clone().expand(tensor.sizes())
                                : tensor.clone();
}

bool can_keep(const at::Tensor& tensor) {
  return has_elements(tensor) && !tensor.is_nested() && !tensor.is_quantized() &&
         tensor.layout() == at::kStrided;
}

}  // namespace

void KeptCalls::begin_step(const Step& step) {
  if (steps_.size() == most_steps) steps_.pop_front();
  steps_.push_back({step});
  is_open_ = true;
  saw_model_call_ = false;
}

void KeptCalls::end_step() {
  is_open_ = false;
  running_ = undescribed_ = nullptr;
}

void KeptCalls::on_call(const Layer& layer, Phase phase, const CallTensors& tensors,
                        bool is_within_call) {
  if (!is_open_) return;
  // Python does not report a call that throws.
  if (phase == Phase::before && layer.is_root && !is_within_call && running_ != nullptr &&
      (running_->is_root || !layer.is_loss)) {
    running_ = nullptr;
  }
  if (running_ == nullptr) {
    // A layer without children may be reported only once it has run.
    const bool is_whole_call = phase == Phase::after && !layer.has_children && !layer.is_root;
    if (phase != Phase::before && !is_whole_call) return;
    begin_call(layer, tensors);
    if (!is_whole_call) return;
  } else if (&layer != running_) {
    if (inner_autocast_.size() == 2) inner_autocast_.pop_back();
    inner_autocast_.push_back(autocast_on(device_));
    return;
  }
  depth_ += phase == Phase::before ? 1 : -1;
  if (depth_ > 0) return;
  running_ = nullptr;
  if (is_kept_ && phase == Phase::after) follow_outputs(tensors);
}

void KeptCalls::begin_call(const Layer& layer, const CallTensors& tensors) {
  KeptStep& step = steps_.back();
  const bool has_graph = c10::GradMode::is_enabled();
  running_ = &layer;
  depth_ = 1;
  inner_autocast_.clear();
  saw_model_call_ |= layer.is_root && !layer.is_loss;
  step.has_current_weights = true;
  is_kept_ = !step.is_too_large && (has_graph || step.calls.size() < most_calls_without_graph);
  if (is_kept_ && step.calls.size() == most_kept_calls) step.is_too_large = true;
  is_kept_ &= !step.is_too_large;
  if (!is_kept_) return;

  c10::Device device(at::kCPU);
  for (const auto& [key, tensor] : tensors.inputs) {
    if (device.is_cpu() && is_on_accelerator(tensor)) device = tensor.device();
  }
  device_ = device.type();
  KeptCall& call = step.calls.emplace_back(KeptCall{&layer, has_graph, true, autocast_on(device_)});
  const Unobserved unobserved;
  for (const auto& [key, tensor] : tensors.inputs) {
    // The predictions that a loss module is given can be computed again, and may be huge.
    if (layer.is_loss && (tensor.requires_grad() || tensor.is_meta())) continue;
    // The model may change an input in place, and a loop may fill the same tensor with each batch.
    call.has_all_inputs = call.has_all_inputs && can_keep(tensor) && has_room_for(step, tensor) &&
                          observer_.if_memory_allows([&] {
                            call.inputs.push_back({key, copy_of(tensor), tensor.requires_grad()});
                          });
  }
  if (layer.is_loss) return;
  call.random_states.push_back(random_state_of(at::kCPU));
  if (device.is_cuda()) call.random_states.push_back(random_state_of(device));
  undescribed_ = &layer;
}

void KeptCalls::follow_outputs(const CallTensors& tensors) {
  KeptStep& step = steps_.back();
  if (step.calls.empty()) return;  // The weights have been updated within the call.
  KeptCall& call = step.calls.back();
  // Accelerate turns autocast on within the model's call, around all of its `forward`.
  if (!call.autocast && !inner_autocast_.empty() &&
      inner_autocast_.front() == inner_autocast_.back()) {
    call.autocast = inner_autocast_.front();
  }
  if (call.layer->is_loss || !call.has_graph) return;
  for (const auto& [key, tensor] : tensors.outputs) {
    if (!tensor.requires_grad() || tensor.is_leaf() || !can_keep(tensor)) continue;
    const auto index = static_cast<std::int32_t>(step.gradients.size());
    call.gradients.push_back(step.gradients.size());
    step.gradients.push_back(
        {key, {}, /*requires_grad=*/false, is_proxy(tensor) ? must_be_copied : 0});
    detail::on_gradient(tensor, report_to(listener_, {.of = AwaitedGradient::Of::snapshot,
                                                      .step = step.step,
                                                      .index = index}));
  }
}

bool KeptCalls::has_room_for(KeptStep& step, const at::Tensor& tensor) const {
  step.bytes += tensor.numel() * tensor.element_size();
  step.is_too_large |= step.bytes > max_bytes_;
  return !step.is_too_large;
}

void KeptCalls::describe_arguments(const Layer& layer, const std::string& arguments) {
  undescribed_ = nullptr;
  if (!is_open_) return;
  for (KeptCall& call : steps_.back().calls) {
    if (call.layer != &layer || call.arguments) continue;
    call.arguments = arguments;
    return;
  }
}

void KeptCalls::on_gradient(const AwaitedGradient& awaited, const at::Tensor& gradient) {
  KeptStep* step = find(awaited.step);
  if (step == nullptr || std::cmp_greater_equal(awaited.index, step->gradients.size()) ||
      !can_keep(gradient))
    return;
  KeptTensor& kept = step->gradients[awaited.index];
  if (!kept.tensor.defined() && !has_room_for(*step, gradient)) return;
  step->has_current_weights |= is_open_ && step == &steps_.back();
  const Unobserved unobserved;
  observer_.if_memory_allows([&] {
    // A compiled graph overwrites its gradient. Any other is only held, since it may be huge.
    kept.tensor = kept.tensor.defined()            ? kept.tensor + gradient
                  : kept.version == must_be_copied ? gradient.clone()
                                                   : gradient;
    kept.version = kept.tensor._version();
    kept.is_written = false;
  });
}

void KeptCalls::on_update(bool is_last) {
  while (steps_.size() > (is_open_ ? 1 : 0)) steps_.pop_front();
  if (!is_open_) return;
  KeptStep& step = steps_.back();
  step.has_current_weights = false;
  step.has_had_update = !is_last;
  if (!is_last) return;
  step.calls.clear();
  for (KeptTensor& gradient : step.gradients) gradient.tensor.reset();
  step.bytes = 0;
}

void KeptCalls::forget_steps_before(std::int64_t global_step) {
  while (steps_.size() > (is_open_ ? 1 : 0) && steps_.front().step.global < global_step)
    steps_.pop_front();
}

KeptStep* KeptCalls::find(const Step& step) {
  const auto found = std::ranges::find(steps_, step, &KeptStep::step);
  return found != steps_.end() ? &*found : nullptr;
}

}  // namespace tensortap::detail
