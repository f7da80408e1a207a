#pragma once

#include <memory>

#include "tensortap/bindings/common.h"
#include "tensortap/capture/recorder.h"

namespace tensortap::detail {

/// A recorder, and the Python functions that serve it.
///
/// Note [The GIL]: the GIL is released before each call of the recorder, which may take it again
/// while it holds its own lock. So no thread ever waits for that lock with the GIL held.
struct Session {
  std::unique_ptr<Recorder> recorder;
  py::object flatten;  ///< (key, object) -> list of (key, tensor)
  py::object deliver;  ///< Passes on the recorder's news.

  ~Session();

  template <typename Action>
  auto call(const Action& action) {
    const py::gil_scoped_release released;
    return action(*recorder);
  }
};

/// A function of (args, kwargs), or for `after` of (args, kwargs, output), that reports a call of
/// the layer. It is a plain C function, since pybind11's dispatch would cost more than its work.
py::object make_call_reporter(std::shared_ptr<Session> session, Layer& layer, Phase phase);

}  // namespace tensortap::detail
