#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "tensortap/base/warnings.h"
#include "tensortap/store/chunk.h"
#include "tensortap/store/frame.h"
#include "tensortap/store/layout.h"
#include "tensortap/store/source.h"

namespace tensortap::proto {
class Record;
}

namespace tensortap::detail {

/// What all segments of one reader share.
struct ReaderState {
  std::shared_ptr<Warnings> warnings = std::make_shared<Warnings>();
  ChunkCache chunks;
  SharedInfos infos;
  std::shared_ptr<SegmentIndex::Tensors> tensors_of_last_ended;
};

/// Follows the file of one segment, which a writer may still be appending to. It skips damaged
/// records, with a warning. Each format version has a subclass that reads its records.
class Segment : public Source {
 public:
  /// Opens the segment in whichever format it has, and indexes it.
  static std::shared_ptr<Segment> open(const WorkerFiles& files, std::int64_t number,
                                       const std::shared_ptr<ReaderState>& state);
  /// Reads only the header.
  static std::optional<Header> read_header(const WorkerFiles& files, std::int64_t number);

  Segment(WorkerFiles files, std::int64_t number, std::shared_ptr<ReaderState> state);
  ~Segment() override;

  /// Indexes the records that were added since the last call. Returns false if the segment must be
  /// opened again: another file has its name, or bytes that seemed damaged can now be read.
  bool refresh(bool is_live);
  /// Whether it has ended and is intact, so that a `refresh` would find nothing.
  bool is_complete() const { return index_.end && !has_damage(); }
  bool has_damage() const { return !damaged_.empty(); }
  /// Whether the file's size is not what the last `refresh` found.
  bool has_changed() const;

  const SegmentIndex& index() const override { return index_; }
  void release() override { file_.reset(); }
  std::string file_name(const Step& /*step*/) const override { return path_.filename().string(); }

 protected:
  /// A file is replaced when it is sorted, and in a bucket when its pieces are merged.
  static constexpr int max_replacements = 4;

  virtual std::uint32_t version() const = 0;
  /// Fills the index without a scan, if the format allows that. Returns whether it did.
  virtual bool load_index(std::uint64_t /*segment_bytes*/) { return false; }
  /// Adds `record_` to `into`. Returns false if it is invalid.
  virtual bool index_record(const Frame& frame, std::uint64_t offset, SegmentIndex& into) = 0;
  /// Is called after each scan of the file.
  virtual void after_scan() {}
  /// Empties the index, so that the file can be scanned again.
  virtual void clear();

  /// Indexes the records from `offset` up to `to`, and leaves `offset` where to go on.
  void scan(FrameReader& file, std::uint64_t& offset, std::uint64_t to, SegmentIndex& into);
  std::optional<Header> read_header(FrameReader& file) const;
  /// Throws if the header is that of another segment.
  void check_is_same(const std::optional<Header>& header);

  WorkerFiles files_;
  std::int64_t number_;
  std::filesystem::path path_;
  std::shared_ptr<ReaderState> state_;
  SegmentIndex index_;
  std::uint64_t size_ = 0;
  // Where each damaged range begins. A shared file system may show a later page before an earlier.
  std::set<std::uint64_t> damaged_;
  std::optional<FrameReader> file_;
  std::unique_ptr<proto::Record> record_;  // Reused, to avoid allocations.

 private:
  void update(FrameReader& file, const std::optional<Header>& header);
  bool waits_for_bytes_at(std::uint64_t offset);
  void report_damage(std::uint64_t from, std::uint64_t to, const SegmentIndex& so_far);

  std::uint64_t scanned_ = 0;
  std::optional<FileStatus> status_;
  bool is_followed_ = false;  // A writer holds the lock, and this is not the first scan.
  std::optional<std::pair<std::uint64_t, std::chrono::steady_clock::time_point>> awaited_;
};

}  // namespace tensortap::detail
