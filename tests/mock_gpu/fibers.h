#pragma once

// The threads of one CUDA block, as fibers that take turns on the calling thread.

#include <functional>

namespace tensortap::mock {

/// Calls body(thread) for each of `threads`. Each runs until it ends or waits at a barrier. Running
/// them both forwards and `backwards` reveals a missing barrier.
void run_fibers(int threads, bool backwards, const std::function<void(int)>& body);

/// Returns once all other fibers have called it too, or have ended.
void wait_for_fibers();

}  // namespace tensortap::mock
