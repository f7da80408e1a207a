#pragma once

#include <functional>
#include <limits>
#include <vector>

#include "tensortap/store/segment.h"

namespace tensortap::proto {
class Contents;
}

namespace tensortap::detail {

/// Some tensors at some blocks. Both ranges include their ends.
struct ChunkRange {
  std::uint32_t first_tensor = 0;
  std::uint32_t last_tensor = std::numeric_limits<std::uint32_t>::max();
  std::uint32_t first_block = 0;
  std::uint32_t last_block = std::numeric_limits<std::uint32_t>::max();
};

/// Reads a segment of format 2, sorted or not, and its arrays file. See Note [Sorting a segment].
class ColumnSegment final : public Segment {
 public:
  ColumnSegment(WorkerFiles files, std::int64_t number, std::shared_ptr<ReaderState> state);

  using Filter = std::function<bool(const ChunkRange&)>;
  /// Gets a chunk's range, and the chunk unless it is damaged. Its blocks count from the range's
  /// first. It returns true if a local chunk is not worth caching.
  using Visit = std::function<bool(const ChunkRange&, const Chunk*)>;

  bool is_sorted() const { return is_sorted_; }
  /// Visits the chunks that overlap `range` and that `wants`, if given, accepts. A tensor's values
  /// come in the order in which they were written. If the file is sorted meanwhile, it starts
  /// again.
  void for_each_chunk(const ChunkRange& range, const Filter& wants, const Visit& visit);
  /// Reads a row of one of those chunks. Returns null if it is invalid or damaged.
  std::unique_ptr<StoredValue> read(const Chunk& chunk, std::size_t row, std::uint32_t block,
                                    Detail detail);

  std::vector<std::uint32_t> blocks_of(std::uint32_t tensor) override;
  bool holds(std::uint32_t tensor, std::uint32_t block) override;
  std::unique_ptr<StoredValue> read(std::uint32_t tensor, std::uint32_t block,
                                    Detail detail) override;
  std::vector<std::uint32_t> tensors_in(std::size_t block) override;
  void release() override;

 private:
  struct Entry : ChunkRange {
    std::uint64_t offset = 0;
    std::uint32_t size = 0;
  };

  std::uint32_t version() const override { return 2; }
  bool index_record(const Frame& frame, std::uint64_t offset, SegmentIndex& into) override;
  void after_scan() override;
  void clear() override;

  bool add(const proto::Contents& contents);
  void share_tensors();
  void find_row(std::uint32_t tensor, std::uint32_t block,
                const std::function<void(const Chunk*, std::size_t)>& visit);
  void visit_chunks(const ChunkRange& range, const Filter& wants, const Visit& visit);
  std::shared_ptr<const Chunk> load(const Entry& entry, std::size_t bytes_to_read);
  FrameReader& file();
  void reopen();
  bool read_arrays(std::uint32_t tensor, std::uint64_t offset, Detail detail, Measurement& into);

  std::vector<Entry> chunks_;
  bool is_sorted_ = false;  // Of `chunks_`, which may be newer than the index.
  std::uint64_t cache_number_;
  std::uint64_t sequence_ = 0;
  bool has_lost_contents_ = false;
  std::optional<FrameReader> arrays_;
};

}  // namespace tensortap::detail
