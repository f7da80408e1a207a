#include "tensortap/torch/gate.h"

#include <utility>

#include "tensortap/base/text.h"

namespace tensortap::detail {

std::shared_ptr<Gate> Gate::open(RecorderSetup setup) {
  // A forked child abandons the gate: its threads are gone, and its files are the parent's.
  std::shared_ptr<Gate> gate(new Gate, [](Gate* dying) {
    if (!dying->in_child()) delete dying;
  });
  gate->on_news_ = setup.on_news;
  gate->engine_ = std::make_unique<Engine>(std::move(setup), gate, gate->warnings_);
  return gate;
}

void Gate::refuse_if_unusable() const {
  if (in_child()) {
    fail(Error::Kind::argument,
         "this hook belongs to the process that this one was forked from. Make a hook here.");
  }
  if (is_reentered()) {
    fail(Error::Kind::argument,
         "the hook was called from within its own work. Call it afterwards.");
  }
}

void Gate::refuse_if_closed() const {
  if (closed_) {
    fail(Error::Kind::argument, "this hook is closed. Use it before close(), or make a new one.");
  }
}

void Gate::stop(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  const std::string cause =
      torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
  active_ = false;
  fault_ = "recording has stopped after an error: " + cause.substr(0, cause.find('\n'));
  warnings_->once("stopped", *fault_ + " Training goes on.");
}

void Gate::announce_news() const {
  if (on_news_ && has_news()) on_news_();
}

std::optional<Finding> Gate::take_alarm() {
  if (in_child() || !engine_->watch().has_alarm() || is_reentered()) return std::nullopt;
  const Entered entered(*this);
  try {
    return is_active() ? engine_->take_alarm() : engine_->watch().take_alarm();
  } catch (const std::exception& error) {
    stop(error);
    return std::nullopt;
  }
}

bool Gate::flush() {
  if (in_child() || is_reentered()) return false;
  const Entered entered(*this);
  try {
    return engine_->journal().flush() && !fault_;
  } catch (const std::exception& error) {
    stop(error);
    return false;
  }
}

void Gate::close() {
  if (in_child()) return;
  refuse_if_unusable();
  const Entered entered(*this);
  if (std::exchange(closed_, true)) return;
  Journal& journal = engine_->journal();
  if (active_.exchange(false)) {
    try {
      engine_->start();
    } catch (const Error&) {
      journal.close(SegmentEnd::stopped);
      throw;
    }
    try {
      engine_->finish();
    } catch (const std::exception& error) {
      stop(error);
    }
  }
  journal.close(fault_ ? SegmentEnd::stopped : SegmentEnd::closed);
  if (fault_) fail(Error::Kind::internal, *fault_);
}

}  // namespace tensortap::detail
