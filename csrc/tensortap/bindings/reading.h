#pragma once

// What the files of the module tensortap._store share.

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

/// Runs `action` with the reader's lock and without the GIL, and then issues the reader's warnings.
template <typename Action>
auto read(RunReader& run, const Action& action) {
  const auto locked = [&] {
    const py::gil_scoped_release released;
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
