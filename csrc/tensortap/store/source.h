#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "tensortap/store/answers.h"
#include "tensortap/store/segment_index.h"

namespace tensortap::detail {

/// One tensor at one step, as a reader returns it. The methods answer from the measurement. The
/// importer of another format overrides them where its files hold something else.
struct StoredValue : Measurement {
  StoredValue(Measurement measurement, const StepEnd& step_end)
      : Measurement(std::move(measurement)), end(step_end) {}
  StoredValue(StoredValue&&) = default;
  StoredValue& operator=(StoredValue&&) = default;
  virtual ~StoredValue() = default;

  /// Whether it has a raw value whose bytes were not read.
  bool lacks_bytes() const { return raw && !raw->data; }

  /// Whether `row_numbers` or `single_value` needs those bytes.
  bool needs_bytes_for_numbers() const { return lacks_bytes() && (!request || is_single(*this)); }

  /// Whether the tensor's elements were saved.
  virtual bool has_value() const { return raw.has_value(); }
  /// Returns the names of the saved reductions, vectors included.
  virtual std::vector<std::string> reduction_names() const {
    std::vector<std::string> names;
    if (!request) return names;
    for (const auto& reduction : request->reductions()) names.push_back(reduction.name);
    return names;
  }
  /// Returns the saved reductions, except for vectors.
  virtual NamedNumbers saved_numbers() const { return numbers_of(*this); }
  /// Returns the one reduction that `wanted` holds, if it was saved.
  virtual std::optional<Number> saved_number(const Request& wanted) const {
    const auto answer = stored_answer(*this, wanted);
    if (!answer) return std::nullopt;
    return numbers_of(*answer, wanted).front().second;
  }
  /// Returns the saved reductions. If the measurement has only a raw value, whose bytes must have
  /// been read, it computes the ten statistics instead.
  virtual NamedNumbers row_numbers() const {
    if (request || !raw) return numbers_of(*this);
    return numbers_of(computed_answer(*this, plain_request()), plain_request());
  }

  /// Says what was saved, for an error message: "min, max" or "only its shape".
  virtual std::string describe_contents() const {
    std::string names;
    for (const auto& name : reduction_names()) names += (names.empty() ? "" : ", ") + name;
    return names.empty() ? "only its shape" : names;
  }
  /// Returns the shape. An importer throws if it has none, and names `tensor` and `step`.
  virtual std::vector<std::int64_t> saved_shape(const std::string& /*tensor*/,
                                                std::int64_t /*step*/) const {
    return shape;
  }
  /// An importer throws if its reductions cannot be merged across workers.
  virtual void check_mergeable(const std::string& /*tensor*/) const {}

  bool has_shape = true;               ///< Only an imported value may lack it.
  std::optional<Placement> placement;  ///< Only a TensorReader sets it.
  StepEnd end;  ///< The value's step, the time when it was saved, and the loss scale.
};

/// How much of a value to read. Each level includes the ones before it.
enum class Detail : std::uint8_t { numbers, vectors, raw };

/// Holds consecutive steps of one worker. It is a segment, or the files of an imported run. A
/// method that takes a tensor's id needs one that the index defines.
class Source {
 public:
  virtual ~Source() = default;

  virtual const SegmentIndex& index() const = 0;
  /// Returns the blocks that hold a value of the tensor, in ascending order.
  virtual std::vector<std::uint32_t> blocks_of(std::uint32_t tensor);
  /// Whether the block holds a value of the tensor, which may be damaged.
  virtual bool holds(std::uint32_t tensor, std::uint32_t block);
  /// Reads a value that the block holds. Returns null if it is damaged. Below `Detail::raw`, a raw
  /// value has its size but may lack its bytes.
  virtual std::unique_ptr<StoredValue> read(std::uint32_t tensor, std::uint32_t block,
                                            Detail detail) = 0;
  /// Returns the tensors of a block, in execution order.
  virtual std::vector<std::uint32_t> tensors_in(std::size_t block) = 0;
  /// Returns the reductions that any of its values may have been saved with.
  virtual std::vector<std::string> reduction_names() const;

  /// Closes any file that a read has left open.
  virtual void release() = 0;
  /// Returns the name of the file that holds the step, for messages.
  virtual std::string file_name(const Step& step) const = 0;

 protected:
  /// If each value is a record of its own, this returns the offsets of a tensor's values, in
  /// ascending order. `blocks_of` and `holds` use them, unless they are overridden.
  virtual std::span<const std::uint64_t> offsets(std::uint32_t tensor) {
    return index().tensors->at(tensor).offsets;
  }
  std::optional<std::uint64_t> offset_of(std::uint32_t tensor, std::uint32_t block);
};

}  // namespace tensortap::detail
