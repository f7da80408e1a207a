#include "accelerator.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace tensortap::mock {
namespace {

constexpr auto kind = c10::DeviceType::PrivateUse1;

thread_local c10::DeviceIndex current_index = 0;
/// A stream's id is its address, so the default stream has id 0.
thread_local std::array<c10::StreamId, device_count> current_streams{};

std::atomic<std::int64_t> memory_in_use = 0;
std::atomic<std::int64_t> memory_limit = -1;

/// One allocation. It begins full of NaN, so that a read of memory that no op has written shows.
struct Allocation {
  explicit Allocation(std::size_t bytes)
      : data(c10::GetCPUAllocator()->allocate(bytes)), size(bytes) {
    if (size > 0) std::memset(data.get(), 0xff, size);
    memory_in_use += static_cast<std::int64_t>(size);
  }
  ~Allocation() { memory_in_use -= static_cast<std::int64_t>(size); }
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;

  c10::DataPtr data;
  std::size_t size;
};
using SharedAllocation = std::shared_ptr<Allocation>;

/// The memory that each graph uses. During the capture, it also holds the memory's earlier
/// contents.
struct GraphMemory {
  std::mutex mutex;
  std::map<std::uint64_t, std::map<SharedAllocation, std::vector<std::byte>>> of_graph;
};

GraphMemory& graph_memory() {
  static auto* const memory = new GraphMemory;
  return *memory;
}

void note_use(const SharedAllocation& allocation) {
  const std::uint64_t capture = capture_of(current_stream());
  if (capture == 0) return;
  const auto* first = static_cast<const std::byte*>(allocation->data.get());
  const std::scoped_lock lock(graph_memory().mutex);
  graph_memory().of_graph[capture].try_emplace(allocation, first, first + allocation->size);
}

void release(void* owner) { delete static_cast<SharedAllocation*>(owner); }

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t size) override {
    const auto bytes = static_cast<std::int64_t>(size);
    TORCH_CHECK_WITH(OutOfMemoryError,
                     memory_limit < 0 || bytes == 0 || memory_in_use + bytes <= memory_limit,
                     "CUDA out of memory. Tried to allocate ", size, " bytes.");
    count_allocation(bytes);
    auto allocation = std::make_shared<Allocation>(size);
    note_use(allocation);
    void* data = allocation->data.get();
    return {data, new SharedAllocation(std::move(allocation)), release, {kind, current_index}};
  }
  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }
};

Stream handle_of(c10::StreamId id) {
  return reinterpret_cast<Stream>(id);  // NOLINT(performance-no-int-to-ptr)
}

void wait(Stream stream) {
  count(&Counters::host_waits);
  check(wait_for(stream));
}

struct Event {
  Stream stream;
  std::shared_ptr<std::atomic<bool>> has_happened = std::make_shared<std::atomic<bool>>(false);
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Device with_index(c10::Device device) {
    return {kind, device.has_index() ? device.index() : current_index};
  }

  c10::DeviceType type() const override { return kind; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return {kind, current_index}; }
  void setDevice(c10::Device device) const override { exchangeDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < device_count, "There is no device ", device, ".");
    return {kind, std::exchange(current_index, with_index(device).index())};
  }

  c10::Stream getStream(c10::Device device) const override {
    device = with_index(device);
    return c10::Stream(c10::Stream::UNSAFE, device, current_streams.at(device.index()));
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, with_index(device));
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    const auto id = reinterpret_cast<c10::StreamId>(mock_gpu_new_stream());
    return c10::Stream(c10::Stream::UNSAFE, with_index(device), id);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*is_urgent*/) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = getStream(stream.device());
    current_streams.at(before.device_index()) = stream.id();
    return before;
  }
  void* getStreamNativeHandle(const c10::Stream stream) const override {
    return handle_of(stream.id());
  }
  bool queryStream(const c10::Stream& stream) const override {
    const Status status = query(handle_of(stream.id()));
    if (status != not_ready) check(status);
    return status == success;
  }
  void synchronizeStream(const c10::Stream& stream) const override { wait(handle_of(stream.id())); }
  // Results arrive in the order in which they were queued, whatever their stream.
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override { synchronize(); }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag /*flag*/) const override {
    destroyEvent(*event, index);
    auto* made = new Event{handle_of(stream.id())};
    *event = made;
    check(queue(made->stream,
                [flag = made->has_happened](Stream on) { deliver(on, [flag] { *flag = true; }); }));
  }
  // All earlier work has run, so no stream needs to wait for another.
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* event) const override {
    if (event == nullptr) return true;
    check(begin_unsafe_call());
    return *static_cast<Event*>(event)->has_happened;
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) wait(static_cast<Event*>(event)->stream);
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

[[gnu::constructor]] void register_device() {
  c10::register_privateuse1_backend("fakegpu");
  c10::SetAllocator(kind, &accelerator_allocator());
  c10::impl::registerDeviceGuard(kind, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

}  // namespace

c10::Allocator& accelerator_allocator() {
  static auto* const allocator = new Allocator;
  return *allocator;
}

void resize_storage(const c10::Storage& storage, std::size_t bytes) {
  c10::DataPtr resized = accelerator_allocator().allocate(bytes);
  resized.unsafe_set_device(storage.device());
  const std::size_t kept = std::min(bytes, storage.nbytes());
  if (kept > 0) std::memcpy(resized.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(resized));
  storage.set_nbytes(bytes);
}

Stream current_stream() { return handle_of(current_streams.at(current_index)); }

void check(int status) {
  if (status == success) return;
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, status,
                              c10::str("CUDA error: ", describe(status)));
}

void synchronize() { wait(current_stream()); }

void note_use_in_capture(const c10::Storage& storage) {
  if (const auto* owner = storage.data_ptr().cast_context<SharedAllocation>(release)) {
    note_use(*owner);
  }
}

void fake_gpu_set_memory_limit(std::int64_t bytes) { memory_limit = bytes; }
std::int64_t fake_gpu_memory_in_use() { return memory_in_use; }

int fake_gpu_begin_capture(int mode) { return mock_gpu_begin_capture(current_stream(), mode); }

int fake_gpu_end_capture(std::uint64_t* graph) {
  const std::uint64_t capture = capture_of(current_stream());
  const int status = mock_gpu_end_capture(current_stream(), graph);
  const std::scoped_lock lock(graph_memory().mutex);
  for (auto& [allocation, before] : graph_memory().of_graph[capture]) {
    std::ranges::copy(std::exchange(before, {}), static_cast<std::byte*>(allocation->data.get()));
  }
  if (status != success) graph_memory().of_graph.erase(capture);
  return status;
}

int fake_gpu_replay(std::uint64_t graph) { return mock_gpu_replay(graph, current_stream()); }

void fake_gpu_destroy_graph(std::uint64_t graph) {
  mock_gpu_destroy_graph(graph);
  const std::scoped_lock lock(graph_memory().mutex);
  graph_memory().of_graph.erase(graph);
}

const char* fake_gpu_describe(int status) { return describe(status); }

}  // namespace tensortap::mock
