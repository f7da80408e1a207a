#pragma once

// The streams, captures and errors that the mock driver and the fake accelerator share.
//
// Work runs as soon as it is queued, and device memory is host memory. Only the delivery of results
// to the host is delayed. That is enough for a test to see a device that lags, hangs or fails.

#include <atomic>
#include <cstdint>
#include <functional>

#include "control.h"

namespace tensortap::mock {

/// Null is the default stream.
using Stream = void*;

/// The values of CUresult that the mock returns.
enum Status : std::uint16_t {
  success = 0,
  invalid_value = 1,
  invalid_image = 200,
  invalid_context = 201,
  no_kernel_image = 209,
  not_found = 500,
  not_ready = 600,
  device_assert = 710,
  capture_unsupported = 900,
  capture_invalidated = 901,
};

/// Returns the text of a Status, or null for any other number.
const char* describe(int status);

struct Switches {
  std::atomic<int> launch_error = 0;
  std::atomic<bool> miscounting = false;
  std::atomic<bool> compiler_broken = false;
  std::atomic<bool> full_blocks = false;
};
Switches& switches();

void count(std::int64_t Counters::* counter, std::int64_t more = 1);
void count_allocation(std::int64_t bytes);
void count_driver_call();

/// Returns `device_assert` once the GPU has failed.
Status sticky_error();

/// Returns a stream on which no training work is queued, so that it neither lags nor hangs.
Stream new_idle_stream();

/// Runs `work` now, or at each replay if the stream is being captured. It is given the stream on
/// which it runs.
Status queue(Stream stream, std::function<void(Stream)> work);
/// Calls `write` when the host should see the stream's work so far, perhaps on another thread.
void deliver(Stream stream, std::function<void()> write);
Status query(Stream stream);
Status wait_for(Stream stream);

/// Returns the id of the stream's capture, or 0.
std::uint64_t capture_of(Stream stream);
void exchange_capture_mode(int& mode);
/// Begins what CUDA's manual calls a potentially unsafe call, such as an allocation. Whether a
/// capture forbids it depends on that capture's mode and on this thread's.
Status begin_unsafe_call();

}  // namespace tensortap::mock
