#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "tensortap/capture/call_stack.h"
#include "tensortap/capture/gradients.h"
#include "tensortap/capture/recorder.h"

namespace tensortap::detail {

/// What Recorder does, without its lock: turns calls into steps, and tensors into values.
class Engine {
 public:
  Engine(RecorderSetup setup, const std::weak_ptr<Gate>& gate,
         const std::shared_ptr<Warnings>& warnings);

  Selection& selection() { return selection_; }
  Models& models() { return models_; }
  Optimizers& optimizers() { return optimizers_; }
  Gradients& gradients() { return gradients_; }
  Journal& journal() { return journal_; }
  Watch& watch() { return watch_; }

  /// Called by the first step at the latest. Throws for an unknown name in `include_collections`;
  /// until it has returned, nothing is overwritten.
  void start();
  const std::optional<Step>& open_step() const { return clock_.open(); }
  bool started() const { return started_; }
  // These three need no lock.
  const Scheme& scheme() const { return setup_.scheme; }
  bool is_idle() const { return !needs().calls; }
  Interest interest(const Layer& layer, Phase phase) const;

  void on_call(Layer& layer, Phase phase, std::span<const KeyedTensor> inputs,
               std::span<const KeyedTensor> outputs);
  void on_optimizer(std::size_t optimizer, Phase phase);
  void on_gradient(const at::Tensor& parameter, const at::Tensor& gradient);
  void offer(const std::string& name, const at::Tensor& value);
  void save(TensorKind kind, const std::string& name, const at::Tensor& value,
            std::span<const std::string> collections);
  void set_mode(Mode mode);
  void step();
  /// Ends the open step, and makes one of any values that wait.
  void wind_up();
  void finish();
  std::optional<Finding> take_alarm();

 private:
  /// A saved value that belongs to the next step.
  struct Waiting {
    Slot* slot;
    Measurement measurement;
    std::optional<Measurement> summary;  // Of a loss, for the watch.
  };
  /// What the open step needs of module calls. With none open, a call opens one that may need all.
  struct alignas(4) Needs {
    bool calls = true;
    bool inputs = true;
    bool outputs = true;
  };

  Needs needs() const { return needs_.load(std::memory_order_relaxed); }
  Mode coming_mode() const { return set_mode_ ? *set_mode_ : models_.mode(); }
  bool forward_would_end_step(bool of_first_root);
  void begin_step(Mode mode);
  /// With `goes_on`, the caller begins a step and a call at once, and then releases the parameters.
  void end_step(bool goes_on = false);
  void take_waiting();
  void warn_of_repeats(const Slot& slot);
  void add_saved(Slot& slot, Measurement measurement);

  void enter_root(Layer& root);
  Call begin_call(Layer& layer, std::span<const KeyedTensor> inputs,
                  std::span<const KeyedTensor> outputs = {});
  void take_state(bool after_call);
  void take_state_without_calls();
  void record_state(MeasureGroup& group, Slot& slot, const at::Tensor& tensor);
  void take(const Call& call, TensorKind kind, const KeyedTensor& keyed, bool watched);

  const RecorderSetup setup_;
  std::shared_ptr<Warnings> warnings_;
  Selection selection_;
  Catalog catalog_;
  Models models_;
  Journal journal_;
  Optimizers optimizers_;
  Watch watch_;
  Omissions omissions_;
  Gradients gradients_;
  StepClock clock_;
  CallStack stack_;

  bool started_ = false;
  Layer* last_called_ = nullptr;
  std::optional<Mode> set_mode_;
  std::vector<Waiting> waiting_;
  Mode waiting_mode_ = Mode::TRAIN;
  std::atomic<Needs> needs_ = Needs{};

  // Of the open step.
  bool saving_calls_ = false;
  bool saving_inputs_ = false;
  bool saw_call_ = false;
  bool state_is_stale_ = true;
  bool follows_parameters_ = false;
  bool has_lazy_parameters_ = false;
  std::int64_t forwards_ = 0;
};

}  // namespace tensortap::detail
