#include "tensortap/store/column_segment.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/store/codec.h"
#include "tensortap/store/pieces.h"

namespace tensortap::detail {
namespace {

// A request to a bucket costs about as much as a megabyte of data. The reads start small, since a
// caller may need only the first chunks.
constexpr std::uint64_t first_remote_read = std::uint64_t{1} << 20;
constexpr std::uint64_t longest_remote_read = std::uint64_t{8} << 20;

bool overlap(const ChunkRange& a, const ChunkRange& b) {
  return a.first_tensor <= b.last_tensor && b.first_tensor <= a.last_tensor &&
         a.first_block <= b.last_block && b.first_block <= a.last_block;
}

}  // namespace

ColumnSegment::ColumnSegment(WorkerFiles files, std::int64_t number,
                             std::shared_ptr<ReaderState> state)
    : Segment(std::move(files), number, std::move(state)),
      cache_number_(state_->chunks.new_file()) {}

void ColumnSegment::release() {
  Segment::release();
  arrays_.reset();
}

void ColumnSegment::clear() {
  Segment::clear();
  chunks_.clear();
  cache_number_ = state_->chunks.new_file();
  sequence_ = 0;
}

bool ColumnSegment::index_record(const Frame& /*frame*/, std::uint64_t /*offset*/,
                                 SegmentIndex& /*into*/) {
  return !record_->has_contents() || record_->contents().sequence() <= sequence_ ||
         add(record_->contents());
}

bool ColumnSegment::add(const proto::Contents& contents) {
  const auto& stored = contents.index();
  const auto blocks = decode_blocks(stored);
  if (!blocks) return false;
  const int count = contents.chunk_offsets_size();
  for (const int size :
       {contents.chunk_sizes_size(), contents.first_tensors_size(), contents.last_tensors_size(),
        contents.first_blocks_size(), contents.last_blocks_size()}) {
    if (size != count) return false;
  }
  const auto is_listed = [&](std::uint32_t block) {
    return block >= contents.first_block() && block - contents.first_block() < blocks->size();
  };
  if (!std::ranges::all_of(contents.first_blocks(), is_listed) ||
      !std::ranges::all_of(contents.last_blocks(), is_listed) ||
      !std::ranges::all_of(stored.orders(), is_listed, &proto::Index::Order::block)) {
    return false;
  }

  // If earlier contents were lost, the blocks have lower numbers here than in the file.
  const auto own = [&](std::uint32_t block) {
    return static_cast<std::uint32_t>(block - contents.first_block() + index_.blocks.size());
  };
  has_lost_contents_ |= contents.first_block() != index_.blocks.size();
  sequence_ = contents.sequence();
  is_sorted_ = index_.header && index_.header->is_sorted;
  decode(stored.definitions(), index_, state_->infos);
  for (int i = 0; i < count; ++i) {
    chunks_.push_back({{contents.first_tensors(i), contents.last_tensors(i),
                        own(contents.first_blocks(i)), own(contents.last_blocks(i))},
                       contents.chunk_offsets(i),
                       contents.chunk_sizes(i)});
  }
  for (const auto& order : stored.orders()) {
    auto& added = index_.orders.emplace_back(SegmentIndex::Order{own(order.block())});
    std::ranges::copy_if(order.tensors(), std::back_inserter(added.tensors),
                         [&](std::uint32_t id) { return index_.tensors->contains(id); });
  }
  for (const auto& finding : stored.findings()) {
    if (auto decoded = decode(finding)) index_.findings.push_back(std::move(*decoded));
  }
  index_.blocks.insert(index_.blocks.end(), blocks->begin(), blocks->end());
  if (stored.has_segment_end()) {
    index_.end = decode(stored.segment_end());
    if (index_.end) share_tensors();
  }
  return true;
}

// A long run defines the same tensors in hundreds of segments.
void ColumnSegment::share_tensors() {
  auto& last = state_->tensors_of_last_ended;
  const auto is_in_last = [&](const auto& entry) {
    const auto found = last->find(entry.first);
    return found != last->end() && found->second.info == entry.second.info;
  };
  const auto& own = *index_.tensors;
  if (last && last->size() == own.size() && std::ranges::all_of(own, is_in_last)) {
    index_.tensors = last;
  }
  last = index_.tensors;
}

// A sorted file that is cut off lacks its last tensors at all steps. Hide the steps that lack any.
void ColumnSegment::after_scan() {
  if (!index_.header || !index_.header->is_sorted) return;
  std::size_t complete = index_.blocks.size();
  for (const Entry& entry : chunks_) {
    if (entry.offset <= size_ && entry.size <= size_ - entry.offset) continue;
    complete = std::min<std::size_t>(complete, entry.first_block);
  }
  if (index_.end && complete == index_.blocks.size()) return;
  if (!chunks_.empty()) damaged_.insert(chunks_.back().offset);  // A copy may yet be completed.
  index_.blocks.resize(complete);
  std::erase_if(index_.orders, [&](const auto& order) { return order.block >= complete; });
  state_->warnings->once(path_.string() + " is cut off",
                         quote(path_.string()) +
                             " is cut off, so its steps are left out from the first one that is "
                             "incomplete. If the file is a copy, copy it again.");
}

FrameReader& ColumnSegment::file() { return file_ ? *file_ : file_.emplace(path_, *files_.system); }

// If the file has been sorted, this takes its chunks. The index stays, since callers may be using
// it.
void ColumnSegment::reopen() {
  release();
  const auto header = read_header(file());
  check_is_same(header);
  if (!header || header->is_sorted == is_sorted_) return;
  const auto fresh = std::dynamic_pointer_cast<ColumnSegment>(open(files_, number_, state_));
  if (!fresh || has_lost_contents_) throw FileReplacedError(path_);
  chunks_ = std::move(fresh->chunks_);
  is_sorted_ = fresh->is_sorted_;
  cache_number_ = fresh->cache_number_;
}

void ColumnSegment::for_each_chunk(const ChunkRange& range, const Filter& wants,
                                   const Visit& visit) {
  for (int replacements = 0;; ++replacements) {
    try {
      if (replacements > 0) reopen();
      return visit_chunks(range, wants, visit);
    } catch (const FileReplacedError&) {
      if (replacements == max_replacements) throw;
    }
  }
}

void ColumnSegment::visit_chunks(const ChunkRange& range, const Filter& wants, const Visit& visit) {
  const auto begin = std::ranges::partition_point(chunks_, [&](const Entry& entry) {
    return is_sorted_ ? entry.last_tensor < range.first_tensor
                      : entry.last_block < range.first_block;
  });
  const auto end = std::partition_point(begin, chunks_.end(), [&](const Entry& entry) {
    return is_sorted_ ? entry.first_tensor <= range.last_tensor
                      : entry.first_block <= range.last_block;
  });
  const auto is_wanted = [&](const Entry& entry) {
    return overlap(entry, range) && (!wants || wants(entry));
  };
  std::uint64_t most = first_remote_read;
  for (auto entry = begin; entry != end; ++entry) {
    if (!is_wanted(*entry)) continue;
    auto chunk = state_->chunks.find({cache_number_, entry->offset});
    const bool was_cached = chunk != nullptr;
    if (!was_cached) {
      std::uint64_t bytes = entry->size;
      for (auto next = entry + 1; files_.system->is_remote() && next != end; ++next) {
        const std::uint64_t distance = next->offset - entry->offset;
        if (distance > std::min(most, bytes + first_remote_read)) break;
        if (is_wanted(*next)) bytes = distance + next->size;
      }
      most = std::min(most + entry->size * std::uint64_t{4}, longest_remote_read);
      chunk = load(*entry, bytes);
    }
    const bool is_used_up = visit(*entry, chunk.get()) && !files_.system->is_remote();
    if (chunk && !was_cached && !is_used_up)
      state_->chunks.add({cache_number_, entry->offset}, chunk);
  }
}

std::shared_ptr<const Chunk> ColumnSegment::load(const Entry& entry, std::size_t bytes_to_read) {
  FrameReader& frames = file();
  frames.prefetch(entry.offset, entry.size, bytes_to_read);
  const Frame frame = frames.read(entry.offset);
  const auto& header = index_.header;
  const bool is_ours =
      parse(frame, *record_) && record_->has_chunk() &&
      (!header || record_->chunk().file_id() == header->segment_id + (is_sorted_ ? 1 : 0));
  const auto payload = is_ours ? frames.payload(frame) : std::nullopt;
  if (auto chunk = payload ? Chunk::decode(record_->chunk(), *payload) : nullptr) {
    return chunk;
  }

  const auto present = read_header(frames);
  check_is_same(present);
  if (present && present->is_sorted != is_sorted_) throw FileReplacedError(path_);
  // A sorted file is written at once, so its damage does not go away.
  if (!payload && !is_sorted_) damaged_.insert(entry.offset);
  std::string steps;
  if (entry.last_block < index_.blocks.size()) {
    const auto when = [&](std::uint32_t block) {
      const Step& step = index_.blocks[block].end.step;
      return concat(name_of(step.mode), " step ", step.number);
    };
    steps = concat(", from ", when(entry.first_block), " to ", when(entry.last_block));
  }
  state_->warnings->once(concat(path_.string(), entry.offset),
                         concat("bytes ", entry.offset, " to ", entry.offset + entry.size, " of ",
                                quote(path_.string()), " are damaged. Up to ", max_chunk_rows,
                                " values are lost", steps, "; all others can be read."));
  return nullptr;
}

std::vector<std::uint32_t> ColumnSegment::blocks_of(std::uint32_t tensor) {
  std::vector<std::uint32_t> blocks;
  std::vector<std::uint64_t> words;
  for_each_chunk({tensor, tensor}, {}, [&](const ChunkRange& range, const Chunk* chunk) {
    if (chunk == nullptr) return false;
    const std::size_t first = chunk->lower_bound(tensor);
    words.resize(std::max(first, chunk->lower_bound(tensor + std::uint64_t{1})) - first);
    chunk->words(column::block, first, words);
    for (const auto word : words) {
      const std::uint64_t block = range.first_block + word;
      if (block < index_.blocks.size()) blocks.push_back(block);
    }
    return false;
  });
  if (!std::ranges::is_sorted(blocks)) std::ranges::sort(blocks);
  blocks.erase(std::ranges::unique(blocks).begin(), blocks.end());
  return blocks;
}

// Visits the row of the value, and with null each damaged chunk that may have held it.
void ColumnSegment::find_row(std::uint32_t tensor, std::uint32_t block,
                             const std::function<void(const Chunk*, std::size_t)>& visit) {
  const auto search = [&](const ChunkRange& range, const Chunk* chunk) {
    const std::uint64_t word = block - range.first_block;
    const std::size_t after = chunk != nullptr ? chunk->lower_bound(tensor, word + 1) : 1;
    if (chunk == nullptr || (after > 0 && chunk->word(column::tensor, after - 1) == tensor &&
                             chunk->word(column::block, after - 1) == word)) {
      visit(chunk, after - 1);
    }
    return false;
  };
  for_each_chunk({tensor, tensor, block, block}, {}, search);
}

bool ColumnSegment::holds(std::uint32_t tensor, std::uint32_t block) {
  bool is_found = false;
  find_row(tensor, block, [&](const Chunk*, std::size_t) { is_found = true; });
  return is_found;
}

std::unique_ptr<StoredValue> ColumnSegment::read(std::uint32_t tensor, std::uint32_t block,
                                                 Detail detail) {
  std::unique_ptr<StoredValue> value;
  find_row(tensor, block, [&](const Chunk* chunk, std::size_t row) {
    if (chunk != nullptr) value = read(*chunk, row, block, detail);
  });
  return value;
}

std::unique_ptr<StoredValue> ColumnSegment::read(const Chunk& chunk, std::size_t row,
                                                 std::uint32_t block, Detail detail) {
  const auto form = std::bit_cast<Form>(chunk.word(column::form, row));
  if (form.dimensions > max_dimensions) return nullptr;
  auto value = std::make_unique<StoredValue>(Measurement{.dtype = decode_dtype(form.dtype)},
                                             index_.blocks[block].end);
  for (std::size_t i = 0; i < form.dimensions; ++i) {
    value->shape.push_back(static_cast<std::int64_t>(chunk.word(column::shape + i, row)));
  }
  const auto elements = checked_size(value->shape);
  if (!elements || (form.is_raw != 0 && size_of(value->dtype) == 0)) return nullptr;

  if (form.reduction_list != 0) {
    const auto list = index_.reduction_lists.find(form.reduction_list);
    if (list == index_.reduction_lists.end()) return nullptr;
    value->request = list->second.request;
    Result& result = value->result;
    result.summary = chunk.summary(column::summary, row);
    if (value->request->needs_abs_summary()) {
      result.abs_summary = chunk.summary(column::abs_summary, row);
    }
    for (const auto position : list->second.positions) {
      result.extras.push_back(std::bit_cast<double>(chunk.word(column::extras + position, row)));
    }
  }
  if (form.is_raw != 0) value->raw = Bytes{nullptr, *elements * size_of(value->dtype)};
  if (value->raw && value->raw->size <= max_inline_bytes) {
    if (value->raw->size != form.inline_bytes) return nullptr;
    const auto word = std::make_shared<std::uint64_t>(chunk.word(column::elements, row));
    value->raw->data = {word, reinterpret_cast<const std::byte*>(word.get())};
  }
  const std::uint64_t arrays = chunk.word(column::arrays, row);
  if (arrays == 0) return value->lacks_bytes() ? nullptr : std::move(value);
  if (detail == Detail::numbers) return value;
  const auto tensor = static_cast<std::uint32_t>(chunk.word(column::tensor, row));
  return read_arrays(tensor, arrays - 1, detail, *value) ? std::move(value) : nullptr;
}

bool ColumnSegment::read_arrays(std::uint32_t tensor, std::uint64_t offset, Detail detail,
                                Measurement& into) {
  if (!arrays_) {
    if (!joined_status(*files_.system, files_.arrays(number_))) return false;
    arrays_.emplace(files_.arrays(number_), *files_.system);
  }
  const Frame frame = arrays_->read(offset);
  const auto& header = index_.header;
  if (!parse(frame, *record_) || !record_->has_arrays() || record_->arrays().tensor() != tensor ||
      (header && record_->arrays().segment_id() != header->segment_id)) {
    check_is_same(read_header(file()));
    arrays_.reset();  // It may have been opened before these bytes had arrived.
    return false;
  }
  if (!decode(record_->arrays(), into.result)) return false;
  return detail != Detail::raw || !into.raw || into.raw->data ||
         read_raw(*arrays_, frame, *into.raw);
}

std::vector<std::uint32_t> ColumnSegment::tensors_in(std::size_t block) {
  const auto number = static_cast<std::uint32_t>(block);
  std::vector<std::pair<std::uint64_t, std::uint32_t>> places;
  std::vector<std::uint64_t> words;
  const auto visit = [&](const ChunkRange& range, const Chunk* chunk) {
    if (chunk == nullptr) return false;
    words.resize(chunk->rows());
    chunk->words(column::block, 0, words);
    for (std::size_t row = 0; row < words.size(); ++row) {
      if (range.first_block + words[row] != block) continue;
      const auto id = static_cast<std::uint32_t>(chunk->word(column::tensor, row));
      if (index_.tensors->contains(id)) places.emplace_back(chunk->word(column::order, row), id);
    }
    return false;
  };
  for_each_chunk({.first_block = number, .last_block = number}, {}, visit);
  std::ranges::sort(places);
  places.erase(std::ranges::unique(places).begin(), places.end());
  std::vector<std::uint32_t> ids;
  ids.reserve(places.size());
  for (const auto& [order, id] : places) ids.push_back(id);
  return ids;
}

}  // namespace tensortap::detail
