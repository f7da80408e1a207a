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
  std::string folder;  ///< Such as "train" or "train/min". It never holds a user's text.
  std::string record;  ///< The bytes to append, with their length and checksums.
};

/// Whether each tag of each subfolder holds histograms. TensorBoard fails on a tag that holds
/// scalars too, as that of a batch would if the last batch has one element.
using TagKinds = std::map<std::pair<std::string, std::string>, bool>;

/// Returns the events for one tensor at one step, as docs/report.md describes them. `saved` holds
/// the tensor's saved reductions. If there are none, they are computed from the raw value.
std::vector<EventRecord> events_of(const TensorInfo& tensor, const Measurement& measurement,
                                   const NamedNumbers& saved, const StepEnd& at, std::int64_t rank,
                                   TagKinds& kinds);

/// The event files that tensortap wrote for one worker. A file's name identifies its run.
struct FoundEvents {
  Paths of_this_run;
  Paths of_other_runs;
};

FoundEvents find_events(const std::filesystem::path& folder, const WorkerFiles& run);
void remove_events(const Paths& paths);

/// Writes one worker's event files. Each subfolder, which TensorBoard shows as a run, gets one file
/// when its first event is appended.
class EventFiles {
 public:
  /// Creates the folder and locks it for this worker. Throws if either fails.
  EventFiles(const std::filesystem::path& folder, const WorkerFiles& run,
             std::shared_ptr<Disk> disk);

  const std::filesystem::path& folder() const { return folder_; }
  const WorkerFiles& run() const { return run_; }
  TagKinds& tag_kinds() { return tag_kinds_; }
  /// Returns the size of the current files, including what is still buffered.
  std::uint64_t bytes() const { return bytes_; }
  /// Returns an upper bound on what `append` would add to `bytes`.
  std::uint64_t bytes_of(const std::vector<EventRecord>& events) const;

  void append(const std::vector<EventRecord>& events);
  void flush();
  /// Removes the current files. Later events go to files with new names, so that a running
  /// TensorBoard reads them from the start.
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
  TagKinds tag_kinds_;
  std::uint64_t bytes_ = 0;
};

/// Throws if the folder holds this worker's events of another run, because the curves would mix.
void refuse_other_runs(const FoundEvents& found, const std::filesystem::path& folder);

}  // namespace tensortap::detail
