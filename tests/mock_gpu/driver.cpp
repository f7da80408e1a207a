// The functions of libcuda.so.1 that tensortap calls. A module is the name of a dtype, which is
// what nvrtc.cpp gives as a cubin.

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <span>
#include <vector>

#include "cpu_kernels.h"
#include "device.h"

namespace tensortap::mock {
namespace {

using detail::cuda::Launch;
using detail::cuda::Row;

/// Like the real driver, a thread has no context until it pushes one.
thread_local std::vector<void*> contexts;

Status enter() {
  count_driver_call();
  return contexts.empty() ? invalid_context : sticky_error();
}

Status enter_unsafe() {
  const Status status = enter();
  return status != success ? status : begin_unsafe_call();
}

/// New memory is filled with garbage. Tensortap never frees it.
class Memory {
 public:
  Status allocate(void** address, std::size_t bytes) {
    if (const Status status = enter_unsafe(); status != success) return status;
    count(&Counters::driver_allocations);
    std::vector block(bytes, std::byte{0x7b});
    *address = block.data();
    const std::scoped_lock lock(mutex_);
    blocks_.emplace(*address, std::move(block));
    return success;
  }

  bool holds(const void* address, std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    auto after = blocks_.upper_bound(address);
    if (after == blocks_.begin()) return false;
    const std::vector<std::byte>& block = (--after)->second;
    return std::less_equal<>()(static_cast<const std::byte*>(address) + bytes,
                               block.data() + block.size());
  }

 private:
  std::mutex mutex_;
  std::map<const void*, std::vector<std::byte>> blocks_;
};

Memory& device_memory() {
  static auto* const memory = new Memory;
  return *memory;
}

Memory& pinned_memory() {
  static auto* const memory = new Memory;
  return *memory;
}

void publish(void* place, std::uint32_t value) {
  __atomic_store_n(static_cast<std::uint32_t*>(place), value, __ATOMIC_RELEASE);
}

Launch launch_from(const Kernel& kernel, const void* argument) {
  if (!kernel.takes_one_job) return *static_cast<const Launch*>(argument);
  const auto& one = *static_cast<const detail::cuda::LaunchOf<1>*>(argument);
  return {one, {one.jobs[0]}, {one.first_blocks[0], one.first_blocks[1]}};
}

void run(const Kernel& kernel, int blocks, Launch launch, Stream stream) {
  // Rows that are meant for pinned memory wait here until the host should see them.
  const std::size_t row_bytes = launch.row_bytes;
  std::byte* const destination = launch.rows;
  std::vector<std::byte> rows;
  if (pinned_memory().holds(destination, launch.job_count * row_bytes)) {
    rows.assign(destination, destination + launch.job_count * row_bytes);
    launch.rows = rows.data();
  }
  kernel.run(blocks, launch);

  const bool summarizes = kernel.name.starts_with("summarize");
  for (int job = 0; job < launch.job_count && kernel.name != "choose_digits"; ++job) {
    Row& row = launch.result_at<Row>(job, 0);
    if (summarizes && row.skipped != 0) continue;
    if (summarizes && switches().miscounting) ++row.moments.finite;
    count(&Counters::kernel_bytes,
          launch.jobs[job].count * static_cast<std::int64_t>(kernel.element_bytes));
  }
  if (rows.empty()) return;
  deliver(stream, [rows = std::move(rows), destination, row_bytes] {
    constexpr std::size_t head = sizeof(Row::sequence);
    for (std::size_t at = 0; at < rows.size(); at += row_bytes) {
      std::memcpy(destination + at + head, &rows[at + head], row_bytes - head);
      publish(destination + at, reinterpret_cast<const Row*>(&rows[at])->sequence);
    }
  });
}

}  // namespace

extern "C" {

int cuGetErrorString(int status, const char** text) {
  count_driver_call();
  *text = describe(status);
  return *text != nullptr ? success : invalid_value;
}

int cuDeviceGet(int* device, int index) {
  count_driver_call();
  *device = index;
  return success;
}

// It is a GPU of compute capability 9.0 with two multiprocessors, so that launches have few blocks.
int cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  count_driver_call();
  const std::map<int, int> known{{16, 2}, {75, 9}, {76, 0}};
  if (!known.contains(attribute)) return invalid_value;
  *value = known.at(attribute);
  return success;
}

int cuDevicePrimaryCtxRetain(void** context, int /*device*/) {
  count_driver_call();
  *context = &device_memory();
  return success;
}

int cuCtxGetCurrent(void** context) {
  count_driver_call();
  *context = contexts.empty() ? nullptr : contexts.back();
  return success;
}

int cuCtxPushCurrent_v2(void* context) {
  count_driver_call();
  contexts.push_back(context);
  return success;
}

int cuCtxPopCurrent_v2(void** context) {
  cuCtxGetCurrent(context);
  if (contexts.empty()) return invalid_context;
  contexts.pop_back();
  return success;
}

int cuModuleLoadData(const void** module, const void* image) {
  if (const Status status = enter_unsafe(); status != success) return status;
  const auto kernels = kernels_for(static_cast<const char*>(image));
  *module = kernels.data();
  return kernels.empty() ? invalid_image : success;
}

int cuModuleGetFunction(const void** function, const void* module, const char* name) {
  if (const Status status = enter_unsafe(); status != success) return status;
  const std::span kernels(static_cast<const Kernel*>(module), kernels_for("float32").size());
  const auto found = std::ranges::find(kernels, std::string_view(name), &Kernel::name);
  if (found == kernels.end()) return not_found;
  *function = &*found;
  return success;
}

int cuLaunchKernel(const void* function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                   unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                   Stream stream, void** arguments, void** extra) {
  if (const Status status = enter(); status != success) return status;
  count(&Counters::launches);
  if (const int status = switches().launch_error; status != 0) return status;
  if (blocks == 0 || threads != detail::cuda::block_threads || shared_bytes != 0 ||
      blocks_y * blocks_z * threads_y * threads_z != 1 || extra != nullptr) {
    return invalid_value;
  }
  const auto* kernel = static_cast<const Kernel*>(function);
  return queue(stream, [kernel, blocks, launch = launch_from(*kernel, arguments[0])](Stream on) {
    run(*kernel, static_cast<int>(blocks), launch, on);
  });
}

int cuLaunchHostFunc(Stream stream, void (*function)(void*), void* data) {
  count_driver_call();
  return queue(stream, [=](Stream /*on*/) { function(data); });
}

int cuMemAlloc_v2(void** address, std::size_t bytes) {
  return device_memory().allocate(address, bytes);
}

int cuMemHostAlloc(void** address, std::size_t bytes, unsigned /*flags*/) {
  return pinned_memory().allocate(address, bytes);
}

int cuMemHostGetDevicePointer_v2(void** device, void* host, unsigned /*flags*/) {
  if (const Status status = enter(); status != success) return status;
  *device = host;
  return pinned_memory().holds(host, 1) ? success : invalid_value;
}

int cuMemsetD8Async(void* address, unsigned char value, std::size_t bytes, Stream stream) {
  if (const Status status = enter(); status != success) return status;
  if (!device_memory().holds(address, bytes)) return invalid_value;
  return queue(stream, [=](Stream /*on*/) { std::memset(address, value, bytes); });
}

// A copy to memory that is not pinned would make the host wait, so the mock refuses it.
int cuMemcpyDtoHAsync_v2(void* host, const void* device, std::size_t bytes, Stream stream) {
  if (const Status status = enter(); status != success) return status;
  if (!pinned_memory().holds(host, bytes)) return invalid_value;
  return queue(stream, [=](Stream on) {
    const auto* first = static_cast<const std::byte*>(device);
    deliver(on, [host, copy = std::vector(first, first + bytes)] {
      std::ranges::copy(copy, static_cast<std::byte*>(host));
    });
  });
}

int cuStreamWriteValue32_v2(Stream stream, void* address, std::uint32_t value, unsigned /*flags*/) {
  if (const Status status = enter(); status != success) return status;
  if (!pinned_memory().holds(address, sizeof value)) return invalid_value;
  return queue(stream, [=](Stream on) { deliver(on, [=] { publish(address, value); }); });
}

// The mock does not know the rules for a stream that synchronizes with the default stream.
int cuStreamCreate(Stream* stream, unsigned flags) {
  if (const Status status = enter(); status != success) return status;
  constexpr unsigned non_blocking = 1;
  if (flags != non_blocking) return invalid_value;
  *stream = new_idle_stream();
  return success;
}

int cuStreamQuery(Stream stream) {
  const Status status = enter();
  return status != success ? status : query(stream);
}

int cuStreamSynchronize(Stream stream) {
  if (const Status status = enter(); status != success) return status;
  count(&Counters::driver_waits);
  return wait_for(stream);
}

// Only the default stream needs the thread's context. Any other belongs to one.
int cuStreamGetCaptureInfo_v2(Stream stream, int* status, std::uint64_t* number, void** /*graph*/,
                              const void*** /*nodes*/, std::size_t* /*node_count*/) {
  count_driver_call();
  if (stream == nullptr && contexts.empty()) return invalid_context;
  const std::uint64_t capture = capture_of(stream);
  *status = capture != 0 ? 1 : 0;
  if (number != nullptr) *number = capture;
  return sticky_error();
}

int cuStreamIsCapturing(Stream stream, int* status) {
  return cuStreamGetCaptureInfo_v2(stream, status, nullptr, nullptr, nullptr, nullptr);
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  count_driver_call();
  exchange_capture_mode(*mode);
  return success;
}
}

}  // namespace tensortap::mock
