#include "tensortap/store/worker_log.h"

#include <algorithm>
#include <atomic>
#include <ranges>
#include <tuple>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/store/attempts.h"
#include "tensortap/store/pieces.h"

namespace tensortap::detail {
namespace {

void add_missing(std::vector<std::string>& to, const std::vector<std::string>& from) {
  if (to == from) return;
  std::set<std::string> known(to.begin(), to.end());
  for (const auto& item : from) {
    if (known.insert(item).second) to.push_back(item);
  }
}

}  // namespace

WorkerLog::WorkerLog(WorkerFiles files, std::shared_ptr<ReaderState> state)
    : files_(std::move(files)), name_(worker_name(files_.rank)), shared_(std::move(state)) {}

WorkerLog::WorkerLog(std::string name, std::shared_ptr<Source> source)
    : name_(std::move(name)),
      parts_{{0, std::move(source), nothing_hidden}},
      view_{StepTable(false)} {}

void WorkerLog::refresh(const std::set<std::int64_t>& numbers, bool asks_lock) {
  release();
  // Test the lock before reading the files. If it is free, the files are already complete.
  const bool held = asks_lock && files_.system->is_locked(files_.lock());
  while (!refresh_parts(numbers, held)) {
    parts_.clear();
    segments_.clear();
    view_ = {};
    header_ = {};
  }
  const std::int64_t next_number = parts_.empty() ? 0 : parts_.back().number + 1;
  const auto next = files_.segment(next_number);
  FileSystem& system = *files_.system;
  if (!held && files_.has_traces_of(next_number) && !system.exists(next)) warn_of_missing(next);
  const auto end = parts_.empty() ? std::nullopt : parts_.back().source->index().end;
  if (end && end != SegmentEnd::sealed) {
    update_from_sources(RunState::finished);
  } else {
    update_from_sources(held || system.exists(next) ? RunState::live : RunState::dead);
  }
}

bool WorkerLog::has_changed() const {
  return parts_.empty() || segments_.back()->has_changed() ||
         files_.system->exists(files_.segment(parts_.back().number + 1)) ||
         std::ranges::any_of(segments_, &Segment::has_damage);
}

std::uint64_t WorkerLog::new_generation() {
  static std::atomic<std::uint64_t> count = 0;
  return ++count;
}

LogPosition WorkerLog::end() const {
  if (parts_.empty()) return {view_.generation};
  return {view_.generation, {parts_.size() - 1, parts_.back().blocks_added}};
}

std::optional<FileTime> WorkerLog::last_write_time() const {
  if (segments_.empty()) return std::nullopt;
  const auto status = joined_status(*files_.system, files_.segment(parts_.back().number));
  return status ? std::optional(status->modified) : std::nullopt;
}

std::vector<Header> WorkerLog::attempts() const {
  std::vector<Header> headers;
  for (const Part& part : parts_) {
    const auto& header = part.source->index().header;
    if (header && (headers.empty() || headers.back().attempt != header->attempt)) {
      headers.push_back(*header);
    }
  }
  return headers;
}

void WorkerLog::hide_abandoned_steps(std::span<const Header> of_rank_0) {
  bool has_changed = false;
  for (Part& part : parts_) {
    const auto& header = part.source->index().header;
    const auto step = header ? first_abandoned_step(*header, of_rank_0) : std::nullopt;
    has_changed |= std::exchange(part.abandoned_from, step) != step;
  }
  if (!has_changed) return;
  std::int64_t global = nothing_hidden;
  std::int64_t attempt = 0;
  for (Part& part : parts_) {
    const SegmentIndex& index = part.source->index();
    if (index.header && std::exchange(attempt, index.header->attempt) != index.header->attempt) {
      global = nothing_hidden;
    }
    const std::int64_t first = part.abandoned_from.value_or(nothing_hidden);
    if (first < 0) global = 0;
    // That very step may have no block, but the first step after each change of mode has one.
    for (const Block& block : index.blocks) {
      const Step& step = block.end.step;
      if (step.mode == Mode::TRAIN && step.number >= first) {
        global = std::min(global, step.global - (step.number - first));
      }
    }
    part.abandoned_from_global = global;
  }
  clear_view();
  update_from_sources(state_);
}

void WorkerLog::update_from_sources(RunState state) {
  for (std::uint32_t segment = 0; segment < parts_.size(); ++segment) add_new_blocks(segment);
  view_.steps.sort_late_entries();
  state_ = state;
}

// Returns false if the files that were read earlier have been replaced.
bool WorkerLog::refresh_parts(const std::set<std::int64_t>& numbers, bool is_live) {
  for (std::size_t i = segments_.size(); i-- > 0;) {
    Segment& segment = *segments_[i];
    const bool is_last = i + 1 == segments_.size();
    if (!is_last && segment.is_complete()) continue;
    const std::int64_t number = parts_[i].number;
    if (!numbers.contains(number) || !segment.refresh(is_live && number == *numbers.rbegin())) {
      return false;
    }
    if (!is_last && segment.index().blocks.size() != parts_[i].blocks_added) return false;
  }
  const auto use_last_header = [&] {
    const auto& header = parts_.back().source->index().header;
    if (!header) return;
    if (header->attempt != header_.attempt) hide_from(header->first_global_step);
    header_ = *header;
  };
  if (!parts_.empty()) use_last_header();
  for (const auto number : numbers) {
    const std::int64_t expected = parts_.empty() ? 0 : parts_.back().number + 1;
    if (number < expected) continue;
    if (number > expected) warn_of_missing(files_.segment(expected));
    segments_.push_back(Segment::open(files_, number, shared_));
    parts_.push_back({number, segments_.back(), nothing_hidden});
    use_last_header();
  }
  return true;
}

void WorkerLog::warn_of_missing(const std::filesystem::path& segment) {
  shared_->warnings->once(segment.string(), quote(segment.string()) +
                                                " is missing, and with it the steps that it held.");
}

// The last segment starts a resumed attempt, which replaces the steps from `global_step` on.
void WorkerLog::hide_from(std::int64_t global_step) {
  for (Part& part : parts_) {
    if (&part != &parts_.back()) part.hidden_from = std::min(part.hidden_from, global_step);
  }
  clear_view();
}

void WorkerLog::clear_view() {
  view_ = {};
  for (Part& part : parts_) part.blocks_added = part.orders_added = 0;
}

void WorkerLog::add_new_blocks(std::uint32_t segment) {
  Part& part = parts_[segment];
  const SegmentIndex& index = part.source->index();
  for (; part.blocks_added < index.blocks.size(); ++part.blocks_added) {
    const Block& block = index.blocks[part.blocks_added];
    if (part.hides(block.end.step.global)) continue;
    view_.steps.add(
        {block.end.step, segment, static_cast<std::uint32_t>(part.blocks_added), block.has_values});
  }
  for (; part.orders_added < index.orders.size(); ++part.orders_added) {
    const auto& order = index.orders[part.orders_added];
    const Step& step = index.blocks[order.block].end.step;
    if (part.hides(step.global)) continue;
    std::vector<std::string_view> names;
    for (const auto id : order.tensors) {
      add_tensor(segment, order.block, id, step.mode);
      names.emplace_back(index.tensors->at(id).info->name);
    }
    view_.order.add(names);
  }
}

void WorkerLog::add_tensor(std::uint32_t segment, std::uint32_t block, std::uint32_t id,
                           Mode mode) {
  const TensorInfo& info = *parts_[segment].source->index().tensors->at(id).info;
  const auto [entry, is_new] = view_.tensors.try_emplace(info.name);
  Tensor& tensor = entry->second;
  if (auto& first = tensor.first_blocks[index_of(mode)]; !first) {
    first.emplace(segment, block);
    ++view_.tensor_changes;
  }
  tensor.in_mode[index_of(mode)] = tensor.in_mode[index_of(Mode::GLOBAL)] = true;
  const std::pair key(segment, id);
  const auto place = std::ranges::lower_bound(tensor.ids, key);
  if (place != tensor.ids.end() && *place == key) return;
  tensor.ids.insert(place, key);
  if (is_new) tensor.info = info;
  const std::size_t collections = tensor.info.collections.size();
  add_missing(tensor.info.collections, info.collections);
  view_.tensor_changes += tensor.info.collections.size() - collections;
  for (const auto flag : {&TensorInfo::is_trainable, &TensorInfo::is_optimized}) {
    if (info.*flag && !std::exchange(tensor.info.*flag, true)) ++view_.tensor_changes;
  }
  add_missing(tensor.info.aliases, info.aliases);
  for (const auto& alias : info.aliases) view_.aliases.try_emplace(alias, info.name);
}

const WorkerLog::Tensor* WorkerLog::tensor(const std::string& name) const {
  if (const Tensor* found = find_by_name_or_alias(name)) return found;
  // A module with many paths lists its aliases only for call 0, so "b_7/output_0" is found through
  // "b_0/output_0".
  for (auto slash = name.find('/'); slash != std::string::npos; slash = name.find('/', slash + 1)) {
    const auto call = slash == 0 ? 0 : name.find_last_not_of("0123456789", slash - 1) + 1;
    const std::string key = name.substr(slash);
    const Tensor* first = find_by_name_or_alias(name.substr(0, call) + "0" + key);
    if (call == slash || first == nullptr || !first->info.name.ends_with("_0" + key)) continue;
    const std::string& known = first->info.name;
    return find_by_name_or_alias(known.substr(0, known.size() - key.size() - 1) +
                                 name.substr(call));
  }
  return nullptr;
}

const WorkerLog::Tensor* WorkerLog::find_by_name_or_alias(const std::string& name) const {
  if (const auto found = view_.tensors.find(name); found != view_.tensors.end()) {
    return &found->second;
  }
  const auto alias = view_.aliases.find(name);
  return alias == view_.aliases.end() ? nullptr : &view_.tensors.at(alias->second);
}

std::vector<std::string> WorkerLog::names_at(const Step& step) {
  NameOrder order;
  for (const auto& entry : view_.steps.blocks_of(step)) {
    Source& segment = open(entry.segment);
    std::vector<std::string_view> names;
    for (const auto id : segment.tensors_in(entry.block)) {
      names.emplace_back(segment.index().tensors->at(id).info->name);
    }
    order.add(names);
  }
  return {order.names().begin(), order.names().end()};
}

std::vector<FindingRecord> WorkerLog::findings() const {
  std::vector<FindingRecord> visible;
  for (const Part& part : parts_) {
    for (const auto& record : part.source->index().findings) {
      if (!part.hides(record.global_step)) visible.emplace_back(record).finding.worker = name_;
    }
  }
  return visible;
}

void WorkerLog::for_each_location(const Tensor& tensor, Mode mode,
                                  const std::function<void(const Location&)>& visit) {
  for (const auto& [segment, id] : tensor.ids) {
    const auto& blocks = parts_[segment].source->index().blocks;
    for (const auto block : open(segment).blocks_of(id)) {
      const StepEnd& end = blocks[block].end;
      if (end.step.is_in(mode) && !hides(segment, end.step)) visit({end, segment, id, block});
    }
  }
}

void WorkerLog::for_each_step(const Tensor& tensor, Mode mode,
                              const std::function<void(const Location&)>& visit) {
  const auto global = [](const Location& location) { return location.end.step.global; };
  bool is_ascending = true;
  std::int64_t last = -1;
  for_each_location(tensor, mode, [&](const Location& location) {
    is_ascending &= std::exchange(last, global(location)) < global(location);
  });
  if (is_ascending) return for_each_location(tensor, mode, visit);

  std::vector<Location> locations;
  for_each_location(tensor, mode, [&](const Location& location) { locations.push_back(location); });
  std::ranges::sort(locations, {}, [&](const Location& one) {
    return std::tuple(global(one), one.segment, one.block);
  });
  for (std::size_t i = 0; i < locations.size(); ++i) {
    if (i + 1 == locations.size() || global(locations[i + 1]) != global(locations[i])) {
      visit(locations[i]);
    }
  }
}

std::optional<WorkerLog::Location> WorkerLog::find(const Tensor& tensor, const Step& step) {
  for (const auto& entry : view_.steps.blocks_of(step) | std::views::reverse) {
    Source& segment = open(entry.segment);
    for (const auto& [number, id] : tensor.ids_in(entry.segment) | std::views::reverse) {
      if (segment.holds(id, entry.block)) {
        return Location{segment.index().blocks[entry.block].end, number, id, entry.block};
      }
    }
  }
  return std::nullopt;
}

std::unique_ptr<StoredValue> WorkerLog::read(const Location& location, Detail detail) {
  return open(location.segment).read(location.id, location.block, detail);
}

std::unique_ptr<StoredValue> WorkerLog::read_for_numbers(const Location& location, Detail detail) {
  auto value = read(location, detail);
  return value && value->needs_bytes_for_numbers() ? read(location, Detail::raw) : std::move(value);
}

void WorkerLog::release() {
  if (open_segment_) parts_[*std::exchange(open_segment_, std::nullopt)].source->release();
}

// Keeps only one file open, because a run may have more segments than a process may open.
Source& WorkerLog::open(std::uint32_t segment) {
  if (open_segment_ != segment) release();
  open_segment_ = segment;
  return *parts_[segment].source;
}

std::vector<Header> read_headers(const WorkerFiles& files, const std::set<std::int64_t>& numbers) {
  std::vector<Header> headers;
  for (const auto number : numbers) {
    if (const auto header = Segment::read_header(files, number)) headers.push_back(*header);
  }
  return headers;
}

WorkerLog open_log(const WorkerFiles& run, std::shared_ptr<Warnings> warnings) {
  WorkerLog log(run, std::make_shared<ReaderState>(std::move(warnings)));
  log.refresh(list_segments(run.folder, *run.system)[run.rank], false);
  return log;
}

}  // namespace tensortap::detail
