#pragma once

#include <chrono>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <thread>

#include "tensortap/base/warnings.h"
#include "tensortap/store/log_writer.h"
#include "tensortap/store/spool.h"
#include "tensortap/store/termination.h"

namespace tensortap::detail {

struct WriterOptions {
  LogOptions log;
  /// If this is set, TensorBoard events are written to this folder too.
  std::optional<std::filesystem::path> tensorboard_dir;
  /// It is set if the run goes to a bucket. See Note [Recording to a bucket].
  std::optional<SpoolOptions> spool;
  std::size_t max_queue_bytes = std::size_t{512} << 20;
  /// Recording stops when a caller has waited this long and the writer has made no progress.
  std::chrono::milliseconds patience = std::chrono::seconds(60);
  /// This is polled while a caller waits. If it returns true the wait ends, so that Ctrl-C works.
  std::function<bool()> interrupted;
};

/// Writes batches on a background thread, through a queue that is bounded in bytes. The first
/// failure stops the writing and gives one warning, and `close` throws it. Only one thread may call
/// a Writer at a time.
class Writer {
 public:
  /// Locks the worker's files and checks for an earlier run, as LogWriter's constructor does.
  Writer(WriterOptions options, std::shared_ptr<Warnings> warnings);
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  ~Writer();

  const StepCounts& first_steps() const { return first_steps_; }

  /// Creates the run's files and starts the thread.
  void start();
  bool started() const { return started_; }
  /// Whether a failure or `max_bytes` has stopped the writing. `push` then drops its batch.
  bool stopped() const;

  /// Tells the writer that a device hangs. It writes the batches that have arrived, and then stops.
  void stop_for_device(const std::string& cause);

  /// Queues the batch, and first waits while the queue is full. A batch that is larger than the
  /// queue waits until the queue is empty.
  void push(Batch batch);
  /// Waits until every pushed batch is in the files, and in the bucket if there is one. Returns
  /// false if the wait was interrupted, the writer has stopped or the upload has failed.
  bool flush(Spool::Wait for_bucket = Spool::Wait::one_attempt);
  /// Writes what is queued, ends the run and releases the files.
  void close(SegmentEnd reason = SegmentEnd::closed);

 private:
  struct Shared;
  bool wait(std::unique_lock<std::mutex>& lock, const std::function<bool()>& done);

  std::shared_ptr<Shared> shared_;  // Shared, since a thread that hangs may outlive this object.
  StepCounts first_steps_;
  bool started_ = false;
  std::thread thread_;
  std::optional<FlushAtTermination> at_termination_;
};

}  // namespace tensortap::detail
