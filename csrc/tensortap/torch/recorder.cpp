#include "tensortap/torch/recorder.h"

#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/recorder/checks.h"

namespace tensortap::detail {

constexpr auto argument = Error::Kind::argument;

std::shared_ptr<Recorder> Recorder::open(Setup setup, Frontend frontend) {
  std::shared_ptr<Recorder> recorder(new Recorder, [](Recorder* dying) {
    // In a forked child, the recorder's threads are gone and its files are the parent's.
    if (dying->fork_.in_child()) return;
    try {
      if (dying->recording_) dying->close();
    } catch (...) {  // NOLINT(bugprone-empty-catch): the user has had a warning of any fault.
    }
    delete dying;
  });
  recorder->frontend_ = std::move(frontend);
  recorder->recording_.emplace(std::move(setup), recorder->frontend_, recorder, recorder,
                               recorder->warnings_);
  return recorder;
}

// Dropping the last reference to a tensor may run the user's finalizer, even under our lock.
bool Recorder::is_locked_by_this_thread() const {
  return owner_.load(std::memory_order_relaxed) == std::this_thread::get_id();
}

void Recorder::check_usable() const {
  if (fork_.in_child()) {
    fail(argument,
         "this hook belongs to the process that this one was forked from. Make a hook here.");
  }
  if (is_locked_by_this_thread()) {
    fail(argument, "the hook was called from within its own work. Call it afterwards.");
  }
  if (closed_) fail(argument, "this hook is closed. Use it before close(), or make a new one.");
}

// See Note [No user code under the lock].
void Recorder::record(Action action) {
  if (!is_active() || is_locked_by_this_thread()) return;
  ProgramView view;  // It is destroyed without the lock, since freeing a tensor may run Python.
  for (bool is_done = false; run_locked(view, action, is_done);) {
    try {
      view.read_missing();
    } catch (const std::exception& error) {
      if (frontend_.is_from_program && frontend_.is_from_program(error)) throw;
      const Lock lock(*this);
      return stop(error);
    }
  }
}

// Returns whether it must be called again, after the view has read what is missing.
bool Recorder::run_locked(ProgramView& view, Action action, bool& is_done) {
  const Lock lock(*this);
  if (!is_active()) return false;
  try {
    recording_->use(view);
    if (!is_done) action();
    is_done = is_done || !view.is_incomplete();
    if (is_done && is_active()) recording_->catch_up();
  } catch (const std::exception& error) {
    if (!recording_->has_started()) throw;
    stop(error);
  }
  return is_active() && view.is_incomplete();
}

void Recorder::stop(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  active_ = false;
  fault_ =
      "recording has stopped after an error: " +
      first_line(torch_error != nullptr ? torch_error->what_without_backtrace() : error.what());
  warnings_->once("stopped", *fault_ + " Training goes on.");
}

void Recorder::on_backward_end(int pass) {
  report(&Recording::on_backward_end, pass);
  if (frontend_.on_pending_messages && has_pending_messages()) frontend_.on_pending_messages();
}

std::vector<Layer*> Recorder::register_model(const ModelSpec& model) {
  std::vector<Catalog::StateKey> state;
  const auto add_key = [&](std::size_t layer, TensorKind, std::string_view key, const at::Tensor&) {
    state.emplace_back(layer, key);
  };
  model.source->visit_state(add_key, /*needs_buffers=*/true);
  const auto earlier = configure(&Recording::program);
  auto layers = configure(&Recording::add_model, model, state);
  report(&Recording::claim_names);
  return layers;
}

void Recorder::set_mode(Mode mode) {
  if (mode == Mode::GLOBAL && recording_->setup().step_policy->set_mode_ends_step()) {
    fail(argument, "GLOBAL is only for reading. Set the mode to TRAIN, EVAL or PREDICT.");
  }
  command(&Recording::set_mode, mode);
}

void Recorder::check_value(const std::string& name, const at::Tensor& value) {
  check_name(name, "a saved value");
  if (!value.defined())
    fail(argument, "the tensor for ", quote(name), " is undefined. Give a value.");
}

void Recorder::observe(const std::string& name, const at::Tensor& value) {
  check_value(name, value);
  command(&Recording::observe, name, value);
}

void Recorder::save(TensorKind kind, const std::string& name, const at::Tensor& value,
                    std::span<const std::string> collections) {
  if (kind == TensorKind::saved_tensor && collections.empty()) {
    fail(argument, "the list of collections for ", quote(name),
         " is empty. Name one, such as 'default'.");
  }
  check_value(name, value);
  if (kind == TensorKind::saved_scalar && !is_single(value)) {
    fail(argument, "save_scalar takes one element, and ", quote(name), " has ", value.sym_numel(),
         ". Reduce it first, or use save_tensor.");
  }
  for (const auto& collection : collections) check_name(collection, "a collection");
  command(&Recording::save, kind, name, value, collections);
}

void Recorder::report_incident(const std::string& message) {
  constexpr std::size_t longest = 10'000;
  if (message.empty() || message.size() > longest || !is_utf8(message)) {
    fail(argument, "the message of an incident must be UTF-8 text of 1 to ", longest,
         " bytes, and this one has ", message.size(), ".");
  }
  command(&Recording::report_incident, message);
}

std::vector<std::string> Recorder::take_warnings() {
  return fork_.in_child() ? std::vector<std::string>{} : warnings_->take();
}

std::optional<Finding> Recorder::take_alarm() {
  if (fork_.in_child() || !recording_->has_alarm() || is_locked_by_this_thread()) return {};
  report(&Recording::write_alarm);
  const Lock lock(*this);
  return recording_->take_alarm();
}

std::optional<LogCall> Recorder::take_log_call() {
  if (fork_.in_child() || !recording_->has_log_call() || is_locked_by_this_thread()) return {};
  const Lock lock(*this);
  return recording_->take_log_call();
}

bool Recorder::must_skip_update(std::size_t optimizer) {
  if (fork_.in_child() || !has_action(options(), detail::Action::skip) ||
      is_locked_by_this_thread())
    return false;
  report(&Recording::decide_on_update, optimizer);
  const Lock lock(*this);
  if (is_active()) return recording_->must_skip_update();
  if (fault_ && !closed_ && recording_->run().has_other_ranks()) {
    fail(Error::Kind::internal,
         "this rank can no longer skip the updates that the others skip, since ", *fault_);
  }
  return false;
}

bool Recorder::flush(bool is_brief) {
  if (fork_.in_child() || is_locked_by_this_thread()) return false;
  report(&Recording::await_vitals);
  const Lock lock(*this);
  try {
    const auto wait = is_brief ? Spool::Wait::briefly : Spool::Wait::one_attempt;
    return recording_->run().flush(wait) && !fault_;
  } catch (const std::exception& error) {
    stop(error);
    return false;
  }
}

void Recorder::close() {
  if (fork_.in_child() || closed_) return;
  check_usable();
  try {
    record([&] { active_ = !recording_->finish(); });
  } catch (const Error&) {
    close_files(SegmentEnd::stopped);
    throw;
  }
  if (close_files(SegmentEnd::closed) && fault_) fail(Error::Kind::internal, *fault_);
}

void Recorder::abandon() {
  if (!fork_.in_child()) close_files(SegmentEnd::stopped);
}

// Returns false if another call has closed them already.
bool Recorder::close_files(SegmentEnd reason) {
  const Lock lock(*this);
  active_ = false;
  if (closed_.exchange(true)) return false;
  recording_->run().close(fault_ ? SegmentEnd::stopped : reason);
  return true;
}

}  // namespace tensortap::detail
