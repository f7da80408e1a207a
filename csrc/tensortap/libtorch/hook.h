#pragma once

// Records a LibTorch program. docs/recording.md gives the meaning of each method.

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
#include "tensortap/libtorch/module_of.h"

namespace torch::jit {
struct Module;
}
namespace torch::optim {
class Optimizer;
}

namespace tensortap {

namespace detail {

class Session;

/// One name, or a list of them.
struct Names {
  Names(const char* name) : list{name} {}
  Names(std::string name) : list{std::move(name)} {}
  Names(std::vector<std::string> names) : list(std::move(names)) {}
  Names(std::initializer_list<std::string> names) : list(names) {}

  std::vector<std::string> list;
};

}  // namespace detail

/// The watch's alarm, under `OnNonFinite::raise`.
class NonFiniteError : public Error {
 public:
  explicit NonFiniteError(const Finding& finding)
      : Error(Kind::nonfinite, finding.message), finding_(std::make_shared<Finding>(finding)) {}

  const Finding& finding() const noexcept { return *finding_; }

 private:
  std::shared_ptr<const Finding> finding_;  // Copying an exception must not throw.
};

/// Steps are explicit: all that happens up to a `step()` is one step. Any thread may call any
/// method. The hook does not keep its models alive, and either may be destroyed first.
class Hook {
 public:
  explicit Hook(const std::filesystem::path& out_dir, Options options = {});
  Hook(Hook&& other) noexcept = default;
  Hook& operator=(Hook&& other) noexcept;
  /// Closes, without throwing.
  ~Hook();

  /// Records a torch::nn::Module, given as itself, a holder or a pointer, or a torch::jit::Module,
  /// with all its submodules. `name` names the root and prefixes the paths.
  template <typename M>
  void register_module(const M& module, const std::string& name = {}) {
    add(detail::module_of(module), name, /*is_loss=*/false);
  }
  /// The same, and its outputs are losses.
  template <typename M>
  void register_loss(const M& module, const std::string& name = {}) {
    add(detail::module_of(module), name, /*is_loss=*/true);
  }

  /// Calls `optimizer.step(closure)`, and records its state and the updates if they are due.
  at::Tensor step_optimizer(torch::optim::Optimizer& optimizer,
                            const std::function<at::Tensor()>& closure = nullptr);

  void set_mode(Mode mode);
  void step();

  void save_tensor(const std::string& name, const at::Tensor& value,
                   const detail::Names& collections = "default");
  void save_tensor(const std::string& name, const at::Scalar& value,
                   const detail::Names& collections = "default");
  void save_scalar(const std::string& name, const at::Tensor& value);
  void save_scalar(const std::string& name, const at::Scalar& value);

  /// A copy of its settings. To change them, pass the changed copy to `add_collection`.
  Collection get_collection(const std::string& name);
  void add_collection(const Collection& collection);

  /// True once every ended step is in the files; false if recording has stopped on a fault.
  bool flush();
  /// Ends the step, flushes, and removes every hook. Throws if recording had stopped on a fault.
  void close();

 private:
  void add(const torch::nn::Module& module, const std::string& name, bool is_loss);
  void add(const torch::jit::Module& module, const std::string& name, bool is_loss);
  detail::Session& session() const;

  std::shared_ptr<detail::Session> session_;
};

}  // namespace tensortap
