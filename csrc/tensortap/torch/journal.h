#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "tensortap/recorder/catalog.h"
#include "tensortap/recorder/order.h"
#include "tensortap/store/writer.h"
#include "tensortap/torch/ranks.h"
#include "tensortap/torch/reducer.h"

namespace tensortap::detail {

/// Measures tensors, and gathers each step's values into batches for the writer.
class Journal {
 public:
  /// With no options, nothing is written.
  Journal(std::optional<WriterOptions> options, Ranks ranks, Catalog& catalog,
          std::shared_ptr<Warnings> warnings);

  StepCounts first_steps() const { return writer_ ? writer_->first_steps() : StepCounts{}; }
  void start();
  Ranks& ranks() { return ranks_; }
  Reducer& reducer() { return reducer_; }
  Order& order() { return order_; }
  bool is_writing() const { return writer_ && !writer_->stopped(); }

  /// Of this rank's part. A tensor whose elements cannot be read gets its shape alone, and a
  /// warning.
  Measurement measure(Slot& slot, const at::Tensor& whole, const Demand& demand);
  /// Of tensors whose elements can be read.
  std::vector<Measurement> measure(std::span<const at::Tensor> tensors,
                                   const std::shared_ptr<const Request>& request);
  /// What `summarize` takes.
  static const Demand& summary_demand();
  /// Nothing if the tensor's elements cannot be read.
  std::optional<Measurement> summarize(const at::Tensor& whole);
  std::optional<Summary> summarize_on_host(const at::Tensor& tensor) const {
    return reducer_.summarize_on_host(tensor);
  }
  /// Runs `action`, which makes a tensor only for our sake. If the device has no memory left for
  /// that, it warns and gives false.
  template <typename Action>
  bool if_memory_allows(const Action& action) {
    try {
      action();
      return true;
    } catch (const c10::OutOfMemoryError&) {
      warn_of_memory();
      return false;
    }
  }
  /// Starts the copies from the devices.
  void commit() { reducer_.commit(); }

  void begin_step(const Step& step, bool starts_stretch);
  std::uint64_t next_order(Section section) { return order_.next(section); }
  /// `step` is the open one, or an earlier one.
  void add(const Step& step, Slot& slot, std::uint64_t order, Measurement measurement);
  void add(const FindingRecord& finding);
  void end_step(std::optional<Measurement> loss_scale);

  /// Says that a device has failed or hangs, so that nothing waits for it again.
  void stop_for_device(const std::string& cause);
  bool flush();
  void close(SegmentEnd reason);

 private:
  void warn_of_memory();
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
  Order order_;
  /// Additions to ended steps, by global number. They wait, since blocks must not interleave.
  std::map<std::int64_t, Batch> late_;
  /// The last step that ended, if it was not written because it was empty.
  std::optional<Batch> unmarked_;
  double last_mark_time_ = 0;
};

}  // namespace tensortap::detail
