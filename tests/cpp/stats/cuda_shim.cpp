#include "cuda_shim.h"

#include <atomic>
#include <barrier>
#include <cstring>
#include <functional>
#include <thread>
#include <vector>

#include "tensortap/stats/cuda/launches.h"

namespace tensortap::test {
namespace {

using namespace detail;

struct CpuThread {
  int thread() const { return thread_index; }
  int index() const { return block_index; }
  void sync() const { barrier->arrive_and_wait(); }

  template <typename T>
  static void add(T& count, unsigned more) {
    std::atomic_ref(count).fetch_add(more, std::memory_order_relaxed);
  }

  static float widen_float16(std::uint16_t bits) {
    float value = 0;
    widen_to_float(&bits, DType::float16, 1, &value);
    return value;
  }

  int thread_index;
  int block_index;
  std::barrier<>* barrier;
};

/// Runs the blocks last first, each with shared memory full of rubbish.
void run_grid(int threads, int blocks, std::size_t shared_bytes,
              const std::function<void(const CpuThread&, void*)>& body) {
  std::vector<std::vector<char>> shared(blocks, std::vector<char>(shared_bytes, '\x7b'));
  std::barrier<> barrier(threads);
  std::vector<std::jthread> pool;
  pool.reserve(threads);
  for (int thread = 0; thread < threads; ++thread) {
    pool.emplace_back([&, thread] {
      for (int block = blocks - 1; block >= 0; --block)
        body({thread, block, &barrier}, shared[block].data());
    });
  }
}

template <int block_threads, int blocks_for_a_job>
struct CpuMachine {
  struct Block : CpuThread {
    static constexpr int threads = block_threads;
  };
  static constexpr int most_blocks = blocks_for_a_job;

  static const char* select(int /*device*/) { return nullptr; }

  template <typename Kernel>
  static const char* launch(int blocks, const cuda::Launch& launch, void* /*stream*/) {
    using Shared = typename Kernel::Shared;
    run_grid(Block::threads, blocks, sizeof(Shared), [&](const CpuThread& thread, void* shared) {
      Kernel::run(Block{thread}, *static_cast<Shared*>(shared), launch);
    });
    return nullptr;
  }
};

}  // namespace

const cuda::Kernels& small_cpu_gpu() {
  static const cuda::KernelsOn<CpuMachine<4, 6>> kernels;
  return kernels;
}

const cuda::Kernels& full_cpu_gpu() {
  static const cuda::KernelsOn<CpuMachine<256, 2048>> kernels;
  return kernels;
}

}  // namespace tensortap::test
