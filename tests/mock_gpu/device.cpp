#include "device.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace tensortap::mock {
namespace {

using Clock = std::chrono::steady_clock;
using Graph = std::vector<std::function<void(Stream)>>;

struct StreamState {
  bool is_idle = false;
};

struct Delivery {
  Stream stream;
  Clock::time_point due;
  std::function<void()> write;
};

struct Capture {
  std::uint64_t number;
  int mode;
  std::thread::id thread;
  bool is_invalid = false;
  Graph graph;
};

struct State {
  void deliver_first() {
    held.front().write();
    held.pop_front();
    changed.notify_all();
  }

  [[noreturn]] void deliver_for_ever() {
    std::unique_lock lock(mutex);
    while (true) {
      if (hung || held.empty()) {
        changed.wait(lock);
      } else if (const auto due = held.front().due; Clock::now() < due) {
        changed.wait_until(lock, due);
      } else {
        deliver_first();
      }
    }
  }

  bool is_busy(Stream stream) const {
    return std::ranges::find(held, stream, &Delivery::stream) != held.end();
  }

  Status refuse(Capture& capture) {
    capture.is_invalid = true;
    ++counters.illegal_calls;
    return capture_unsupported;
  }

  std::mutex mutex;
  std::condition_variable changed;
  Counters counters;
  std::map<std::uint64_t, std::int64_t> calls_of_other_threads;
  Clock::duration lag{};
  bool hung = false;
  std::atomic<Status> error = success;
  std::deque<Delivery> held;
  std::once_flag thread_started;
  std::deque<StreamState> streams;
  std::uint64_t last_capture = 0;
  std::map<Stream, Capture> captures;
  std::map<std::uint64_t, std::shared_ptr<const Graph>> graphs;
};

/// It is never destroyed, because its thread runs until the process ends.
State& state() {
  static auto* const one = new State;
  return *one;
}

/// A std::thread::id would be used again by a later thread.
std::atomic<std::uint64_t> last_thread = 0;
thread_local const std::uint64_t thread_number = ++last_thread;
thread_local bool has_queued = false;
thread_local int capture_mode = global_mode;

Stream new_stream(bool is_idle) {
  const std::scoped_lock lock(state().mutex);
  return &state().streams.emplace_back(StreamState{is_idle});
}

/// No mode allows a query of the captured stream itself, or a wait for it. All our streams are
/// non-blocking, so the default stream is like any other stream that is not being captured.
Status begin_asking(Stream stream) {
  {
    const std::scoped_lock lock(state().mutex);
    const auto found = state().captures.find(stream);
    if (found != state().captures.end()) return state().refuse(found->second);
  }
  return begin_unsafe_call();
}

}  // namespace

const char* describe(int status) {
  static const std::map<int, const char*> texts{
      {success, "no error"},
      {invalid_value, "invalid argument"},
      {invalid_image, "device kernel image is invalid"},
      {invalid_context, "invalid device context"},
      {no_kernel_image, "no kernel image is available for execution on the device"},
      {not_found, "named symbol not found"},
      {not_ready, "device not ready"},
      {device_assert, "device-side assert triggered"},
      {capture_unsupported, "operation not permitted when stream is capturing"},
      {capture_invalidated, "operation failed due to a previous error during capture"}};
  const auto found = texts.find(status);
  return found != texts.end() ? found->second : nullptr;
}

Switches& switches() {
  static Switches one;
  return one;
}

void count(std::int64_t Counters::* counter, std::int64_t more) {
  const std::scoped_lock lock(state().mutex);
  state().counters.*counter += more;
}

void count_allocation(std::int64_t bytes) {
  const std::scoped_lock lock(state().mutex);
  state().counters.largest_allocation = std::max(state().counters.largest_allocation, bytes);
}

void count_driver_call() {
  if (has_queued) return;
  const std::scoped_lock lock(state().mutex);
  ++state().calls_of_other_threads[thread_number];
}

Status sticky_error() { return state().error; }

Stream new_idle_stream() { return new_stream(true); }

Status queue(Stream stream, std::function<void(Stream)> work) {
  State& gpu = state();
  std::unique_lock lock(gpu.mutex);
  if (!std::exchange(has_queued, true)) gpu.calls_of_other_threads.erase(thread_number);
  if (gpu.error != success) return gpu.error;
  if (const auto found = gpu.captures.find(stream); found != gpu.captures.end()) {
    if (found->second.is_invalid) return capture_invalidated;
    found->second.graph.push_back(std::move(work));
    return success;
  }
  lock.unlock();
  work(stream);
  return success;
}

void deliver(Stream stream, std::function<void()> write) {
  State& gpu = state();
  const std::scoped_lock lock(gpu.mutex);
  if (gpu.error != success) return;
  const bool is_idle = stream != nullptr && static_cast<const StreamState*>(stream)->is_idle;
  if (is_idle || (!gpu.hung && gpu.lag == Clock::duration{} && gpu.held.empty())) return write();
  gpu.held.push_back({stream, Clock::now() + gpu.lag, std::move(write)});
  std::call_once(gpu.thread_started, [&] { std::thread(&State::deliver_for_ever, &gpu).detach(); });
  gpu.changed.notify_all();
}

Status query(Stream stream) {
  if (const Status status = begin_asking(stream); status != success) return status;
  const std::scoped_lock lock(state().mutex);
  return state().is_busy(stream) ? not_ready : success;
}

Status wait_for(Stream stream) {
  if (const Status status = begin_asking(stream); status != success) return status;
  deliver(stream, [] {});  // Work that sends nothing to the host takes its time too.
  std::unique_lock lock(state().mutex);
  state().changed.wait(lock, [&] { return !state().is_busy(stream); });
  return state().error;
}

std::uint64_t capture_of(Stream stream) {
  const std::scoped_lock lock(state().mutex);
  const auto found = state().captures.find(stream);
  return found != state().captures.end() ? found->second.number : 0;
}

void exchange_capture_mode(int& mode) { std::swap(mode, capture_mode); }

// These are the rules that the manual gives under cuThreadExchangeStreamCaptureMode.
Status begin_unsafe_call() {
  const std::scoped_lock lock(state().mutex);
  for (auto& [stream, capture] : state().captures) {
    const bool forbids = capture.thread == std::this_thread::get_id()
                             ? capture.mode != relaxed_mode && capture_mode != relaxed_mode
                             : capture.mode == global_mode && capture_mode == global_mode;
    if (forbids) return state().refuse(capture);
  }
  return state().error;
}

Counters mock_gpu_counters() {
  const std::scoped_lock lock(state().mutex);
  Counters out = state().counters;
  for (const auto& [thread, calls] : state().calls_of_other_threads)
    out.other_thread_calls += calls;
  return out;
}

void mock_gpu_reset_counters() {
  const std::scoped_lock lock(state().mutex);
  state().counters = {};
  state().calls_of_other_threads.clear();
}

void mock_gpu_restore() {
  mock_gpu_set_launch_error(0);
  mock_gpu_set_miscounting(false);
  mock_gpu_set_compiler_broken(false);
  mock_gpu_set_full_blocks(false);
  mock_gpu_set_lag(0);
  mock_gpu_set_hung(false);
  state().error = success;
}

void mock_gpu_set_lag(double seconds) {
  const std::scoped_lock lock(state().mutex);
  state().lag = std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
  while (seconds == 0 && !state().hung && !state().held.empty()) state().deliver_first();
}

void mock_gpu_set_hung(bool hung) {
  const std::scoped_lock lock(state().mutex);
  state().hung = hung;
  while (!hung && !state().held.empty() && state().held.front().due <= Clock::now()) {
    state().deliver_first();
  }
  state().changed.notify_all();
}

void mock_gpu_fail() {
  const std::scoped_lock lock(state().mutex);
  while (!state().hung && !state().held.empty()) state().deliver_first();
  state().held.clear();
  state().error = device_assert;
  state().changed.notify_all();
}

void mock_gpu_set_launch_error(int status) { switches().launch_error = status; }
void mock_gpu_set_miscounting(bool miscounting) { switches().miscounting = miscounting; }
void mock_gpu_set_compiler_broken(bool broken) { switches().compiler_broken = broken; }
void mock_gpu_set_full_blocks(bool full) { switches().full_blocks = full; }

void* mock_gpu_new_stream() { return new_stream(false); }

int mock_gpu_begin_capture(void* stream, int mode) {
  State& gpu = state();
  const std::scoped_lock lock(gpu.mutex);
  if (stream == nullptr || gpu.captures.contains(stream)) return capture_unsupported;
  gpu.captures[stream] = {++gpu.last_capture, mode, std::this_thread::get_id()};
  return success;
}

int mock_gpu_end_capture(void* stream, std::uint64_t* graph) {
  std::unique_lock lock(state().mutex);
  auto node = state().captures.extract(stream);
  if (node.empty()) return invalid_value;
  if (node.mapped().is_invalid) {
    lock.unlock();
    return capture_invalidated;
  }
  *graph = node.mapped().number;
  state().graphs[*graph] = std::make_shared<Graph>(std::move(node.mapped().graph));
  return success;
}

int mock_gpu_replay(std::uint64_t graph, void* stream) {
  std::unique_lock lock(state().mutex);
  const auto found = state().graphs.find(graph);
  if (found == state().graphs.end()) return invalid_value;
  auto steps = found->second;
  lock.unlock();
  return queue(stream, [steps = std::move(steps)](Stream on) {
    for (const auto& step : *steps) step(on);
  });
}

void mock_gpu_destroy_graph(std::uint64_t graph) {
  std::unique_lock lock(state().mutex);
  const auto destroyed = state().graphs.extract(graph);
  lock.unlock();
}

}  // namespace tensortap::mock
