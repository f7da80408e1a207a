#include "tensortap/torch/light_watch.h"

#include <c10/core/GradMode.h>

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

/// It equals no real step. A forward pass has no step while it is captured into a CUDA graph.
constexpr Step no_step{.global = -1};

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
  expects_gradients_ = false;
  for (Forward& one : forwards_) one.clear();
}

bool LightWatch::is_within_call() { return !forward().stack.empty(); }

bool LightWatch::is_outermost(const Layer& layer) {
  const Forward& now = forward();
  const auto is_its = [&](std::int32_t call) { return now.calls[call].layer == &layer; };
  return now.calls.empty() || (std::ranges::count_if(now.stack, is_its) == 1 && is_its(0));
}

void LightWatch::begin_call(Layer& layer, const CallTensors& tensors) {
  Forward& now = forward();
  // Python does not report a call that throws.
  if (layer.is_root) abandon_call(layer);
  if (now.calls.size() < max_events) now.stack.push_back(add_call(now, layer, tensors));
}

void LightWatch::abandon_call(const Layer& layer) {
  Forward& now = forward();
  const auto is_its = [&](std::int32_t call) { return now.calls[call].layer == &layer; };
  now.stack.erase(std::ranges::find_if(now.stack, is_its), now.stack.end());
  if (now.stack.empty()) now.clear();
}

void LightWatch::end_call(Layer& layer, const CallTensors& tensors, Trace& trace,
                          const std::optional<Step>& step) {
  Forward& now = forward();
  std::size_t depth = now.stack.size();
  while (depth > 0 && now.calls[now.stack[depth - 1]].layer != &layer) --depth;
  if (depth == 0 && now.calls.size() >= max_events) return;
  // A module without children is reported only once it has run.
  const std::int32_t call = depth > 0 ? now.stack[depth - 1] : add_call(now, layer, tensors);
  if (depth > 0) now.stack.resize(depth - 1);
  add_outputs(now, call, tensors, trace);
  if (call > 0) return;

  add_events(now, trace);
  const std::int64_t index = now.calls[0].index;
  now.clear();
  if (c10::GradMode::is_enabled()) await_backward(layer, index, tensors.outputs, step);
}

void LightWatch::await_backward(Layer& layer, std::int64_t call,
                                std::span<const KeyedTensor> outputs,
                                const std::optional<Step>& step) {
  expects_gradients_ = true;
  const auto has_node = [](const KeyedTensor& output) {
    return output.tensor.requires_grad() && !output.tensor.is_leaf();
  };
  const auto count = std::ranges::count_if(outputs, has_node);
  // A compiled function may keep the model's outputs to itself.
  needs_parameter_hook_ = count == 0 && parameter_hook_.empty();
  for (const auto& [key, tensor] : outputs | std::views::filter(has_node)) {
    // One of several outputs may also be used within the model, as an encoder's is. Its gradient
    // then does not tell a fault in the loss from one in the model, so it is not read.
    TensorEntry* entry =
        count == 1 ? &catalog_.of_call(layer, call, TensorKind::output, key) : nullptr;
    on_gradient(tensor, report_to(listener_, {AwaitedGradient::Of::light_watch, entry,
                                              step.value_or(no_step)}));
  }
}

void LightWatch::add_parameter_hook() {
  needs_parameter_hook_ = false;
  for (const auto& [entry, tensor] : model_.tensors()) {
    if (!is_in_a_graph(*tensor)) continue;
    return parameter_hook_.add(*tensor, report_to(listener_, {AwaitedGradient::Of::light_watch}));
  }
}

void LightWatch::remove_parameter_hook() {
  needs_parameter_hook_ = false;
  parameter_hook_.clear();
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
  if (const Measurement* saved = observer_.saved_summary_of(tensor);
      saved && !now.held[held].measurement) {
    now.held[held].measurement = std::make_unique<Measurement>(*saved);
  }
  now.uses.push_back({static_cast<std::int32_t>(held), call, kind, tensor.requires_grad(), false,
                      observer_.next_order(Section::flow), keyed.key,
                      can_hold ? at::DimVector(tensor.sizes()) : at::DimVector()});
  return static_cast<std::int32_t>(held);
}

void LightWatch::add_outputs(Forward& now, std::int32_t call, const CallTensors& tensors,
                             Trace& trace) {
  const Layer& layer = *now.calls[call].layer;
  const bool is_read = layer.is_loss || (call == 0 && (layer.is_root || layer.has_children));
  const auto is_loss = [&](const KeyedTensor& output) { return layer.gives_loss(output.key); };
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

LightWatch::Named LightWatch::readable_parameters() const {
  Named parameters;
  for (const auto& [entry, tensor] : model_.tensors()) {
    if (entry->kind() != TensorKind::parameter || !can_be_nonfinite(*tensor)) continue;
    if (at::Tensor local = readable(*tensor); local.defined()) {
      parameters.emplace_back(entry, std::move(local));
    }
  }
  return parameters;
}

at::Tensor LightWatch::readable(const at::Tensor& tensor) const {
  if (is_plain_cpu(tensor)) return tensor;
  const at::Tensor local = observer_.readable_part(tensor);
  if (!local.defined()) return {};
  // A device would have to make a sparse tensor dense, and the host would wait for that.
  return reducer_.is_on_host(local) || !is_sparse(local) ? local : at::Tensor();
}

// On a device without our kernels, a step may read three times the size of the parameters. Reading
// the gradients takes two of those, so a forward pass gets a little less than one.
bool LightWatch::can_afford(Forward& now, const at::Tensor& tensor) {
  if (reducer_.is_on_host(tensor) || reducer_.has_kernels(tensor) || tensor.numel() == 1) {
    return true;
  }
  const std::int64_t bytes = now.bytes_read + tensor.numel() * tensor.element_size();
  if (bytes > model_.parameter_bytes() / 8 * 7) return false;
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
  std::vector<TensorEntry*> parameters;
  if (!now.calls[0].layer->is_loss) {
    for (auto& [entry, local] : readable_parameters()) {
      if (local.device() != device || !local.is_non_overlapping_and_dense()) continue;
      tensors.push_back(std::move(local));
      parameters.push_back(entry);
    }
  }

  std::vector<Measurement> measurements = reducer_.check(tensors, {.needs = &condition});
  for (std::size_t i = 0; i < held.size(); ++i) {
    held[i]->measurement = std::make_unique<Measurement>(std::move(measurements[i]));
  }
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    trace.add({parameters[i], observer_.next_order(Section::state)}, measurements[held.size() + i]);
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
  std::vector<const Use*> lost_inputs;  // Their calls still lack a TracedCall::like_input.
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
      Event event{.entry = &catalog_.of_call(*call.layer, call.index, use.kind, use.key),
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
  const auto event_of = [&](TensorEntry* entry) {
    Event event = flags;
    event.entry = entry;
    event.order = observer_.next_order(entry->kind() == TensorKind::parameter ? Section::state
                                                                              : Section::flow);
    return event;
  };
  std::vector<at::Tensor> on_devices;
  std::vector<TensorEntry*> entries;
  for (const auto& [entry, whole] : tensors) {
    if (const auto summary = reducer_.summarize_on_host(whole)) {
      trace.add(event_of(entry), dtype_of(whole.scalar_type()), sizes_of(whole), *summary);
    } else if (at::Tensor tensor = readable(whole); !tensor.defined()) {
      continue;
    } else if (reducer_.is_on_host(tensor)) {
      trace.add(event_of(entry), reducer_.measure(tensor, unowned(plain_request()), false));
    } else {
      on_devices.push_back(std::move(tensor));
      entries.push_back(entry);
    }
  }
  if (on_devices.empty()) return;
  const std::vector<Measurement> measurements = reducer_.check(on_devices, check);
  for (std::size_t i = 0; i < entries.size(); ++i) trace.add(event_of(entries[i]), measurements[i]);
}

void LightWatch::read_output_gradient(Trace& trace, const Event& flags, TensorEntry& output,
                                      const at::Tensor& gradient) {
  const at::Tensor tensor = output.is_loss() ? at::Tensor() : readable(gradient);
  if (!tensor.defined() || tensor.numel() > largest_output_gradient) return;
  if (!reducer_.is_on_host(tensor) && !reducer_.has_kernels(tensor)) return;
  read(trace, flags, {{&catalog_.gradient_of(output), tensor}}, {});
}

void LightWatch::read_gradient(Trace& trace, const Event& flags, TensorEntry& parameter,
                               const at::Tensor& gradient) {
  read(trace, flags, {{&catalog_.gradient_of(parameter), gradient}}, {.wants_norm = true});
}

void LightWatch::read_gradients(Trace& trace, const Event& flags) {
  Named gradients;
  for (const auto& [entry, tensor] : model_.tensors()) {
    if (entry->kind() == TensorKind::parameter && has_gradient(*tensor)) {
      gradients.emplace_back(&catalog_.gradient_of(*entry), tensor->grad());
    }
  }
  trace.mark_cleared(nullptr);
  // The first layer's gradient came last, and may still be in the cache, so it is read first.
  read(trace, flags, gradients, {.wants_norm = true});
}

void LightWatch::read_parameters_and_wait(Trace& trace) {
  Named parameters = readable_parameters();
  std::erase_if(parameters, [&](const auto& named) {
    return reducer_.is_on_host(named.second) || reducer_.has_kernels(named.second);
  });
  const std::size_t first = trace.events.size();
  read(trace, {}, parameters, {});
  for (Event& event : trace.events | std::views::drop(first)) {
    if (event.pending) settle(*event.pending);
    event.settle();
  }
}

}  // namespace tensortap::detail
