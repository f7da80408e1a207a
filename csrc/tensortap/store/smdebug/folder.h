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

class Folder {
 public:
  using Logs = std::map<std::int64_t, WorkerLog>;

  Folder(std::filesystem::path path, std::shared_ptr<Warnings> warnings);

  /// Brings `logs`, which nothing else may change, up to date.
  RunState refresh(Logs& logs);
  std::vector<std::string> collections_files() const;
  bool lists(const std::string& collection) const { return collections_.lists(collection); }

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
  void add_workers(const Listing& listing, Logs& logs);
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
