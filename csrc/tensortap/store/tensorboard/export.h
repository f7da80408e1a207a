#pragma once

// TensorBoard events from a run's files.

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <unordered_map>

#include "tensortap/store/run_reader.h"
#include "tensortap/store/tensorboard/events.h"

namespace tensortap::detail {

/// For each tensor, the step in each mode that follows the last one exported.
using NextSteps = std::unordered_map<std::string, StepCounts>;

/// Appends the events of all that `log` holds, and calls `on_tensor` after each tensor.
NextSteps export_log(WorkerLog& log, EventFiles& files, Warnings& warnings,
                     const std::function<void()>& on_tensor);

/// Exports every worker of the run, in place of its earlier events in `folder`. If it fails, or
/// `progress(done, total)` throws, the earlier events of the worker at hand stay.
void export_tensorboard(RunReader& run, const std::filesystem::path& folder,
                        const std::function<void(std::size_t, std::size_t)>& progress);

}  // namespace tensortap::detail
