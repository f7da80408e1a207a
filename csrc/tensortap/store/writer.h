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

namespace tensortap::detail {

struct WriterOptions {
  LogOptions log;
  /// Where TensorBoard events go, if any are wanted.
  std::optional<std::filesystem::path> tensorboard_dir;
  std::size_t max_queue_bytes = std::size_t{512} << 20;
  /// Recording stops when a caller has waited this long with no progress.
  std::chrono::milliseconds patience = std::chrono::seconds(60);
  /// Polled while a caller waits. True ends the wait, so that Ctrl-C works.
  std::function<bool()> interrupted;
};

/// Hands batches to a thread that writes them, through a queue that is bounded in bytes.
/// The first failure stops the writing, gives one warning, and is thrown by `close`.
/// One caller at a time.
class Writer {
 public:
  /// Claims the worker's files, as LogWriter does.
  Writer(WriterOptions options, std::shared_ptr<Warnings> warnings);
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  ~Writer();

  const StepCounts& first_steps() const { return first_steps_; }

  /// Starts the run's files and the thread.
  void start();
  bool started() const { return started_; }
  /// Whether batches are no longer written.
  bool stopped() const;

  /// Says that a device hangs. What has arrived is still written, and then the writer stops.
  void stop_for_device(const std::string& cause);

  /// Waits while the queue is full. A batch larger than the queue goes alone.
  void push(Batch batch);
  /// True once all that was pushed is in the files.
  bool flush();
  /// Writes what is queued, ends the run and releases the files.
  void close(SegmentEnd reason = SegmentEnd::closed);

 private:
  struct Shared;
  bool wait(std::unique_lock<std::mutex>& lock, const std::function<bool()>& done);

  std::shared_ptr<Shared> shared_;  // A thread that hangs in a write outlives this object.
  StepCounts first_steps_;
  bool started_ = false;
  std::thread thread_;
};

}  // namespace tensortap::detail
