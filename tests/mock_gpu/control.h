#pragma once

// The functions with which a test controls the mock GPU and reads its counters. Python calls them
// through ctypes.

#include <cstdint>

namespace tensortap::mock {

/// fake_gpu.py has the same fields in the same order.
struct Counters {
  // These four count what the fake accelerator does for ATen.
  std::int64_t ops = 0;
  std::int64_t bytes_read = 0;
  std::int64_t host_waits = 0;
  std::int64_t largest_allocation = 0;
  // The others count what the driver does. A replay of a graph reads bytes, but is no launch.
  std::int64_t launches = 0;
  std::int64_t kernel_bytes = 0;
  std::int64_t driver_waits = 0;
  std::int64_t driver_allocations = 0;
  /// Calls that CUDA forbids during a capture, whether they went to the driver or to ATen.
  std::int64_t illegal_calls = 0;
  /// Calls of the driver by threads that have never queued work.
  std::int64_t other_thread_calls = 0;
};

enum CaptureMode : std::uint8_t { global_mode, thread_local_mode, relaxed_mode };

extern "C" {

Counters mock_gpu_counters();
void mock_gpu_reset_counters();
/// Undoes everything that the functions below have set, including the error.
void mock_gpu_restore();

/// Results reach the host this long after their work was queued.
void mock_gpu_set_lag(double seconds);
/// While the GPU is hung, no results reach the host, and a wait for them blocks.
void mock_gpu_set_hung(bool hung);
/// Simulates a device-side assert. Earlier results still arrive unless the GPU is hung, and later
/// ones never do.
void mock_gpu_fail();

/// Makes launches return this CUresult, unless it is 0. The error is not sticky.
void mock_gpu_set_launch_error(int status);
/// Makes the statistics kernel count one finite element too many.
void mock_gpu_set_miscounting(bool miscounting);
void mock_gpu_set_compiler_broken(bool broken);
/// Gives each block 256 threads as on a GPU, which is slow. By default it has two warps of two
/// threads.
void mock_gpu_set_full_blocks(bool full);

/// A stream like those of torch's pool, which does not synchronize with the default stream.
void* mock_gpu_new_stream();
/// These three return a CUresult. After an illegal call, the capture ends with an error.
int mock_gpu_begin_capture(void* stream, int mode);
int mock_gpu_end_capture(void* stream, std::uint64_t* graph);
int mock_gpu_replay(std::uint64_t graph, void* stream);
void mock_gpu_destroy_graph(std::uint64_t graph);
}

}  // namespace tensortap::mock
