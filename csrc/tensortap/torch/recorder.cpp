#include "tensortap/torch/recorder.h"

#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <thread>
#include <utility>

#include "tensortap/base/fork.h"
#include "tensortap/base/text.h"
#include "tensortap/recorder/checks.h"
#include "tensortap/torch/recording.h"

namespace tensortap::detail {

constexpr auto argument = Error::Kind::argument;

/// The only way to the Recording. It holds the lock, and keeps our faults away from the training
/// job. Autograd's hooks hold it weakly, since they may outlive the Recorder.
class RecorderLock final : public BackwardListener {
 public:
  using Action = c10::function_ref<void(Recording&)>;

  static std::shared_ptr<RecorderLock> open(Setup setup, Frontend frontend) {
    // A forked child must not destroy it: its threads are gone, and its files are the parent's.
    std::shared_ptr<RecorderLock> lock(new RecorderLock, [](RecorderLock* dying) {
      if (!dying->in_child()) delete dying;
    });
    lock->frontend_ = std::move(frontend);
    lock->recording_.emplace(std::move(setup), lock->frontend_, lock, lock->warnings_);
    return lock;
  }

  /// For a user's call that changes settings. Its errors are thrown, also if the hook is closed.
  template <typename Change>
  auto configure(const Change& change) {
    check_usable();
    const Held held(*this);
    return change(*recording_);
  }

  /// For a user's call that records. It throws if the hook is closed, and does nothing in a fork.
  void command(Action action) {
    if (in_child()) return;
    check_usable();
    record(action);
  }

  /// For the hooks on modules, optimizers and gradients. See Note [No user code under the lock].
  void record(Action action) {
    if (!is_active() || is_held_by_this_thread()) return;
    Snapshot snapshot;  // It is destroyed without the lock, since freeing a tensor may run Python.
    for (bool is_done = false; run_locked(snapshot, action, is_done);) {
      try {
        snapshot.read_missing();
      } catch (const std::exception& error) {
        if (frontend_.is_from_program && frontend_.is_from_program(error)) throw;
        const Held held(*this);
        return stop(error);
      }
    }
  }

  void on_gradient(const AwaitedGradient& awaited, const at::Tensor& gradient) override {
    record([&](Recording& recording) { recording.on_gradient(awaited, gradient); });
  }

  void on_backward_end(int pass) override {
    record([&](Recording& recording) { recording.on_backward_end(pass); });
    if (frontend_.on_pending_messages && has_pending_messages()) frontend_.on_pending_messages();
  }

  std::optional<Finding> take_alarm() {
    if (in_child() || !recording_->has_alarm() || is_held_by_this_thread()) return std::nullopt;
    record([](Recording& recording) { recording.end_step_if_raising(); });
    const Held held(*this);
    return recording_->take_alarm();
  }

  bool flush() {
    if (in_child() || is_held_by_this_thread()) return false;
    const Held held(*this);
    try {
      return recording_->run().flush() && !fault_;
    } catch (const std::exception& error) {
      stop(error);
      return false;
    }
  }

  void close() {
    if (in_child() || closed_) return;
    check_usable();
    try {
      record([&](Recording& recording) { active_ = !recording.finish(); });
    } catch (const Error&) {
      close_files(SegmentEnd::stopped);
      throw;
    }
    if (close_files(SegmentEnd::closed) && fault_) fail(Error::Kind::internal, *fault_);
  }

  bool is_active() const { return active_.load(std::memory_order_relaxed) && !in_child(); }
  bool in_child() const { return fork_.in_child(); }
  /// For those of its methods that need no lock.
  const Recording& unlocked() const { return *recording_; }
  Warnings& warnings() const { return *warnings_; }
  bool has_pending_messages() const {
    return !in_child() && (warnings_->waiting() || recording_->has_alarm());
  }

 private:
  class Held {
   public:
    explicit Held(RecorderLock& lock) : guard_(lock.mutex_), owner_(lock.owner_) {
      owner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
    }
    ~Held() { owner_.store({}, std::memory_order_relaxed); }

   private:
    std::scoped_lock<std::mutex> guard_;
    std::atomic<std::thread::id>& owner_;
  };

  // Returns whether it must be called again, after the snapshot has read what is missing.
  bool run_locked(Snapshot& snapshot, Action action, bool& is_done) {
    const Held held(*this);
    try {
      if (is_active()) recording_->use(snapshot);
      if (is_active() && !is_done) action(*recording_);
      is_done = is_done || !snapshot.is_incomplete();
      if (is_active() && is_done) recording_->catch_up();
    } catch (const std::exception& error) {
      if (!recording_->has_started()) throw;
      stop(error);
    }
    return is_active() && snapshot.is_incomplete();
  }

  // Dropping the last reference to a tensor may run the user's finalizer, even under our lock.
  bool is_held_by_this_thread() const {
    return owner_.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }

  void check_usable() const {
    if (in_child()) {
      fail(argument,
           "this hook belongs to the process that this one was forked from. Make a hook here.");
    }
    if (is_held_by_this_thread()) {
      fail(argument, "the hook was called from within its own work. Call it afterwards.");
    }
    if (closed_) fail(argument, "this hook is closed. Use it before close(), or make a new one.");
  }

  // Returns false if another call has closed them already.
  bool close_files(SegmentEnd reason) {
    const Held held(*this);
    active_ = false;
    if (closed_.exchange(true)) return false;
    recording_->run().close(fault_ ? SegmentEnd::stopped : reason);
    return true;
  }

  void stop(const std::exception& error) {
    const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
    active_ = false;
    fault_ =
        "recording has stopped after an error: " +
        first_line(torch_error != nullptr ? torch_error->what_without_backtrace() : error.what());
    warnings_->once("stopped", *fault_ + " Training goes on.");
  }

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

namespace {

void save(RecorderLock& lock, TensorKind kind, const std::string& name, const at::Tensor& value,
          std::span<const std::string> collections) {
  check_name(name, "a saved value");
  if (!value.defined())
    fail(argument, "the tensor for ", quote(name), " is undefined. Give a value.");
  if (kind == TensorKind::saved_scalar && !is_single(value)) {
    fail(argument, "save_scalar takes one element, and ", quote(name), " has ", value.sym_numel(),
         ". Reduce it first, or use save_tensor.");
  }
  for (const auto& collection : collections) check_name(collection, "a collection");
  lock.command([&](Recording& recording) { recording.save(kind, name, value, collections); });
}

}  // namespace

Recorder::Recorder(Setup setup, Frontend frontend)
    : lock_(RecorderLock::open(std::move(setup), std::move(frontend))) {}

Recorder::~Recorder() {
  try {
    lock_->close();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the user has had a warning of any fault.
  }
}

std::vector<Layer*> Recorder::register_model(const ModelSpec& model) {
  std::vector<Catalog::StateKey> state;
  model.source->visit_state([&](std::size_t layer, TensorKind, std::string_view key,
                                const at::Tensor&) { state.emplace_back(layer, key); },
                            /*needs_buffers=*/true);
  std::shared_ptr<const Program> earlier;
  auto layers = lock_->configure([&](Recording& recording) {
    earlier = recording.program();
    return recording.add_model(model, state);
  });
  lock_->record([](Recording& recording) { recording.claim_names(); });
  return layers;
}

std::size_t Recorder::register_optimizer(std::shared_ptr<OptimizerSource> source) {
  return lock_->configure([&](Recording& recording) { return recording.add_optimizer(source); });
}

CallNeeds Recorder::needs_of(const Layer& layer, Phase phase) const {
  return lock_->is_active() ? lock_->unlocked().needs_of(layer, phase) : CallNeeds{};
}

bool Recorder::is_idle() const {
  return !lock_->is_active() || !lock_->unlocked().needs_of_layers().call;
}

bool Recorder::only_watches_lightly() const {
  return lock_->is_active() && lock_->unlocked().needs_of_layers().is_shallow;
}

bool Recorder::is_capturing() const { return lock_->unlocked().is_capturing(); }

bool Recorder::needs_every_before() {
  return lock_->configure([](Recording& recording) {
    // A module may change its input, or its buffers, in place.
    return recording.selection().may_save(TensorKind::input) ||
           recording.selection().may_save(TensorKind::buffer);
  });
}

bool Recorder::needs_every_call() {
  return lock_->configure([](Recording& recording) {
    using enum TensorKind;
    const auto may_save = [&](TensorKind kind) { return recording.selection().may_save(kind); };
    return recording.setup().options.watch ||
           std::ranges::any_of(std::array{input, output, activation_gradient}, may_save);
  });
}

std::pair<GraphNeeds, GraphNeeds> Recorder::graph_needs() {
  std::pair<GraphNeeds, GraphNeeds> needs;
  lock_->record([&](Recording& recording) { needs = recording.graph_needs(); });
  return needs;
}

void Recorder::on_call(Layer& layer, Phase phase, const CallTensors& tensors) {
  lock_->record([&](Recording& recording) { recording.on_call(layer, phase, tensors); });
}

void Recorder::on_optimizer(std::size_t optimizer, Phase phase) {
  lock_->record([&](Recording& recording) { recording.on_optimizer(optimizer, phase); });
}

void Recorder::on_gathered(const at::Tensor& parameter, const at::Tensor& whole) {
  lock_->record([&](Recording& recording) { recording.on_gathered(parameter, whole); });
}

std::optional<std::uint64_t> Recorder::end_capture() {
  std::optional<std::uint64_t> graph;
  lock_->record([&](Recording& recording) { graph = recording.end_capture(); });
  return graph;
}

void Recorder::on_replay(std::uint64_t graph) {
  lock_->record([&](Recording& recording) { recording.on_replay(graph); });
}

void Recorder::begin_iteration() { lock_->record(std::mem_fn(&Recording::begin_iteration)); }

void Recorder::on_gradient(Layer& layer, const std::string& key, const at::Tensor& gradient) {
  lock_->record([&](Recording& recording) { recording.on_gradient(layer, key, gradient); });
}

void Recorder::set_mode(Mode mode) {
  if (mode == Mode::GLOBAL && lock_->unlocked().setup().step_policy->set_mode_ends_step()) {
    fail(argument, "GLOBAL is only for reading. Set the mode to TRAIN, EVAL or PREDICT.");
  }
  lock_->command([&](Recording& recording) { recording.set_mode(mode); });
}

void Recorder::step() { lock_->command(std::mem_fn(&Recording::step)); }

void Recorder::end_evaluation() { lock_->command(std::mem_fn(&Recording::end_evaluation)); }

void Recorder::save_tensor(const std::string& name, const at::Tensor& value,
                           std::span<const std::string> collections) {
  if (collections.empty()) {
    fail(argument, "the list of collections for ", quote(name),
         " is empty. Name one, such as 'default'.");
  }
  save(*lock_, TensorKind::saved_tensor, name, value, collections);
}

void Recorder::save_scalar(const std::string& name, const at::Tensor& value) {
  save(*lock_, TensorKind::saved_scalar, name, value, {});
}

void Recorder::save_if_selected(const std::string& name, const at::Tensor& value) {
  check_name(name, "a saved value");
  lock_->command([&](Recording& recording) { recording.save_if_selected(name, value); });
}

Collection Recorder::get_collection(const std::string& name) {
  return lock_->configure([&](Recording& recording) { return recording.selection().get(name); });
}

void Recorder::set_collection(const Collection& collection, bool enable) {
  lock_->configure([&](Recording& recording) { recording.selection().set(collection, enable); });
}

bool Recorder::flush() { return lock_->flush(); }

void Recorder::close() { lock_->close(); }

bool Recorder::has_pending_messages() const { return lock_->has_pending_messages(); }

std::vector<std::string> Recorder::take_warnings() {
  return lock_->in_child() ? std::vector<std::string>{} : lock_->warnings().take();
}

std::optional<Finding> Recorder::take_alarm() { return lock_->take_alarm(); }

}  // namespace tensortap::detail
