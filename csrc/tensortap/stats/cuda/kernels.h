#pragma once

// The fused device kernels, as their caller sees them. Needs no CUDA header.

#include <cstddef>
#include <cstdint>
#include <span>

#include "tensortap/stats/dtype.h"
#include "tensortap/stats/pass.h"

namespace tensortap::detail::cuda {

/// The most tensors in one launch. Their descriptions travel as the kernel's arguments.
constexpr std::size_t most_jobs = 64;

/// A tensor that fills one range of device memory, and has elements.
struct Job {
  const void* data = nullptr;
  std::int64_t count = 0;
  // Both are 1, unless the tensor is channels-last with this many channels and pixels an image.
  std::int64_t channels = 1;
  std::int64_t pixels = 1;
};

/// One pass over tensors of one dtype.
struct Work {
  std::span<const Job> jobs;
  DType dtype;
  const Pass& pass;
  std::byte* output;   ///< `output_bytes` for each job, in device memory.
  std::byte* scratch;  ///< `scratch_bytes` of device memory.
  int device;
  void* stream;  ///< A cudaStream_t.
};

class Kernels {
 public:
  virtual ~Kernels() = default;
  virtual std::size_t scratch_bytes(std::span<const Job> jobs, DType dtype) const = 0;
  /// Queues the work on its stream. Returns null, or why a launch failed.
  virtual const char* launch(const Work& work) const = 0;
};

/// The kernels for NVIDIA GPUs. Only the library tensortap_cuda defines it.
const Kernels& gpu_kernels();

bool supports(DType dtype);

std::size_t output_bytes(const Pass& pass);

/// Reads one job's output, once it is in host memory.
PassResult read_output(const std::byte* output, const Pass& pass);

}  // namespace tensortap::detail::cuda
