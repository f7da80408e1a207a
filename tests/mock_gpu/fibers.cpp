#include "fibers.h"

#include <ucontext.h>

#include <cstddef>
#include <vector>

namespace tensortap::mock {
namespace {

struct Fiber {
  ucontext_t context{};
  std::vector<std::byte> stack = std::vector<std::byte>(std::size_t{64} << 10U);
  bool has_ended = false;
};

struct Scheduler {
  ucontext_t context{};
  std::vector<Fiber> fibers;  // A context points into itself, so they move only between blocks.
  int running = 0;
  const std::function<void(int)>* body = nullptr;
};

thread_local Scheduler scheduler;

void run_body() {
  const int thread = scheduler.running;
  (*scheduler.body)(thread);
  scheduler.fibers[thread].has_ended = true;
}

void prepare(Fiber& fiber) {
  fiber.has_ended = false;
  getcontext(&fiber.context);
  fiber.context.uc_stack = {.ss_sp = fiber.stack.data(), .ss_size = fiber.stack.size()};
  fiber.context.uc_link = &scheduler.context;
  makecontext(&fiber.context, run_body, 0);
}

/// Whether the fiber has stopped at a barrier.
bool resume(int thread) {
  Fiber& fiber = scheduler.fibers[thread];
  scheduler.running = thread;
  if (!fiber.has_ended) swapcontext(&scheduler.context, &fiber.context);
  return !fiber.has_ended;
}

}  // namespace

void run_fibers(int threads, bool backwards, const std::function<void(int)>& body) {
  while (std::ssize(scheduler.fibers) < threads) scheduler.fibers.emplace_back();
  scheduler.body = &body;
  for (int thread = 0; thread < threads; ++thread) prepare(scheduler.fibers[thread]);
  for (bool any_waits = true; any_waits;) {
    any_waits = false;
    for (int i = 0; i < threads; ++i) any_waits |= resume(backwards ? threads - 1 - i : i);
  }
}

void wait_for_fibers() {
  swapcontext(&scheduler.fibers[scheduler.running].context, &scheduler.context);
}

}  // namespace tensortap::mock
