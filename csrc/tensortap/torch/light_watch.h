#pragma once

// Note [The light watch]
// Reading every layer's output would cost a GPU about a quarter of a step. So on an ordinary step,
// the light watch reads only the model's inputs, its loss (or else its outputs) and the parameters'
// gradients. It keeps weak references to the other tensors. If the loss is not finite, it reads
// those that autograd still holds. On a GPU that read is queued at every step, and its kernel
// returns at once if the loss is finite, so that the host never waits.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "tensortap/torch/model_state.h"
#include "tensortap/torch/module_calls.h"

namespace tensortap::detail {

/// Turns module calls and gradients into the events of a Trace. See Note [The light watch].
/// A method that "needs the parameters" must be called after ModelState::update.
class LightWatch {
 public:
  LightWatch(Catalog& catalog, const ModelState& model, Observer& observer,
             std::weak_ptr<BackwardListener> listener)
      : catalog_(catalog),
        model_(model),
        observer_(observer),
        reducer_(observer.reducer()),
        listener_(std::move(listener)) {}

  /// Counts the calls from 0 again, for a new step or a new CUDA graph.
  void restart();
  /// Whether a module call is in progress on this thread.
  bool is_within_call();
  /// Whether the call of this layer that ends next is this thread's outermost call.
  bool is_outermost(const Layer& layer);

  void begin_call(Layer& layer, const CallTensors& tensors);
  /// The events of a forward pass go to `trace` when its outermost call ends. That call needs the
  /// parameters if its outputs are on a device, unless it is the call of a loss module.
  void end_call(Layer& layer, const CallTensors& tensors, Trace& trace,
                const std::optional<Step>& step);
  void abandon_call(const Layer& layer);

  /// Whether the last forward pass had no output whose hook could tell us of the backward pass.
  bool needs_parameter_hook() const { return needs_parameter_hook_; }
  /// Puts that hook on a parameter instead. It needs the parameters.
  void add_parameter_hook();
  void remove_parameter_hook();

  /// Whether a forward pass has run with gradients enabled, and no gradients were read since.
  bool expects_gradients() const { return expects_gradients_; }
  void set_expects_gradients(bool expects) { expects_gradients_ = expects; }

  // In these three, each new event starts as a copy of `flags`.
  void read_output_gradient(Trace& trace, const Event& flags, TensorEntry& output,
                            const at::Tensor& gradient);
  void read_gradient(Trace& trace, const Event& flags, TensorEntry& parameter,
                     const at::Tensor& gradient);
  /// Reads the `.grad` of all parameters. It needs the parameters.
  void read_gradients(Trace& trace, const Event& flags);

  /// Reads the parameters on devices without our kernels, and waits for the results.
  void read_parameters_and_wait(Trace& trace);

 private:
  // One distinct tensor of a forward pass.
  struct Held {
    WeakTensor elements;
    std::unique_ptr<Measurement> measurement;
    std::int32_t event = -1;
  };

  // A tensor as an input or an output of one call.
  struct Use {
    std::int32_t held;
    std::int32_t call;
    TensorKind kind;
    bool needs_gradient;
    bool must_be_read;  // Unless this input is read, the call's inputs do not count as known.
    std::uint64_t order;
    std::string key;
    at::DimVector shape;
  };

  // What one thread has seen since its outermost call began. Here, `TracedCall::first_event` is an
  // index into `uses`.
  struct Forward {
    std::thread::id thread;
    std::vector<TracedCall> calls;
    std::vector<std::int32_t> stack;
    std::vector<Use> uses;
    std::vector<Held> held;
    std::int64_t bytes_read = 0;

    void clear();
    // Whether `outer` has made the call `inner`, directly or through other calls.
    bool is_within(std::int32_t inner, std::int32_t outer) const;
  };

  using Named = std::vector<std::pair<TensorEntry*, at::Tensor>>;

  Forward& forward();
  std::int32_t add_call(Forward& forward, Layer& layer, const CallTensors& tensors);
  std::int32_t add_use(Forward& forward, std::int32_t call, TensorKind kind,
                       const KeyedTensor& keyed, bool in_graph);
  void add_outputs(Forward& forward, std::int32_t call, const CallTensors& tensors, Trace& trace);
  void await_backward(Layer& layer, std::int64_t call, std::span<const KeyedTensor> outputs,
                      const std::optional<Step>& step);
  at::Tensor readable(const at::Tensor& tensor) const;
  Named readable_parameters() const;
  bool can_afford(Forward& forward, const at::Tensor& tensor);
  void read_now(Forward& forward, std::int32_t held, const at::Tensor& tensor, const Check& check);
  void read_held_on_host(Forward& forward);
  void queue_read_of_held(Forward& forward, c10::Device device, const cuda::Condition& condition,
                          Trace& trace);
  void add_events(Forward& forward, Trace& trace);
  void read(Trace& trace, const Event& flags, const Named& tensors, const Check& check);

  Catalog& catalog_;
  const ModelState& model_;
  Observer& observer_;
  Reducer& reducer_;
  std::weak_ptr<BackwardListener> listener_;
  std::vector<Forward> forwards_;
  std::uint64_t round_ = 1;  // It counts the calls of `restart`.
  std::int64_t next_position_ = 0;
  LeafHooks parameter_hook_;
  bool needs_parameter_hook_ = false;
  bool expects_gradients_ = false;
};

}  // namespace tensortap::detail
