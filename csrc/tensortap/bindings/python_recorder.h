#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "tensortap/bindings/common.h"
#include "tensortap/torch/recorder.h"

namespace tensortap::detail {

/// A recorder, and the Python functions that serve it.
///
/// Note [The GIL]
/// The GIL is released before each call of the recorder. The recorder may wait for the disk or for
/// a device, and freeing a tensor under its lock may take the GIL. So no thread may wait for that
/// lock while it holds the GIL.
struct PythonRecorder {
  std::shared_ptr<Recorder> recorder;
  py::object flatten;   ///< Takes a key and an object, and returns a list of (key, tensor).
  py::object deliver;   ///< Passes on the recorder's warnings and its alarm.
  py::object describe;  ///< Takes a call's args and kwargs, and returns JSON for a snapshot.
  bool has_torch_tensors = true;     ///< If not, only `flatten` can find a call's tensors.
  std::atomic<bool> paused = false;  ///< While it is set, module calls are not reported.

  ~PythonRecorder();

  CallNeeds needs_of(const Layer& layer, Phase phase) const {
    return paused.load(std::memory_order_relaxed) ? CallNeeds{} : recorder->needs_of(layer, phase);
  }

  /// Runs an action without the GIL, whether or not the caller holds it.
  template <typename Action>
  static void without_gil(const Action& action) {
    std::optional<py::gil_scoped_release> released;
    if (PyGILState_Check() != 0) released.emplace();
    action();
  }
};

/// Reports one phase of one layer's calls.
struct Reporter {
  std::shared_ptr<PythonRecorder> owner;
  Layer* layer;
  Phase phase;
};

/// Returns a Python function of (args, kwargs), or for Phase::after of (args, kwargs, output). It
/// is written against Python's C API, since pybind11's dispatch would cost more than its work.
py::object to_python(Reporter reporter);

/// The argument must be such a function.
const Reporter& reporter_of(py::handle function);

/// Returns a tensor that tells the ops of compiled_calls.cpp which layer a call is of. It is an
/// input of the graph and not a constant in it, so that all blocks of one class can share a graph.
at::Tensor make_layer_handle(const Reporter& reporter);

}  // namespace tensortap::detail
