#pragma once

// The recorder for LibTorch programs. See docs/libtorch.md, and docs/recording.md for the options.

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "tensortap/base/error.h"
#include "tensortap/base/options.h"
#include "tensortap/libtorch/module_hooks.h"

namespace torch::jit {
struct Module;
}
namespace torch::optim {
class Optimizer;
}

namespace tensortap {

namespace detail {

class Session;

/// An argument that takes either one name or a list of names.
struct Names {
  Names(const char* name) : list{name} {}
  Names(std::string name) : list{std::move(name)} {}
  Names(std::vector<std::string> names) : list(std::move(names)) {}
  Names(std::initializer_list<std::string> names) : list(names) {}

  std::vector<std::string> list;
};

}  // namespace detail

/// Thrown when the watch finds a NaN or Inf, if the option `on_nonfinite` is `OnNonFinite::raise`.
class NonFiniteError : public Error {
 public:
  explicit NonFiniteError(const Finding& finding)
      : Error(Kind::nonfinite, finding.message), finding_(std::make_shared<Finding>(finding)) {}

  const Finding& finding() const noexcept { return *finding_; }

 private:
  std::shared_ptr<const Finding> finding_;  // Shared, so that copying the exception cannot throw.
};

/// Thrown when the watch finds a spike, if the option `on_spike` is `OnSpike::raise`.
class SpikeError : public Error {
 public:
  explicit SpikeError(const Finding& finding)
      : Error(Kind::spike, finding.message), finding_(std::make_shared<Finding>(finding)) {}

  const Finding& finding() const noexcept { return *finding_; }

 private:
  std::shared_ptr<const Finding> finding_;
};

/// Records a training run. Call `step()` after each iteration: everything since the previous
/// `step()` is one step. Any thread may call any method. The hook does not keep its models alive,
/// and either may be destroyed first.
class Hook {
 public:
  /// Starts a run in `out_dir`. Throws if an option is invalid or the folder cannot be used.
  explicit Hook(const std::filesystem::path& out_dir, Options options = {});
  Hook(Hook&& other) noexcept = default;
  Hook& operator=(Hook&& other) noexcept;
  /// Closes the hook as `close` does, but never throws.
  ~Hook();

  /// Records a module and all its submodules. It may be a torch::nn::Module, given as itself, a
  /// holder or a pointer, or a torch::jit::Module. If `name` is given, it replaces the root's class
  /// in tensor names, and prefixes the paths of the submodules.
  template <typename M>
  void register_module(const M& module, const std::string& name = {}) {
    add(detail::module_of(module), name, /*is_loss=*/false);
  }
  /// Records a module as `register_module` does, and treats its outputs as losses.
  template <typename M>
  void register_loss(const M& module, const std::string& name = {}) {
    add(detail::module_of(module), name, /*is_loss=*/true);
  }

  /// Calls `optimizer.step(closure)` and returns its result. Records the optimizer's state and the
  /// parameters' updates, if those collections are scheduled for this step. With the action `skip`,
  /// it may leave the update out, and it takes no closure.
  at::Tensor step_optimizer(torch::optim::Optimizer& optimizer,
                            const std::function<at::Tensor()>& closure = nullptr);

  /// Sets the mode of the following steps. A change of mode ends the current step.
  void set_mode(Mode mode);
  /// Ends the current step.
  void step();

  /// These save the value as it is now, in full, in the current step, whatever the schedule.
  void save_tensor(const std::string& name, const at::Tensor& value,
                   const detail::Names& collections = "default");
  void save_tensor(const std::string& name, const at::Scalar& value,
                   const detail::Names& collections = "default");
  void save_scalar(const std::string& name, const at::Tensor& value);
  void save_scalar(const std::string& name, const at::Scalar& value);

  /// Treats the value like a layer's output: it is reduced, and only at the scheduled steps.
  void observe(const std::string& name, const at::Tensor& value);

  /// Makes an incident of the current step, or else of the last one, as the watch does of a NaN.
  void report_incident(const std::string& message);

  /// Returns a copy of a collection's settings. To change them, pass the copy to `add_collection`.
  Collection get_collection(const std::string& name);
  /// Adds a collection, or replaces the one of that name, and turns it on from the next step.
  void add_collection(const Collection& collection);

  /// Waits until all ended steps are in the files. Returns false if a fault has stopped recording.
  bool flush();
  /// Ends the step, flushes, and removes the module hooks. Throws if a fault had stopped recording.
  void close();

 private:
  void add(const torch::nn::Module& module, const std::string& name, bool is_loss);
  void add(const torch::jit::Module& module, const std::string& name, bool is_loss);
  detail::Session& session() const;

  std::shared_ptr<detail::Session> session_;
};

}  // namespace tensortap
