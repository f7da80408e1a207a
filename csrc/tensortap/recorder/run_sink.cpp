#include "tensortap/recorder/run_sink.h"

#include <algorithm>
#include <utility>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

// Raw values are handed over soon, while they are still in the cache.
constexpr std::size_t largest_batch_bytes = std::size_t{1} << 20;
// An empty step is written this often, so that a reader sees how far a live run has come.
constexpr auto progress_interval = std::chrono::milliseconds(500);

}  // namespace

RunSink::RunSink(std::optional<WriterOptions> options, std::int64_t world_size, Catalog& catalog,
                 std::shared_ptr<Warnings> warnings, std::function<void()> start_copies)
    : catalog_(catalog),
      warnings_(std::move(warnings)),
      start_copies_(std::move(start_copies)),
      has_other_ranks_(world_size > 1) {
  if (!options) return;
  max_batch_bytes_ = std::min(largest_batch_bytes, options->max_queue_bytes / 4);
  writer_.emplace(std::move(*options), warnings_);
}

void RunSink::start() {
  if (writer_ && !writer_->started()) writer_->start();
}

void RunSink::place(TensorEntry& entry, const ShardPlace* shard) {
  if (shard == nullptr && !has_other_ranks_) return;
  // With this placement, the reader tells replicas from shards by comparing their contents.
  const Placement unknown{.parts = 0};
  if (shard != nullptr && shard->is_addend) {
    Catalog::place(entry, std::nullopt);
    warnings_->once("addend", concat(quote(entry.name()),
                                     ", and any like it, is a sum that the ranks have not yet "
                                     "formed, so each saves its own addend. For the sum, pass its "
                                     "full_tensor() to save_tensor."));
  } else if (shard != nullptr && shard->placement) {
    // If the mesh does not span all ranks, the others hold the same part of other batches.
    const bool is_certain = shard->spans_all_ranks || is_of_model(entry.kind());
    Catalog::place(entry, is_certain ? *shard->placement : unknown);
  } else if (has_other_ranks_ && is_of_model(entry.kind()) &&
             entry.layer()->root->parallelism.is_replicated) {
    Catalog::place(entry, Placement{.parts = 1});
  } else if (has_other_ranks_) {
    const bool may_be_shared = shares_activations_ || is_of_model(entry.kind());
    Catalog::place(entry, may_be_shared ? std::optional(unknown) : std::nullopt);
  }
}

void RunSink::begin_step(const Step& step, bool mode_changed) {
  open_ = Batch{step};
  open_bytes_ = next_order_ = 0;
  must_write_open_ = mode_changed;
  open_is_partly_written_ = false;
}

Batch& RunSink::batch_of(const Step& step) {
  if (open_ && open_->step == step) return *open_;
  Batch late{.step = step, .ends_step = true, .wall_time = wall_time()};
  return late_.try_emplace(step.global, std::move(late)).first->second;
}

void RunSink::add(const Step& step, TensorEntry& entry, std::uint64_t order,
                  Measurement measurement) {
  add_kept(step, catalog_.use(entry, step.global), order, std::move(measurement));
}

void RunSink::add_kept(const Step& step, TensorEntry& entry, std::uint64_t order,
                       Measurement measurement) {
  if (!is_writing()) return;
  Batch& batch = batch_of(step);
  const bool is_open = open_ && &batch == &*open_;
  if (is_open) open_bytes_ += bytes_held(measurement);
  if (is_open && batch.values.size() == 1) batch.values.reserve(last_value_count_);
  batch.values.push_back({catalog_.info(entry), order, std::move(measurement)});
  if (is_open && open_bytes_ >= max_batch_bytes_) {
    open_is_partly_written_ = true;
    open_bytes_ = 0;
    hand_over(std::exchange(batch, Batch{step}));
  }
}

void RunSink::add_latest(TensorEntry& entry, std::uint64_t order, Measurement measurement) {
  Latest& latest = latest_[&entry];
  if (latest.entry == nullptr) latest_of_open_.push_back(&latest);
  auto used = latest.is_used ? std::move(latest.measurement) : std::move(latest.used);
  latest = {&entry, order, std::move(measurement), false, std::move(used)};
}

void RunSink::mark_used(const TensorEntry& entry) {
  if (!has_latest(entry)) return;
  Latest& latest = latest_[&entry];
  latest.is_used = true;
  latest.used.reset();
}

void RunSink::release_latest(TensorEntry& entry) {
  if (Latest& latest = latest_[&entry]; !latest.is_used) latest.measurement.raw.reset();
}

void RunSink::add(const FindingRecord& record) {
  const Finding& finding = record.finding;
  batch_of({finding.mode, finding.step, record.global_step}).findings.push_back(record);
}

void RunSink::write_open_step(const std::optional<Measurement>& loss_scale) {
  const Step step = open_->step;
  for (const Latest* latest : latest_of_open_) {
    add_kept(step, *latest->entry, latest->order, latest->used.value_or(latest->measurement));
  }
  Batch batch = std::exchange(*open_, Batch{step});
  batch.ends_step = true;
  batch.wall_time = wall_time();
  batch.loss_scale = loss_scale;
  open_bytes_ = 0;
  open_is_partly_written_ = false;
  hand_over(std::move(batch));
}

void RunSink::end_step(std::optional<Measurement> loss_scale) {
  const Step step = open_->step;
  // Of two parameters with one name, the one that was registered first keeps the plain name.
  std::ranges::sort(latest_of_open_, {}, [](const Latest* one) { return one->entry->number(); });
  for (Latest* latest : latest_of_open_) {
    auto [entry, order, measurement, is_used, used] = std::exchange(*latest, {});
    add(step, *entry, order, std::move(used ? *used : measurement));
  }
  latest_of_open_.clear();

  Batch batch = *std::exchange(open_, std::nullopt);
  batch.ends_step = true;
  batch.wall_time = wall_time();
  batch.loss_scale = std::move(loss_scale);
  last_value_count_ = batch.values.size();
  const bool is_empty =
      !open_is_partly_written_ && batch.values.empty() && batch.findings.empty() && late_.empty();
  open_is_partly_written_ = false;
  const auto now = std::chrono::steady_clock::now();
  if (is_empty && !must_write_open_ && now - last_write_time_ < progress_interval) {
    start_copies_();
    skipped_ = std::move(batch);
    return;
  }
  last_write_time_ = now;
  hand_over(std::move(batch));
  hand_over_ended_steps();
}

void RunSink::hand_over(Batch batch) {
  start_copies_();
  skipped_.reset();
  // The limit on the queue counts the values, and not the room that was reserved for more.
  if (batch.values.capacity() > 2 * batch.values.size()) batch.values.shrink_to_fit();
  if (is_writing()) writer_->push(std::move(batch));
}

void RunSink::hand_over_ended_steps() {
  if (skipped_) hand_over(*std::exchange(skipped_, std::nullopt));
  if (open_is_partly_written_) return;
  for (auto& [global, batch] : std::exchange(late_, {})) hand_over(std::move(batch));
}

void RunSink::stop_for_device(const std::string& cause) {
  warnings_->once("stopped", "recording has stopped: " + cause);
  if (writer_) writer_->stop_for_device(cause);
}

bool RunSink::flush(Spool::Wait for_bucket) {
  start_copies_();
  hand_over_ended_steps();
  return !writer_ || writer_->flush(for_bucket);
}

void RunSink::close(SegmentEnd reason) {
  hand_over_ended_steps();
  if (writer_) writer_->close(reason);
}

}  // namespace tensortap::detail
