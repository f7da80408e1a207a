#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tensortap/base/warnings.h"
#include "tensortap/store/frame.h"
#include "tensortap/store/layout.h"
#include "tensortap/store/source.h"

namespace tensortap::proto {
class Record;
}

namespace tensortap::detail {

/// Reads one segment, which a writer may still be appending to. It skips damaged records, with a
/// warning.
class Segment final : public Source {
 public:
  Segment(const WorkerFiles& files, std::int64_t number, std::shared_ptr<Warnings> warnings);
  ~Segment() override;

  /// Indexes the records that were added since the last call. Returns false if the file has been
  /// replaced by another, or if bytes that seemed damaged can now be read.
  bool refresh();

  /// Whether the file's size is not what the last `refresh` found.
  bool has_changed() const;
  /// Reads only the header.
  std::optional<Header> read_header();

  const SegmentIndex& index() const override { return index_; }
  std::span<const std::uint64_t> offsets(std::uint32_t tensor) override;
  std::unique_ptr<StoredValue> read(std::uint64_t offset, std::uint32_t tensor, const StepEnd& end,
                                    bool with_raw) override;
  std::vector<std::uint32_t> tensors_in(std::size_t block) override;
  void release() override { file_.reset(); }
  std::string file_name(const Step& /*step*/) const override { return path_.filename().string(); }

 private:
  FrameReader& file();
  std::optional<Header> read_header(FrameReader& file);
  std::uint64_t scan(FrameReader& file, std::uint64_t from, std::uint64_t to, SegmentIndex& into);
  bool index_record(std::uint64_t offset, std::uint64_t end, SegmentIndex& into);
  void report_damage(std::uint64_t from, std::uint64_t to, const SegmentIndex& so_far);

  std::filesystem::path path_;
  std::filesystem::path index_path_;
  std::shared_ptr<Warnings> warnings_;
  SegmentIndex index_;
  std::uint64_t scanned_ = 0;
  std::uint64_t size_ = 0;
  // Where each damaged range begins. A shared file system may show a later page before an earlier.
  std::vector<std::uint64_t> damaged_;
  std::optional<FrameReader> file_;
  std::unique_ptr<proto::Record> record_;  // Reused, to avoid allocations.
};

}  // namespace tensortap::detail
