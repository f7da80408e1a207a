#include "tensortap/torch/light_watch.h"

#include <algorithm>
#include <ranges>

#include "tensortap/stats/cuda/gpu.h"
#include "tensortap/store/answers.h"

namespace tensortap::detail {
namespace {

/// A call's input was nearly always seen just before, as another call's output or input.
constexpr std::size_t recalled_tensors = 12;
/// The gradient of a larger output, such as a language model's logits, is not worth its read.
constexpr std::int64_t largest_output_gradient = std::int64_t{1} << 22U;

bool gives_loss(const Layer& layer, const KeyedTensor& output) {
  return layer.is_loss || (layer.is_root && output.key == "loss");
}

std::span<const std::int64_t> sizes_of(const at::Tensor& tensor) {
  return {tensor.sizes().data(), tensor.sizes().size()};
}

}  // namespace

void LightWatch::Forward::clear() {
  calls.clear();
  stack.clear();
  uses.clear();
  held.clear();
  bytes_read = 0;
}

bool LightWatch::Forward::is_within(std::int32_t inner, std::int32_t outer) const {
  if (inner == outer) return false;
  while (inner > outer) inner = calls[inner].parent;
  return inner == outer;
}

LightWatch::Forward& LightWatch::forward() {
  const auto thread = std::this_thread::get_id();
  auto found = std::ranges::find(forwards_, thread, &Forward::thread);
  if (found != forwards_.end()) return *found;
  // DataParallel starts new threads for each forward.
  found = std::ranges::find_if(forwards_, [](const Forward& one) { return one.calls.empty(); });
  Forward& idle = found != forwards_.end() ? *found : forwards_.emplace_back();
  idle.thread = thread;
  return idle;
}

void LightWatch::restart() {
  ++round_;
  next_position_ = 0;
  offered_.clear();
  for (Forward& one : forwards_) one.clear();
}

bool LightWatch::is_within_call() { return !forward().stack.empty(); }

void LightWatch::offer(const at::Tensor& tensor, const Measurement& measurement) {
  const bool has_summary = measurement.raw ? is_single(measurement) : bool(measurement.request);
  if (has_summary) offered_.emplace_back(tensor.unsafeGetTensorImpl(), measurement);
}

void LightWatch::begin_call(Layer& layer, const CallTensors& tensors) {
  Forward& now = forward();
  // Python does not report a call that throws.
  if (layer.is_root) abandon_call(layer);
  if (now.calls.size() < most_events) now.stack.push_back(add_call(now, layer, tensors));
  offered_.clear();
}

void LightWatch::abandon_call(const Layer& layer) {
  Forward& now = forward();
  const auto is_its = [&](std::int32_t call) { return now.calls[call].layer == &layer; };
  now.stack.erase(std::ranges::find_if(now.stack, is_its), now.stack.end());
  if (now.stack.empty()) now.clear();
}

bool LightWatch::end_call(Layer& layer, const CallTensors& tensors, Trace& trace,
                          std::vector<Output>& outputs) {
  Forward& now = forward();
  std::size_t depth = now.stack.size();
  while (depth > 0 && now.calls[now.stack[depth - 1]].layer != &layer) --depth;
  if (depth == 0 && now.calls.size() >= most_events) return false;
  // A module without children is reported only once it has run.
  const std::int32_t call = depth > 0 ? now.stack[depth - 1] : add_call(now, layer, tensors);
  if (depth > 0) now.stack.resize(depth - 1);
  add_outputs(now, call, tensors, trace);
  offered_.clear();
  if (call > 0) return false;

  add_events(now, trace);
  for (const auto& [key, tensor] : tensors.outputs) {
    if (!tensor.requires_grad() || tensor.is_leaf()) continue;
    outputs.push_back(
        {tensor, &catalog_.of_call(layer, now.calls[0].index, TensorKind::output, key)});
  }
  // One of several outputs may also be used within the model, as an encoder's is. Its gradient then
  // does not tell a fault in the loss from one in the model.
  if (outputs.size() > 1) {
    for (Output& output : outputs) output.slot = nullptr;
  }
  now.clear();
  return true;
}

std::int32_t LightWatch::add_call(Forward& now, Layer& layer, const CallTensors& tensors) {
  if (std::exchange(layer.counted_in, round_) != round_) {
    layer.light_calls = 0;
    layer.position = next_position_++;
  }
  const auto call = static_cast<std::int32_t>(now.calls.size());
  now.calls.push_back({&layer, layer.light_calls++, now.stack.empty() ? -1 : now.stack.back(),
                       static_cast<std::int32_t>(now.uses.size())});
  const bool has_graph = std::ranges::any_of(
      tensors.inputs, [](const KeyedTensor& input) { return input.tensor.requires_grad(); });
  bool is_first = true;
  for (const KeyedTensor& input : tensors.inputs) {
    if (!can_be_nonfinite(input.tensor)) continue;
    const auto is_it = [&](const KeyedTensor& output) {
      return output.tensor.is_same(input.tensor);
    };
    if (std::ranges::any_of(tensors.outputs, is_it)) {
      now.calls[call].lost_input = true;  // The call may have changed it in place.
      continue;
    }
    const std::int32_t held = add_use(now, call, TensorKind::input, input, tensors.in_graph);
    // Masks and position tables are often freed early, and are seldom the cause.
    now.uses.back().must_be_read =
        std::exchange(is_first, false) || !has_graph || input.tensor.requires_grad();
    if (call == 0 && layer.is_root && !layer.is_loss) read_now(now, held, input.tensor, {});
  }
  return call;
}

std::int32_t LightWatch::add_use(Forward& now, std::int32_t call, TensorKind kind,
                                 const KeyedTensor& keyed, bool in_graph) {
  const at::Tensor& tensor = keyed.tensor;
  const bool can_hold = !in_graph && WeakTensor::can_refer_to(tensor);
  std::size_t held = now.held.size();
  for (std::size_t i = held; can_hold && i > 0 && i + recalled_tensors > now.held.size(); --i) {
    if (!now.held[i - 1].elements.is(tensor)) continue;
    held = i - 1;
    break;
  }
  if (held == now.held.size()) now.held.push_back({can_hold ? WeakTensor(tensor) : WeakTensor()});
  for (auto& [identity, measurement] : offered_) {
    if (identity == tensor.unsafeGetTensorImpl() && !now.held[held].measurement) {
      now.held[held].measurement = std::make_unique<Measurement>(measurement);
    }
  }
  now.uses.push_back({static_cast<std::int32_t>(held), call, kind, tensor.requires_grad(), false,
                      order_.next(Section::flow), keyed.key,
                      can_hold ? at::DimVector(tensor.sizes()) : at::DimVector()});
  return static_cast<std::int32_t>(held);
}

void LightWatch::add_outputs(Forward& now, std::int32_t call, const CallTensors& tensors,
                             Trace& trace) {
  const Layer& layer = *now.calls[call].layer;
  const bool is_read = layer.is_loss || (call == 0 && (layer.is_root || layer.has_children));
  const auto is_loss = [&](const KeyedTensor& output) { return gives_loss(layer, output); };
  const bool has_loss = is_read && std::ranges::any_of(tensors.outputs, is_loss);
  cuda::Condition condition;
  std::optional<c10::Device> device;
  bool found_on_host = false;
  // The losses come last, since they were computed from the other outputs.
  for (const bool losses : {false, true}) {
    for (const KeyedTensor& output : tensors.outputs) {
      if (!can_be_nonfinite(output.tensor) || is_loss(output) != losses) continue;
      const std::int32_t held = add_use(now, call, TensorKind::output, output, tensors.in_graph);
      now.calls[call].has_outputs |= !losses;
      const at::Tensor tensor = is_read ? readable(output.tensor) : at::Tensor();
      if (!tensor.defined()) continue;
      const bool on_host = reducer_.is_on_host(tensor);
      const bool has_kernels = !on_host && reducer_.has_kernels(tensor);
      if (has_loss && !losses && (on_host || has_kernels)) continue;
      const bool joins =
          call == 0 && has_kernels && tensor.device() == device.value_or(tensor.device());
      if (joins) device = tensor.device();
      read_now(now, held, tensor, {.sets = joins ? &condition : nullptr});
      if (const auto& found = now.held[held].measurement; on_host && found) {
        Event event;
        event.take(*found);
        found_on_host |= !event.is_finite();
      }
    }
    if (!has_loss && !layer.is_root) break;
  }
  if (call == 0 && found_on_host) read_held_on_host(now);
  if (condition.tensors > 0) queue_read_of_held(now, *device, condition, trace);
}

at::Tensor LightWatch::readable(const at::Tensor& tensor) const {
  if (is_plain_cpu(tensor)) return tensor;
  const at::Tensor local = sources_.local(tensor);
  if (!local.defined() || !has_elements(local)) return {};
  // A device would have to make a sparse tensor dense, and the host would wait for that.
  return reducer_.is_on_host(local) || !is_sparse(local) ? local : at::Tensor();
}

// Without kernels, the gradients take two reads of the parameters' bytes. A forward gets under one.
bool LightWatch::can_afford(Forward& now, const at::Tensor& tensor) {
  if (reducer_.is_on_host(tensor) || reducer_.has_kernels(tensor) || tensor.numel() == 1) {
    return true;
  }
  if (parameter_bytes_ < 0) {
    parameter_bytes_ = 0;
    sources_.visit_parameters([&](Slot& /*slot*/, const at::Tensor& parameter) {
      const at::Tensor local = readable(parameter);
      if (local.defined()) parameter_bytes_ += local.numel() * local.element_size();
    });
  }
  const std::int64_t bytes = now.bytes_read + tensor.numel() * tensor.element_size();
  if (bytes > parameter_bytes_ / 8 * 7) return false;
  now.bytes_read = bytes;
  return true;
}

void LightWatch::read_now(Forward& now, std::int32_t held, const at::Tensor& whole,
                          const Check& check) {
  auto& measurement = now.held[held].measurement;
  if (measurement && check.sets == nullptr) return;
  const at::Tensor tensor = readable(whole);
  if (!tensor.defined() || !can_afford(now, tensor)) return;
  measurement = std::make_unique<Measurement>(
      reducer_.is_on_host(tensor) ? reducer_.measure(tensor, unowned(plain_request()), false)
                                  : std::move(reducer_.check({&tensor, 1}, check).front()));
}

void LightWatch::read_held_on_host(Forward& now) {
  for (std::int32_t i = 0; i < std::ssize(now.held); ++i) {
    const at::Tensor tensor = now.held[i].elements.lock();
    if (tensor.defined() && reducer_.is_on_host(tensor)) read_now(now, i, tensor, {});
  }
}

void LightWatch::queue_read_of_held(Forward& now, c10::Device device,
                                    const cuda::Condition& condition, Trace& trace) {
  std::vector<at::Tensor> tensors;
  std::vector<Held*> held;
  for (Held& one : now.held) {
    at::Tensor tensor = one.measurement ? at::Tensor() : one.elements.lock();
    if (!tensor.defined() || tensor.device() != device) continue;
    tensors.push_back(std::move(tensor));
    held.push_back(&one);
  }
  // By the time of the alarm, an update may have changed the parameters.
  std::vector<Slot*> parameters;
  if (!now.calls[0].layer->is_loss) {
    sources_.visit_parameters([&](Slot& slot, const at::Tensor& parameter) {
      at::Tensor local = can_be_nonfinite(parameter) ? readable(parameter) : at::Tensor();
      if (!local.defined() || local.device() != device || !local.is_non_overlapping_and_dense()) {
        return;
      }
      tensors.push_back(std::move(local));
      parameters.push_back(&slot);
    });
  }
  std::vector<Measurement> measurements = reducer_.check(tensors, {.needs = &condition});
  for (std::size_t i = 0; i < held.size(); ++i) {
    held[i]->measurement = std::make_unique<Measurement>(std::move(measurements[i]));
  }
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    trace.add({parameters[i], order_.next(Section::state)}, measurements[held.size() + i]);
  }
}

void LightWatch::add_events(Forward& now, Trace& trace) {
  const auto first_call = static_cast<std::int32_t>(trace.calls.size());
  std::size_t added_calls = 0;
  const auto add_calls_up_to = [&](std::size_t use) {
    for (; added_calls < now.calls.size(); ++added_calls) {
      TracedCall call = now.calls[added_calls];
      if (std::cmp_greater(call.first_event, use)) return;
      if (call.parent >= 0) call.parent += first_call;
      call.first_event = static_cast<std::int32_t>(trace.events.size());
      call.first_input = call.end_input = static_cast<std::int32_t>(trace.inputs.size());
      trace.calls.push_back(call);
    }
  };
  std::vector<const Use*> lost_inputs;  // Those that wait for a TracedCall::like_input.
  for (std::size_t i = 0; i < now.uses.size(); ++i) {
    add_calls_up_to(i);
    const Use& use = now.uses[i];
    Held& held = now.held[use.held];
    TracedCall& call = trace.calls[first_call + use.call];
    const bool is_input = use.kind == TensorKind::input;
    if (!held.measurement) {
      if (use.must_be_read && call.layer->has_children) {
        std::erase_if(lost_inputs,
                      [&](const Use* lost) { return !now.is_within(use.call, lost->call); });
        if (!call.lost_input) lost_inputs.push_back(&use);
      }
      call.lost_input |= use.must_be_read;
      call.has_outputs &= is_input;
      continue;
    }
    if (!is_input || held.event < 0) {
      Event event{.slot = &catalog_.of_call(*call.layer, call.index, use.kind, use.key),
                  .order = use.order,
                  .call = first_call + use.call,
                  .origin = held.event,
                  .needs_gradient = use.needs_gradient};
      event.take(*held.measurement);
      if (held.event < 0) held.event = static_cast<std::int32_t>(trace.events.size());
      trace.add(std::move(event), held.measurement->dtype,
                use.shape.empty()
                    ? std::span<const std::int64_t>(held.measurement->shape)
                    : std::span<const std::int64_t>(use.shape.data(), use.shape.size()));
    }
    if (is_input) {
      trace.inputs.push_back(held.event);
      ++call.end_input;
    }
    std::erase_if(lost_inputs, [&](const Use* lost) {
      if (!use.needs_gradient || use.shape.empty() || use.shape != lost->shape) return false;
      if (now.is_within(use.call, lost->call)) {
        trace.calls[first_call + lost->call].like_input = held.event;
      }
      return true;
    });
  }
  add_calls_up_to(now.uses.size());
}

void LightWatch::read(Trace& trace, const Event& flags, const Named& tensors, const Check& check) {
  const auto event_of = [&](Slot* slot) {
    Event event = flags;
    event.slot = slot;
    event.order =
        order_.next(slot->base.kind == TensorKind::parameter ? Section::state : Section::flow);
    return event;
  };
  std::vector<at::Tensor> on_devices;
  std::vector<Slot*> slots;
  for (const auto& [slot, whole] : tensors) {
    if (const auto numbers = reducer_.summarize_on_host(whole)) {
      Event& event = trace.add(event_of(slot), dtype_of(whole.scalar_type()), sizes_of(whole));
      event.numbers = *numbers;
      event.request = &plain_request();
    } else if (at::Tensor tensor = readable(whole); !tensor.defined()) {
      continue;
    } else if (reducer_.is_on_host(tensor)) {
      trace.add(event_of(slot), reducer_.measure(tensor, unowned(plain_request()), false));
    } else {
      on_devices.push_back(std::move(tensor));
      slots.push_back(slot);
    }
  }
  if (on_devices.empty()) return;
  const std::vector<Measurement> measurements = reducer_.check(on_devices, check);
  for (std::size_t i = 0; i < slots.size(); ++i) trace.add(event_of(slots[i]), measurements[i]);
}

void LightWatch::read_output_gradient(Trace& trace, const Event& flags, Slot& output,
                                      const at::Tensor& gradient) {
  const at::Tensor tensor = output.traits.is_loss ? at::Tensor() : readable(gradient);
  if (!tensor.defined() || tensor.numel() > largest_output_gradient) return;
  if (!reducer_.is_on_host(tensor) && !reducer_.has_kernels(tensor)) return;
  read(trace, flags, {{&catalog_.gradient_of(output), tensor}}, {});
}

void LightWatch::read_gradient(Trace& trace, const Event& flags, Slot& parameter,
                               const at::Tensor& gradient) {
  read(trace, flags, {{&catalog_.gradient_of(parameter), gradient}}, {.wants_norm = true});
}

void LightWatch::read_gradients(Trace& trace, const Event& flags) {
  Named gradients;
  sources_.visit_parameters([&](Slot& slot, const at::Tensor& parameter) {
    if (parameter.requires_grad() && parameter.is_leaf() && parameter.grad().defined()) {
      gradients.emplace_back(&catalog_.gradient_of(slot), parameter.grad());
    }
  });
  // The first layer's came last, and may still be in the cache, so they are read in this order.
  read(trace, flags, gradients, {.wants_norm = true});
}

void LightWatch::read_parameters_and_wait(Trace& trace) {
  Named parameters;
  sources_.visit_parameters([&](Slot& slot, const at::Tensor& parameter) {
    const at::Tensor local = can_be_nonfinite(parameter) ? readable(parameter) : at::Tensor();
    if (local.defined() && !reducer_.is_on_host(local) && !reducer_.has_kernels(local)) {
      parameters.emplace_back(&slot, local);
    }
  });
  const std::size_t first = trace.events.size();
  read(trace, {}, parameters, {});
  for (Event& event : trace.events | std::views::drop(first)) {
    if (event.pending) settle(*event.pending);
    event.settle();
  }
}

}  // namespace tensortap::detail
