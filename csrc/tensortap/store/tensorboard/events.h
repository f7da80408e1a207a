#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "tensortap/store/answers.h"
#include "tensortap/store/file_system.h"
#include "tensortap/store/layout.h"
#include "tensortap/store/records.h"

namespace tensortap::detail {

struct EventRecord {
  std::string folder;  ///< "train" or "train/min". Never made of a user's text.
  std::string record;  ///< Framed and checksummed.
};

/// Returns the events for one tensor at one step, as docs/report.md describes them. `saved` holds
/// the tensor's saved reductions. If there are none, they are computed from the raw value.
std::vector<EventRecord> events_of(const TensorInfo& tensor, const Measurement& measurement,
                                   const NamedNumbers& saved, const StepEnd& at, std::int64_t rank);

/// The event files that tensortap wrote for one worker. Their names tell the run they came from.
struct FoundEvents {
  Paths of_this_run;
  Paths of_other_runs;
};

FoundEvents find_events(const std::filesystem::path& folder, const WorkerFiles& run);
void remove_events(const Paths& paths);

/// One worker's event files in a TensorBoard folder: one in each run folder, made on demand.
class EventFiles {
 public:
  /// Creates the folder and locks it for this worker. Throws if either fails.
  EventFiles(const std::filesystem::path& folder, const WorkerFiles& run,
             std::shared_ptr<Disk> disk);

  const std::filesystem::path& folder() const { return folder_; }
  const WorkerFiles& run() const { return run_; }
  /// Of the present files, with what is still buffered.
  std::uint64_t bytes() const { return bytes_; }
  /// At least what `append` would add to `bytes`.
  std::uint64_t bytes_of(const std::vector<EventRecord>& events) const;

  void append(const std::vector<EventRecord>& events);
  void flush();
  /// Removes the present files. Later events go to files with new names, which a running
  /// TensorBoard reads from their start.
  void discard();

 private:
  struct File {
    std::filesystem::path path;
    std::unique_ptr<OutputFile> output;
    std::string buffer;
  };
  File& file_in(const std::string& folder);

  std::filesystem::path folder_;
  WorkerFiles run_;
  std::shared_ptr<Disk> disk_;
  WorkerLock lock_;
  std::map<std::string, File> files_;
  std::uint64_t bytes_ = 0;
};

/// Throws if the folder holds this worker's events of another run: their curves would mix.
void refuse_other_runs(const FoundEvents& found, const std::filesystem::path& folder);

}  // namespace tensortap::detail
