#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "tensortap/store/segment_index.h"

namespace tensortap::detail {

using NamedNumbers = std::vector<std::pair<std::string, Number>>;

/// A value as it is read. Only smdebug's runs use the fields beyond the measurement.
struct Stored : Measurement {
  /// Reductions that were stored one by one, with no summary to merge or to derive others from.
  NamedNumbers loose;
  bool has_shape = true;
  /// The elements of a tensor of text.
  std::optional<std::vector<std::string>> strings;
  std::optional<double> wall_time;

  bool has_value() const { return raw || strings; }
  /// Whether it was read without its raw bytes.
  bool lacks_bytes() const { return raw && !raw->data; }
};

/// Consecutive steps of one worker: a segment, or what smdebug wrote.
class Source {
 public:
  virtual ~Source() = default;

  virtual const SegmentIndex& index() const = 0;
  /// Where the values of a tensor of the index lie.
  virtual std::span<const std::uint64_t> offsets(std::uint32_t tensor) = 0;
  /// Nothing if the record is damaged. With `with_raw` off, `raw` has a size but may lack data.
  virtual std::optional<Stored> read(std::uint64_t offset, std::uint32_t tensor, const Step& step,
                                     bool with_raw) = 0;
  /// The tensors of a block, in execution order.
  virtual std::vector<std::uint32_t> tensors_in(std::size_t block) = 0;

  /// A file may stay open from a read until this call.
  virtual void release() = 0;
  virtual std::string file_name(const Step& step) const = 0;
};

}  // namespace tensortap::detail
