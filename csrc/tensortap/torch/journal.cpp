#include "tensortap/torch/journal.h"

#include <algorithm>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/store/answers.h"

namespace tensortap::detail {
namespace {

// Raw values are handed over soon, while they are still in the cache.
constexpr std::size_t largest_batch_bytes = std::size_t{1} << 20;
// So often an empty step is written too, which tells a reader how far a live run has come.
constexpr double mark_interval_seconds = 0.5;

}  // namespace

Journal::Journal(std::optional<WriterOptions> options, Ranks ranks, Catalog& catalog,
                 std::shared_ptr<Warnings> warnings)
    : ranks_(std::move(ranks)),
      catalog_(catalog),
      warnings_(std::move(warnings)),
      reducer_([this](const std::string& message) { warnings_->once(message, message); }) {
  if (!options) return;
  most_batch_bytes_ = std::min(largest_batch_bytes, options->max_queue_bytes / 4);
  writer_.emplace(std::move(*options), warnings_);
}

void Journal::start() {
  if (writer_ && !writer_->started()) writer_->start();
}

Measurement Journal::measure(Slot& slot, const at::Tensor& whole, const Demand& demand) {
  const at::Tensor tensor = ranks_.place(slot, whole);
  if (!demand.request && !demand.raw) return reducer_.measure(tensor, nullptr, false);
  std::string cause;
  try {
    if (has_elements(tensor)) return reducer_.measure(tensor, demand.request, demand.raw);
    cause = "it is a meta, fake or functorch tensor, or a subclass with a dispatch of its own";
  } catch (const c10::Error& error) {
    cause = first_line(error.what_without_backtrace());
  } catch (const std::bad_alloc&) {
    cause = "there is no memory for a copy";
  }
  warnings_->once(
      "unreadable",
      concat("only the shape of ", quote(slot.base.name),
             ", and of any like it, is saved, since its elements cannot be read: ", cause,
             ". Record such tensors with save_shape, or pass a plain copy to save_tensor."));
  return reducer_.measure(tensor, nullptr, false);
}

const Demand& Journal::summary_demand() {
  static const Demand demand{.due = true, .request = unowned(plain_request())};
  return demand;
}

std::optional<Measurement> Journal::summarize(const at::Tensor& whole) {
  const at::Tensor tensor = ranks_.local(whole);
  std::optional<Measurement> summary;
  if (has_elements(tensor)) {
    if_memory_allows([&] { summary = reducer_.measure(tensor, summary_demand().request, false); });
  }
  return summary;
}

std::vector<Measurement> Journal::measure(std::span<const at::Tensor> tensors,
                                          const std::shared_ptr<const Request>& request) {
  std::vector<Measurement> all;
  if (if_memory_allows([&] { all = reducer_.measure(tensors, request, false); })) return all;
  return reducer_.measure(tensors, nullptr, false);
}

void Journal::warn_of_memory() {
  warnings_->once("memory",
                  "the device had no memory left for a copy of a tensor, so some values are "
                  "missing from the run. Use a smaller batch, or save fewer tensors.");
}

void Journal::begin_step(const Step& step, bool starts_stretch) {
  open_ = Batch{step};
  open_bytes_ = 0;
  order_.restart();
  needs_mark_ = starts_stretch;
  partly_handed_over_ = false;
}

Batch& Journal::batch_of(const Step& step) {
  if (open_ && open_->step == step) return *open_;
  Batch late{.step = step, .ends_step = true, .wall_time = wall_time()};
  return late_.try_emplace(step.global, std::move(late)).first->second;
}

void Journal::add(const Step& step, Slot& slot, std::uint64_t order, Measurement measurement) {
  if (!is_writing()) return;
  Batch& batch = batch_of(step);
  const bool is_open = open_ && &batch == &*open_;
  if (is_open) open_bytes_ += bytes_held(measurement);
  if (is_open && batch.values.size() == 1) batch.values.reserve(usual_values_);
  batch.values.push_back({catalog_.current(slot).info, order, std::move(measurement)});
  if (is_open && open_bytes_ >= most_batch_bytes_) {
    partly_handed_over_ = true;
    open_bytes_ = 0;
    hand_over(std::exchange(batch, Batch{step}));
  }
}

void Journal::add(const FindingRecord& record) {
  const Finding& finding = record.finding;
  batch_of({finding.mode, finding.step, record.global_step}).findings.push_back(record);
}

void Journal::end_step(std::optional<Measurement> loss_scale) {
  Batch batch = *std::exchange(open_, std::nullopt);
  batch.ends_step = true;
  batch.wall_time = wall_time();
  batch.loss_scale = std::move(loss_scale);
  usual_values_ = batch.values.size();
  if (needs_mark_ || partly_handed_over_ || !batch.values.empty() || !batch.findings.empty() ||
      !late_.empty() || batch.wall_time - last_mark_time_ >= mark_interval_seconds) {
    last_mark_time_ = batch.wall_time;
    hand_over(std::move(batch));
  } else {
    reducer_.commit();
    unmarked_ = std::move(batch);
  }
  partly_handed_over_ = false;
  hand_over_late();
}

void Journal::hand_over(Batch batch) {
  reducer_.commit();
  unmarked_.reset();
  // The queue's bound counts values, not the room that was set aside for more.
  if (batch.values.capacity() > 2 * batch.values.size()) batch.values.shrink_to_fit();
  if (is_writing()) writer_->push(std::move(batch));
}

void Journal::hand_over_late() {
  if (partly_handed_over_) return;
  for (auto& [global, batch] : std::exchange(late_, {})) hand_over(std::move(batch));
}

void Journal::stop_for_device(const std::string& cause) {
  warnings_->once("stopped", "recording has stopped: " + cause);
  if (writer_) writer_->stop_for_device(cause);
}

bool Journal::flush() {
  reducer_.commit();
  if (unmarked_) hand_over(*std::exchange(unmarked_, std::nullopt));
  hand_over_late();
  return !writer_ || writer_->flush();
}

void Journal::close(SegmentEnd reason) {
  if (unmarked_) hand_over(*std::exchange(unmarked_, std::nullopt));
  hand_over_late();
  if (writer_) writer_->close(reason);
}

}  // namespace tensortap::detail
