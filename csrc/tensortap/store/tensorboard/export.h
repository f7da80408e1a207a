#pragma once

// Writes TensorBoard events from a run's files.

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

/// For each tensor and mode, the step after the last one that was exported.
using NextSteps = std::unordered_map<std::string, StepCounts>;

/// Appends the events of every value in `log`, and calls `on_tensor` after each tensor.
NextSteps export_log(WorkerLog& log, EventFiles& files, Warnings& warnings,
                     const std::function<void()>& on_tensor);

/// Exports every worker of the run, and replaces its earlier events in `folder`. If the export
/// fails or `progress(done, total)` throws, the worker that was being exported keeps its earlier
/// events.
void export_tensorboard(RunReader& run, const std::filesystem::path& folder,
                        const std::function<void(std::size_t, std::size_t)>& progress);

}  // namespace tensortap::detail
