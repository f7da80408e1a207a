#include "tensortap/store/run_reader.h"

#include <algorithm>
#include <ranges>
#include <thread>
#include <tuple>
#include <utility>

#include "tensortap/base/collections.h"
#include "tensortap/base/pattern.h"
#include "tensortap/base/text.h"
#include "tensortap/store/segment_folder.h"
#include "tensortap/store/smdebug/folder.h"

namespace tensortap::detail {
namespace {

constexpr auto not_found = Error::Kind::not_found;

// Returns a hint for the error message, because users often give the folder above their runs or
// mistype a run's name.
std::string runs_near(const std::filesystem::path& parent, const std::string& wanted) {
  constexpr std::size_t max_folders = 200;
  std::vector<std::string> runs;
  std::error_code error;
  std::size_t seen = 0;
  for (std::filesystem::directory_iterator entry(parent, error), end;
       !error && entry != end && seen++ < max_folders; entry.increment(error)) {
    if (path_exists(WorkerFiles{entry->path()}.segment(0)) || smdebug::holds_run(entry->path())) {
      runs.push_back(entry->path().filename().string());
    }
  }
  std::ranges::sort(runs);
  if (!wanted.empty()) return suggestion(wanted, runs);
  return runs.empty() ? "" : " There are runs in its folders " + quote_some(runs) + ".";
}

}  // namespace

RunReader::RunReader(const std::filesystem::path& folder) {
  constexpr std::string_view remedy = " Give the out_dir that the run was recorded to.";
  if (folder.empty()) fail(not_found, "the path of the run is empty.", remedy);
  folder_ = std::filesystem::absolute(folder);
  if (std::error_code ignored; !is_directory(folder_, ignored)) {
    fail(not_found, "there is no folder ", quote(folder.string()), ".", remedy,
         runs_near(folder_.parent_path(), folder_.filename().string()));
  }
  format_ = std::make_unique<SegmentFolder>(folder_, warnings_);
  refresh();
  if (!workers_.empty()) return;
  if (!smdebug::holds_run(folder_)) {
    fail(not_found, quote(folder.string()), " holds no tensortap run.", remedy,
         runs_near(folder_, ""));
  }
  format_ = std::make_unique<smdebug::Folder>(folder_, warnings_);
  refresh();
}

void RunReader::refresh() {
  if (in_use_ != nullptr) std::exchange(in_use_, nullptr)->release();
  state_ = format_->refresh(workers_);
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
  std::int64_t count = 0;
  for (const bool again : {false, true}) {
    if (again) refresh();
    for (const auto& worker : workers_ | std::views::values) {
      if (const auto found = worker.steps().find(mode, number)) return *found;
      count = std::max(count, worker.steps().count(mode));
    }
  }
  fail(not_found, "the run has no ", name_of(mode), " step ", number, ".",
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
  fail(not_found, "the run has no collection ", quote(name), ".", suggestion(name, known),
       " collections() lists them all.");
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
    fail(not_found, "the run has no tensor ", quote(name), ".", suggestion(name, all_names()),
         " tensor_names() lists them all.");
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

std::optional<Finding> RunReader::first_nonfinite() {
  refresh();
  // Global steps cannot be compared across ranks, because one rank may run evaluation alone.
  const auto rank_of = [](const FindingRecord& record) {
    return std::tie(record.finding.step, record.precedence, record.wall_time);
  };
  std::map<Mode, FindingRecord> firsts;
  for (const auto& worker : workers_ | std::views::values) {
    for (const auto& record : worker.findings()) {
      if (record.finding.rule != "nonfinite") continue;
      auto& first = firsts.try_emplace(record.finding.mode, record).first->second;
      if (rank_of(record) < rank_of(first)) first = record;
    }
  }
  const FindingRecord* first = nullptr;
  for (const auto& record : firsts | std::views::values) {
    if (first == nullptr ||
        (record.finding.worker == first->finding.worker ? record.global_step < first->global_step
                                                        : record.wall_time < first->wall_time)) {
      first = &record;
    }
  }
  return first != nullptr ? std::optional(first->finding) : std::nullopt;
}

void RunReader::wait_for_steps(std::span<const std::int64_t> steps, std::optional<Mode> mode,
                               std::optional<double> timeout_seconds,
                               const std::function<void(std::chrono::milliseconds)>& sleep) {
  constexpr auto interval = std::chrono::milliseconds(100);
  if (steps.empty()) return;
  const std::int64_t last = std::ranges::max(steps);
  const auto start = std::chrono::steady_clock::now();
  while (true) {
    refresh();
    const Mode counting = mode_or_default(mode);
    bool reached = false;
    bool coming = workers_.empty() && state_ == RunState::live;
    for (const auto& worker : workers_ | std::views::values) {
      const bool there = worker.steps().count(counting) > last;
      reached |= there;
      coming |= !there && worker.state() == RunState::live;
    }
    if (!coming && reached) return;
    if (!coming) {
      fail(not_found, "the run ", state_ == RunState::dead ? "died" : "ended", " before ",
           name_of(counting), " step ", last, ".");
    }
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
    if (timeout_seconds && waited.count() >= *timeout_seconds) {
      fail(Error::Kind::timeout, name_of(counting), " step ", last, " did not come within ",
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
