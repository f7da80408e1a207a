#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "tensortap/libtorch/model.h"
#include "tensortap/torch/recorder.h"

namespace torch::optim {
class Optimizer;
}

namespace tensortap::detail {

/// The state behind a Hook: the recorder, and the module hooks that report to it.
class Session : public std::enable_shared_from_this<Session> {
 public:
  static std::shared_ptr<Session> open(const std::filesystem::path& out_dir, Options options);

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

  void add(Model model, const std::string& name, bool is_loss);
  /// Registers the optimizer the first time, and returns the recorder's number for it.
  std::size_t add(torch::optim::Optimizer& optimizer);
  void close();

 private:
  struct Known {
    std::uint64_t identity = 0;
    std::function<bool()> alive;
    bool hooked = false;
  };

  CallObserver observer_of(Layer& layer);
  void deliver_warnings();
  void deliver_messages();

  std::unique_ptr<Recorder> recorder_;
  OnNonFinite on_nonfinite_ = OnNonFinite::warn;
  std::function<void(const Finding&)> nonfinite_callback_;

  std::mutex mutex_;
  std::unordered_map<const void*, Known> modules_;
  std::uint64_t last_identity_ = 0;
  std::unordered_map<const void*, std::size_t> optimizers_;
  std::vector<HookHandle> handles_;
};

}  // namespace tensortap::detail
