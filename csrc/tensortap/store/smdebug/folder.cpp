#include "tensortap/store/smdebug/folder.h"

#include <algorithm>
#include <charconv>
#include <chrono>
#include <utility>

#include "tensortap/base/text.h"

namespace tensortap::detail::smdebug {
namespace {

namespace fs = std::filesystem;

constexpr const char* end_marker = "training_job_end.ts";
constexpr const char* collections_folder = "collections/000000000";
// A folder that changed this recently may change again within the same tick of the file clock.
constexpr auto clock_tick = std::chrono::seconds(2);

/// Parses the number at the start of `text`, and removes it from `text`.
std::optional<std::int64_t> take_count(std::string_view& text) {
  std::uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || number > max_count) return std::nullopt;
  text.remove_prefix(end - text.data());
  return static_cast<std::int64_t>(number);
}

std::optional<std::int64_t> rank_of(std::string_view worker) {
  std::string_view digits = worker.substr(worker.find('_') + 1);
  const auto rank = take_count(digits);
  return rank && worker_name(*rank) == worker ? rank : std::nullopt;
}

}  // namespace

bool holds_run(FileSystem& system, const fs::path& folder) {
  const auto has = [&](const char* name) { return system.exists(folder / name); };
  return has(end_marker) || has("claim.smd") || has(collections_folder) || has("index/000000000") ||
         (has("index") && has("events"));
}

Folder::Time Folder::modification_time(const fs::path& path) const {
  return system_->status(path).value_or(FileStatus{}).modified;
}

Paths Folder::entries_of(const fs::path& folder) const {
  Paths paths;
  system_->list(folder, "", IfUnreadable::fail_unless_missing,
                [&](const fs::path& path) { paths.push_back(path); });
  return paths;
}

Folder::Folder(fs::path path, std::shared_ptr<FileSystem> system,
               std::shared_ptr<Warnings> warnings)
    : path_(std::move(path)),
      system_(std::move(system)),
      warnings_(std::move(warnings)),
      last_change_(modification_time(system_->is_remote() ? path_ / "claim.smd" : path_)) {
  if (system_->exists(path_ / end_marker) && system_->exists(path_ / "events") &&
      !system_->exists(path_ / "index")) {
    fail(Error::Kind::not_found, quote(path_.string()),
         " holds a run of smdebug without its folder 'index', which lists the tensors. Copy that "
         "too.");
  }
}

RunState Folder::refresh(WorkerLogs& logs) {
  // Look for the end marker before reading the files, because smdebug writes it last.
  const bool ended = system_->exists(path_ / end_marker);
  const bool has_new_collections = read_collections();
  Listing listing = list_new_steps();
  if (!workers_.empty() && (has_new_collections || !has_only_later_steps(listing))) {
    logs.clear();
    workers_.clear();
    listed_.clear();
    listing = list_new_steps();
  }
  add_workers(listing, logs);
  for (const auto& [name, files] : listing) {
    Worker& worker = workers_.at(name);
    for (const auto& entry : files) {
      worker.seen.insert(entry.first);
      read_json(entry.second, "That step is left out.", [&](const std::string& text) {
        worker.steps->add(entry.first, parse_index(text), collections_);
      });
    }
  }
  const bool is_silent = last_change_ < Time::clock::now() - longest_silence;
  const RunState state = ended ? RunState::finished : is_silent ? RunState::dead : RunState::live;
  for (auto& [rank, log] : logs) log.update_from_sources(state);
  return state;
}

template <typename Take>
void Folder::read_json(const fs::path& file, const char* consequence, const Take& take) {
  try {
    const auto input = system_->open(file);
    const std::uint64_t size = input->size();
    if (size > max_json_bytes) {
      fail(Error::Kind::storage, "it has over ", max_json_bytes >> 20, " MiB.");
    }
    std::string text(size, 0);
    text.resize(input->read(0, text));
    take(text);
  } catch (const Error& error) {
    warnings_->once(file.string(),
                    concat(quote(file.string()), " is damaged: ", error.what(), " ", consequence));
  }
}

// Returns true if there is a new collections file.
bool Folder::read_collections() {
  const std::size_t before = collections_files_.size();
  for (const auto& file : entries_of(path_ / collections_folder)) {
    if (!file.string().ends_with("_collections.json") || collections_files_.contains(file))
      continue;
    read_json(file, "Its collections are left out.", [&](const std::string& text) {
      const auto refused = collections_.add(parse_collections(text));
      collections_files_[file] = text;
      if (refused.empty()) return;
      warnings_->once("patterns",
                      concat("of the patterns in ", quote(file.string()), ", ", quote_some(refused),
                             " cannot be used. Their collections hold the names that are listed."));
    });
  }
  return collections_files_.size() > before;
}

std::vector<std::string> Folder::collections_files() const {
  std::vector<std::string> texts;
  texts.reserve(collections_files_.size());
  for (const auto& [file, text] : collections_files_) texts.push_back(text);
  return texts;
}

// Each folder under index/ holds `<global step>_<worker>.json` for a thousand steps.
Folder::Listing Folder::list_new_steps() {
  Listing listing;
  for (const auto& folder : entries_of(path_ / "index")) {
    const Time changed = modification_time(folder);
    last_change_ = std::max(last_change_, changed);
    if (const auto known = listed_.find(folder);
        known != listed_.end() && known->second == changed) {
      continue;
    }
    // A bucket keeps no time for a folder.
    const bool is_stable = !system_->is_remote() && changed < Time::clock::now() - clock_tick;
    for (auto& file : entries_of(folder)) {
      if (system_->is_remote()) last_change_ = std::max(last_change_, modification_time(file));
      const std::string stem = file.stem().string();
      std::string_view rest = stem;
      const auto step = take_count(rest);
      if (file.extension() != ".json" || !step || !rest.starts_with('_') || !is_utf8(rest))
        continue;
      const std::string name(rest.substr(1));
      const auto worker = workers_.find(name);
      if (worker == workers_.end() || !worker->second.seen.contains(*step)) {
        listing[name][*step] = std::move(file);
      }
    }
    if (is_stable) listed_[folder] = changed;
  }
  return listing;
}

// Whether each worker's new steps come after its known ones. They may not while the run is being
// copied.
bool Folder::has_only_later_steps(const Listing& listing) const {
  return std::ranges::all_of(listing, [&](const auto& entry) {
    const auto worker = workers_.find(entry.first);
    return worker == workers_.end() || *worker->second.seen.rbegin() < entry.second.begin()->first;
  });
}

// A worker named `worker_<rank>` keeps its rank. Any other gets the lowest rank that is free.
void Folder::add_workers(const Listing& listing, WorkerLogs& logs) {
  for (const bool ranked : {true, false}) {
    for (const auto& [name, files] : listing) {
      if (workers_.contains(name) || rank_of(name).has_value() != ranked) continue;
      std::int64_t rank = rank_of(name).value_or(0);
      while (logs.contains(rank)) ++rank;
      const auto steps = std::make_shared<Steps>(path_, system_, name);
      workers_[name].steps = steps;
      logs.try_emplace(rank, name, steps);
    }
  }
}

}  // namespace tensortap::detail::smdebug
