#pragma once

// The reader behind both the Python and the C++ Trial. tensor_reader.h reads a tensor's values.

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tensortap/store/worker_log.h"

namespace tensortap::detail {

/// Selects the tensors that match every field that is set.
struct NameFilter {
  std::optional<std::int64_t> step;
  std::optional<Mode> mode;
  std::optional<std::string> regex;
  std::optional<std::string> collection;
};

/// Reads a finished or a live run. A method that lists things first reads what a live run has
/// added. A method that looks one thing up does so only if it does not find it, or if the run may
/// have been resumed. It is not thread-safe.
class RunReader {
 public:
  /// Opens the run in whichever format the folder has. Throws if the folder holds no run.
  explicit RunReader(const std::filesystem::path& folder);

  const std::filesystem::path& folder() const { return folder_; }
  /// Holds warnings about damaged files. The caller should show them after each call.
  Warnings& warnings() { return *warnings_; }

  /// Reads what a live run has added since the last call.
  void refresh();
  /// Gives access to what only one file format has.
  const RunFolder& format() const { return *format_; }
  /// Returns the workers' logs. A refresh may replace them.
  WorkerLogs& logs() { return workers_; }

  RunState state();
  std::vector<std::string> workers();
  /// Returns the modes that have a saved step. With `with_modeless`, GLOBAL comes last if a saved
  /// step ran with no mode.
  std::vector<Mode> modes(bool with_modeless = false);
  /// Returns the steps at which any worker saved something. The mode defaults to the first one that
  /// has a saved step.
  std::vector<std::int64_t> steps(std::optional<Mode> mode);
  /// Returns a step that has ended, whether or not it saved anything. Throws for any other step.
  Step step(Mode mode, std::int64_t number);

  /// Returns the names in execution order.
  std::vector<std::string> tensor_names(const NameFilter& filter);
  bool has_tensor(const std::string& name);
  /// Looks up a tensor by its name or an alias. For an unknown name it throws, and suggests the
  /// nearest one.
  TensorInfo tensor(const std::string& name);
  /// Returns each collection that is not empty, with the names of its tensors.
  std::map<std::string, std::vector<std::string>> collections();

  /// Returns the earliest NaN or Inf that the watch found on any worker.
  std::optional<Finding> first_nonfinite();

  /// Waits until every live worker has finished these steps. Throws if the run ends first, or on a
  /// timeout. If `sleep` is given, it is called to wait between polls, and may throw.
  void wait_for_steps(std::span<const std::int64_t> steps, std::optional<Mode> mode,
                      std::optional<double> timeout_seconds,
                      const std::function<void(std::chrono::milliseconds)>& sleep = {});

 private:
  friend class TensorReader;

  void refresh_if_restarted();
  void check_collection(const std::string& name);
  bool has_saved(Mode mode) const;
  Mode mode_or_default(std::optional<Mode> mode) const;
  const WorkerLog::Tensor* find_tensor(const std::string& name) const;
  std::vector<std::string> all_names() const;
  /// Closes the file of the worker that was read last, if that is another one, and returns
  /// `worker`.
  WorkerLog& use(WorkerLog& worker);

  std::filesystem::path folder_;
  std::shared_ptr<Warnings> warnings_ = std::make_shared<Warnings>();
  WorkerLogs workers_;
  std::unique_ptr<RunFolder> format_;
  WorkerLog* in_use_ = nullptr;
  RunState state_ = RunState::live;
};

}  // namespace tensortap::detail
