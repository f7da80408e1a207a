#include "cpu_kernels.h"

#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <vector>

#include "device.h"
#include "fibers.h"
#include "tensortap/stats/cuda/count_kernels.h"
#include "tensortap/stats/cuda/moment_kernels.h"
#include "tensortap/stats/cuda/outlier_kernels.h"
#include "tensortap/stats/cuda/sketch_kernel.h"

namespace tensortap::mock {
namespace {

using detail::DType;
using namespace detail::cuda;

/// Where a thread puts its value for a shuffle.
using Register = std::array<std::byte, 128>;

/// Blocks run one after another, and their fibers take turns, so nothing here needs to be atomic.
template <int thread_count, int lanes>
struct CpuBlock {
  static constexpr int threads = thread_count;
  static constexpr int warp_size = lanes;

  int thread() const { return thread_index; }
  int index() const { return block_index; }
  void sync() const { wait_for_fibers(); }

  template <typename T>
  T shuffle_down(T value, int distance) const {
    static_assert(sizeof(T) <= sizeof(Register));
    std::memcpy(registers[thread_index].data(), &value, sizeof(T));
    sync();
    if (thread_index % warp_size + distance < warp_size) {
      std::memcpy(&value, registers[thread_index + distance].data(), sizeof(T));
    }
    sync();
    return value;
  }

  template <typename T>
  static void add(T& count, unsigned more) {
    count += more;
  }

  static bool arrive(unsigned& count, unsigned expected) {
    count = count >= expected - 1 ? 0 : count + 1;
    return count == 0;
  }

  static void store_for_host(std::uint32_t& place, std::uint32_t value) { place = value; }

  static float widen_float16(std::uint16_t half) {
    const std::uint32_t bits = half;
    const std::uint32_t moved = (bits & 0x8000U) << 16U | (bits & 0x7fffU) << 13U;
    const bool is_finite = (bits & 0x7c00U) != 0x7c00U;
    return is_finite ? std::bit_cast<float>(moved) * 0x1p112F
                     : std::bit_cast<float>(moved | 0x7f800000U);
  }

  int thread_index;
  int block_index;
  Register* registers;
};

/// Runs the blocks in reverse order, each with its shared memory full of garbage.
template <typename Body, typename Block, typename Arguments>
void run_blocks(int blocks, const Arguments& launch) {
  std::vector<Register> registers(Block::threads);
  for (int block = blocks - 1; block >= 0; --block) {
    typename Body::Shared shared;
    std::memset(&shared, 0x7b, sizeof shared);
    run_fibers(Block::threads, block % 2 == 1, [&](int thread) {
      Body::run(Block{thread, block, registers.data()}, shared, launch);
    });
  }
}

template <typename F, template <typename, typename> typename Body, typename Arguments>
void run(int blocks, const Arguments& launch) {
  using Full = CpuBlock<block_threads, 32>;
  using Small = CpuBlock<4, 2>;
  if (switches().full_blocks) return run_blocks<Body<F, Full>, Full>(blocks, launch);
  run_blocks<Body<F, Small>, Small>(blocks, launch);
}

template <typename F, typename Block>
using SummarizeOne = Summarize<F, Block, 1>;
template <typename F, typename Block>
using SummarizeMany = Summarize<F, Block, max_jobs>;

template <typename F>
void summarize_one(int blocks, const Launch& launch) {
  const LaunchOf<1> one{launch, {launch.jobs[0]}, {launch.first_blocks[0], launch.first_blocks[1]}};
  run<F, SummarizeOne>(blocks, one);
}

template <DType dtype, typename F = Format<dtype>, std::size_t size = sizeof(typename F::Bits)>
constexpr std::array kernels{Kernel{"summarize_one", size, true, summarize_one<F>},
                             Kernel{"summarize_many", size, false, run<F, SummarizeMany, Launch>},
                             Kernel{"count_bins", size, false, run<F, CountBins, Launch>},
                             Kernel{"count_digits", size, false, run<F, CountDigits, Launch>},
                             Kernel{"choose_digits", size, false, run<F, ChooseDigits, Launch>},
                             Kernel{"find_outliers", size, false, run<F, FindOutliers, Launch>},
                             Kernel{"sum_channels", size, false, run<F, SumChannels, Launch>},
                             Kernel{"add_to_sketch", size, false, run<F, AddToSketch, Launch>}};

}  // namespace

std::span<const Kernel> kernels_for(std::string_view dtype) {
  static const std::map<std::string_view, std::span<const Kernel>> all{
      {"float32", kernels<DType::float32>},
      {"float64", kernels<DType::float64>},
      {"float16", kernels<DType::float16>},
      {"bfloat16", kernels<DType::bfloat16>},
      {"float8_e4m3fn", kernels<DType::float8_e4m3fn>},
      {"float8_e4m3fnuz", kernels<DType::float8_e4m3fnuz>},
      {"float8_e5m2", kernels<DType::float8_e5m2>},
      {"float8_e5m2fnuz", kernels<DType::float8_e5m2fnuz>},
      {"float8_e8m0fnu", kernels<DType::float8_e8m0fnu>}};
  const auto found = all.find(dtype);
  return found != all.end() ? found->second : std::span<const Kernel>();
}

}  // namespace tensortap::mock
