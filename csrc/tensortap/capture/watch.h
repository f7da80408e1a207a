#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>

#include "tensortap/capture/diagnosis.h"
#include "tensortap/capture/journal.h"
#include "tensortap/capture/models.h"
#include "tensortap/capture/trace.h"

namespace tensortap::detail {

/// Summarises what flows through the model at every step, and raises one alarm when a NaN or Inf
/// does harm. It never waits for a device, so there the alarm may come a step late.
class Watch {
 public:
  Watch(bool on, std::string out_dir, std::string worker, Models& models, Journal& journal,
        Warnings& warnings)
      : was_asked_for_(on),
        on_(on),
        out_dir_(std::move(out_dir)),
        worker_(std::move(worker)),
        models_(models),
        journal_(journal),
        warnings_(warnings) {}

  bool was_asked_for() const { return was_asked_for_; }
  /// Whether it wants the open step's tensors.
  bool is_on() const { return on_ && !overflowed_; }

  void begin_step(const Step& step);
  /// After an alarm, gives the kept steps to the journal and turns itself off.
  void end_step(const std::optional<Measurement>& loss_scale);
  /// Waits for the devices, and checks all that is left.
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
  void mark_saved(const Slot& gradient);

  /// Looks at all that has reached the host.
  void check() { check(false); }
  bool has_alarm() const { return has_alarm_.load(std::memory_order_relaxed); }
  std::optional<Finding> take_alarm();

 private:
  /// A tensor that was seen lately. The reference is weak, and only keeps its address from reuse.
  struct Recent {
    std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> tensor;
    std::int64_t version = 0;
    std::int32_t event = -1;
  };

  std::int32_t recall(const at::Tensor& tensor, std::int64_t changes = 0) const;
  void remember(const at::Tensor& tensor, std::int32_t event);
  Event* add(Event&& event, const at::Tensor& tensor, const std::optional<Measurement>& saved);
  void check(bool wait);
  bool came_from_another_rank(const Trace& trace, const Cause& cause) const;
  void raise(std::size_t trace, std::size_t event);
  void write_kept_steps();

  bool was_asked_for_;
  bool on_;
  std::string out_dir_;
  std::string worker_;
  Models& models_;
  Journal& journal_;
  Warnings& warnings_;

  std::deque<Trace> traces_;  // The last is the open step's.
  std::array<Recent, 16> recent_;
  std::size_t next_recent_ = 0;
  bool overflowed_ = false;
  std::optional<FindingRecord> finding_;
  std::atomic<bool> has_alarm_ = false;
};

}  // namespace tensortap::detail
