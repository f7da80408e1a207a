#pragma once

// Note [The light watch]
// Reading every layer's output costs a GPU a quarter of a step. So on an ordinary step this reads
// only the model's inputs, its loss (or else its outputs) and the parameters' gradients. Of the
// other tensors it keeps weak references. If the loss is not finite, it reads those that autograd
// still holds. On a GPU that read is queued at every step, and returns at once if the loss is
// finite, so the host never waits.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "tensortap/recorder/order.h"
#include "tensortap/recorder/trace.h"
#include "tensortap/torch/keyed_tensor.h"
#include "tensortap/torch/reducer.h"
#include "tensortap/torch/weak_tensor.h"

namespace tensortap::detail {

/// The tensors that came with a module call.
struct CallTensors {
  std::span<const KeyedTensor> inputs;
  std::span<const KeyedTensor> outputs;
  /// They come from a compiled graph, which writes over them once the report has returned.
  bool in_graph = false;
};

/// Turns module calls and gradients into the events of a Trace. See Note [The light watch].
class LightWatch {
 public:
  using Visitor = std::function<void(Slot&, const at::Tensor&)>;
  struct Sources {
    std::function<void(const Visitor&)> visit_parameters;
    /// This rank's part of a tensor. It is undefined while a collective is still writing it.
    std::function<at::Tensor(const at::Tensor&)> local;
  };
  /// An output whose gradient shows that a backward pass has begun.
  struct Output {
    at::Tensor tensor;
    Slot* slot;  ///< Null if the gradient is not worth reading.
  };

  LightWatch(Catalog& catalog, Reducer& reducer, Order& order, Sources sources)
      : catalog_(catalog), reducer_(reducer), order_(order), sources_(std::move(sources)) {}

  /// Counts the calls from 0 again, for a new step or a new CUDA graph.
  void restart();
  /// Whether a module call is in progress on this thread.
  bool is_within_call();

  /// Says that a tensor of the next call to be reported was reduced already, for a saved step.
  void offer(const at::Tensor& tensor, const Measurement& measurement);
  void begin_call(Layer& layer, const CallTensors& tensors);
  /// As an outermost call ends, its events go to `trace`, and its outputs that need a gradient to
  /// `outputs`. Says whether this was one.
  bool end_call(Layer& layer, const CallTensors& tensors, Trace& trace,
                std::vector<Output>& outputs);
  void abandon_call(const Layer& layer);

  /// These take an Event that has the flags for all of the gradients.
  void read_output_gradient(Trace& trace, const Event& flags, Slot& output,
                            const at::Tensor& gradient);
  void read_gradient(Trace& trace, const Event& flags, Slot& parameter, const at::Tensor& gradient);
  void read_gradients(Trace& trace, const Event& flags);
  /// Reads the parameters on devices without our kernels, and waits for the results.
  void read_parameters_and_wait(Trace& trace);

 private:
  /// One distinct tensor of a forward pass.
  struct Held {
    WeakTensor elements;
    std::unique_ptr<Measurement> measurement;
    std::int32_t event = -1;
  };
  /// A tensor as an input or an output of one call.
  struct Use {
    std::int32_t held;
    std::int32_t call;
    TensorKind kind;
    bool needs_gradient;
    bool must_be_read;  // An input without which the call's inputs do not count as known.
    std::uint64_t order;
    std::string key;
    at::DimVector shape;
  };
  /// What one thread has seen since its outermost call began. `TracedCall::first_event` indexes
  /// `uses` here.
  struct Forward {
    std::thread::id thread;
    std::vector<TracedCall> calls;
    std::vector<std::int32_t> stack;
    std::vector<Use> uses;
    std::vector<Held> held;
    std::int64_t bytes_read = 0;

    void clear();
    /// Whether one call was made, perhaps by way of others, by another.
    bool is_within(std::int32_t inner, std::int32_t outer) const;
  };
  using Named = std::vector<std::pair<Slot*, at::Tensor>>;

  Forward& forward();
  std::int32_t add_call(Forward& forward, Layer& layer, const CallTensors& tensors);
  std::int32_t add_use(Forward& forward, std::int32_t call, TensorKind kind,
                       const KeyedTensor& keyed, bool in_graph);
  void add_outputs(Forward& forward, std::int32_t call, const CallTensors& tensors, Trace& trace);
  at::Tensor readable(const at::Tensor& tensor) const;
  bool can_afford(Forward& forward, const at::Tensor& tensor);
  void read_now(Forward& forward, std::int32_t held, const at::Tensor& tensor, const Check& check);
  void read_held_on_host(Forward& forward);
  void queue_read_of_held(Forward& forward, c10::Device device, const cuda::Condition& condition,
                          Trace& trace);
  void add_events(Forward& forward, Trace& trace);
  void read(Trace& trace, const Event& flags, const Named& tensors, const Check& check);

  Catalog& catalog_;
  Reducer& reducer_;
  Order& order_;
  Sources sources_;
  std::vector<Forward> forwards_;
  std::vector<std::pair<const c10::TensorImpl*, Measurement>> offered_;
  std::uint64_t round_ = 1;
  std::int64_t next_position_ = 0;
  std::int64_t parameter_bytes_ = -1;
};

}  // namespace tensortap::detail
