#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "tensortap/capture/ranks.h"
#include "tensortap/device/reducer.h"
#include "tensortap/plan/catalog.h"
#include "tensortap/store/writer.h"

namespace tensortap::detail {

/// The parts of a step, in their order.
enum class Section : std::uint8_t { state, flow, optimizer };

/// Measures tensors, and gathers each step's values into batches for the writer.
class Journal {
 public:
  /// With no options, nothing is written.
  Journal(std::optional<WriterOptions> options, Ranks ranks, Catalog& catalog,
          std::shared_ptr<Warnings> warnings);

  StepCounts first_steps() const { return writer_ ? writer_->first_steps() : StepCounts{}; }
  void start();
  Ranks& ranks() { return ranks_; }
  bool is_writing() const { return writer_ && !writer_->stopped(); }

  /// Of this rank's part. A tensor whose elements cannot be read gets its shape alone, and a
  /// warning.
  Measurement measure(Slot& slot, const at::Tensor& whole, const Demand& demand);
  /// Of tensors whose elements can be read.
  std::vector<Measurement> measure(std::span<const at::Tensor> tensors,
                                   const std::shared_ptr<const Request>& request) {
    return reducer_.measure(tensors, request, false);
  }
  /// What `summarize` takes.
  static const Demand& summary_demand();
  /// Nothing if the tensor's elements cannot be read.
  std::optional<Measurement> summarize(const at::Tensor& whole);
  std::optional<Summary> summarize_on_host(const at::Tensor& tensor) const {
    return reducer_.summarize_on_host(tensor);
  }
  /// Starts the copies from the devices.
  void commit() { reducer_.commit(); }

  void begin_step(const Step& step, bool starts_stretch);
  std::uint64_t next_order(Section section) {
    return std::uint64_t{static_cast<std::uint8_t>(section)} << 28 | next_order_++;
  }
  /// `step` is the open one, or an earlier one.
  void add(const Step& step, Slot& slot, std::uint64_t order, Measurement measurement);
  void add(const FindingRecord& finding);
  void end_step(std::optional<Measurement> loss_scale);

  bool flush();
  void close(SegmentEnd reason);

 private:
  Batch& batch_of(const Step& step);
  void hand_over(Batch batch);
  void hand_over_late();

  Ranks ranks_;
  Catalog& catalog_;
  std::shared_ptr<Warnings> warnings_;
  Reducer reducer_;
  std::optional<Writer> writer_;
  std::size_t most_batch_bytes_ = 0;

  std::optional<Batch> open_;
  std::size_t open_bytes_ = 0;
  std::size_t usual_values_ = 0;
  bool needs_mark_ = false;
  bool partly_handed_over_ = false;
  std::uint64_t next_order_ = 0;
  /// Additions to ended steps, by global number. They wait, since blocks must not interleave.
  std::map<std::int64_t, Batch> late_;
  /// The last step that ended, if it was not written because it was empty.
  std::optional<Batch> unmarked_;
  double last_mark_time_ = 0;
};

}  // namespace tensortap::detail
