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

/// Lets a later launch on the same stream run only if an earlier one found a NaN or an Inf. The GPU
/// decides, so the host does not wait.
struct Condition {
  int tensors = 0;
};

/// One pass over tensors of one dtype.
struct Work {
  std::span<const Job> jobs;
  DType dtype;
  const Pass& pass;
  Stream stream = nullptr;
  /// As in Settings. They matter only to a histogram.
  std::int64_t channels = 1;
  std::int64_t pixels = 1;
  /// The jobs join this condition, if it has room for them.
  Condition* sets = nullptr;
  /// The jobs are skipped unless this one holds.
  const Condition* needs = nullptr;
};

/// Reads one job's result, once it is in host memory. Gives nothing if the job did not run.
std::optional<PassResult> read_row(const std::byte* row, const Pass& pass);

/// Queues kernels and copies on one NVIDIA GPU. Any thread may call it, except the writer's.
/// A call of the driver that fails is thrown as an Error. See Note [The result ring].
class Gpu {
 public:
  /// The GPU that torch calls cuda:`index`. It lives as long as the process, because a CUDA graph
  /// may go on running our kernels after the hook is closed.
  static Gpu& at(int index);

  /// A test may make one of its own, which must outlive its results.
  explicit Gpu(int index);

  /// Gives why the kernels cannot run for this dtype, or "". The first call for a dtype compiles
  /// and loads them, and checks them against the CPU's on a stream of their own.
  std::string prepare(DType dtype);

  /// Gives each job's row. For statistics alone it takes one launch, up to `most_jobs` tensors and
  /// `most_blocks` blocks. During a capture only those can be taken, and their rows never
  /// arrive: the offsets refer to the bytes that `after_replay` brings.
  std::vector<Staged> reduce(const Work& work);

  /// Copies device memory to the host, in stream order. The stream must not be capturing.
  Staged copy_to_host(const void* data, std::size_t bytes, Stream stream);

  /// The number of the CUDA graph that is being captured on the stream, if one is.
  std::optional<std::uint64_t> capture_on(Stream stream);
  /// Fetches what our kernels wrote during the replay of that graph that was just queued. With
  /// `clears`, a later call finds no results unless the graph has run again. That also takes them
  /// from any other recorder in the graph, so it is for callers that are not told of replays.
  Staged after_replay(std::uint64_t capture, Stream stream, bool clears = true);

  std::string name() const { return concat("cuda:", index_); }
  /// An error after which the GPU runs nothing more, if one is known. It does not call CUDA.
  std::string error() const;
  void ask_for_error();
  /// A result that never arrives, which stands for one that such an error has prevented.
  Staged nothing();

 private:
  enum Kernel : std::uint8_t {
    summarize_one,
    summarize_many,
    count_bins,
    count_digits,
    choose_digits
  };
  struct Module {
    std::array<Driver::Handle, 5> kernels{};
    std::string fault;
  };
  /// Device memory for the rows of one CUDA graph, which each replay writes anew.
  struct CapturedRows {
    std::byte* memory = nullptr;
    std::size_t used = 0;
  };
  class Entered;

  void check(int status);
  void note_lasting_error();
  Ring::Memory allocate_pinned(std::size_t bytes);
  std::byte* allocate_zeroed(std::size_t bytes, std::size_t zeroed);
  std::optional<std::uint64_t> capture_of(Stream stream);
  void load(DType dtype, Module& module);
  void check_against_cpu(DType dtype);
  std::vector<Staged> queue(const Work& work);
  Staged queue_launch(const Work& work, Launch& launch, std::optional<std::uint64_t> capture);
  void run(const Work& work, Kernel kernel, int blocks, Launch& launch);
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
  /// By stream, and by capture or 0. A graph has its own, since it can be replayed on any stream.
  std::map<std::pair<Stream, std::uint64_t>, Scratch*> scratches_;
  std::map<std::uint64_t, CapturedRows> captures_;
  std::string error_;  // Written once, before `has_failed_`.
  std::atomic<bool> has_failed_ = false;
};

}  // namespace tensortap::detail::cuda
