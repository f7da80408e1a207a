#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "tensortap/recorder/catalog.h"
#include "tensortap/store/writer.h"

namespace tensortap::detail {

/// The parts of a step, in the order in which a reader lists their tensors.
enum class Section : std::uint8_t { state, flow, optimizer };

/// Which part of a distributed tensor this rank holds.
struct ShardPlace {
  std::optional<Placement> placement;  ///< It is empty if the tensor's class does not say.
  bool spans_all_ranks = false;
  bool is_addend = false;  ///< The tensor is the sum of the ranks' parts.
};

/// Gathers the values of each step into batches, and hands those to the writer thread.
class RunSink {
 public:
  /// With no `options`, nothing is written. `start_copies` is called before a batch is handed over,
  /// since the writer thread waits for the results that are still on a device.
  RunSink(std::optional<WriterOptions> options, std::int64_t world_size, Catalog& catalog,
          std::shared_ptr<Warnings> warnings, std::function<void()> start_copies);

  StepCounts first_steps() const { return writer_ ? writer_->first_steps() : StepCounts{}; }
  /// Creates the run's files. Until then, an earlier run in the folder is left untouched.
  void start();
  bool is_writing() const { return writer_ && !writer_->stopped(); }

  /// Whether the entry is in one of the collections that are saved.
  bool is_selected(TensorEntry& entry) { return catalog_.is_selected(entry); }

  bool has_other_ranks() const { return has_other_ranks_; }
  /// Says that other ranks may hold the same activations as this one, as in tensor parallelism.
  void expect_shared_activations() { shares_activations_ = true; }
  /// Notes which part of the tensor this rank saves. `shard` is null for an ordinary tensor.
  void place(TensorEntry& entry, const ShardPlace* shard = nullptr);

  void begin_step(const Step& step, bool mode_changed);
  /// Numbers the tensors of a step, so that a reader can list them in execution order.
  std::uint64_t next_order(Section section) {
    return std::uint64_t{static_cast<std::uint8_t>(section)} << 28U | next_order_++;
  }
  /// Adds a value to the open step or to an earlier one. A second value of an entry in one step is
  /// stored under a numbered name.
  void add(const Step& step, TensorEntry& entry, std::uint64_t order, Measurement measurement);
  /// The same, for a summary that the watch has kept. It does not count as saving the tensor.
  void add_kept(const Step& step, TensorEntry& entry, std::uint64_t order, Measurement measurement);
  /// Adds a value to the open step when that ends, unless a later value of the entry replaces it.
  void add_latest(TensorEntry& entry, std::uint64_t order, Measurement measurement);
  bool has_latest(const TensorEntry& entry) const {
    const auto found = latest_.find(&entry);
    return found != latest_.end() && found->second.entry != nullptr;
  }
  /// Says that an optimizer has used the entry's latest value. That one is then added, and later
  /// ones are not, unless the optimizer uses one of them too.
  void mark_used(const TensorEntry& entry);
  /// Frees the raw copy in the value that `add_latest` holds, to make room for its replacement.
  void release_latest(TensorEntry& entry);
  void add(const FindingRecord& finding);
  /// Makes what the open step has so far readable, in case the job does not live to end it.
  void write_open_step(const std::optional<Measurement>& loss_scale);
  /// Whether values for earlier steps must wait until the open step ends or is written.
  bool holds_back_earlier_steps() const { return open_is_partly_written_; }
  void end_step(std::optional<Measurement> loss_scale);

  /// Says that a device has failed or hangs, so that nothing waits for it again.
  void stop_for_device(const std::string& cause);
  /// Returns true once every ended step is in the files.
  bool flush(Spool::Wait for_bucket);
  void close(SegmentEnd reason);

 private:
  struct Latest {
    TensorEntry* entry = nullptr;  // It is null unless the open step has a value.
    std::uint64_t order = 0;
    Measurement measurement;
    bool is_used = false;
    std::optional<Measurement> used;  // The value that `measurement` replaced, if that was used.
  };

  Batch& batch_of(const Step& step);
  void hand_over(Batch batch);
  void hand_over_ended_steps();

  Catalog& catalog_;
  std::shared_ptr<Warnings> warnings_;
  std::function<void()> start_copies_;
  bool has_other_ranks_;
  bool shares_activations_ = false;
  std::optional<Writer> writer_;
  std::size_t max_batch_bytes_ = 0;

  std::optional<Batch> open_;
  std::size_t open_bytes_ = 0;
  std::size_t last_value_count_ = 0;
  std::uint64_t next_order_ = 0;
  bool must_write_open_ = false;  // Even if it is empty, since it is the first step of its mode.
  bool open_is_partly_written_ = false;
  std::unordered_map<const TensorEntry*, Latest> latest_;
  std::vector<Latest*> latest_of_open_;
  // Values that came after their step had ended, by global step. They wait for the open step to
  // end, because the blocks of two steps must not interleave in the file.
  std::map<std::int64_t, Batch> late_;
  std::optional<Batch> skipped_;  // The last step, if it was not written because it was empty.
  std::chrono::steady_clock::time_point last_write_time_;
};

}  // namespace tensortap::detail
