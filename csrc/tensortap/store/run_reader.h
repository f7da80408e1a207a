#pragma once

// The reader behind both the Python and the C++ Trial. tensor_reader.h reads a tensor's values.

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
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

/// Says how much of a run has been written, so that a reader can later ask for only what is new. It
/// counts blocks and not steps, since a later block may add to an earlier step.
struct Cursor {
  std::map<std::int64_t, LogPosition> ends;  ///< By rank.
  std::uint64_t tensor_changes = 0;          ///< It grows when the list of tensors changes.

  /// Whether all blocks before `earlier` are still a part of the run, as they were.
  bool extends(const Cursor& earlier) const;
};

/// Reads a finished or a live run. A method that lists things first reads what a live run has
/// added. A method that looks one thing up does so only if it does not find it, or if the run may
/// have been resumed. A thread must hold `lock()` while it uses the reader or any of its tensors.
class RunReader {
 public:
  /// Opens the run in whichever format the folder has. Throws if the folder holds no run.
  explicit RunReader(const std::filesystem::path& folder,
                     std::shared_ptr<FileSystem> system = local_file_system());

  /// If the last `refresh` has failed, this first tries it again.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock();
  const std::shared_ptr<FileSystem>& file_system() const { return system_; }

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
  /// Returns the end of what the last `refresh` has found.
  Cursor cursor() const;
  /// Returns how many steps of the mode had ended at the last `refresh`, saved or not.
  std::int64_t step_count(Mode mode) const;
  std::optional<FileTime> last_write_time() const { return format_->last_write_time(workers_); }
  std::vector<std::string> workers();
  /// Returns the modes that have a saved step. With `with_modeless`, GLOBAL comes last if a saved
  /// step ran with no mode.
  std::vector<Mode> modes(bool with_modeless = false);
  /// Returns the steps at which any worker saved something. The mode defaults to the first one that
  /// has a saved step.
  std::vector<std::int64_t> steps(std::optional<Mode> mode);
  Mode mode_or_default(std::optional<Mode> mode) const;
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

  /// Returns the findings of the watch and of `report_incident`, in step order.
  std::vector<Finding> incidents();
  /// Returns those, and the faults of the training loop that the recorder has seen.
  std::vector<Finding> findings();
  /// Returns the earliest NaN or Inf that the watch found on any worker.
  std::optional<Finding> first_nonfinite();

  /// Waits until every live worker has finished these steps. Throws if the run ends first, or on a
  /// timeout. If `sleep` is given, it is called to wait between polls, and may throw. It takes the
  /// lock itself, and does not hold it while it waits.
  void wait_for_steps(std::span<const std::int64_t> steps, std::optional<Mode> mode,
                      std::optional<double> timeout_seconds,
                      const std::function<void(std::chrono::milliseconds)>& sleep = {});

 private:
  friend class TableReader;
  friend class TensorReader;

  void refresh_if_restarted();
  bool has_reached(std::int64_t step, std::optional<Mode>& mode);
  void check_collection(const std::string& name);
  bool has_saved(Mode mode) const;
  const WorkerLog::Tensor* find_tensor(const std::string& name) const;
  std::vector<std::string> all_names() const;
  /// Closes the file of the worker that was read last, if that is another one, and returns
  /// `worker`.
  WorkerLog& use(WorkerLog& worker);

  std::recursive_mutex mutex_;
  std::filesystem::path folder_;
  std::shared_ptr<FileSystem> system_;
  std::shared_ptr<Warnings> warnings_ = std::make_shared<Warnings>();
  WorkerLogs workers_;
  std::unique_ptr<RunFolder> format_;
  WorkerLog* in_use_ = nullptr;
  RunState state_ = RunState::live;
  bool has_failed_refresh_ = false;  // The logs may then lack steps that they had before.
};

}  // namespace tensortap::detail
