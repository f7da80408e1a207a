#include "tensortap/libtorch/session.h"

#include <span>
#include <utility>

#include "tensortap/libtorch/hook.h"
#include "tensortap/libtorch/optimizer.h"
#include "tensortap/libtorch/warn.h"

namespace tensortap::detail {
namespace {

std::span<const KeyedTensor> if_needed(bool needed, const LazyTensors& tensors) {
  return needed ? std::span(tensors.get()) : std::span<const KeyedTensor>();
}

}  // namespace

std::shared_ptr<Session> Session::open(const std::filesystem::path& out_dir, Options options) {
  auto session = std::make_shared<Session>();
  session->on_nonfinite_ = options.on_nonfinite;
  session->nonfinite_callback_ = options.nonfinite_callback;
  session->recorder_ = std::make_unique<Recorder>(
      Setup{.out_dir = out_dir,
            .options = std::move(options),
            .advice_for_unseen_modules = "write their forward as `return tensortap::traced(*this, "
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

void Session::add(Model model, const std::string& name, bool is_loss) {
  model.spec.name = name;
  model.spec.layers.front().is_loss |= is_loss;
  run([&](Recorder& recorder) {
    const std::scoped_lock lock(mutex_);
    for (std::size_t i = 0; i < model.parts.size(); ++i) {
      Known& known = modules_[model.parts[i].address];
      if (!known.alive || !known.alive()) known = {++last_identity_, model.parts[i].alive};
      model.spec.layers[i].identity = known.identity;
    }
    const auto layers = recorder.register_model(model.spec);
    for (std::size_t i = 0; i < model.parts.size(); ++i) {
      if (std::exchange(modules_[model.parts[i].address].hooked, true)) continue;
      handles_.push_back(model.parts[i].observe(observer_of(*layers[i])));
    }
  });
}

std::size_t Session::add(torch::optim::Optimizer& optimizer) {
  const std::scoped_lock lock(mutex_);
  const auto known = optimizers_.find(&optimizer);
  if (known != optimizers_.end()) return known->second;
  return optimizers_[&optimizer] = recorder_->register_optimizer(source_of(optimizer));
}

// The observers hold the session, so that a call on another thread may outlast the Hook.
CallObserver Session::observer_of(Layer& layer) {
  const auto self = shared_from_this();
  const auto enter = [self, &layer](const LazyTensors& inputs) {
    const CallNeeds needs = self->recorder_->needs_of(layer, Phase::before);
    if (!needs.call) return;
    self->run([&](Recorder& recorder) {
      recorder.on_call(layer, Phase::before, {.inputs = if_needed(needs.inputs, inputs)});
    });
  };
  const auto leave = [self, &layer](const KeyedTensors& /*inputs*/, const LazyTensors& outputs) {
    const CallNeeds needs = self->recorder_->needs_of(layer, Phase::after);
    if (!needs.call) return;
    self->run([&](Recorder& recorder) {
      recorder.on_call(layer, Phase::after, {.outputs = if_needed(needs.outputs, outputs)});
    });
  };
  const auto abandon = [self, &layer] { self->recorder_->on_call(layer, Phase::aborted, {}); };
  return {.enter = enter, .leave = leave, .abandon = abandon};
}

void Session::close() {
  run([&](Recorder& recorder) {
    const std::scoped_lock lock(mutex_);
    join(std::exchange(handles_, {})).remove();
    recorder.close();
  });
}

void Session::deliver_warnings() {
  for (const auto& message : recorder_->take_warnings()) warn(message);
}

void Session::deliver_messages() {
  if (!recorder_->has_pending_messages()) return;
  const auto alarm = recorder_->take_alarm();
  deliver_warnings();
  if (!alarm) return;
  if (nonfinite_callback_) return nonfinite_callback_(*alarm);
  if (on_nonfinite_ == OnNonFinite::raise) throw NonFiniteError(*alarm);
  warn(alarm->message);
}

}  // namespace tensortap::detail
