#pragma once

// The importer for runs that smdebug wrote. It never writes to them.

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "tensortap/store/smdebug/steps.h"
#include "tensortap/store/worker_log.h"

namespace tensortap::detail::smdebug {

/// Whether the folder has any of the files that mark a run of smdebug.
bool holds_run(FileSystem& system, const std::filesystem::path& folder);

/// Follows a finished or a live run. It skips a damaged JSON file, with a warning.
class Folder final : public RunFolder {
 public:
  /// Throws if the run is finished and has events, but lacks the folder `index`.
  Folder(std::filesystem::path path, std::shared_ptr<FileSystem> system,
         std::shared_ptr<Warnings> warnings);

  RunState refresh(WorkerLogs& logs) override;
  std::optional<FileTime> last_write_time(const WorkerLogs& /*logs*/) const override {
    return last_change_;
  }
  bool declares_collection(const std::string& name) const override {
    return collections_.lists(name);
  }
  /// Returns the text of each collections file that had been written at the last `refresh`.
  std::vector<std::string> collections_files() const;

 private:
  using Time = FileTime;
  /// For each worker, its index files by step.
  using Listing = std::map<std::string, std::map<std::int64_t, std::filesystem::path>>;
  struct Worker {
    std::shared_ptr<Steps> steps;
    std::set<std::int64_t> seen;
  };

  Time modification_time(const std::filesystem::path& path) const;
  Paths entries_of(const std::filesystem::path& folder) const;
  bool read_collections();
  Listing list_new_steps();
  bool has_only_later_steps(const Listing& listing) const;
  void add_workers(const Listing& listing, WorkerLogs& logs);
  template <typename Take>
  void read_json(const std::filesystem::path& file, const char* consequence, const Take& take);

  std::filesystem::path path_;
  std::shared_ptr<FileSystem> system_;
  std::shared_ptr<Warnings> warnings_;
  Collections collections_;
  std::map<std::filesystem::path, std::string> collections_files_;
  // The modification time that each folder under index/ had when it was last listed.
  std::map<std::filesystem::path, Time> listed_;
  std::map<std::string, Worker> workers_;
  Time last_change_;
};

}  // namespace tensortap::detail::smdebug
