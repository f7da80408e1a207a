#pragma once

// What the files of the module tensortap._store share.

#include <unistd.h>

#include <optional>
#include <type_traits>

#include "tensortap/bindings/common.h"
#include "tensortap/store/run_reader.h"

namespace tensortap::detail {

using MaybeInt = std::optional<int>;
using MaybeText = std::optional<std::string>;

inline std::optional<Mode> to_mode(MaybeInt mode) {
  return mode ? std::optional(static_cast<Mode>(*mode)) : std::nullopt;
}

/// Like py::gil_scoped_release, but it does not abort the process if Python exits meanwhile.
class ReleasedGil {
 public:
  ReleasedGil() : state_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // Python is ending this daemon thread. It must not unwind through code that needs the GIL.
      while (true) ::pause();
    }
  }

 private:
  PyThreadState* state_;
};

/// Runs `action` with the reader's lock and without the GIL, and then issues the reader's warnings.
template <typename Action>
auto read(RunReader& run, const Action& action) {
  const auto locked = [&] {
    const ReleasedGil released;
    const auto lock = run.lock();
    return action();
  };
  if constexpr (std::is_void_v<decltype(action())>) {
    locked();
    warn(run.warnings().take());
  } else {
    auto result = locked();
    warn(run.warnings().take());
    return result;
  }
}

void bind_chart_lines(py::module_& module);
void bind_table(py::module_& module);

}  // namespace tensortap::detail
