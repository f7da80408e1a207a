#include "tensortap/stats/cuda/gpu.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "tensortap/stats/cpu/vectors.h"
#include "tensortap/stats/cuda/compiler.h"

namespace tensortap::detail::cuda {
namespace {

constexpr int not_ready = 600;  // CUDA_ERROR_NOT_READY
constexpr int first_capture_error = 900;
constexpr int last_capture_error = 908;
constexpr std::size_t captured_bytes = std::size_t{1} << 20U;
/// A copy's sequence number is stored this far ahead of its bytes, so that they stay aligned.
constexpr std::size_t copy_header_bytes = 16;

/// A transfer through the ring. Without a space, it never arrives.
class RingTransfer final : public Transfer {
 public:
  RingTransfer(Gpu& gpu, std::optional<Ring::Space> space) : gpu_(gpu), space_(std::move(space)) {}

  bool ready() const override {
    if (arrived_.load(std::memory_order_acquire)) return true;
    if (!space_ || !space_->has_arrived()) return false;
    arrived_.store(true, std::memory_order_release);
    return true;
  }
  const std::byte* bytes() const override { return space_->memory.host; }
  std::string device() const override { return gpu_.name(); }
  std::string error() const override { return gpu_.error(); }
  void ask_for_error() const override { gpu_.ask_for_error(); }

 private:
  Gpu& gpu_;
  std::optional<Ring::Space> space_;
  mutable std::atomic<bool> arrived_ = false;
};

bool needs_one_kernel(const Pass& pass) { return !pass.needs_order() && pass.percents.empty(); }

std::size_t outliers_offset(const Pass& pass) {
  return quantile_offset(pass.histogram, pass.percents.size());
}

/// The blocks that one share of all channels takes.
std::int64_t groups_of(const ChannelWork& work) {
  return work.run == 1 ? (work.channels - 1) / block_threads + 1 : work.channels;
}

/// The result does not depend on the other jobs, so a tensor's sums are the same in any launch.
int blocks_for(const Job& job, const Work& work, int multiprocessors) {
  // Each thread reads at least 128 elements if it can, to outweigh the cost of merging its sums.
  constexpr std::int64_t min_per_block = std::int64_t{128} * block_threads;
  // A large tensor gets as many blocks as can run at once. A conditional launch gets few, because
  // it nearly always returns immediately.
  const int resident = multiprocessors * resident_blocks(work.dtype == DType::float64);
  const std::int64_t limit = work.needs != nullptr ? 32 : std::min(resident, max_blocks);
  return static_cast<int>(std::min((job.count - 1) / min_per_block + 1, limit));
}

bool is_near(double found, double expected, double scale) {
  return std::abs(found - expected) <= 1e-4 * scale;
}

bool are_near(const std::vector<double>& found, const std::vector<double>& expected) {
  return std::ranges::equal(found, expected,
                            [](double p, double q) { return is_near(p, q, std::abs(q)); });
}

bool matches_cpu(const Result& found, const Result& expected, const Request& request) {
  const Summary& x = found.summary;
  const Summary& y = expected.summary;
  for (std::size_t i = 0; i < expected.extras.size(); ++i) {
    const Reduction& extra = request.extras()[i];
    const bool is_exact = extra.op == Reduction::Op::quantile || extra.is_position();
    if (!is_near(found.extras[i], expected.extras[i],
                 is_exact ? 0 : 1 + std::abs(expected.extras[i])))
      return false;
  }
  return x.finite == y.finite && x.nans == y.nans && x.infs == y.infs && x.zeros == y.zeros &&
         x.min == y.min && x.max == y.max && is_near(x.sum, y.sum, y.l1) &&
         is_near(x.l1, y.l1, y.l1) && is_near(x.spread, y.spread, y.spread) &&
         found.exponents == expected.exponents &&
         found.histogram.edges == expected.histogram.edges &&
         found.histogram.counts == expected.histogram.counts;
}

}  // namespace

std::optional<PassResult> read_row(const std::byte* row, const Pass& pass) {
  const auto [sequence, skipped, moments] = cpu::load<Row>(row);
  if (sequence == 0 || skipped != 0) return std::nullopt;
  PassResult out{summary_of(moments)};
  if (moments.finite == 0) return out;
  if (pass.histogram) {
    const auto bins = cpu::load<Bins>(row + bins_offset);
    out.histogram = histogram_of(bins.grid, bins.counts, moments.min, moments.max);
  }
  for (std::size_t i = 0; i < pass.percents.size(); ++i) {
    const auto [values] = cpu::load<Neighbours>(row + quantile_offset(pass.histogram, i));
    const double weight = quantile_position(pass.percents[i], moments.finite).weight;
    out.quantiles.push_back(interpolate(values[0], values[1], weight));
  }
  if (pass.outliers) {
    const auto [sums, exponents] = cpu::load<OutlierRow>(row + outliers_offset(pass));
    out.outliers = {higher_moments_of(out.summary, sums.powers),
                    sums.abs_argmax,
                    {exponents, exponents + exponent_bins}};
  }
  return out;
}

int ChannelWork::shares() const {
  constexpr std::int64_t enough_blocks = 1024;
  constexpr std::int64_t most_sums = 1 << 16U;
  const std::int64_t least_per_share = run == 1 ? 32 : 32 * block_threads;
  const std::int64_t most = std::min({enough_blocks / groups_of(*this), most_sums / channels,
                                      job.count / channels / least_per_share});
  return static_cast<int>(std::max<std::int64_t>(most, 1));
}

std::vector<double> ChannelWork::read_channels(const std::byte* result) const {
  std::vector<double> rms(channels);
  const int count = shares();
  for (std::int64_t channel = 0; channel < channels; ++channel) {
    ChannelSums total{};
    for (int share = 0; share < count; ++share) {
      const auto own = cpu::load<ChannelSums>(result, share * channels + channel);
      total = {total.squares + own.squares, total.count + own.count};
    }
    rms[channel] = std::sqrt(total.squares / total.count);
  }
  return rms;
}

int SketchWork::blocks() const {
  const std::int64_t rows = job.count / indices.length * most_rows_in(indices.length);
  return static_cast<int>(std::clamp<std::int64_t>(rows / 32, 1, 1024));
}

/// Holds the lock, and makes this GPU's context current on the thread until it is destroyed.
class Gpu::ContextGuard {
 public:
  explicit ContextGuard(Gpu& gpu) : driver_(gpu.driver_), lock_(gpu.mutex_) {
    Driver::Handle current = nullptr;
    driver_.current_context(&current);
    pushed_ = current != gpu.context_ && driver_.push_context(gpu.context_) == 0;
  }
  ~ContextGuard() {
    Driver::Handle popped = nullptr;
    if (pushed_) driver_.pop_context(&popped);
  }
  ContextGuard(const ContextGuard&) = delete;
  ContextGuard& operator=(const ContextGuard&) = delete;

 private:
  const Driver& driver_;
  std::scoped_lock<std::mutex> lock_;
  bool pushed_;
};

Gpu& Gpu::at(int index) {
  static std::mutex mutex;
  static auto* const all = new std::map<int, Gpu>;
  const std::scoped_lock lock(mutex);
  return all->try_emplace(index, index).first->second;
}

Gpu::Gpu(int index)
    : index_(index), ring_([this](std::size_t bytes) { return allocate_pinned(bytes); }) {
  constexpr int major_attribute = 75;  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
  constexpr int minor_attribute = 76;
  constexpr int multiprocessors_attribute = 16;
  constexpr unsigned non_blocking = 1;  // CU_STREAM_NON_BLOCKING
  const RelaxedCapture relaxed;
  int device = 0;
  int major = 0;
  int minor = 0;
  check(driver_.device(&device, index));
  check(driver_.attribute(&major, major_attribute, device));
  check(driver_.attribute(&minor, minor_attribute, device));
  check(driver_.attribute(&multiprocessors_, multiprocessors_attribute, device));
  architecture_ = 10 * major + minor;
  // This is the context in which torch has already put a tensor.
  check(driver_.retain_context(&context_, device));
  const ContextGuard guard(*this);
  check(driver_.create_stream(&own_stream_, non_blocking));
}

void Gpu::check(int status) {
  if (status == 0) return;
  if (context_ != nullptr) check_for_sticky_error();
  fail(Error::Kind::internal, "CUDA reports: ", driver_.describe(status));
}

// After a fault in any kernel, such as a device-side assert, every CUDA call returns that error.
// This queries the default stream, which can be neither captured nor destroyed.
void Gpu::check_for_sticky_error() {
  if (has_failed_) return;
  const RelaxedCapture relaxed;
  const int status = driver_.query_stream(nullptr);
  const bool is_about_capture = status >= first_capture_error && status <= last_capture_error;
  if (status == 0 || status == not_ready || is_about_capture) return;
  error_ = "CUDA error: " + driver_.describe(status);
  has_failed_ = true;
}

std::string Gpu::error() const { return has_failed_ ? error_ : std::string(); }

void Gpu::ask_for_error() {
  const ContextGuard guard(*this);
  check_for_sticky_error();
}

Staged Gpu::failed_result() { return {std::make_shared<RingTransfer>(*this, std::nullopt)}; }

Ring::Memory Gpu::allocate_pinned(std::size_t bytes) {
  constexpr unsigned portable_and_mapped = 3;  // CU_MEMHOSTALLOC_PORTABLE | _DEVICEMAP
  const RelaxedCapture relaxed;
  void* host = nullptr;
  void* device = nullptr;
  check(driver_.allocate_pinned(&host, bytes, portable_and_mapped));
  check(driver_.map_pinned(&device, host, 0U));
  return {static_cast<std::byte*>(host), static_cast<std::byte*>(device)};
}

// The memory is cleared on our own stream, so that a graph under capture does not record the fill.
std::byte* Gpu::allocate_zeroed(std::size_t bytes, std::size_t zeroed) {
  const RelaxedCapture relaxed;
  void* memory = nullptr;
  check(driver_.allocate(&memory, bytes));
  check(driver_.fill(memory, 0, zeroed, own_stream_));
  check(driver_.wait_for_stream(own_stream_));
  return static_cast<std::byte*>(memory);
}

std::optional<std::uint64_t> Gpu::capture_of(Stream stream) {
  if (stream == nullptr) return std::nullopt;  // The default stream cannot be captured.
  int status = 0;                              // CU_STREAM_CAPTURE_STATUS_NONE
  std::uint64_t capture = 0;
  const int result = driver_.capture_info(stream, &status, &capture, nullptr, nullptr, nullptr);
  return result == 0 && status != 0 ? std::optional(capture) : std::nullopt;
}

std::optional<std::uint64_t> Gpu::capture_on(Stream stream) {
  if (stream == nullptr) return std::nullopt;
  const ContextGuard guard(*this);
  return capture_of(stream);
}

std::string Gpu::prepare(DType dtype) {
  const ContextGuard guard(*this);
  const auto [found, is_new] = modules_.try_emplace(dtype);
  if (is_new) {
    try {
      const RelaxedCapture relaxed;
      load(dtype, found->second);
      check_against_cpu(dtype);
    } catch (const std::exception& error) {
      found->second.problem = error.what();
    }
  }
  return found->second.problem;
}

void Gpu::load(DType dtype, Module& module) {
  constexpr std::array names{"summarize_one", "summarize_many", "count_bins",   "count_digits",
                             "choose_digits", "find_outliers",  "sum_channels", "add_to_sketch"};
  Driver::Handle loaded = nullptr;
  check(driver_.load_module(&loaded, cached_kernels(dtype, architecture_).data()));
  for (std::size_t i = 0; i < names.size(); ++i) {
    check(driver_.find_kernel(&module.kernels[i], loaded, names[i]));
  }
}

// The test values lie in pinned memory, span two blocks, and do not start on a 16-byte boundary.
// They are random, with both signs and a few exponents. Runs of 0x00 and 0xff bytes add zeros and
// NaN.
void Gpu::check_against_cpu(DType dtype) {
  const std::vector<std::int64_t> shape{40'003};
  const std::size_t size = size_of(dtype);
  const Ring::Space space = ring_.take_for_reading((shape[0] + 1) * size);
  std::byte* values = space.memory.host + size;
  std::uint32_t random = 1;
  for (std::size_t i = 0; i < shape[0] * size; ++i) {
    random = random * 1664525 + 1013904223;
    const bool has_sign = i % size == size - 1;
    values[i] = static_cast<std::byte>(has_sign ? (random >> 24U & 0x83U) | 0x3cU : random >> 24U);
  }
  std::memset(values + 100 * size, 0, 50 * size);
  std::memset(values + 9000 * size, 0xff, 3 * size);

  const Job job{space.memory.device + size, shape[0]};
  const auto require = [&](bool matches) {
    if (matches) return;
    fail(Error::Kind::internal, "their results for ", name_of(dtype),
         " differ from the CPU's. Please report this, with the name of the GPU");
  };
  using Names = std::vector<std::string>;
  for (const auto& names :
       {Names{}, {"histogram", "quantile37.3", "kurtosis", "abs_argmax", "exponents"}}) {
    const Request request(names);
    const Pass pass = passes_for(request).front();
    const std::array jobs{job, job};
    const Staged row =
        queue({std::span(jobs).first(names.empty() ? 1 : 2), dtype, pass, own_stream_}).back();
    check(driver_.wait_for_stream(own_stream_));
    auto found =
        row.transfer->ready() ? read_row(row.transfer->bytes() + row.offset, pass) : std::nullopt;
    Result result;
    if (found) fill_in(result, request, /*absolute=*/false, std::move(*found));
    require(found && matches_cpu(result, detail::reduce({values, dtype, shape}, request), request));
  }

  const Request by_channel(Names{"channel_rms"});
  for (const std::vector<std::int64_t>& sizes :
       {std::vector<std::int64_t>{400, 100}, {2, 2, 100, 100}}) {
    const ChannelWork work{
        {job.data, 40'000}, dtype, channels_of(sizes), sizes.size() == 2 ? 1 : 10'000};
    const Ring::Space sums = ring_.take_for_reading(work.result_bytes());
    queue_channels(work, sums.memory.device, own_stream_);
    check(driver_.wait_for_stream(own_stream_));
    require(are_near(work.read_channels(sums.memory.host),
                     detail::reduce({values, dtype, sizes}, by_channel).channel_rms));
  }

  const SketchWork work{{job.data, 40'000}, dtype, {1000, 400, 900}};
  const std::size_t count = static_cast<std::size_t>(work.blocks()) * sketch_size;
  const Ring::Space sums = ring_.take_for_reading(count * sizeof(double));
  queue_sketch(work, sums.memory.device, own_stream_);
  check(driver_.wait_for_stream(own_stream_));
  Result left = detail::reduce({values, dtype, {&work.job.count, 1}, {}, 0, work.indices},
                               Request(Names{"sketch"}));
  for (std::size_t i = 0; i < count; ++i)
    left.sketch[i % sketch_size] -= cpu::load<double>(sums.memory.host, i);
  require(
      std::ranges::all_of(left.sketch, [&](double x) { return is_near(x, 0, left.summary.l2); }));
}

void Gpu::sketch(const SketchWork& work, void* result, Stream stream) {
  const ContextGuard guard(*this);
  queue_sketch(work, result, stream);
}

void Gpu::queue_sketch(const SketchWork& work, void* result, Stream stream) {
  Launch launch{{.job_count = 1,
                 .rows = static_cast<std::byte*>(result),
                 .row_bytes = sizeof(double) * sketch_size * work.blocks(),
                 .indices = work.indices},
                {work.job},
                {0, work.blocks()}};
  run({{}, work.dtype, {}, stream}, add_to_sketch, work.blocks(), launch);
}

void Gpu::sum_by_channel(const ChannelWork& work, void* result, Stream stream) {
  const ContextGuard guard(*this);
  queue_channels(work, result, stream);
}

void Gpu::queue_channels(const ChannelWork& work, void* result, Stream stream) {
  const auto blocks = static_cast<int>(groups_of(work) * work.shares());
  Launch launch{{.job_count = 1,
                 .rows = static_cast<std::byte*>(result),
                 .row_bytes = work.result_bytes(),
                 .channels = work.channels,
                 .pixels = work.run,
                 .shares = work.shares()},
                {work.job},
                {0, blocks}};
  run({{}, work.dtype, {}, stream}, sum_channels, blocks, launch);
}

std::vector<Staged> Gpu::reduce(const Work& work) {
  const ContextGuard guard(*this);
  return queue(work);
}

std::vector<Staged> Gpu::queue(const Work& work) {
  const auto capture = capture_of(work.stream);
  Scratch*& scratch = scratches_[{work.stream, capture ? *capture + 1 : 0}];
  if (scratch == nullptr) {
    scratch =
        reinterpret_cast<Scratch*>(allocate_zeroed(sizeof(Scratch), offsetof(Scratch, partials)));
  }
  const bool has_outliers = work.pass.outliers;
  Launch launch{{.row_bytes = outliers_offset(work.pass) + (has_outliers ? sizeof(OutlierRow) : 0),
                 .scratch = scratch,
                 .conditions = work.needs != nullptr ? work.needs->tensors : 0,
                 .channels = work.channels,
                 .pixels = work.pixels,
                 .resolution = resolution_of(work.dtype),
                 .absolute = work.pass.absolute,
                 .histogram = work.pass.histogram,
                 .outliers_offset = has_outliers ? outliers_offset(work.pass) : 0}};
  const auto room =
      static_cast<int>(std::min<std::size_t>(max_jobs, sizeof(Scratch::rows) / launch.row_bytes));

  std::vector<Staged> rows;
  rows.reserve(work.jobs.size());
  while (rows.size() < work.jobs.size()) {
    int& count = launch.job_count = 0;
    for (const Job& job : work.jobs.subspan(rows.size())) {
      const int end = launch.first_blocks[count] + blocks_for(job, work, multiprocessors_);
      if (count == room || end > max_blocks) break;
      launch.jobs[count] = job;
      launch.first_blocks[++count] = end;
    }
    const bool sets_flags = work.sets != nullptr && work.sets->tensors + count <= max_conditions;
    launch.first_flag = sets_flags ? work.sets->tensors : -1;
    const Staged first = queue_launch(work, launch, capture);
    if (sets_flags) work.sets->tensors += count;
    for (int i = 0; i < count; ++i) {
      rows.push_back({first.transfer, first.offset + i * launch.row_bytes});
    }
  }
  return rows;
}

Staged Gpu::queue_launch(const Work& work, Launch& launch, std::optional<std::uint64_t> capture) {
  const int jobs = launch.job_count;
  const int blocks = launch.first_blocks[jobs];
  const auto summarize_into = [&](std::byte* rows, std::uint32_t sequence) {
    launch.rows = rows;
    launch.sequence = sequence;
    run(work, jobs == 1 ? summarize_one : summarize_many, blocks, launch);
  };
  if (capture) {
    CapturedRows& rows = captures_[*capture];
    if (!needs_one_kernel(work.pass) || rows.used + jobs * launch.row_bytes > captured_bytes) {
      fail(Error::Kind::internal, "a CUDA graph has no room for so many results");
    }
    if (rows.memory == nullptr) rows.memory = allocate_zeroed(captured_bytes, captured_bytes);
    summarize_into(rows.memory + rows.used, 1);
    return {failed_result().transfer,
            std::exchange(rows.used, rows.used + jobs * launch.row_bytes)};
  }
  if (needs_one_kernel(work.pass)) {
    return into_ring(jobs, launch.row_bytes, [&](const Ring::Space& space) {
      summarize_into(space.memory.device, space.sequence);
    });
  }

  summarize_into(reinterpret_cast<std::byte*>(launch.scratch) + offsetof(Scratch, rows), 1);
  if (launch.histogram) run(work, count_bins, blocks, launch);
  if (work.pass.outliers) run(work, find_outliers, blocks, launch);
  launch.quantile = 0;
  for (const double percent : work.pass.percents) {
    launch.percent = percent;
    launch.shift = 8 * size_of(work.dtype);
    run(work, choose_digits, jobs, launch);
    while (launch.shift > 0) {
      launch.shift -= digit_bits;
      run(work, count_digits, blocks, launch);
      run(work, choose_digits, jobs, launch);
    }
    ++launch.quantile;
  }
  return queue_copy(launch.rows, jobs * launch.row_bytes, work.stream);
}

void Gpu::run(const Work& work, Kernel kernel, int blocks, Launch& launch) {
  LaunchOf<1> single{launch, {launch.jobs[0]}, {0, blocks}};
  void* arguments = kernel == summarize_one ? static_cast<void*>(&single) : &launch;
  check(driver_.launch(modules_.at(work.dtype).kernels[kernel], static_cast<unsigned>(blocks), 1U,
                       1U, unsigned{block_threads}, 1U, 1U, 0U, work.stream, &arguments, nullptr));
}

template <typename Queue>
Staged Gpu::into_ring(std::size_t rows, std::size_t row_bytes, const Queue& queue) {
  Ring::Space space = ring_.take(rows, row_bytes);
  // If this throws, some work may already be queued. Its result never arrives, so the chunk is not
  // reused.
  queue(space);
  return {std::make_shared<RingTransfer>(*this, std::move(space))};
}

Staged Gpu::queue_copy(const void* data, std::size_t bytes, Stream stream) {
  Staged staged = into_ring(1, copy_header_bytes + bytes, [&](const Ring::Space& space) {
    check(driver_.copy_to_host(space.memory.host + copy_header_bytes, data, bytes, stream));
    check(driver_.write_value(stream, space.memory.device, space.sequence, 0U));
  });
  staged.offset = copy_header_bytes;
  return staged;
}

Staged Gpu::copy_to_host(const void* data, std::size_t bytes, Stream stream) {
  const ContextGuard guard(*this);
  return queue_copy(data, bytes, stream);
}

Staged Gpu::after_replay(std::uint64_t capture, Stream stream, bool clears) {
  const ContextGuard guard(*this);
  const CapturedRows& rows = captures_.at(capture);
  Staged staged = queue_copy(rows.memory, rows.used, stream);
  if (clears) check(driver_.fill(rows.memory, 0, rows.used, stream));
  return staged;
}

}  // namespace tensortap::detail::cuda
