#pragma once

// Reads a run that smdebug wrote, and never writes to it.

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

bool holds_run(const std::filesystem::path& folder);

class Folder final : public RunFolder {
 public:
  Folder(std::filesystem::path path, std::shared_ptr<Warnings> warnings);

  RunState refresh(WorkerLogs& logs) override;
  bool declares_collection(const std::string& name) const override {
    return collections_.lists(name);
  }
  /// Returns the text of each collections file that had been written at the last `refresh`.
  std::vector<std::string> collections_files() const;

 private:
  using Time = std::filesystem::file_time_type;
  /// For each worker, its index files by step.
  using Listing = std::map<std::string, std::map<std::int64_t, std::filesystem::path>>;
  struct Worker {
    std::shared_ptr<Steps> steps;
    std::set<std::int64_t> seen;
  };

  bool read_collections();
  Listing list_new_steps();
  bool follows_on(const Listing& listing) const;
  void add_workers(const Listing& listing, WorkerLogs& logs);
  template <typename Take>
  void read_json(const std::filesystem::path& file, const char* loss, const Take& take);

  std::filesystem::path path_;
  std::shared_ptr<Warnings> warnings_;
  Collections collections_;
  std::map<std::filesystem::path, std::string> collections_files_;
  std::map<std::filesystem::path, Time>
      listed_;  // Folders of index files, as of their last change.
  std::map<std::string, Worker> workers_;
  Time last_change_;
};

}  // namespace tensortap::detail::smdebug
