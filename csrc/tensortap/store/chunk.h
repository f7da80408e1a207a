#pragma once

// A chunk stores values by column. Each value is a row, and each of its numbers is a 64-bit word.
// The bytes of a column's words are stored apart: all first bytes, then all second bytes, and so
// on. A byte that is the same in all rows is stored once, and zstd compresses the others.

#include <array>
#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tensortap/store/records.h"

namespace tensortap::proto {
class Chunk;
}

namespace tensortap::detail {

/// One damaged byte costs at most this many values.
constexpr std::size_t max_chunk_rows = 4096;

/// A chunk with many columns has fewer rows, so that it has at most this many words.
constexpr std::size_t max_chunk_words = std::size_t{1} << 20;

/// The numbers of the columns, which docs/format.md describes. A reader ignores all others.
namespace column {
constexpr std::size_t tensor = 0;
constexpr std::size_t block = 1;
constexpr std::size_t order = 2;
constexpr std::size_t form = 3;
constexpr std::size_t arrays = 4;
constexpr std::size_t elements = 5;
constexpr std::size_t summary = 6;
constexpr std::size_t abs_summary = 16;
constexpr std::size_t shape = 26;
constexpr std::size_t extras = 128;
constexpr std::size_t count = extras + max_reductions;
}  // namespace column

/// What the column `form` says about a value.
struct Form {
  std::uint8_t dtype = 0;
  std::uint8_t dimensions = 0;
  std::uint8_t is_raw = 0;
  std::uint8_t inline_bytes = 0;     ///< How many bytes of the column `elements` it uses.
  std::uint32_t reduction_list = 0;  ///< 0 if nothing was reduced.
};

/// A raw value of up to this size is in the column `elements`, and not in the arrays file.
constexpr std::size_t max_inline_bytes = sizeof(std::uint64_t);

/// A chunk that has been decompressed. Its rows are sorted by tensor, and then by block.
class Chunk {
 public:
  /// Returns null if the chunk is invalid.
  static std::shared_ptr<const Chunk> decode(const proto::Chunk& message, std::string_view payload);

  std::size_t rows() const { return rows_; }
  std::size_t columns() const { return columns_.size(); }
  /// Returns the memory that it holds.
  std::size_t bytes() const;

  std::uint64_t word(std::size_t column, std::size_t row) const;
  /// Fills `out` with a column's words, from row `first` on.
  void words(std::size_t column, std::size_t first, std::span<std::uint64_t> out) const;
  /// `column` is the first of the summary's columns.
  Summary summary(std::size_t column, std::size_t row) const;

  /// Returns the first row that is not before this tensor and block.
  std::size_t lower_bound(std::uint64_t tensor, std::uint64_t block = 0) const;

 private:
  friend class ChunkBuilder;

  struct Column {
    std::uint64_t constant = 0;
    std::uint32_t number = 0;
    std::uint32_t offset : 24 = 0;  // Of its first varying byte, in `bytes_`.
    std::uint32_t varying : 8 = 0;
  };
  const Column* find(std::size_t number) const;
  std::uint64_t word(const Column& column, std::size_t row) const;

  std::size_t rows_ = 0;
  std::vector<Column> columns_;
  std::unique_ptr<std::uint8_t[]> bytes_;
  std::size_t size_ = 0;
};

/// Collects rows, and encodes them as chunks.
class ChunkBuilder {
 public:
  std::size_t rows() const { return rows_; }
  /// Returns how many rows one chunk may hold. It is fewer if they have many columns.
  std::size_t capacity() const;
  std::uint64_t word(std::size_t column, std::size_t row) const;

  /// `arrays` is the offset of the value's record in the arrays file, plus 1, or 0 if it has none.
  void add(std::uint32_t tensor, std::uint32_t block, std::uint32_t reduction_list,
           std::uint64_t arrays, const Value& value);
  /// Copies the rows from `first` up to `end`, whose blocks are counted from `first_block`.
  void add(const Chunk& chunk, std::size_t first, std::size_t end, std::uint32_t first_block);
  void clear();

  /// Encodes these rows, with their blocks counted from `first_block`. Returns the size that they
  /// have in a reader's memory.
  std::size_t encode(std::span<const std::uint32_t> rows, std::uint32_t first_block,
                     proto::Chunk& message, std::string& payload);

 private:
  std::vector<std::uint64_t>& grown(std::size_t column, std::size_t size);
  void set(std::size_t column, std::uint64_t word);
  void set(std::size_t column, const Summary& summary);

  std::size_t rows_ = 0;
  std::size_t used_columns_ = 0;
  std::vector<std::vector<std::uint64_t>> columns_;  // A column that is shorter ends in zeros.
  std::string plain_;
};

/// Keeps the chunks that were used last, up to a fixed size.
class ChunkCache {
 public:
  using Key =
      std::pair<std::uint64_t, std::uint64_t>;  ///< A number from `new_file`, and an offset.

  std::uint64_t new_file() { return ++files_; }
  std::shared_ptr<const Chunk> find(const Key& key);
  void add(const Key& key, std::shared_ptr<const Chunk> chunk);

 private:
  using Entries = std::list<std::pair<Key, std::shared_ptr<const Chunk>>>;

  Entries entries_;  // The one that was used last comes first.
  std::map<Key, Entries::iterator> places_;
  std::size_t bytes_ = 0;
  std::uint64_t files_ = 0;
};

}  // namespace tensortap::detail
