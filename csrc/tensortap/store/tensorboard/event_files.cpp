#include "tensortap/store/tensorboard/event_files.h"

#include <algorithm>
#include <set>
#include <system_error>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/store/crc32c.h"

namespace tensortap::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t buffer_bytes = std::size_t{64} * 1024;
constexpr std::string_view name_prefix = "events.out.tfevents.";

std::string worker_suffix(const WorkerFiles& run) { return ".tensortap." + worker_name(run.rank); }

// The run is known by the way to it, which stays the same when both folders move together.
std::string run_suffix(const fs::path& folder, const WorkerFiles& run) {
  std::error_code ignored;
  const fs::path way = fs::proximate(run.folder / ".", folder / ".", ignored) / "";
  return concat(".", std::to_string(crc32c(way.lexically_normal().string())), worker_suffix(run));
}

void create_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (std::error_code ignored; !fs::is_directory(folder, ignored)) {
    fail(Error::Kind::storage, "cannot create the folder ", quote(folder.string()), ": ",
         error.message(), ".");
  }
}

// The job may change its working directory later.
fs::path local_folder(const fs::path& folder) {
  if (folder.empty() || folder.string().find("://") != std::string::npos) {
    fail(Error::Kind::argument, "TensorBoard events cannot go to ", quote(folder.string()),
         ". Name a local or mounted folder.");
  }
  return fs::absolute(folder);
}

WorkerLock claim(const fs::path& folder, const WorkerFiles& run) {
  try {
    create_folder(folder);
    return WorkerLock(folder / (worker_name(run.rank) + ".tensorboard-lock"));
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::exists) {
      fail(error.kind(), "TensorBoard events of ", worker_name(run.rank), " are being written to ",
           quote(folder.string()), " now. Choose another folder, or wait until that has ended.");
    }
    fail(error.kind(), error.what(), " Choose a folder for TensorBoard that can be written.");
  }
}

Paths entries_of(const fs::path& folder) {
  Paths paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    paths.push_back(entry->path());
  }
  return paths;
}

}  // namespace

FoundEvents find_events(const fs::path& folder, const WorkerFiles& run) {
  const std::string of_worker = worker_suffix(run);
  const std::string of_run = run_suffix(folder, run);
  FoundEvents found;
  const auto consider = [&](const fs::path& path) {
    const std::string name = path.filename().string();
    if (!name.starts_with(name_prefix) || !name.ends_with(of_worker)) return;
    (name.ends_with(of_run) ? found.of_this_run : found.of_other_runs).push_back(path);
  };
  for (const Mode mode : {Mode::TRAIN, Mode::EVAL, Mode::PREDICT, Mode::GLOBAL}) {
    for (const auto& entry : entries_of(folder / folder_of(mode))) {
      consider(entry);
      for (const auto& inner : entries_of(entry)) consider(inner);
    }
  }
  return found;
}

void remove_events(const Paths& paths) {
  for (const auto& path : paths) {
    if (std::error_code error; fs::remove(path, error), error) {
      fail(Error::Kind::storage, "cannot replace ", quote(path.string()), ": ", error.message(),
           ". Choose another folder for TensorBoard.");
    }
  }
}

void refuse_other_runs(const FoundEvents& found, const fs::path& folder) {
  if (found.of_other_runs.empty()) return;
  fail(Error::Kind::exists, quote(folder.string()),
       " holds the TensorBoard events of another run, and their curves would mix. Give each run a "
       "folder of its own, or remove that one.");
}

EventFiles::EventFiles(const fs::path& folder, const WorkerFiles& run, std::shared_ptr<Disk> disk)
    : folder_(local_folder(folder)),
      run_{fs::absolute(run.folder), run.rank},
      disk_(std::move(disk)),
      lock_(claim(folder_, run_)) {}

std::uint64_t EventFiles::bytes_of(const std::vector<EventRecord>& events) const {
  std::uint64_t bytes = 0;
  std::set<std::string_view> new_folders;
  for (const auto& [folder, record] : events) {
    bytes += record.size();
    if (!files_.contains(folder) && new_folders.insert(folder).second) {
      bytes += opening_record().size();
    }
  }
  return bytes;
}

void EventFiles::append(const std::vector<EventRecord>& events) {
  for (const auto& [folder, record] : events) {
    File& file = file_in(folder);
    file.buffer += record;
    bytes_ += record.size();
    if (file.buffer.size() < buffer_bytes) continue;
    file.output->write(file.buffer);
    file.buffer.clear();
  }
}

void EventFiles::flush() {
  for (auto& [folder, file] : files_) {
    file.output->write(file.buffer);
    file.buffer.clear();
  }
}

void EventFiles::discard() {
  Paths paths;
  for (const auto& [folder, file] : files_) paths.push_back(file.path);
  files_.clear();
  bytes_ = 0;
  remove_events(paths);
}

EventFiles::File& EventFiles::file_in(const std::string& folder) {
  if (const auto found = files_.find(folder); found != files_.end()) return found->second;
  create_folder(folder_ / folder);
  // TensorBoard reads a folder's files in the order of their names.
  std::string time = std::to_string(static_cast<std::int64_t>(wall_time() * 1e6));
  time.insert(time.size() - std::min<std::size_t>(6, time.size()), 1, '.');
  File file{.path = folder_ / folder / concat(name_prefix, time, run_suffix(folder_, run_)),
            .buffer = opening_record()};
  file.output = disk_->create(file.path);
  bytes_ += file.buffer.size();
  return files_.emplace(folder, std::move(file)).first->second;
}

}  // namespace tensortap::detail
