#include "tensortap/store/chunk.h"

#include <zstd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <ranges>

#include "run.pb.h"
#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

// A whole segment fits, so that reading all tensors step by step decompresses each chunk once.
constexpr std::size_t cache_bytes = std::size_t{64} << 20;
constexpr int compression_level = 1;
// With fewer rows, a zstd block for each byte of a column costs more than it saves.
constexpr std::size_t min_rows_for_own_blocks = 256;

constexpr std::size_t summary_columns = column::abs_summary - column::summary;
using SummaryWords = std::array<std::uint64_t, summary_columns>;

constexpr std::array<std::uint8_t, max_chunk_rows> zeros{};

Summary to_summary(const SummaryWords& words) {
  const auto count = [&](int i) {
    return static_cast<std::int64_t>(std::min(words[i], max_count));
  };
  const auto real = [&](int i) { return std::bit_cast<double>(words[i]); };
  return {count(0), count(1), count(2), count(3), real(4),
          real(5),  real(6),  real(7),  real(8),  real(9)};
}

SummaryWords to_words(const Summary& summary) {
  const auto word = [](auto number) { return std::bit_cast<std::uint64_t>(number); };
  return {word(summary.finite), word(summary.nans),  word(summary.infs), word(summary.zeros),
          word(summary.min),    word(summary.max),   word(summary.sum),  word(summary.l1),
          word(summary.l2),     word(summary.spread)};
}

// Compilers turn this form of the loop into vector shuffles.
void interleave(const std::array<const std::uint8_t*, 8>& from, std::size_t count,
                std::uint8_t* __restrict to) {
  const auto [a, b, c, d, e, f, g, h] = from;
  for (std::size_t i = 0; i < count; ++i) {
    to[8 * i] = a[i];
    to[8 * i + 1] = b[i];
    to[8 * i + 2] = c[i];
    to[8 * i + 3] = d[i];
    to[8 * i + 4] = e[i];
    to[8 * i + 5] = f[i];
    to[8 * i + 6] = g[i];
    to[8 * i + 7] = h[i];
  }
}

std::size_t checked(std::size_t result) {
  if (ZSTD_isError(result) == 0) return result;
  fail(Error::Kind::internal, "zstd has failed: ", ZSTD_getErrorName(result), ".");
}

// Each `block` bytes get a zstd block of their own. The low bytes of a real number are noise, which
// zstd then stores as it is, and which is as fast to read as a copy.
void compress(std::string_view plain, std::size_t block, std::string& out) {
  out.clear();
  if (plain.empty()) return;
  const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(ZSTD_createCCtx(),
                                                                     ZSTD_freeCCtx);
  if (!context) throw std::bad_alloc();
  checked(ZSTD_CCtx_setParameter(context.get(), ZSTD_c_compressionLevel, compression_level));
  // Only neighbouring bytes are alike, and a small window takes little memory to set up.
  checked(ZSTD_CCtx_setParameter(context.get(), ZSTD_c_windowLog, 14));
  // Short matches are chance, and slow to read.
  checked(ZSTD_CCtx_setParameter(context.get(), ZSTD_c_minMatch, 7));
  checked(ZSTD_CCtx_setPledgedSrcSize(context.get(), plain.size()));
  out.resize(ZSTD_compressBound(plain.size()) + 8 * (plain.size() / block));
  ZSTD_outBuffer output{out.data(), out.size(), 0};
  for (std::size_t at = 0; at < plain.size(); at += block) {
    ZSTD_inBuffer input{plain.data() + at, block, 0};
    const auto action = at + block == plain.size() ? ZSTD_e_end : ZSTD_e_flush;
    if (checked(ZSTD_compressStream2(context.get(), &output, &input, action)) != 0) {
      fail(Error::Kind::internal, "zstd has exceeded its bound on the size of a chunk.");
    }
  }
  out.resize(output.pos);
}

}  // namespace

std::shared_ptr<const Chunk> Chunk::decode(const proto::Chunk& message, std::string_view payload) {
  const std::size_t rows = message.rows();
  const std::size_t count = message.columns_size();
  if (rows == 0 || rows > max_chunk_rows || count * rows > max_chunk_words ||
      message.varying_bytes().size() != count ||
      message.constants_size() != message.columns_size()) {
    return nullptr;
  }
  const auto chunk = std::make_shared<Chunk>();
  chunk->rows_ = rows;
  chunk->columns_.reserve(count);
  for (int i = 0; i < message.columns_size(); ++i) {
    if (i > 0 && message.columns(i) <= message.columns(i - 1)) return nullptr;
    const auto varying = static_cast<std::uint8_t>(message.varying_bytes()[i]);
    chunk->columns_.push_back({message.constants(i), message.columns(i),
                               static_cast<std::uint32_t>(chunk->size_), varying});
    chunk->size_ += std::popcount(varying) * rows;
  }
  if (chunk->size_ == 0) return chunk;
  chunk->bytes_ = std::make_unique_for_overwrite<std::uint8_t[]>(chunk->size_);
  const auto size =
      ZSTD_decompress(chunk->bytes_.get(), chunk->size_, payload.data(), payload.size());
  return size == chunk->size_ ? chunk : nullptr;
}

std::size_t Chunk::bytes() const {
  return sizeof(Chunk) + size_ + columns_.size() * sizeof(Column);
}

const Chunk::Column* Chunk::find(std::size_t number) const {
  const auto found = std::ranges::lower_bound(columns_, number, {}, &Column::number);
  return found != columns_.end() && found->number == number ? &*found : nullptr;
}

std::uint64_t Chunk::word(const Column& column, std::size_t row) const {
  std::uint64_t word = column.constant;
  std::size_t at = column.offset + row;
  for (unsigned left = column.varying; left != 0; left &= left - 1, at += rows_) {
    word |= std::uint64_t{bytes_[at]} << 8 * std::countr_zero(left);
  }
  return word;
}

std::uint64_t Chunk::word(std::size_t column, std::size_t row) const {
  const Column* found = find(column);
  return found != nullptr ? word(*found, row) : 0;
}

void Chunk::words(std::size_t column, std::size_t first, std::span<std::uint64_t> out) const {
  const Column* found = find(column);
  const std::uint64_t constant = found != nullptr ? found->constant : 0;
  if (found == nullptr || found->varying == 0) {
    std::ranges::fill(out, constant);
    return;
  }
  std::array<const std::uint8_t*, 8> from{};
  std::size_t at = found->offset + first;
  for (unsigned byte = 0; byte < 8; ++byte) {
    const bool varies = (found->varying >> byte & 1) != 0;
    from[byte] = varies ? &bytes_[std::exchange(at, at + rows_)] : zeros.data();
  }
  interleave(from, out.size(), reinterpret_cast<std::uint8_t*>(out.data()));
  if (constant == 0) return;
  for (auto& word : out) word |= constant;
}

Summary Chunk::summary(std::size_t column, std::size_t row) const {
  SummaryWords words;
  for (std::size_t i = 0; i < words.size(); ++i) words[i] = word(column + i, row);
  return to_summary(words);
}

std::size_t Chunk::lower_bound(std::uint64_t tensor, std::uint64_t block) const {
  const auto is_before = [&](std::uint32_t row) {
    const std::uint64_t own = word(column::tensor, row);
    return own < tensor || (own == tensor && word(column::block, row) < block);
  };
  const auto rows = std::views::iota(std::uint32_t{0}, static_cast<std::uint32_t>(rows_));
  return std::ranges::partition_point(rows, is_before) - rows.begin();
}

std::size_t ChunkBuilder::capacity() const {
  return std::min(max_chunk_rows, max_chunk_words / std::max<std::size_t>(used_columns_, 1));
}

std::uint64_t ChunkBuilder::word(std::size_t column, std::size_t row) const {
  return column < columns_.size() && row < columns_[column].size() ? columns_[column][row] : 0;
}

std::vector<std::uint64_t>& ChunkBuilder::grown(std::size_t column, std::size_t size) {
  if (column >= columns_.size()) columns_.resize(column + 1);
  auto& words = columns_[column];
  if (words.empty()) ++used_columns_;
  words.resize(size);
  return words;
}

// Sets a word of the last row.
inline void ChunkBuilder::set(std::size_t column, std::uint64_t word) {
  if (word == 0) return;
  if (rows_ > 1 && column < columns_.size() && columns_[column].size() + 1 == rows_) {
    columns_[column].push_back(word);
  } else {
    grown(column, rows_).back() = word;
  }
}

void ChunkBuilder::set(std::size_t column, const Summary& summary) {
  for (const auto word : to_words(summary)) set(column++, word);
}

void ChunkBuilder::add(std::uint32_t tensor, std::uint32_t block, std::uint32_t reduction_list,
                       std::uint64_t arrays, const Value& value) {
  const Measurement& measurement = value.measurement;
  const auto& shape = measurement.shape;
  const auto& raw = measurement.raw;
  const std::size_t inline_bytes = raw && raw->size <= max_inline_bytes ? raw->size : 0;
  const Form form{.dtype = static_cast<std::uint8_t>(measurement.dtype),
                  .dimensions = static_cast<std::uint8_t>(std::min<std::size_t>(shape.size(), 255)),
                  .is_raw = raw.has_value(),
                  .inline_bytes = static_cast<std::uint8_t>(inline_bytes),
                  .reduction_list = reduction_list};
  ++rows_;
  set(column::tensor, tensor);
  set(column::block, block);
  set(column::order, value.order);
  set(column::form, std::bit_cast<std::uint64_t>(form));
  set(column::arrays, arrays);
  for (std::size_t i = 0; i < std::min(shape.size(), max_dimensions); ++i) {
    set(column::shape + i, shape[i]);
  }
  if (inline_bytes > 0) {
    std::uint64_t word = 0;
    std::memcpy(&word, raw->data.get(), raw->size);
    set(column::elements, word);
  }
  if (!measurement.request) return;
  const Result& result = measurement.result;
  set(column::summary, result.summary);
  if (result.abs_summary) set(column::abs_summary, *result.abs_summary);
  for (std::size_t i = 0; i < result.extras.size(); ++i) {
    set(column::extras + i, std::bit_cast<std::uint64_t>(result.extras[i]));
  }
}

void ChunkBuilder::add(const Chunk& chunk, std::size_t first, std::size_t end,
                       std::uint32_t first_block) {
  const auto append = [&](std::size_t number) {
    auto& words = grown(number, rows_ + end - first);
    chunk.words(number, first, std::span(words).subspan(rows_));
    return std::span(words).subspan(rows_);
  };
  for (auto& block : append(column::block)) block += first_block;
  for (const auto& one : chunk.columns_) {
    if (one.number != column::block) append(one.number);
  }
  rows_ += end - first;
}

void ChunkBuilder::clear() {
  for (auto& words : columns_) words.clear();
  rows_ = used_columns_ = 0;
}

std::size_t ChunkBuilder::encode(std::span<const std::uint32_t> rows, std::uint32_t first_block,
                                 proto::Chunk& message, std::string& payload) {
  const std::size_t count = rows.size();
  message.Clear();
  message.set_rows(count);
  plain_.clear();
  std::vector<std::uint64_t> words(count);
  for (std::size_t number = 0; number < columns_.size(); ++number) {
    auto& all = columns_[number];
    if (all.empty()) continue;
    all.resize(rows_);
    const std::uint64_t base = number == column::block ? first_block : 0;
    std::uint64_t differing = 0;
    for (std::size_t i = 0; i < count; ++i) words[i] = all[rows[i]] - base;
    for (const auto word : words) differing |= word ^ words[0];
    if (differing == 0 && words[0] == 0) continue;

    std::uint64_t constant = words[0];
    unsigned varying = 0;
    for (unsigned byte = 0; byte < 8; ++byte) {
      const std::uint64_t mask = std::uint64_t{0xFF} << 8 * byte;
      if ((differing & mask) == 0) continue;
      varying |= 1U << byte;
      constant &= ~mask;
      plain_.resize(plain_.size() + count);
      char* __restrict to = &plain_[plain_.size() - count];
      for (std::size_t i = 0; i < count; ++i) to[i] = static_cast<char>(words[i] >> 8 * byte);
    }
    message.add_columns(number);
    message.mutable_varying_bytes()->push_back(static_cast<char>(varying));
    message.add_constants(constant);
  }
  compress(plain_, count >= min_rows_for_own_blocks ? count : plain_.size(), payload);
  return sizeof(Chunk) + plain_.size() + message.columns_size() * sizeof(Chunk::Column);
}

std::shared_ptr<const Chunk> ChunkCache::find(const Key& key) {
  const auto place = places_.find(key);
  if (place == places_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, place->second);
  return place->second->second;
}

void ChunkCache::add(const Key& key, std::shared_ptr<const Chunk> chunk) {
  if (places_.contains(key)) return;
  bytes_ += chunk->bytes();
  entries_.emplace_front(key, std::move(chunk));
  places_.emplace(key, entries_.begin());
  while (bytes_ > cache_bytes) {
    bytes_ -= entries_.back().second->bytes();
    places_.erase(entries_.back().first);
    entries_.pop_back();
  }
}

}  // namespace tensortap::detail
