#pragma once

// A PrivateUse1 device on the mock GPU: its memory, its streams and its graphs. accelerator_ops.cpp
// runs ATen's ops on it.

#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>

#include <cstddef>
#include <cstdint>

#include "device.h"

namespace tensortap::mock {

/// Tensortap never forgets that a GPU has failed, so each test of a failure takes the next device.
constexpr int device_count = 16;

c10::Allocator& accelerator_allocator();
/// Keeps as much of the contents as fits.
void resize_storage(const c10::Storage& storage, std::size_t bytes);

Stream current_stream();
/// Throws what torch throws for this CUDA error, unless it is `success`.
void check(int status);
/// Makes the host wait for the current stream.
void synchronize();

/// An op has to run during a capture, so that the shapes of its results are known. Before it runs,
/// it calls this for each storage that it uses. The graph then keeps that memory alive, and the end
/// of the capture restores its contents, as if nothing had run.
void note_use_in_capture(const c10::Storage& storage);

extern "C" {

/// Allocations fail once the tensors together would take more. A negative number means no limit.
void fake_gpu_set_memory_limit(std::int64_t bytes);
std::int64_t fake_gpu_memory_in_use();

/// These are like the mock_gpu_ functions of control.h, but use the current stream.
int fake_gpu_begin_capture(int mode);
int fake_gpu_end_capture(std::uint64_t* graph);
int fake_gpu_replay(std::uint64_t graph);
void fake_gpu_destroy_graph(std::uint64_t graph);
const char* fake_gpu_describe(int status);
}

}  // namespace tensortap::mock
