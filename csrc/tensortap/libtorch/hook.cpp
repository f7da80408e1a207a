#include "tensortap/libtorch/hook.h"

#include <ATen/ops/scalar_tensor.h>

#include <atomic>
#include <mutex>
#include <span>
#include <unordered_map>

#include "tensortap/base/text.h"
#include "tensortap/libtorch/calls.h"
#include "tensortap/libtorch/sources.h"
#include "tensortap/libtorch/warn.h"
#include "tensortap/torch/recorder.h"

namespace tensortap {
namespace detail {

/// The state behind a Hook: the recorder, and the module hooks that report to it.
class Session : public std::enable_shared_from_this<Session> {
 public:
  static std::shared_ptr<Session> open(const std::filesystem::path& out_dir, Options options) {
    auto session = std::make_shared<Session>();
    session->recorder_ =
        Recorder::open(Setup{.out_dir = out_dir,
                             .options = std::move(options),
                             .advice_for_unseen_modules =
                                 "write their forward as `return tensortap::traced(*this, "
                                 "[&] { return ...; }, inputs...);`"
                                 " or call them as `tensortap::call(module, inputs...)`"},
                       Frontend{.reads_state_at_step_end = true,
                                .looks_for_replays = true,
                                .on_pending_messages = [weak = std::weak_ptr(session)] {
                                  if (const auto self = weak.lock()) self->deliver_messages();
                                }});
    session->deliver_messages();
    return session;
  }

  /// Runs `action` on the recorder, and then passes on its warnings and its alarm.
  template <typename Action>
  void run(const Action& action) {
    try {
      action(*recorder_);
    } catch (...) {
      deliver_warnings();
      throw;
    }
    deliver_messages();
  }

  void add(Model model, const std::string& name, bool is_loss) {
    model.spec.name = name;
    model.spec.layers.front().is_loss |= is_loss;
    run([&](Recorder& recorder) {
      const std::scoped_lock lock(mutex_);
      for (std::size_t i = 0; i < model.parts.size(); ++i) {
        Known& known = modules_[model.parts[i].address];
        if (!known.alive || !known.alive()) {
          known.handle.remove();
          known = {++last_identity_, model.parts[i].alive};
        }
        model.spec.layers[i].identity = known.identity;
      }
      const bool is_again = modules_[model.parts.front().address].layer != nullptr;
      const auto layers = recorder.register_model(model.spec);
      for (std::size_t i = 0; i < model.parts.size(); ++i) {
        Known& known = modules_[model.parts[i].address];
        if (std::exchange(known.layer, layers[i]) == layers[i]) continue;
        known.handle.remove();
        known.handle = model.parts[i].observe(observer_of(*layers[i]));
      }
      // A module that was replaced must not go on reporting under the name of its successor.
      if (!is_again) return;
      for (auto& [address, known] : modules_) {
        if (known.layer == nullptr || known.layer->identity == known.identity) continue;
        known.layer = nullptr;
        known.handle.remove();
      }
    });
  }

  /// Registers the optimizer the first time, and returns the recorder's number for it.
  std::size_t add(torch::optim::Optimizer& optimizer) {
    const std::scoped_lock lock(mutex_);
    const auto known = optimizers_.find(&optimizer);
    if (known != optimizers_.end()) return known->second;
    return optimizers_[&optimizer] =
               recorder_->configure(&Recording::add_optimizer, source_of(optimizer), std::nullopt);
  }

  void close() {
    run([&](Recorder& recorder) {
      const std::scoped_lock lock(mutex_);
      for (auto& [address, known] : std::exchange(modules_, {})) known.handle.remove();
      recorder.close();
    });
  }

 private:
  struct Known {
    std::uint64_t identity = 0;
    std::function<bool()> alive;
    const Layer* layer = nullptr;  // The layer that its hooks report.
    HookHandle handle;
  };

  // The observers hold the session, so that a call on another thread may outlast the Hook.
  CallObserver observer_of(Layer& layer) {
    const auto report = [self = shared_from_this(), &layer](Phase phase,
                                                            const LazyTensors& tensors) {
      const CallNeeds needs = self->recorder_->needs_of(layer, phase);
      if (!needs.call) return;
      CallTensors given;
      if (phase == Phase::before && needs.inputs) given.inputs = tensors.get();
      if (needs.outputs) given.outputs = tensors.get();
      self->run(
          [&](Recorder& recorder) { recorder.report(&Recording::on_call, layer, phase, given); });
    };
    return {.enter = [report](const LazyTensors& inputs) { report(Phase::before, inputs); },
            .leave = [report](const KeyedTensors& /*inputs*/,
                              const LazyTensors& outputs) { report(Phase::after, outputs); },
            .abandon =
                [recorder = recorder_, &layer] {
                  recorder->report(&Recording::on_call, layer, Phase::aborted, CallTensors{});
                }};
  }

  void deliver_warnings() {
    for (const auto& message : recorder_->take_warnings()) warn(message);
  }

  void deliver_messages() {
    if (!recorder_->has_pending_messages()) return;
    const Options& options = recorder_->options();
    for (;;) {
      const auto alarm = recorder_->take_alarm();
      deliver_warnings();
      deliver_metrics();
      if (!alarm) return;
      const bool is_spike = alarm->rule == "spike";
      if (is_spike && action_on_spike(options) == Action::raise) throw SpikeError(*alarm);
      if (!is_spike && action_on_nonfinite(options) == Action::raise) throw NonFiniteError(*alarm);
      const auto& callback = is_spike ? options.spike_callback : options.nonfinite_callback;
      callback ? callback(*alarm) : warn(alarm->message);
    }
  }

  void deliver_metrics() {
    while (const auto call = recorder_->take_log_call()) {
      try {
        recorder_->options().log(call->metrics, call->step);
      } catch (const std::exception& error) {
        if (!logger_has_failed_.exchange(true))
          warn(concat("the function for `log` has failed: ", error.what(), ". Training goes on."));
      }
    }
  }

  std::shared_ptr<Recorder> recorder_;
  std::atomic<bool> logger_has_failed_ = false;
  std::mutex mutex_;
  std::unordered_map<const void*, Known> modules_;
  std::uint64_t last_identity_ = 0;
  std::unordered_map<const void*, std::size_t> optimizers_;
};

}  // namespace detail

namespace {

using detail::Phase;
using detail::Recorder;
using detail::Recording;
using detail::TensorKind;

at::Tensor to_tensor(const at::Scalar& number) {
  return at::scalar_tensor(number, at::dtype(number.type()));
}

}  // namespace

Hook::Hook(const std::filesystem::path& out_dir, Options options)
    : session_(detail::Session::open(out_dir, std::move(options))) {}

Hook& Hook::operator=(Hook&& other) noexcept {
  Hook closing(std::move(other));
  std::swap(session_, closing.session_);
  return *this;
}

Hook::~Hook() {
  try {
    if (session_) session_->close();
  } catch (const NonFiniteError& alarm) {
    detail::warn(alarm.what());
  } catch (const SpikeError& alarm) {
    detail::warn(alarm.what());
  } catch (...) {  // NOLINT(bugprone-empty-catch): the user has had a warning of any fault.
  }
}

void Hook::add(const torch::nn::Module& module, const std::string& name, bool is_loss) {
  session().add(detail::prepare(module), name, is_loss);
}

void Hook::add(const torch::jit::Module& module, const std::string& name, bool is_loss) {
  session().add(detail::prepare(module), name, is_loss);
}

at::Tensor Hook::step_optimizer(torch::optim::Optimizer& optimizer,
                                const std::function<at::Tensor()>& closure) {
  const std::size_t number = session().add(optimizer);
  const bool has_closure = static_cast<bool>(closure);
  bool skips = false;
  session().run([&](Recorder& recorder) {
    if (has_closure && has_action(recorder.options(), detail::Action::skip)) {
      detail::fail(Error::Kind::argument,
                   "an update that runs a closure cannot be skipped. Run the passes before "
                   "step_optimizer, or choose another action than skip.");
    }
    recorder.report(&Recording::on_optimizer, number, Phase::before, has_closure);
    skips = recorder.must_skip_update(number);
  });
  at::Tensor loss = skips ? at::Tensor() : detail::run_step(optimizer, closure);
  session().run([&](Recorder& recorder) {
    recorder.report(&Recording::on_optimizer, number, Phase::after, has_closure);
  });
  return loss;
}

void Hook::set_mode(Mode mode) {
  session().run([&](Recorder& recorder) { recorder.set_mode(mode); });
}

void Hook::step() {
  detail::abandon_unscoped_calls();
  session().run([](Recorder& recorder) { recorder.command(&Recording::step); });
}

void Hook::save_tensor(const std::string& name, const at::Tensor& value,
                       const detail::Names& collections) {
  session().run([&](Recorder& recorder) {
    recorder.save(TensorKind::saved_tensor, name, value, collections.list);
  });
}

void Hook::save_tensor(const std::string& name, const at::Scalar& value,
                       const detail::Names& collections) {
  save_tensor(name, to_tensor(value), collections);
}

void Hook::observe(const std::string& name, const at::Tensor& value) {
  session().run([&](Recorder& recorder) { recorder.observe(name, value); });
}

void Hook::save_scalar(const std::string& name, const at::Tensor& value) {
  session().run([&](Recorder& recorder) { recorder.save(TensorKind::saved_scalar, name, value); });
}

void Hook::save_scalar(const std::string& name, const at::Scalar& value) {
  save_scalar(name, to_tensor(value));
}

void Hook::report_incident(const std::string& message) {
  session().run([&](Recorder& recorder) { recorder.report_incident(message); });
}

Collection Hook::get_collection(const std::string& name) {
  Collection collection;
  session().run([&](Recorder& recorder) {
    collection = recorder.configure(&Recording::get_collection, name);
  });
  return collection;
}

void Hook::add_collection(const Collection& collection) {
  session().run([&](Recorder& recorder) {
    recorder.configure(&Recording::set_collection, collection, /*enable=*/true);
  });
}

bool Hook::flush() {
  bool written = false;
  session().run([&](Recorder& recorder) { written = recorder.flush(); });
  return written;
}

void Hook::close() {
  detail::abandon_unscoped_calls();
  session().close();
}

detail::Session& Hook::session() const {
  if (!session_) {
    detail::fail(Error::Kind::argument, "this Hook was moved from. Use the one it was moved to.");
  }
  return *session_;
}

}  // namespace tensortap
