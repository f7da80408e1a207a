#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "tensortap/bindings/common.h"
#include "tensortap/torch/recorder.h"

namespace tensortap::detail {

/// A recorder, and the Python functions that serve it.
///
/// Note [The GIL]: the GIL is released before each call of the recorder, which may take it again
/// while it holds its own lock. So no thread ever waits for that lock with the GIL held.
struct Session {
  std::unique_ptr<Recorder> recorder;
  py::object flatten;  ///< (key, object) -> list of (key, tensor)
  py::object deliver;  ///< Passes on the recorder's news.
  bool has_torch_tensors = true;
  std::atomic<bool> paused = false;  ///< Module calls are not reported.

  ~Session();

  Interest interest(const Layer& layer, Phase phase) const {
    return paused.load(std::memory_order_relaxed) ? Interest{} : recorder->interest(layer, phase);
  }

  /// For a caller that may not hold the GIL.
  template <typename Action>
  static void without_gil(const Action& action) {
    std::optional<py::gil_scoped_release> released;
    if (PyGILState_Check() != 0) released.emplace();
    action();
  }

  template <typename Action>
  auto call(const Action& action) {
    const py::gil_scoped_release released;
    return action(*recorder);
  }
};

struct Reporter {
  std::shared_ptr<Session> session;
  Layer* layer;
  Phase phase;
};

/// A function of (args, kwargs), or for `after` of (args, kwargs, output), that reports a call of
/// the layer. It is written in plain C, since pybind11's dispatch would cost more than its work.
py::object make_call_reporter(std::shared_ptr<Session> session, Layer& layer, Phase phase);
/// Of such a function, and of nothing else.
const Reporter& reporter_of(py::handle function);

}  // namespace tensortap::detail
