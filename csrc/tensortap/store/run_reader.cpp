#include "tensortap/store/run_reader.h"

#include <algorithm>
#include <ranges>
#include <thread>
#include <tuple>
#include <utility>

#include "tensortap/base/collections.h"
#include "tensortap/base/pattern.h"
#include "tensortap/base/text.h"
#include "tensortap/store/findings.h"
#include "tensortap/store/segment_folder.h"
#include "tensortap/store/smdebug/folder.h"

namespace tensortap::detail {
namespace {

// Returns a hint for the error message, because users often give the folder above their runs or
// mistype a run's name.
std::string runs_near(FileSystem& system, const std::filesystem::path& parent,
                      const std::string& wanted) {
  const std::size_t max_folders = system.is_remote() ? 10 : 200;
  std::vector<std::string> runs;
  std::size_t seen = 0;
  system.list(parent, "", IfUnreadable::skip, [&](const std::filesystem::path& path) {
    if (seen++ >= max_folders) return;
    const WorkerFiles files{path};
    if (system.exists(files.segment(0)) || system.exists(files.lock()) ||
        smdebug::holds_run(system, path)) {
      runs.push_back(path.filename().string());
    }
  });
  std::ranges::sort(runs);
  if (!wanted.empty()) return suggestion(wanted, runs);
  return runs.empty() ? "" : " There are runs in its folders " + quote_some(runs) + ".";
}

}  // namespace

bool Cursor::extends(const Cursor& earlier) const {
  return std::ranges::all_of(earlier.ends, [&](const auto& entry) {
    const auto now = ends.find(entry.first);
    return now != ends.end() && now->second.generation == entry.second.generation;
  });
}

RunReader::RunReader(const std::filesystem::path& folder, std::shared_ptr<FileSystem> system)
    : folder_(folder), system_(std::move(system)) {
  constexpr std::string_view remedy = " Give the out_dir that the run was recorded to.";
  if (folder.empty()) fail(Error::Kind::not_found, "the path of the run is empty.", remedy);
  if (!system_->is_remote()) {
    if (folder.string().find("://") != std::string::npos) {
      fail(Error::Kind::argument, quote(folder.string()),
           " is a URL, which only Python can read. Copy the run to a local folder.");
    }
    folder_ = std::filesystem::absolute(folder);
    if (!system_->status(folder_).value_or(FileStatus{}).is_folder) {
      fail(Error::Kind::not_found, "there is no folder ", quote(folder.string()), ".", remedy,
           runs_near(*system_, folder_.parent_path(), folder_.filename().string()));
    }
  }
  format_ = std::make_unique<SegmentFolder>(folder_, system_, warnings_);
  refresh();
  if (!workers_.empty()) return;
  if (!smdebug::holds_run(*system_, folder_)) {
    fail(Error::Kind::not_found, quote(folder.string()), " holds no tensortap run.", remedy,
         runs_near(*system_, folder_, ""));
  }
  format_ = std::make_unique<smdebug::Folder>(folder_, system_, warnings_);
  refresh();
}

void RunReader::refresh() {
  if (in_use_ != nullptr) std::exchange(in_use_, nullptr)->release();
  system_->forget_listings();
  has_failed_refresh_ = true;
  state_ = format_->refresh(workers_);
  has_failed_refresh_ = false;
}

std::unique_lock<std::recursive_mutex> RunReader::lock() {
  std::unique_lock held(mutex_);
  if (has_failed_refresh_) refresh();
  return held;
}

Cursor RunReader::cursor() const {
  Cursor cursor;
  for (const auto& [rank, worker] : workers_) {
    cursor.ends[rank] = worker.end();
    cursor.tensor_changes += worker.tensor_changes();
  }
  return cursor;
}

std::int64_t RunReader::step_count(Mode mode) const {
  std::int64_t count = 0;
  for (const auto& worker : workers_ | std::views::values) {
    count = std::max(count, worker.steps().count(mode));
  }
  return count;
}

void RunReader::refresh_if_restarted() {
  if (format_->may_have_restarted()) refresh();
}

RunState RunReader::state() {
  refresh();
  return state_;
}

std::vector<std::string> RunReader::workers() {
  refresh();
  std::vector<std::string> names;
  for (const auto& worker : workers_ | std::views::values) names.push_back(worker.name());
  return names;
}

bool RunReader::has_saved(Mode mode) const {
  return std::ranges::any_of(
      workers_, [&](const auto& entry) { return entry.second.steps().has_saved(mode); });
}

std::vector<Mode> RunReader::modes(bool with_modeless) {
  refresh();
  std::vector<Mode> saved;
  for (const Mode mode : step_modes) {
    if (has_saved(mode)) saved.push_back(mode);
  }
  if (with_modeless && has_saved(Mode::GLOBAL)) saved.push_back(Mode::GLOBAL);
  return saved;
}

Mode RunReader::mode_or_default(std::optional<Mode> mode) const {
  if (mode) return *mode;
  for (const Mode candidate : step_modes) {
    if (has_saved(candidate)) return candidate;
  }
  return has_saved(Mode::GLOBAL) ? Mode::GLOBAL : Mode::TRAIN;
}

std::vector<std::int64_t> RunReader::steps(std::optional<Mode> mode) {
  refresh();
  mode = mode_or_default(mode);
  std::vector<std::int64_t> all;
  for (const auto& worker : workers_ | std::views::values) {
    std::vector<std::int64_t> both;
    std::ranges::set_union(all, worker.steps().saved(*mode), std::back_inserter(both));
    all = std::move(both);
  }
  return all;
}

Step RunReader::step(Mode mode, std::int64_t number) {
  for (const bool again : {false, true}) {
    if (again) refresh();
    for (const auto& worker : workers_ | std::views::values) {
      if (const auto found = worker.steps().find(mode, number)) return *found;
    }
  }
  const std::int64_t count = step_count(mode);
  fail(Error::Kind::not_found, "the run has no ", name_of(mode), " step ", number, ".",
       count > 0 ? concat(" Its last is ", count - 1, ".") : "");
}

std::vector<std::string> RunReader::all_names() const {
  NameOrder order;
  for (const auto& worker : workers_ | std::views::values) {
    order.add(std::vector<std::string_view>(worker.names().begin(), worker.names().end()));
  }
  return {order.names().begin(), order.names().end()};
}

std::vector<std::string> RunReader::tensor_names(const NameFilter& filter) {
  const auto pattern = filter.regex ? std::optional(Pattern(*filter.regex)) : std::nullopt;
  refresh();
  const Mode mode = filter.step ? mode_or_default(filter.mode) : filter.mode.value_or(Mode::GLOBAL);
  NameOrder order;
  for (auto& worker : workers_ | std::views::values) {
    std::vector<std::string> names;
    if (!filter.step) {
      names.assign(worker.names().begin(), worker.names().end());
    } else if (const auto step = worker.steps().find(mode, *filter.step)) {
      names = use(worker).names_at(*step);
    }
    std::vector<std::string_view> chosen;
    for (const auto& name : names) {
      const auto* tensor = worker.tensor(name);
      if (tensor != nullptr && tensor->in_mode[index_of(mode)] &&
          (tensor->info.kind != TensorKind::snapshot || filter.collection == "snapshot") &&
          (!filter.collection ||
           std::ranges::count(tensor->info.collections, *filter.collection) > 0) &&
          (!pattern || pattern->matches(name))) {
        chosen.emplace_back(name);
      }
    }
    order.add(chosen);
  }
  if (order.names().empty() && filter.collection) check_collection(*filter.collection);
  return {order.names().begin(), order.names().end()};
}

void RunReader::check_collection(const std::string& name) {
  std::vector<std::string> known;
  for (const auto& [saved, members] : collections()) known.push_back(saved);
  for (const auto& built_in : built_in_collections) known.emplace_back(built_in.name);
  if (std::ranges::count(known, name) > 0 || format_->declares_collection(name)) return;
  fail(Error::Kind::not_found, "the run has no collection ", quote(name), ".",
       suggestion(name, known), " collections() lists them all.");
}

const WorkerLog::Tensor* RunReader::find_tensor(const std::string& name) const {
  for (const auto& worker : workers_ | std::views::values) {
    if (const auto* tensor = worker.tensor(name)) return tensor;
  }
  return nullptr;
}

bool RunReader::has_tensor(const std::string& name) {
  if (find_tensor(name) == nullptr) refresh();
  return find_tensor(name) != nullptr;
}

TensorInfo RunReader::tensor(const std::string& name) {
  if (!has_tensor(name)) {
    fail(Error::Kind::not_found, "the run has no tensor ", quote(name), ".",
         suggestion(name, all_names()), " tensor_names() lists them all.");
  }
  return find_tensor(name)->info;
}

std::map<std::string, std::vector<std::string>> RunReader::collections() {
  refresh();
  std::map<std::string, std::vector<std::string>> members;
  for (const auto& name : all_names()) {
    for (const auto& collection : find_tensor(name)->info.collections) {
      members[collection].push_back(name);
    }
  }
  return members;
}

std::vector<Finding> RunReader::incidents() {
  auto all = findings();
  std::erase_if(all, [](const Finding& one) {
    return one.rule != "nonfinite" && one.rule != "spike" && one.rule != "manual";
  });
  return all;
}

std::vector<Finding> RunReader::findings() {
  refresh();
  std::vector<FindingRecord> records;
  for (const auto& worker : workers_ | std::views::values) {
    std::ranges::move(worker.findings(), std::back_inserter(records));
  }
  return one_for_each_incident(std::move(records));
}

std::optional<Finding> RunReader::first_nonfinite() {
  const auto all = incidents();
  const auto first = std::ranges::find(all, "nonfinite", &Finding::rule);
  return first != all.end() ? std::optional(*first) : std::nullopt;
}

// Throws if the run has ended without the step. If `mode` is empty, it is set to the default one.
bool RunReader::has_reached(std::int64_t step, std::optional<Mode>& mode) {
  const auto held = lock();
  refresh();
  mode = mode_or_default(mode);
  bool reached = false;
  bool coming = workers_.empty() && state_ == RunState::live;
  for (const auto& worker : workers_ | std::views::values) {
    const bool there = worker.steps().count(*mode) > step;
    reached |= there;
    coming |= !there && worker.state() == RunState::live;
  }
  if (coming || reached) return !coming;
  fail(Error::Kind::not_found, "the run ", state_ == RunState::dead ? "died" : "ended", " before ",
       name_of(*mode), " step ", step, ".");
}

void RunReader::wait_for_steps(std::span<const std::int64_t> steps, std::optional<Mode> mode,
                               std::optional<double> timeout_seconds,
                               const std::function<void(std::chrono::milliseconds)>& sleep) {
  const auto interval = std::chrono::milliseconds(system_->is_remote() ? 1000 : 100);
  if (steps.empty()) return;
  const std::int64_t last = std::ranges::max(steps);
  const auto start = std::chrono::steady_clock::now();
  for (auto counting = mode; !has_reached(last, counting); counting = mode) {
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
    if (timeout_seconds && waited.count() >= *timeout_seconds) {
      fail(Error::Kind::timeout, name_of(*counting), " step ", last, " did not come within ",
           *timeout_seconds, " s. The run is still being written.");
    }
    sleep ? sleep(interval) : std::this_thread::sleep_for(interval);
  }
}

WorkerLog& RunReader::use(WorkerLog& worker) {
  if (in_use_ != nullptr && in_use_ != &worker) in_use_->release();
  in_use_ = &worker;
  return worker;
}

}  // namespace tensortap::detail
