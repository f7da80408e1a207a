#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>

#include "tensortap/recorder/diagnosis.h"
#include "tensortap/torch/journal.h"
#include "tensortap/torch/light_watch.h"
#include "tensortap/torch/models.h"
#include "tensortap/torch/recorder.h"

namespace tensortap::detail {

/// Keeps summaries of the last steps, and raises one alarm when a NaN or Inf does harm. The full
/// watch gets them from the `see` methods, and the light one from LightWatch. Only `await_verdict`
/// and `finish` wait for a device, so there the alarm may come a step late.
class Watch {
 public:
  Watch(const RecorderSetup& setup, Models& models, Journal& journal, LightWatch& light,
        Warnings& warnings)
      : setup_(setup),
        on_(setup.options.watch),
        models_(models),
        journal_(journal),
        light_(light),
        warnings_(warnings) {}

  /// Whether it is on, and has not yet raised its alarm.
  bool is_armed() const { return on_; }
  /// Whether it wants all of the open step's tensors.
  bool is_full() const { return is_on() && !is_light_; }
  bool is_light() const { return on_ && is_light_; }
  /// The open step's trace, for the light watch to add to. Null if it is full or not wanted.
  Trace* light_trace();
  /// The same for a CUDA graph's results. A graph has only the light watch, whatever the option.
  Trace* trace_for_replay();
  /// Whether the job must learn of the alarm before the optimizer steps.
  bool guards_weights() const;

  void begin_step(const Step& step, bool light);
  /// After an alarm, gives the kept steps to the journal and turns itself off.
  void end_step(const std::optional<Measurement>& loss_scale);
  /// Waits until the devices have sent all that was read so far, and checks it.
  void await_verdict() { await(std::nullopt); }
  /// The same at the end of the recording, when a hung device is given up.
  void finish();

  /// Gives the call's index in the trace.
  std::int32_t begin_call(Layer& layer, std::int64_t index, std::int32_t parent);
  /// Takes an input that needs no summary of its own, and says whether this is one. `returned`:
  /// the call has already run and returned this very tensor, so it may have changed it.
  bool knows_input(std::int32_t call, const at::Tensor& tensor, bool returned);
  /// Takes an input, an output or a saved loss. `saved` is what goes to the run of it.
  /// Gives the event whose gradient it wants, or -1.
  std::int32_t see(Slot& slot, const at::Tensor& tensor, std::uint64_t order, std::int32_t call,
                   const std::optional<Measurement>& saved);
  void see_gradient(Slot& slot, const at::Tensor& gradient, std::uint64_t order,
                    std::int32_t origin, const std::optional<Measurement>& saved, bool scaled);
  /// Of a gradient that came by way of the other ranks.
  void see_reduced(Slot& slot, const at::Tensor& gradient, std::uint64_t order, bool scaled);
  /// Of a parameter, or of a loss that was saved before its step began.
  void see_summary(Slot& slot, std::uint64_t order, const Measurement& summary, bool saved);
  /// Keeps a gradient's place in the order, until `fill` brings its summary. Gives its event.
  std::int32_t postpone(Slot& slot, std::uint64_t order, bool scaled);
  void fill(std::int32_t event, const Measurement& summary, bool divided);
  void mark_saved(const Slot& gradient);

  /// Looks at all that has reached the host.
  void check();
  bool has_alarm() const { return has_alarm_.load(std::memory_order_relaxed); }
  std::optional<Finding> take_alarm();

 private:
  /// A tensor that was seen lately. The reference is weak, and only keeps its address from reuse.
  struct Recent {
    std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> tensor;
    std::int64_t version = 0;
    std::int32_t event = -1;
    WeakTensor elements;  // Only on a device.
  };

  bool is_on() const { return on_ && !overflowed_; }
  bool has_room();
  std::int32_t recall_elements(const at::Tensor& view) const;
  std::int32_t recall(const at::Tensor& tensor, std::int64_t changes = 0) const;
  void remember(const at::Tensor& tensor, std::int32_t event);
  Event* add(Event&& event, const at::Tensor& tensor, const std::optional<Measurement>& saved);
  std::shared_ptr<const Transfer> awaited() const;
  void await(std::optional<std::chrono::milliseconds> patience);
  void give_up(const std::string& cause);
  bool came_from_another_rank(const Trace& trace, const Cause& cause) const;
  void raise(std::size_t trace, std::size_t event);
  void write_kept_steps();
  void write(Trace& trace);

  const RecorderSetup& setup_;
  bool on_;
  bool is_light_ = false;
  Models& models_;
  Journal& journal_;
  LightWatch& light_;
  Warnings& warnings_;

  std::deque<Trace> traces_;  // The last is the open step's.
  std::array<Recent, 16> recent_;
  std::size_t next_recent_ = 0;
  bool overflowed_ = false;
  std::optional<FindingRecord> finding_;
  std::atomic<bool> has_alarm_ = false;
};

}  // namespace tensortap::detail
