#include "tensortap/store/segment_writer.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <system_error>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/store/codec.h"

namespace tensortap::detail {
namespace {

// Upper estimates of what each item adds to the files.
constexpr std::uint64_t bytes_of_column = 12;
constexpr std::uint64_t bytes_of_bin = 20;
constexpr std::uint64_t bytes_of_arrays_record = 64;
constexpr std::uint64_t bytes_of_batch = 512;
constexpr std::uint64_t closing_bytes = 128;

// A reader sees none of a write's steps until all of it has arrived, so keep the writes short.
constexpr int most_steps_in_a_write = 128;

Header with_new_id(Header header) {
  std::random_device device;
  header.segment_id = std::uint64_t{device()} << 32 | device();
  return header;
}

void append_twice(FrameWriter& out, const proto::Record& record) {
  const std::string message = record.SerializeAsString();
  out.append(message);
  out.append(message);
}

void append_header(FrameWriter& out, const Header& header) {
  proto::Record record;
  encode(header, *record.mutable_header());
  append_twice(out, record);
}

std::string_view payload_of(const Measurement& measurement) {
  if (!measurement.raw || measurement.raw->size <= max_inline_bytes) return {};
  return {reinterpret_cast<const char*>(measurement.raw->data.get()), measurement.raw->size};
}

std::size_t bins_of(const Result& result) {
  return result.histogram.counts.size() + result.abs_histogram.counts.size() +
         result.channel_rms.size() + result.sketch.size() +
         std::ranges::count_if(result.exponents, [](std::int64_t count) { return count != 0; }) +
         result.exponents.size() / bytes_of_bin;  // A count of 0 between two others takes one byte.
}

std::uint64_t most_bytes_of(const Measurement& measurement) {
  const Result& result = measurement.result;
  const std::size_t columns = (result.abs_summary ? column::shape : column::abs_summary) +
                              measurement.shape.size() + result.extras.size();
  const std::uint64_t arrays = payload_of(measurement).size() + bins_of(result) * bytes_of_bin;
  return columns * bytes_of_column + (arrays > 0 ? arrays + bytes_of_arrays_record : 0);
}

/// A chunk that is ready to be appended to a file.
struct EncodedChunk {
  std::string message;
  std::string payload;
  std::size_t decoded_bytes = 0;
};

// Returns the numbers of the rows, sorted by tensor. Those of one tensor keep their order.
std::vector<std::uint32_t> sorted_by_tensor(const ChunkBuilder& builder) {
  std::vector<std::uint32_t> tensors(builder.rows());
  for (std::size_t row = 0; row < tensors.size(); ++row)
    tensors[row] = builder.word(column::tensor, row);
  const auto [least, most] = std::ranges::minmax(tensors);
  std::vector<std::uint32_t> starts(most - least + 2);
  for (const auto tensor : tensors) ++starts[tensor - least + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<std::uint32_t> rows(tensors.size());
  for (std::uint32_t row = 0; row < tensors.size(); ++row)
    rows[starts[tensors[row] - least]++] = row;
  return rows;
}

// Turns the builder's rows into chunks, and lists those in `contents` except for their offsets.
std::vector<EncodedChunk> encode_chunks(ChunkBuilder& builder, const Header& header,
                                        proto::Contents& contents) {
  if (builder.rows() == 0) return {};
  const auto all = sorted_by_tensor(builder);
  const auto block = [&](std::uint32_t row) { return builder.word(column::block, row); };
  std::vector<EncodedChunk> chunks((all.size() + builder.capacity() - 1) / builder.capacity());
  const auto whole = std::ranges::minmax(all, {}, block);
  proto::Record record;
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    const std::size_t first = i * all.size() / chunks.size();
    const auto rows = std::span(all).subspan(first, (i + 1) * all.size() / chunks.size() - first);
    // A reader searches an unsorted segment by block, so there the ranges must ascend.
    const auto [least, most] = header.is_sorted ? std::ranges::minmax(rows, {}, block) : whole;
    auto& [message, payload, decoded_bytes] = chunks[i];
    decoded_bytes = builder.encode(rows, block(least), *record.mutable_chunk(), payload);
    payload.shrink_to_fit();
    record.mutable_chunk()->set_file_id(header.segment_id + (header.is_sorted ? 1 : 0));
    message = record.SerializeAsString();
    contents.add_chunk_sizes(frame_bytes(message.size(), payload.size()));
    contents.add_first_tensors(builder.word(column::tensor, rows.front()));
    contents.add_last_tensors(builder.word(column::tensor, rows.back()));
    contents.add_first_blocks(block(least));
    contents.add_last_blocks(block(most));
  }
  builder.clear();
  return chunks;
}

}  // namespace

SegmentWriter::SegmentWriter(const LogOptions& options, WorkerFiles files, std::int64_t number,
                             std::function<void()> on_progress)
    : options_(options),
      files_(std::move(files)),
      number_(number),
      on_progress_(std::move(on_progress)),
      header_(with_new_id(options.header)),
      segment_(options.disk->create(files_.segment(number)), on_progress_) {
  append_header(segment_, header_);
  segment_.flush();
}

std::uint64_t SegmentWriter::size() const {
  return segment_.offset() + (arrays_ ? arrays_->offset() : 0);
}

bool SegmentWriter::write(const Batch& batch, std::uint64_t room) {
  if (!batch.ends_step) write_ended_steps();
  proto::Index added;
  define(batch, *added.mutable_definitions());
  for (const auto& finding : batch.findings) encode(finding, *added.add_findings());
  std::uint64_t bytes = bytes_of_batch + 2 * added.ByteSizeLong();
  for (const auto& value : batch.values) bytes += most_bytes_of(value.measurement);
  const auto fits = [&] { return size() + pending_bytes_ + bytes + closing_bytes <= room; };
  if (!fits()) write_ended_steps();  // This replaces their estimate with their size.
  if (!fits()) return false;

  pending_.mutable_contents()->mutable_index()->MergeFrom(added);
  first_open_row_ = first_open_row_.value_or(rows_.rows());
  const std::uint64_t before = size();
  for (const auto& value : batch.values) add(value, batch.step.mode);
  pending_bytes_ += bytes - std::min(bytes, size() - before);
  if (!batch.ends_step) return true;
  end_block(batch);
  const int steps = pending_.contents().index().block_modes_size();
  if (rows_.rows() >= rows_.capacity() || steps >= most_steps_in_a_write) write_ended_steps();
  return true;
}

void SegmentWriter::define(const Batch& batch, proto::Definitions& into) {
  for (const auto& value : batch.values) {
    const auto id = static_cast<std::uint32_t>(tensors_.size());
    if (tensors_.try_emplace(value.tensor.get(), value.tensor, id).second) {
      encode(id, *value.tensor, *into.add_tensors());
      counts_.push_back(0);
    }
    const auto& request = value.measurement.request;
    const auto list = static_cast<std::uint32_t>(lists_.size() + 1);
    if (request && lists_.try_emplace(request.get(), request, list).second) {
      encode(list, *request, *into.add_reduction_lists());
    }
  }
}

void SegmentWriter::add(const Value& value, Mode mode) {
  Tensor& tensor = tensors_.at(value.tensor.get());
  const auto bit = static_cast<std::uint8_t>(1U << index_of(mode));
  open_block_has_new_tensor_ |= (tensor.modes_seen & bit) == 0;
  tensor.modes_seen |= bit;
  const auto& request = value.measurement.request;
  rows_.add(tensor.id, blocks_, request ? lists_.at(request.get()).id : 0,
            write_arrays(tensor.id, value.measurement), value);
  ++counts_[tensor.id];
  ++values_;
}

// Returns the word for the column `arrays`.
std::uint64_t SegmentWriter::write_arrays(std::uint32_t tensor, const Measurement& measurement) {
  const auto payload = payload_of(measurement);
  if (payload.empty() && bins_of(measurement.result) == 0) return 0;
  if (!arrays_) arrays_.emplace(options_.disk->create(files_.arrays(number_)), on_progress_);
  auto& arrays = *arrays_record_.mutable_arrays();
  arrays.set_segment_id(header_.segment_id);
  arrays.set_tensor(tensor);
  encode(measurement.result, arrays);
  arrays_record_.SerializeToString(&message_);
  const std::uint64_t offset = arrays_->offset();
  arrays_->append(message_, payload);
  return offset + 1;
}

void SegmentWriter::end_block(const Batch& batch) {
  auto& index = *pending_.mutable_contents()->mutable_index();
  const std::size_t first = *std::exchange(first_open_row_, std::nullopt);
  const double scale = batch.loss_scale ? batch.loss_scale->result.summary.max : 0;
  encode(Block{.end = {batch.step, batch.wall_time, scale}, .has_values = first < rows_.rows()},
         index);
  if (std::exchange(open_block_has_new_tensor_, false)) {
    std::vector<std::pair<std::uint64_t, std::uint32_t>> places;
    for (std::size_t row = first; row < rows_.rows(); ++row) {
      places.emplace_back(rows_.word(column::order, row), rows_.word(column::tensor, row));
    }
    std::ranges::sort(places);
    auto& order = *index.add_orders();
    order.set_block(blocks_);
    for (const auto& [place, tensor] : places) order.add_tensors(tensor);
  }
  ++blocks_;
}

void SegmentWriter::write_ended_steps() {
  if (first_open_row_ || !pending_.has_contents()) return;
  auto& contents = *pending_.mutable_contents();
  contents.set_sequence(written_.sequence() + 1);
  contents.set_first_block(written_.index().block_modes_size());
  if (arrays_) arrays_->flush();  // A reader must find the arrays of each value that it sees.
  for (const auto& chunk : encode_chunks(rows_, header_, contents)) {
    contents.add_chunk_offsets(segment_.offset());
    segment_.append(chunk.message, chunk.payload);
    decoded_bytes_ += chunk.decoded_bytes;
  }
  append_twice(segment_, pending_);
  written_.MergeFrom(contents);
  pending_.Clear();
  pending_bytes_ = 0;
}

void SegmentWriter::flush() {
  write_ended_steps();
  segment_.flush();
  check_files_are_in_place();
}

// Writing to a file that has been deleted succeeds, although nobody can read it.
void SegmentWriter::check_files_are_in_place() const {
  const bool has_segment = segment_.file().is_at_its_path();
  if (has_segment && (!arrays_ || arrays_->file().is_at_its_path())) return;
  fail(Error::Kind::storage,
       quote((has_segment ? files_.arrays(number_) : files_.segment(number_)).string()),
       " was removed or moved while it was written.");
}

bool SegmentWriter::is_full() const {
  const SegmentLimits& limits = options_.limits;
  return size() >= limits.bytes || values_ >= limits.values || blocks_ >= limits.steps ||
         decoded_bytes_ >= limits.decoded_bytes || written_.sequence() >= limits.flushes;
}

std::uint64_t SegmentWriter::finish(SegmentEnd reason, std::uint64_t room) {
  if (std::exchange(first_open_row_, std::nullopt)) {
    rows_.clear();
    pending_.mutable_contents()->mutable_index()->clear_definitions();
  }
  pending_.mutable_contents()->mutable_index()->mutable_segment_end()->set_reason(
      static_cast<proto::SegmentEnd::Reason>(reason));
  write_ended_steps();
  check_files_are_in_place();
  if (arrays_) arrays_->close();
  segment_.close();
  const std::uint64_t arrays = size() - segment_.offset();
  const auto sorted = sort(room - std::min(room, arrays));
  options_.disk->create(files_.end_marker(number_))->close();
  return arrays + sorted.value_or(segment_.offset());
}

// Returns the new size. If sorting fails, as on a full disk or one that cannot rename, the segment
// stays as it is, and is only slower to read.
std::optional<std::uint64_t> SegmentWriter::sort(std::uint64_t room) {
  if (segment_.offset() < options_.limits.min_sorted_bytes || written_.chunk_offsets().empty()) {
    return std::nullopt;
  }
  const auto draft = files_.draft(number_);
  std::error_code error;
  try {
    FrameWriter out(options_.disk->create(draft), on_progress_);
    if (write_sorted(out, room)) {
      out.close();
      std::filesystem::rename(draft, files_.segment(number_), error);
      if (!error) return out.offset();
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the draft is removed next.
  }
  std::filesystem::remove(draft, error);
  return std::nullopt;
}

// Returns nothing if a chunk is damaged. Reading them back spares the job from holding all values
// while the segment is open.
std::vector<std::shared_ptr<const Chunk>> SegmentWriter::read_chunks() const {
  std::vector<std::shared_ptr<const Chunk>> chunks;
  FrameReader file(files_.segment(number_));
  proto::Record record;
  for (const auto offset : written_.chunk_offsets()) {
    const Frame frame = file.read(offset);
    const auto payload = parse(frame, record) ? file.payload(frame) : std::nullopt;
    if (!chunks.emplace_back(payload ? Chunk::decode(record.chunk(), *payload) : nullptr))
      return {};
    if (on_progress_) on_progress_();
  }
  return chunks;
}

bool SegmentWriter::write_sorted(FrameWriter& out, std::uint64_t room) {
  const auto sources = read_chunks();
  if (sources.empty()) return false;
  Header header = header_;
  header.is_sorted = true;
  proto::Record record;
  auto& contents = *record.mutable_contents();
  contents.set_sequence(1);
  contents.mutable_index()->Swap(written_.mutable_index());

  // Go through the tensors in groups whose rows fit into the CPU's cache.
  const std::size_t columns = std::ranges::max(sources, {}, &Chunk::columns)->columns();
  const std::size_t most_rows = max_chunk_words / std::max<std::size_t>(2 * columns, 32);
  std::vector<std::size_t> rows_done(sources.size());
  std::vector<EncodedChunk> chunks;
  const auto encode_rows = [&] {
    std::ranges::move(encode_chunks(rows_, header, contents), std::back_inserter(chunks));
  };
  for (std::size_t end = 0; end < counts_.size(); encode_rows()) {
    std::uint64_t rows = counts_[end++];
    while (end < counts_.size() && rows + counts_[end] <= most_rows) rows += counts_[end++];
    for (int i = 0; i < std::ssize(sources); ++i) {
      if (written_.first_tensors(i) >= end || rows_done[i] == sources[i]->rows()) continue;
      const std::size_t first = std::exchange(rows_done[i], sources[i]->lower_bound(end));
      if (first < rows_done[i])
        rows_.add(*sources[i], first, rows_done[i], written_.first_blocks(i));
      if (rows_.rows() > most_rows) encode_rows();  // Only a single tensor has more.
    }
  }
  contents.mutable_chunk_offsets()->Resize(contents.chunk_sizes_size(), 0);

  // The contents come first, so that a reader gets them with the header. Offsets have a fixed
  // width.
  append_header(out, header);
  std::uint64_t offset = out.offset() + 2 * frame_bytes(record.ByteSizeLong());
  for (int i = 0; i < contents.chunk_sizes_size(); ++i) {
    contents.set_chunk_offsets(i, std::exchange(offset, offset + contents.chunk_sizes(i)));
  }
  if (offset > room) return false;
  append_twice(out, record);
  for (const auto& chunk : chunks) out.append(chunk.message, chunk.payload);
  return true;
}

}  // namespace tensortap::detail
