#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "tensortap/base/fork.h"
#include "tensortap/torch/engine.h"

namespace tensortap::detail {

/// The only way into the engine. It holds the lock, and keeps our faults from reaching the job.
class Gate {
 public:
  static std::shared_ptr<Gate> open(RecorderSetup setup);

  /// For a user's call that sets something up. Throws its errors, and if the hook is closed.
  template <typename Action>
  auto request(const Action& action) {
    refuse_if_unusable();
    const Entered entered(*this);
    refuse_if_closed();
    return action(*engine_);
  }

  /// For a user's call that records. Throws if the hook is closed, and does nothing in a fork.
  template <typename Action>
  void command(const Action& action) {
    if (!in_child()) request([&](Engine&) { guarded(action); });
  }

  /// For the hooks on modules, optimizers and gradients.
  template <typename Action>
  void observe(const Action& action) {
    if (!is_active() || is_reentered()) return;
    const Entered entered(*this);
    guarded(action);
  }

  bool flush();
  void close();
  std::optional<Finding> take_alarm();

  bool is_active() const { return active_.load(std::memory_order_relaxed) && !in_child(); }
  bool in_child() const { return fork_.in_child(); }
  /// For its methods that need no lock.
  const Engine& unlocked() const { return *engine_; }
  Warnings& warnings() const { return *warnings_; }
  bool has_news() const {
    return !in_child() && (warnings_->waiting() || engine_->watch().has_alarm());
  }
  void announce_news() const;

 private:
  class Entered {
   public:
    explicit Entered(Gate& gate) : lock_(gate.mutex_), owner_(gate.owner_) {
      owner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
    }
    ~Entered() { owner_.store({}, std::memory_order_relaxed); }

   private:
    std::scoped_lock<std::mutex> lock_;
    std::atomic<std::thread::id>& owner_;
  };

  // Until the engine has started, what it throws is about the user's options.
  template <typename Action>
  void guarded(const Action& action) {
    try {
      if (is_active()) action(*engine_);
    } catch (const std::exception& error) {
      if (!engine_->started()) throw;
      stop(error);
    }
  }

  /// A tensor subclass, a finalizer or a signal handler may run the user's code under our lock.
  bool is_reentered() const {
    return owner_.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }
  void refuse_if_unusable() const;
  void refuse_if_closed() const;
  void stop(const std::exception& error);

  ForkCheck fork_;
  std::shared_ptr<Warnings> warnings_ = std::make_shared<Warnings>();
  std::function<void()> on_news_;
  std::unique_ptr<Engine> engine_;
  std::mutex mutex_;
  std::atomic<std::thread::id> owner_;
  std::atomic<bool> active_ = true;
  bool closed_ = false;
  std::optional<std::string> fault_;
};

}  // namespace tensortap::detail
