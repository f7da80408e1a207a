#include "tensortap/store/worker_log.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

constexpr auto nothing_hidden = std::numeric_limits<std::int64_t>::max();

void add_missing(std::vector<std::string>& to, const std::vector<std::string>& from) {
  if (to == from) return;
  std::set<std::string> known(to.begin(), to.end());
  for (const auto& item : from) {
    if (known.insert(item).second) to.push_back(item);
  }
}

}  // namespace

WorkerLog::WorkerLog(WorkerFiles files, std::shared_ptr<Warnings> warnings)
    : files_(std::move(files)), name_(worker_name(files_.rank)), warnings_(std::move(warnings)) {}

WorkerLog::WorkerLog(std::string name, std::shared_ptr<Source> source)
    : name_(std::move(name)),
      parts_{{0, std::move(source), nothing_hidden}},
      view_{StepTable(false)} {}

void WorkerLog::refresh(const std::set<std::int64_t>& numbers) {
  release();
  // Ask before reading: a writer that has let go has written all that it ever will.
  const bool held = WorkerLock::may_be_held(files_.lock());
  while (!refresh_parts(numbers)) {
    parts_.clear();
    view_ = {};
    header_ = {};
  }
  const auto end = parts_.empty() ? std::nullopt : parts_.back().source->index().end;
  if (end && end != SegmentEnd::sealed) {
    catch_up(RunState::finished);
  } else {
    const auto next = files_.segment(parts_.empty() ? 0 : parts_.back().number + 1);
    catch_up(held || path_exists(next) ? RunState::live : RunState::dead);
  }
}

void WorkerLog::catch_up(RunState state) {
  for (std::uint32_t segment = 0; segment < parts_.size(); ++segment) take_news(segment);
  view_.steps.sort_late_entries();
  state_ = state;
}

// False if the files that were read before have been replaced.
bool WorkerLog::refresh_parts(const std::set<std::int64_t>& numbers) {
  if (!parts_.empty() && !(numbers.contains(parts_.back().number) && last_segment_->refresh())) {
    return false;
  }
  const auto take_header = [&] {
    const auto& header = parts_.back().source->index().header;
    if (!header) return;
    if (header->attempt != header_.attempt) hide_from(header->first_global_step);
    header_ = *header;
  };
  if (!parts_.empty()) take_header();
  for (const auto number : numbers) {
    const std::int64_t expected = parts_.empty() ? 0 : parts_.back().number + 1;
    if (number < expected) continue;
    if (number > expected) {
      const auto missing = files_.segment(expected).string();
      warnings_->once(missing, quote(missing) + " is missing, and with it the steps that it held.");
    }
    auto segment = std::make_shared<Segment>(files_, number, warnings_);
    segment->refresh();
    parts_.push_back({number, segment, nothing_hidden});
    last_segment_ = std::move(segment);
    take_header();
  }
  return true;
}

// The last part begins a new attempt.
void WorkerLog::hide_from(std::int64_t global_step) {
  view_ = {};
  for (Part& part : parts_) {
    if (&part != &parts_.back()) part.hidden_from = std::min(part.hidden_from, global_step);
    part.blocks_taken = part.orders_taken = 0;
  }
}

void WorkerLog::take_news(std::uint32_t segment) {
  Part& part = parts_[segment];
  const SegmentIndex& index = part.source->index();
  for (; part.blocks_taken < index.blocks.size(); ++part.blocks_taken) {
    const Block& block = index.blocks[part.blocks_taken];
    if (block.end.step.global >= part.hidden_from) continue;
    view_.steps.add(
        {block.end.step, segment, static_cast<std::uint32_t>(part.blocks_taken), block.has_values});
  }
  for (; part.orders_taken < index.orders.size(); ++part.orders_taken) {
    const auto& order = index.orders[part.orders_taken];
    const Step& step = index.blocks[order.block].end.step;
    if (step.global >= part.hidden_from) continue;
    std::vector<std::string_view> names;
    for (const auto id : order.tensors) {
      take_tensor(segment, id, step.mode);
      names.emplace_back(index.tensors.at(id).info->name);
    }
    view_.order.add(names);
  }
}

void WorkerLog::take_tensor(std::uint32_t segment, std::uint32_t id, Mode mode) {
  const TensorInfo& info = *parts_[segment].source->index().tensors.at(id).info;
  const auto [entry, is_new] = view_.tensors.try_emplace(info.name);
  Tensor& tensor = entry->second;
  tensor.in_mode[index_of(mode)] = tensor.in_mode[index_of(Mode::GLOBAL)] = true;
  if (!tensor.ids.emplace(segment, id).second) return;
  if (is_new) tensor.info = info;
  add_missing(tensor.info.collections, info.collections);
  add_missing(tensor.info.aliases, info.aliases);
  for (const auto& alias : info.aliases) view_.aliases.try_emplace(alias, info.name);
}

const WorkerLog::Tensor* WorkerLog::tensor(const std::string& name) const {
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
      names.emplace_back(segment.index().tensors.at(id).info->name);
    }
    order.add(names);
  }
  return {order.names().begin(), order.names().end()};
}

std::vector<FindingRecord> WorkerLog::findings() const {
  std::vector<FindingRecord> visible;
  for (const Part& part : parts_) {
    for (const auto& record : part.source->index().findings) {
      if (record.global_step < part.hidden_from)
        visible.emplace_back(record).finding.worker = name_;
    }
  }
  return visible;
}

void WorkerLog::for_each_place(const Tensor& tensor, Mode mode,
                               const std::function<void(const Place&)>& visit) {
  for (const auto& [segment, id] : tensor.ids) {
    const auto& blocks = parts_[segment].source->index().blocks;
    auto block = blocks.begin();
    for (const auto offset : open(segment).offsets(id)) {
      while (block != blocks.end() && block->end_offset <= offset) ++block;
      if (block == blocks.end()) break;
      const Step& step = block->end.step;
      if (step.is_in(mode) && step.global < parts_[segment].hidden_from) {
        visit({block->end, segment, id, offset});
      }
    }
  }
}

void WorkerLog::for_each_step(const Tensor& tensor, Mode mode,
                              const std::function<void(const Place&)>& visit) {
  const auto global = [](const Place& place) { return place.end.step.global; };
  bool rises = true;
  std::int64_t last = -1;
  for_each_place(tensor, mode, [&](const Place& place) {
    rises &= std::exchange(last, global(place)) < global(place);
  });
  if (rises) return for_each_place(tensor, mode, visit);

  std::vector<Place> places;
  for_each_place(tensor, mode, [&](const Place& place) { places.push_back(place); });
  std::ranges::stable_sort(places, {}, global);
  places.erase(std::ranges::unique(places, {}, global).begin(), places.end());
  std::ranges::for_each(places, visit);
}

std::optional<WorkerLog::Place> WorkerLog::find(const Tensor& tensor, const Step& step) {
  for (const auto& entry : view_.steps.blocks_of(step)) {
    Source& segment = open(entry.segment);
    const auto& blocks = segment.index().blocks;
    const std::uint64_t start = entry.block == 0 ? 0 : blocks[entry.block - 1].end_offset;
    for (auto id = tensor.ids.lower_bound({entry.segment, 0});
         id != tensor.ids.end() && id->first == entry.segment; ++id) {
      const auto offsets = segment.offsets(id->second);
      const auto offset = std::ranges::lower_bound(offsets, start);
      if (offset != offsets.end() && *offset < blocks[entry.block].end_offset) {
        return Place{blocks[entry.block].end, entry.segment, id->second, *offset};
      }
    }
  }
  return std::nullopt;
}

std::unique_ptr<StoredValue> WorkerLog::read(const Place& place, bool with_raw) {
  return open(place.segment).read(place.offset, place.id, place.end, with_raw);
}

std::unique_ptr<StoredValue> WorkerLog::read_for_numbers(const Place& place) {
  auto value = read(place, false);
  if (value && value->lacks_bytes() && (!value->request || is_single(*value))) {
    return read(place, true);
  }
  return value;
}

void WorkerLog::release() {
  if (open_segment_) parts_[*std::exchange(open_segment_, std::nullopt)].source->release();
}

// One file at a time, since a run may have more segments than a process has descriptors.
Source& WorkerLog::open(std::uint32_t segment) {
  if (open_segment_ != segment) release();
  open_segment_ = segment;
  return *parts_[segment].source;
}

WorkerLog open_log(const WorkerFiles& run, std::shared_ptr<Warnings> warnings) {
  WorkerLog log(run, std::move(warnings));
  log.refresh(list_files(run.folder, FileKind::segment)[run.rank]);
  return log;
}

}  // namespace tensortap::detail
