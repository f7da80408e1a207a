#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "tensortap/base/fork.h"
#include "tensortap/torch/recording.h"

namespace tensortap::detail {

/// The recorder behind both the Python and the C++ Hook. It holds the lock of a Recording, and is
/// the only way to that. All methods are thread-safe.
///
/// A wrong argument throws at the call. Any other fault must not harm the training job, so it only
/// stops the recording with one warning, and `close` throws it.
class Recorder final : public BackwardListener, public OpListener {
 public:
  /// The recorder is closed, without throwing, when it is destroyed.
  static std::shared_ptr<Recorder> open(Setup setup, Frontend frontend);

  // These three call a method of Recording under the lock.

  /// For a user's call that changes settings. Its errors are thrown, also if the hook is closed.
  template <typename Method, typename... Arguments>
  auto configure(Method method, Arguments&&... arguments) {
    check_usable();
    const Lock lock(*this);
    return std::invoke(method, *recording_, arguments...);
  }

  /// For the hooks on modules, optimizers and gradients. It does nothing once recording has
  /// stopped.
  template <typename Method, typename... Arguments>
  void report(Method method, Arguments&&... arguments) {
    record([&] { std::invoke(method, *recording_, arguments...); });
  }

  /// For a user's call that records. It is like `report`, but throws if the hook is closed.
  template <typename Method, typename... Arguments>
  void command(Method method, Arguments&&... arguments) {
    if (!fork_.in_child()) check_usable();
    report(method, arguments...);
  }

  /// Returns a layer for each spec, which lives as long as the recorder. A module that was
  /// registered before gets the same layer again, and must be hooked only once.
  std::vector<Layer*> register_model(const ModelSpec& model);
  void set_mode(Mode mode);
  /// `kind` is saved_tensor or saved_scalar. Only a scalar may have no `collections`.
  void save(TensorKind kind, const std::string& name, const at::Tensor& value,
            std::span<const std::string> collections = {});
  void observe(const std::string& name, const at::Tensor& value);
  void report_incident(const std::string& message);

  /// Returns true once every ended step is in the files, or false if the recording has stopped.
  /// With `is_brief`, it waits only a few seconds for a bucket, and not at all during an outage.
  bool flush(bool is_brief = false);
  /// It may be called twice.
  void close();
  /// Closes a recorder that has not started, and leaves the folder's earlier run as it is.
  void abandon();

  // These take no lock, and cost a few nanoseconds.
  CallNeeds needs_of(const Layer& layer, Phase phase) const {
    return is_active() ? recording_->needs_of(layer, phase) : CallNeeds{};
  }
  /// Whether the open step needs only the calls of roots and loss modules.
  bool is_idle() const {
    return !is_active() ||
           !(recording_->needs_of_layers().call || recording_->needs_direct_calls());
  }
  /// Whether only the light watch needs the other calls.
  bool only_watches_lightly() const {
    return is_active() && recording_->needs_of_layers().is_shallow &&
           !recording_->needs_direct_calls();
  }
  bool is_capturing() const { return recording_->is_capturing(); }
  const Options& options() const { return recording_->setup().options; }
  /// Whether there are warnings, alarms or metrics to log. The frontend asks after each call and
  /// passes them on, since the recorder cannot run the user's handlers under its lock.
  bool has_pending_messages() const {
    return !fork_.in_child() &&
           (warnings_->waiting() || recording_->has_alarm() || recording_->has_log_call());
  }
  /// Whether the frontend should now report `describe_arguments` for a call of this layer.
  bool awaits_arguments(const Layer& layer) const {
    return is_active() && recording_->awaits_arguments(layer);
  }

  std::vector<std::string> take_warnings();
  /// Returns each of the watch's findings once. The frontend then takes the action for its rule.
  std::optional<Finding> take_alarm();
  std::optional<LogCall> take_log_call();
  /// See Recording. It also throws if this rank has stopped recording, since others would go on
  /// skipping updates.
  bool must_skip_update(std::size_t optimizer);

 private:
  class Lock {
   public:
    explicit Lock(Recorder& recorder) : guard_(recorder.mutex_), owner_(recorder.owner_) {
      owner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
    }
    ~Lock() { owner_.store({}, std::memory_order_relaxed); }

   private:
    std::scoped_lock<std::mutex> guard_;
    std::atomic<std::thread::id>& owner_;
  };

  using Action = c10::function_ref<void()>;

  void on_gradient(const AwaitedGradient& awaited, const at::Tensor& gradient) override {
    report(&Recording::on_gradient, awaited, gradient);
  }
  void on_backward_end(int pass) override;
  void on_op(const SeenOp& op) override { report(&Recording::on_op, op); }

  bool is_active() const { return active_.load(std::memory_order_relaxed) && !fork_.in_child(); }
  bool is_locked_by_this_thread() const;
  void check_usable() const;
  static void check_value(const std::string& name, const at::Tensor& value);
  void record(Action action);
  bool run_locked(ProgramView& view, Action action, bool& is_done);
  bool close_files(SegmentEnd reason);
  void stop(const std::exception& error);

  ForkCheck fork_;
  std::shared_ptr<Warnings> warnings_ = std::make_shared<Warnings>();
  Frontend frontend_;
  std::optional<Recording> recording_;
  std::mutex mutex_;
  std::atomic<std::thread::id> owner_;
  std::atomic<bool> active_ = true;
  std::atomic<bool> closed_ = false;
  std::optional<std::string> fault_;
};

}  // namespace tensortap::detail
