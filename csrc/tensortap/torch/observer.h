#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "tensortap/recorder/watch.h"
#include "tensortap/torch/program.h"
#include "tensortap/torch/reducer.h"
#include "tensortap/torch/weak_tensor.h"

namespace tensortap::detail {

/// Says what to do with one tensor.
struct Observation {
  TensorEntry* entry = nullptr;
  std::uint64_t order = 0;         ///< From `Observer::next_order`.
  const SaveSpec* save = nullptr;  ///< What to write to the run, or null for nothing.
  /// Only the last value of the entry in this step is written, as for an accumulated gradient.
  bool is_replaceable = false;
  /// The step that the tensor belongs to, if that is not the open one. The watch then ignores it.
  const Step* earlier_step = nullptr;

  bool watch = false;          ///< Whether the watch gets an event for it.
  std::int32_t call = -1;      ///< See Event.
  std::int32_t origin = -1;    ///< See Event.
  bool reduced = false;        ///< See Event.
  bool is_computed = false;    ///< See Event.
  std::int32_t reserved = -1;  ///< An event from `reserve_event`, to fill instead of adding one.
};

/// The path that a tensor takes from a hook to the sinks. The observer finds this rank's part of
/// the tensor, reduces that on its device, takes a loss scale out of the result, and gives the
/// result to the watch and to the run. Only the light watch reads tensors in a way of its own.
class Observer {
 public:
  Observer(Catalog& catalog, RunSink& run, Watch& watch, Warnings& warnings);

  /// Shards are looked up in this view until the next call.
  void use(const ProgramView& view) { view_ = &view; }
  void begin_step(const Step& step);
  const Step& step() const { return step_; }
  std::uint64_t next_order(Section section) { return run_.next_order(section); }
  Reducer& reducer() { return reducer_; }
  bool has_other_ranks() const { return run_.has_other_ranks(); }

  /// Whether the watch wants every tensor of the open step.
  bool watches_all() const { return watch_.is_full(); }
  /// Whether it wants each parameter's gradient as soon as that is computed.
  bool watches_gradients() const { return watch_.is_full() || watch_.has_overflowed(); }
  /// Returns what to save of the entry in the open step, or null if it is not to be saved.
  const SaveSpec* spec_if_due(TensorEntry& entry) {
    const SaveSpec* spec = run_.is_writing() ? &catalog_.spec(entry) : nullptr;
    return spec != nullptr && spec->due ? spec : nullptr;
  }

  /// Returns the index of the watch's event if the watch also wants the tensor's gradient, or -1.
  std::int32_t observe(const Observation& observation, const at::Tensor& tensor);
  /// Gives the watch a CPU tensor that has no NaN or Inf. For any other it returns false.
  bool watch_if_finite(const Observation& observation, const at::Tensor& tensor);
  /// Like `observe`, except that a tensor on a device may wait for `observe_queued`, so that many
  /// tensors share their kernel launches.
  void queue(Observation observation, const at::Tensor& tensor);
  void observe_queued();
  /// Keeps a gradient's place among the watch's events until the gradient is observed.
  std::int32_t reserve_event(TensorEntry& gradient, std::uint64_t order);
  /// Gives the watch an input of a traced call, if it knows that tensor already. Returns false if
  /// the input must be observed. `was_returned` says that the call has run and has returned this
  /// very tensor, so that it may have changed it in place.
  bool recognize_input(std::int32_t call, const at::Tensor& tensor, bool was_returned);
  /// Tells the watch that the program has set this gradient to None since it was read.
  void forget_gradient(const TensorEntry& gradient) {
    if (watch_.is_full()) watch_.open_trace().mark_cleared(&gradient);
  }
  /// Gives the watch the tensor on which `backward` was called.
  void watch_backward_loss(const at::Tensor& loss);

  /// Copies a value that the user saves now, and writes it in `add_kept_values`.
  /// Returns whether it is a loss that is already known to be non-finite.
  bool keep_for_next_step(TensorEntry& entry, const SaveSpec& spec, const at::Tensor& tensor);
  void add_kept_values();

  /// Under the light watch: the summary that was just saved of this input or output, if any.
  const Measurement* saved_summary_of(const at::Tensor& tensor) const;
  void forget_saved_summaries() { saved_summaries_.clear(); }

  /// Gives the scaler's present factor, which may be undefined. It applies to all gradients until
  /// `end_backward`.
  void set_loss_scale(const at::Tensor& scale) { latest_scale_ = scale; }
  bool needs_loss_scale() const { return !scale_is_fixed_; }
  bool has_scaler() const { return latest_scale_.defined(); }
  /// Whether the gradients of this backward pass are scaled. It also records the factor.
  bool gradients_are_scaled();
  void end_backward() { scale_is_fixed_ = false; }
  /// The factor that was recorded in this step, if there is one.
  const std::optional<Measurement>& loss_scale() const { return measured_scale_; }

  /// Returns this rank's part of the tensor if its elements can be read now, and otherwise an
  /// undefined tensor. The watch does not wait for a collective, since that would keep the
  /// communication from overlapping with the next layers.
  at::Tensor readable_part(const at::Tensor& tensor) const;
  /// Whether the tensor is a subclass whose part can be read, now or after a collective.
  bool has_readable_shard(const at::Tensor& tensor) const;
  /// Returns this rank's part for saving under `entry`, and notes which part that is. It does wait.
  at::Tensor part_to_save(TensorEntry& entry, const at::Tensor& tensor);
  /// Writes a tensor that was computed from the result of `part_to_save`.
  void save_part(const Observation& observation, const at::Tensor& part);

  /// Runs an action that allocates tensors for our sake. If the device has no memory left for
  /// them, it warns and returns false.
  template <typename Action>
  bool if_memory_allows(const Action& action) {
    try {
      action();
      return true;
    } catch (const c10::OutOfMemoryError&) {
      warn_of_memory();
      return false;
    }
  }

 private:
  struct Queued {
    std::vector<Observation> observations;
    std::vector<at::Tensor> tensors;
  };
  struct Kept {
    TensorEntry* entry;
    Measurement value;
    std::optional<Measurement> summary;  // The watch needs one of a loss.
  };

  bool is_scaled(const TensorEntry& entry);
  bool can_divide_results(const at::Tensor& gradient, const SaveSpec& spec) const;
  Measurement reduce(const TensorEntry& entry, const at::Tensor& part, const SaveSpec& spec);
  Measurement reduce_unscaled(const TensorEntry& entry, const at::Tensor& part,
                              const SaveSpec& spec);
  std::optional<Measurement> summarize(const at::Tensor& tensor);
  Event event_of(const Observation& observation);
  std::int32_t to_watch(const Observation& observation, const at::Tensor& tensor,
                        const Measurement* saved);
  void add_event(const Observation& observation, const Measurement& summary, bool divided);
  void to_run(const Observation& observation, Measurement measurement);
  void warn_of_memory();
  bool has_room_for_repeat(const TensorEntry& entry, std::size_t earlier_values);

  Catalog& catalog_;
  RunSink& run_;
  Watch& watch_;
  Warnings& warnings_;
  Reducer reducer_;
  const ProgramView* view_ = nullptr;
  Step step_;
  RecentTensors recent_;
  std::map<std::shared_ptr<const Request>, Queued> queued_;
  std::unordered_map<const TensorEntry*, Indices> indices_of_shards_;
  std::vector<Kept> kept_;
  std::unordered_map<const TensorEntry*, std::size_t> kept_counts_;
  std::vector<std::pair<const c10::TensorImpl*, Measurement>> saved_summaries_;
  at::Tensor latest_scale_;
  at::Tensor scale_;
  std::optional<Measurement> measured_scale_;
  bool scale_is_fixed_ = false;
};

/// Returns the tensor in at least float32, since half precision would lose a small update or an
/// unscaled gradient.
at::Tensor widened(const at::Tensor& tensor);

}  // namespace tensortap::detail
