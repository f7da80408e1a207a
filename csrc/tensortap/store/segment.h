#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "tensortap/store/frame.h"
#include "tensortap/store/layout.h"
#include "tensortap/store/segment_index.h"
#include "tensortap/warnings.h"

namespace tensortap::detail {

/// Reads one segment, which may still grow.
class Segment {
 public:
  Segment(const WorkerFiles& files, std::int64_t number, std::shared_ptr<Warnings> warnings);
  ~Segment();

  /// Takes in what was written since the last call. False if the file was replaced by another.
  bool refresh();
  const SegmentIndex& index() const { return index_; }
  /// Where the values of a tensor of the index lie.
  std::span<const std::uint64_t> offsets(std::uint32_t tensor);

  /// Nothing if the record is damaged. With `with_raw` off, `raw` has a size but no data.
  std::optional<Measurement> read(std::uint64_t offset, std::uint32_t tensor, const Step& step,
                                  bool with_raw);
  /// The tensors of a block, in execution order.
  std::vector<std::uint32_t> tensors_in(std::size_t block);

  /// The file stays open from a read until this call.
  void release() { file_.reset(); }
  std::string file_name() const { return path_.filename().string(); }

 private:
  struct Scratch;
  FrameReader& file();
  std::optional<Header> read_header(FrameReader& file);
  std::uint64_t scan(FrameReader& file, std::uint64_t from, std::uint64_t to, SegmentIndex& into);
  bool take_record(std::uint64_t offset, std::uint64_t end, SegmentIndex& into);
  void report_damage(std::uint64_t from, std::uint64_t to, const SegmentIndex& so_far);

  std::filesystem::path path_;
  std::filesystem::path index_path_;
  std::shared_ptr<Warnings> warnings_;
  SegmentIndex index_;
  std::uint64_t scanned_ = 0;
  std::uint64_t size_ = 0;
  std::optional<FrameReader> file_;
  std::unique_ptr<Scratch> scratch_;
};

}  // namespace tensortap::detail
