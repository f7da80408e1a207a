#include "tensortap/store/writer.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/store/tensorboard/live_export.h"

namespace tensortap::detail {
namespace {

using Clock = std::chrono::steady_clock;

// Waking the thread for each small step would cost more than writing it.
constexpr auto longest_sleep = std::chrono::milliseconds(250);
constexpr std::size_t bytes_worth_waking = std::size_t{1} << 20;
constexpr auto poll_interval = std::chrono::milliseconds(50);
// A scheduler usually kills a job ten seconds or more after its SIGTERM.
constexpr auto longest_last_flush = std::chrono::seconds(5);
constexpr auto device_poll_interval = std::chrono::milliseconds(1);

std::size_t bytes_held(const Batch& batch) {
  std::size_t bytes = sizeof(Batch);
  for (const auto& value : batch.values) bytes += bytes_held(value.measurement);
  return bytes;
}

// Returns false, with a warning, for a value that exceeds the reader's limits.
bool is_storable(const Value& value, Warnings& warnings) {
  const auto& request = value.measurement.request;
  const bool has_room = !request || request->reductions().size() <= max_reductions;
  if (has_room && checked_size(value.measurement.shape)) return true;
  const auto cause = has_room
                         ? concat(max_dimensions, " dimensions, or over 2^58 elements. Reshape it.")
                         : concat(max_reductions, " reductions. Save its raw value instead.");
  warnings.once(cause, concat(quote(value.tensor->name),
                              ", and any like it, is not saved: it has over ", cause));
  return false;
}

}  // namespace

struct Writer::Shared {
  Shared(WriterOptions given, std::shared_ptr<Warnings> sink)
      : options(std::move(given)), warnings(std::move(sink)) {
    log.emplace(options.log, [this] { ++progress; });
    events.emplace(options.tensorboard_dir, options.log, warnings, [this] { ++progress; });
    if (options.spool) spool.emplace(*options.spool, options.log, warnings);
  }

  void run();
  void serve();
  bool await_devices(const Batch& batch);
  bool write(Batch batch);
  void stop(const std::string& cause, bool is_fault, Error::Kind kind = Error::Kind::storage);

  const WriterOptions options;
  const std::shared_ptr<Warnings> warnings;
  // Once the thread has started, only it uses these two.
  std::optional<LogWriter> log;
  std::optional<LiveExport> events;
  std::optional<Spool> spool;
  std::atomic<std::uint64_t> progress = 0;
  std::atomic<bool> stopped = false;

  std::mutex mutex;
  std::condition_variable work;
  std::condition_variable changed;
  std::deque<std::pair<Batch, std::size_t>> queue;
  std::size_t bytes = 0;  // Of the batches that are queued or being written.
  std::uint64_t pushed = 0;
  std::uint64_t flushed = 0;
  bool urgent = false;
  std::optional<SegmentEnd> closing;
  bool exited = false;
  std::optional<Error> fault;
  std::optional<std::string> device_fault;
  std::shared_ptr<const Transfer> awaited;  // The transfer that the thread waits for, if any.
};

void Writer::Shared::run() {
  block_signals();
  try {
    serve();
  } catch (const std::exception& error) {
    const std::scoped_lock lock(mutex);
    stop(error.what(), true);
  }
  events.reset();
  log.reset();
  std::unique_lock lock(mutex);
  const auto unwritten = std::exchange(queue, {});
  exited = true;
  changed.notify_all();
  lock.unlock();
}

void Writer::Shared::serve() {
  std::unique_lock lock(mutex);
  while (!stopped) {
    work.wait_for(lock, longest_sleep, [&] { return urgent || closing; });
    urgent = false;
    const std::uint64_t goal = pushed;
    const auto ending = closing;
    bool fits = true;
    for (auto left = queue.size(); left > 0 && fits && !stopped; --left) {
      auto [batch, size] = std::move(queue.front());
      queue.pop_front();
      lock.unlock();
      fits = !await_devices(batch) || write(std::move(batch));
      lock.lock();
      bytes -= size;
      changed.notify_all();
    }
    if (stopped) return;
    lock.unlock();
    if (!fits || ending) {
      log->finish(fits ? *ending : SegmentEnd::stopped);
    } else {
      log->flush();
    }
    events->flush(!fits || ending);
    if (spool) spool->check();
    lock.lock();
    if (!fits) {
      stop(concat("the run has reached max_bytes (", *options.log.max_bytes,
                  "). Raise max_bytes, or save less often."),
           false);
      return;
    }
    flushed = goal;
    changed.notify_all();
    if (ending) return;
  }
}

// Waits until the batch's data has arrived from its devices. Returns false if the writer stops
// first. It only polls, because this thread must not call CUDA.
bool Writer::Shared::await_devices(const Batch& batch) {
  bool has_flushed = false;
  const auto await = [&](const Measurement& measurement) {
    while (const auto transfer = measurement.pending ? measurement.pending->awaited() : nullptr) {
      // The device's error may kill the job at any moment, so flush the earlier steps now.
      if (!std::exchange(has_flushed, true)) {
        log->flush();
        events->flush(false);
      }
      std::unique_lock lock(mutex);
      awaited = transfer;
      while (!stopped) {
        // Read the error before `ready`, so that data that arrived before the error is written.
        const bool has_failed = !transfer->error().empty();
        if (transfer->ready()) break;
        if (device_fault) stop(*device_fault, true, Error::Kind::internal);
        if (has_failed) stop(transfer->describe_error(), true, Error::Kind::internal);
        work.wait_for(lock, device_poll_interval);
      }
      awaited = nullptr;
      if (stopped) return false;
      ++progress;
    }
    return true;
  };
  return std::ranges::all_of(batch.values, await, &Value::measurement) &&
         (!batch.loss_scale || await(*batch.loss_scale));
}

bool Writer::Shared::write(Batch batch) {
  for (auto& value : batch.values) settle(value.measurement);
  std::erase_if(batch.values, [&](const Value& value) { return !is_storable(value, *warnings); });
  if (batch.loss_scale) settle(*batch.loss_scale);
  ++progress;
  if (spool && !spool->admit(batch)) return true;
  if (!log->write(batch, events->prepare(batch))) return false;
  events->commit();
  return true;
}

// The caller holds the mutex.
void Writer::Shared::stop(const std::string& cause, bool is_fault, Error::Kind kind) {
  if (stopped) return;
  const std::string message = "recording has stopped: " + cause;
  warnings->once("stopped", message + (kind == Error::Kind::storage ? " Training goes on." : ""));
  if (is_fault) fault = Error(kind, message);
  stopped = true;
}

Writer::Writer(WriterOptions options, std::shared_ptr<Warnings> warnings)
    : shared_(std::make_shared<Shared>(std::move(options), std::move(warnings))),
      first_steps_(shared_->log->first_steps()) {}

Writer::~Writer() {
  try {
    close(SegmentEnd::stopped);
  } catch (...) {  // NOLINT(bugprone-empty-catch): it was given as a warning.
  }
}

void Writer::start() {
  shared_->events->start();
  shared_->log->start();
  // A bucket that refuses the first upload is an error, as a folder that cannot be written is.
  if (shared_->spool) shared_->spool->start(shared_->options.interrupted);
  thread_ = std::thread([shared = shared_] { shared->run(); });
  started_ = true;
  at_termination_.emplace([&shared = *shared_] {
    std::unique_lock lock(shared.mutex);
    const std::uint64_t goal = shared.pushed;
    shared.urgent = true;
    shared.work.notify_one();
    shared.changed.wait_for(lock, longest_last_flush,
                            [&] { return shared.stopped || shared.flushed >= goal; });
    lock.unlock();
    if (shared.spool) shared.spool->upload(Spool::Wait::briefly);
  });
}

bool Writer::stopped() const { return shared_->stopped; }

void Writer::stop_for_device(const std::string& cause) {
  const std::scoped_lock lock(shared_->mutex);
  shared_->device_fault = cause;
}

void Writer::push(Batch batch) {
  renew_sigterm_handler();
  Shared& shared = *shared_;
  const std::size_t size = bytes_held(batch);
  const std::size_t bound = shared.options.max_queue_bytes;
  std::unique_lock lock(shared.mutex);
  // If the wait is interrupted, the batch is queued beyond the bound, so that nothing is lost.
  wait(lock, [&] { return shared.stopped || shared.bytes == 0 || shared.bytes + size <= bound; });
  if (shared.stopped) return;
  shared.queue.emplace_back(std::move(batch), size);
  shared.bytes += size;
  ++shared.pushed;
  if (shared.bytes >= std::min(bytes_worth_waking, bound / 2) && !shared.urgent) {
    shared.urgent = true;
    shared.work.notify_one();
  }
}

bool Writer::flush(Spool::Wait for_bucket) {
  Shared& shared = *shared_;
  std::unique_lock lock(shared.mutex);
  const auto done = [&] { return shared.stopped || shared.flushed == shared.pushed; };
  if (!wait(lock, done) || shared.stopped) return false;
  lock.unlock();
  if (!shared.spool || !started_) return true;
  if (!shared.spool->upload(for_bucket, shared.options.interrupted)) return false;
  // A brief flush is tensortap's own. Keep the news of dropped steps for the user's flush.
  return for_bucket == Spool::Wait::briefly || !shared.spool->take_has_dropped();
}

void Writer::close(SegmentEnd reason) {
  Shared& shared = *shared_;
  if (!started_) {
    shared.events.reset();
    shared.log.reset();
  }
  if (!thread_.joinable()) return;
  std::unique_lock lock(shared.mutex);
  shared.closing = reason;
  const bool exited = wait(lock, [&] { return shared.exited; });
  const auto fault = shared.fault;
  lock.unlock();
  exited ? thread_.join() : thread_.detach();
  const auto& interrupted = shared.options.interrupted;
  const bool is_uploaded =
      !shared.spool || !exited || shared.spool->upload(Spool::Wait::patiently, interrupted);
  at_termination_.reset();
  if (fault) throw Error(*fault);
  if (is_uploaded || (interrupted && interrupted())) return;
  shared.spool->check();
  const std::string message =
      concat("the end of the run has not reached ", quote(shared.options.log.url),
             ". Uploads are tried for ten more minutes. ", shared.spool->describe_remainder());
  shared.warnings->once("remainder", message);
}

// Waits until `done`. Returns false if the wait was interrupted, or the writer made no progress.
bool Writer::wait(std::unique_lock<std::mutex>& lock, const std::function<bool()>& done) {
  Shared& shared = *shared_;
  if (done()) return true;
  shared.urgent = true;
  shared.work.notify_one();
  std::uint64_t progress = shared.progress;
  // Count polls and not clock time, so that a suspended job is not mistaken for a hung disk.
  Clock::duration idle{};
  while (!shared.changed.wait_for(lock, poll_interval, done)) {
    const std::uint64_t now = shared.progress;
    idle = std::exchange(progress, now) == now ? idle + poll_interval : Clock::duration{};
    if (idle >= shared.options.patience && shared.awaited) {
      shared.stop(shared.awaited->describe_hang(idle), true, Error::Kind::internal);
      idle = {};
      continue;  // The thread is only polling, so it ends at once.
    }
    if (idle >= shared.options.patience || (shared.stopped && !shared.awaited)) {
      shared.stop(concat("nothing could be written to ", quote(shared.options.log.folder.string()),
                         " for ", std::chrono::duration<double>(idle).count(),
                         " s. Check that disk, or choose a local out_dir."),
                  true);
      return false;
    }
    const auto awaited = shared.awaited;
    lock.unlock();
    if (awaited) awaited->ask_for_error();
    const bool interrupted = shared.options.interrupted && shared.options.interrupted();
    lock.lock();
    if (interrupted) return false;
  }
  return true;
}

}  // namespace tensortap::detail
