#pragma once

// The one reader of a run, behind both the Python and the C++ Trial. See also tensor_reader.h.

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

struct NameFilter {
  std::optional<std::int64_t> step;
  std::optional<Mode> mode;
  std::optional<std::string> regex;
  std::optional<std::string> collection;
};

/// A finished or a live run, of ours or of smdebug. A listing first takes in what a live run has
/// added; a look-up does so only if it misses. Not thread-safe.
class RunReader {
 public:
  /// Throws at once if the folder holds no run.
  explicit RunReader(const std::filesystem::path& folder);

  const std::filesystem::path& folder() const { return folder_; }
  /// Reports of damage, for the caller to pass on after each call.
  Warnings& warnings() { return *warnings_; }

  /// Reads what a live run has added since the last call.
  void refresh();
  /// Gives access to what only one file format has.
  const RunFolder& format() const { return *format_; }
  /// By rank. Valid until the next listing.
  WorkerLogs& logs() { return workers_; }

  RunState state();
  std::vector<std::string> workers();
  /// The modes that have a saved step. `with_modeless` adds GLOBAL, last, if one ran in no mode.
  std::vector<Mode> modes(bool with_modeless = false);
  /// The steps at which any worker saved something.
  std::vector<std::int64_t> steps(std::optional<Mode> mode);
  /// Any step that has ended, saved or not.
  Step step(Mode mode, std::int64_t number);

  /// In execution order.
  std::vector<std::string> tensor_names(const NameFilter& filter);
  bool has_tensor(const std::string& name);
  /// By its name or an alias. An unknown name throws, and suggests the nearest.
  TensorInfo tensor(const std::string& name);
  /// The collections that have a tensor, with their tensors' names.
  std::map<std::string, std::vector<std::string>> collections();

  /// The watch's earliest finding.
  std::optional<Finding> first_nonfinite();

  /// Returns once every worker that is still alive has ended these steps. Throws if the run ends
  /// before, or the time runs out. `sleep` passes the time between two looks, and may throw.
  void wait_for_steps(std::span<const std::int64_t> steps, std::optional<Mode> mode,
                      std::optional<double> timeout_seconds,
                      const std::function<void(std::chrono::milliseconds)>& sleep = {});

 private:
  friend class TensorReader;

  void check_collection(const std::string& name);
  bool has_saved(Mode mode) const;
  Mode mode_or_default(std::optional<Mode> mode) const;
  const WorkerLog::Tensor* find_tensor(const std::string& name) const;
  std::vector<std::string> all_names() const;
  /// Leaves no file of another worker open.
  WorkerLog& use(WorkerLog& worker);

  std::filesystem::path folder_;
  std::shared_ptr<Warnings> warnings_ = std::make_shared<Warnings>();
  WorkerLogs workers_;
  std::unique_ptr<RunFolder> format_;
  WorkerLog* in_use_ = nullptr;
  RunState state_ = RunState::live;
};

}  // namespace tensortap::detail
