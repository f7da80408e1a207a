#pragma once

// The order of the launches that make a pass. See Note [Kernels as templates].

#include <algorithm>

#include "tensortap/stats/cuda/count_kernels.h"
#include "tensortap/stats/cuda/moment_kernels.h"

namespace tensortap::detail::cuda {

/// `Machine` has a type `Block`, `most_blocks` for one job, `select(device)` and
/// `launch<Kernel>(blocks, launch, stream)`. Those two return null, or what went wrong.
template <typename Machine>
class KernelsOn final : public Kernels {
 public:
  std::size_t scratch_bytes(std::span<const Job> jobs, DType dtype) const override {
    std::size_t bytes = jobs.size() * sizeof(Selection);
    for (const Job& job : jobs) bytes += blocks_for(job, dtype) * sizeof(Moments);
    return bytes;
  }

  const char* launch(const Work& work) const override {
    if (work.jobs.empty() || work.jobs.size() > most_jobs) return "a launch takes 1 to 64 tensors";
    if (const char* error = Machine::select(work.device)) return error;
    switch (work.dtype) {
      case DType::float32:
        return launch_as<Format<DType::float32>>(work);
      case DType::bfloat16:
        return launch_as<Format<DType::bfloat16>>(work);
      case DType::float16:
        return launch_as<Format<DType::float16>>(work);
      case DType::float64:
        return launch_as<Format<DType::float64>>(work);
      default:
        return "there is no kernel for this dtype";
    }
  }

 private:
  using Block = typename Machine::Block;

  /// It depends on the tensor alone, so the sums are the same on any GPU and in any company.
  static int blocks_for(const Job& job, DType dtype) {
    const std::int64_t tile = dtype == DType::float64 ? Format<DType::float64>::tile_size
                                                      : Format<DType::float32>::tile_size;
    const std::int64_t spans = (job.count - 1) / (tile * Block::threads) + 1;
    // Equal shares, so that no block is left running alone.
    const std::int64_t each = (spans - 1) / Machine::most_blocks + 1;
    return static_cast<int>((spans - 1) / each + 1);
  }

  static Launch describe(const Work& work) {
    Launch launch{};
    for (const Job& job : work.jobs) {
      const int i = launch.job_count++;
      launch.jobs[i] = job;
      launch.first_blocks[i + 1] = launch.first_blocks[i] + blocks_for(job, work.dtype);
    }
    launch.output = work.output;
    launch.output_stride = output_bytes(work.pass);
    launch.selections = reinterpret_cast<Selection*>(work.scratch);
    launch.partials =
        reinterpret_cast<Moments*>(work.scratch + work.jobs.size() * sizeof(Selection));
    launch.resolution = resolution_of(work.dtype);
    launch.absolute = work.pass.absolute;
    launch.histogram = work.pass.histogram;
    return launch;
  }

  template <typename F>
  static const char* launch_as(const Work& work) {
    Launch launch = describe(work);
    const int jobs = launch.job_count;
    const int blocks = launch.first_blocks[jobs];
    const char* error = nullptr;
    const auto queue = [&](auto kernel, int count) {
      if (error == nullptr)
        error = Machine::template launch<decltype(kernel)>(count, launch, work.stream);
    };

    queue(SumTiles<F, Block>{}, blocks);
    queue(MergeBlocks<F, Block>{}, jobs);
    if (launch.histogram) queue(CountBins<F, Block>{}, blocks);
    for (const double percent : work.pass.percents) {
      launch.percent = percent;
      launch.shift = F::width;
      queue(ChooseDigits<F, Block>{}, jobs);
      while (launch.shift > 0) {
        launch.shift -= digit_bits;
        queue(CountDigits<F, Block>{}, blocks);
        queue(ChooseDigits<F, Block>{}, jobs);
      }
      ++launch.quantile;
    }
    return error;
  }
};

}  // namespace tensortap::detail::cuda
