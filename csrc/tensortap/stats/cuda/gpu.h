#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "tensortap/stats/cuda/driver.h"
#include "tensortap/stats/cuda/launch.h"
#include "tensortap/stats/cuda/ring.h"
#include "tensortap/stats/reduce.h"
#include "tensortap/stats/transfer.h"

namespace tensortap::detail::cuda {

/// Lets a later launch on the same stream run only if an earlier launch found a NaN or an Inf. The
/// GPU makes that decision, so the host does not wait.
struct Condition {
  int tensors = 0;
};

/// One pass over tensors of one dtype.
struct Work {
  std::span<const Job> jobs;
  DType dtype;
  const Pass& pass;
  Stream stream = nullptr;
  /// See Settings for these two. They matter only if the pass `needs_order`.
  std::int64_t channels = 1;
  std::int64_t pixels = 1;
  /// A NaN or an Inf in these jobs makes this condition hold, if it has room for more tensors.
  Condition* sets = nullptr;
  /// The jobs are skipped unless this condition holds.
  const Condition* needs = nullptr;
};

/// Reads one job's result from host memory. Returns nothing if the job did not run.
std::optional<PassResult> read_row(const std::byte* row, const Pass& pass);

/// The work for `channel_rms` of one tensor.
struct ChannelWork {
  Job job;
  DType dtype;
  std::int64_t channels;
  std::int64_t run;  ///< How many neighbouring elements belong to one channel.

  /// The result is this many ChannelSums for each channel, which `read_channels` adds up.
  int shares() const;
  std::size_t result_bytes() const { return shares() * channels * sizeof(ChannelSums); }
  std::vector<double> read_channels(const std::byte* result) const;
};

/// The work for `sketch` of one row-major tensor. The `length` of its indices must not be 0.
struct SketchWork {
  Job job;
  DType dtype;
  Indices indices;

  /// The result is this many sketches in float64, which add up to that of the tensor.
  int blocks() const;
};

/// Queues kernels and copies on one NVIDIA GPU. Any thread but the writer thread may call it. If a
/// driver call fails, it throws an Error. See Note [The result ring].
class Gpu {
 public:
  /// Returns the GPU that torch calls cuda:`index`. The object is never destroyed, because a CUDA
  /// graph may keep running our kernels after the hook is closed.
  static Gpu& at(int index);

  /// Only tests construct a Gpu directly. It must outlive its results.
  explicit Gpu(int index);

  /// Returns "" if the kernels can run for this dtype, and otherwise the reason why not. The first
  /// call for a dtype compiles and loads them, and compares their results with the CPU's on a
  /// separate stream.
  std::string prepare(DType dtype);

  /// Queues the work, and returns each job's row for `read_row`. A pass with nothing but the
  /// summary takes one launch, for up to `max_jobs` tensors and `max_blocks` blocks. Only such
  /// a pass can be captured in a CUDA graph. The rows of a captured pass never arrive: their
  /// offsets point into the bytes that `after_replay` returns.
  std::vector<Staged> reduce(const Work& work);

  /// Queues the work, which writes to the device memory `result`. The stream must not be capturing.
  void sum_by_channel(const ChannelWork& work, void* result, Stream stream);
  void sketch(const SketchWork& work, void* result, Stream stream);

  /// Copies device memory to the host, in stream order. The stream must not be capturing.
  Staged copy_to_host(const void* data, std::size_t bytes, Stream stream);

  /// Returns the id of the CUDA graph that is being captured on the stream, if there is one.
  std::optional<std::uint64_t> capture_on(Stream stream);
  /// Copies the results of the graph's replay that was just queued. With `clears`, a later call
  /// finds no results unless the graph has run again. That also erases them for any other recorder
  /// in the graph, so use it only if the caller cannot tell when the graph is replayed.
  Staged after_replay(std::uint64_t capture, Stream stream, bool clears = true);

  std::string name() const { return concat("cuda:", index_); }
  /// Returns the error that has stopped the GPU if one is known, or else "". It does not call CUDA.
  std::string error() const;
  /// Queries the driver, so that `error` is up to date.
  void ask_for_error();
  /// Returns a result that never arrives, to replace one that such an error has prevented.
  Staged failed_result();

 private:
  enum Kernel : std::uint8_t {
    summarize_one,
    summarize_many,
    count_bins,
    count_digits,
    choose_digits,
    find_outliers,
    sum_channels,
    add_to_sketch
  };
  struct Module {
    std::array<Driver::Handle, 8> kernels{};
    std::string problem;
  };
  /// Device memory for the rows of one CUDA graph. Each replay overwrites it.
  struct CapturedRows {
    std::byte* memory = nullptr;
    std::size_t used = 0;
  };
  class ContextGuard;

  void check(int status);
  void check_for_sticky_error();
  Ring::Memory allocate_pinned(std::size_t bytes);
  std::byte* allocate_zeroed(std::size_t bytes, std::size_t zeroed);
  std::optional<std::uint64_t> capture_of(Stream stream);
  void load(DType dtype, Module& module);
  void check_against_cpu(DType dtype);
  std::vector<Staged> queue(const Work& work);
  Staged queue_launch(const Work& work, Launch& launch, std::optional<std::uint64_t> capture);
  void run(const Work& work, Kernel kernel, int blocks, Launch& launch);
  void queue_channels(const ChannelWork& work, void* result, Stream stream);
  void queue_sketch(const SketchWork& work, void* result, Stream stream);
  Staged queue_copy(const void* data, std::size_t bytes, Stream stream);
  template <typename Queue>
  Staged into_ring(std::size_t rows, std::size_t row_bytes, const Queue& queue);

  const Driver& driver_ = Driver::get();
  int index_;
  int architecture_ = 0;
  int multiprocessors_ = 0;
  Driver::Handle context_ = nullptr;
  Stream own_stream_ = nullptr;

  std::mutex mutex_;
  Ring ring_;
  std::map<DType, Module> modules_;
  /// The key is the stream, and the capture's id plus 1 or else 0. A graph has its own scratch
  /// memory, because it can be replayed on any stream.
  std::map<std::pair<Stream, std::uint64_t>, Scratch*> scratches_;
  std::map<std::uint64_t, CapturedRows> captures_;
  std::string error_;  // Written once, before `has_failed_` is set.
  std::atomic<bool> has_failed_ = false;
};

}  // namespace tensortap::detail::cuda
