#include <bit>
#include <cstring>
#include <random>

#include "cuda_shim.h"
#include "each_isa.h"
#include "reference.h"

using namespace tensortap::detail;
using namespace tensortap::test;

namespace {

/// Elements that begin `lead` elements after a 16-byte boundary, with rubbish before them.
struct Stored {
  Stored(std::vector<double> given, DType dtype, std::size_t lead)
      : values(std::move(given)),
        start(lead * size_of(dtype)),
        bytes(start + values.size() * size_of(dtype), 0x55) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      char* at = &bytes[start + i * size_of(dtype)];
      const auto single = static_cast<float>(values[i]);
      if (dtype == DType::float64) {
        std::memcpy(at, &values[i], 8);
      } else if (dtype == DType::float32) {
        std::memcpy(at, &single, 4);
      } else {
        // The top bits: a bfloat16 near the value, or as float16 some other value.
        const auto half = static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(single) >> 16U);
        std::memcpy(at, &half, 2);
        float widened = 0;
        widen_to_float(at, dtype, 1, &widened);
        values[i] = widened;
      }
    }
  }

  cuda::Job job() const { return {&bytes[start], std::ssize(values)}; }

  std::vector<double> values;
  std::size_t start;
  std::vector<char> bytes;
};

std::vector<Result> run(const cuda::Kernels& kernels, const std::vector<Stored>& tensors,
                        DType dtype, const Request& request) {
  std::vector<cuda::Job> jobs;
  jobs.reserve(tensors.size());
  for (const Stored& tensor : tensors) jobs.push_back(tensor.job());
  std::vector<Result> results(jobs.size());
  for (const Pass& pass : passes_for(request)) {
    const std::size_t each = cuda::output_bytes(pass);
    std::vector output(jobs.size() * each, std::byte{0x7b});
    std::vector scratch(kernels.scratch_bytes(jobs, dtype), std::byte{0x7b});
    REQUIRE(kernels.launch({jobs, dtype, pass, output.data(), scratch.data(), 0, nullptr}) ==
            nullptr);
    for (std::size_t i = 0; i < jobs.size(); ++i) {
      fill_in(results[i], request, pass.absolute, cuda::read_output(&output[i * each], pass));
    }
  }
  return results;
}

const Request& fused_reductions() {
  static const Request request = request_for(
      {"min", "max", "sum", "std", "l1", "l2", "isnan", "isinf", "zeros", "histogram", "median",
       "quantile99.9", "abs_min", "abs_std", "abs_histogram", "abs_quantile25"});
  return request;
}

}  // namespace

TEST_CASE("the CUDA kernels agree with long double, 64 tensors to a launch") {
  const DType dtype = GENERATE(DType::float32, DType::float64, DType::bfloat16, DType::float16);
  std::mt19937 random(static_cast<unsigned>(dtype));
  std::vector<Stored> tensors;
  for (int kind = 0; kind < kinds_of_values; ++kind) {
    for (const std::size_t count :
         {1 + random() % 9, 120 + random() % 16, random() % 999 + 1, 9001UL}) {
      tensors.emplace_back(awkward_values(kind, count, dtype != DType::float64, random()), dtype,
                           random() % 8);
    }
  }
  REQUIRE(tensors.size() == cuda::most_jobs);
  const auto results = run(small_cpu_gpu(), tensors, dtype, fused_reductions());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    CAPTURE(name_of(dtype), i);
    CHECK_THAT(differences(results[i], fused_reductions(), tensors[i].values), none());
    const std::vector sizes{tensors[i].job().count};
    const Result on_cpu = reduce({tensors[i].job().data, dtype, sizes}, fused_reductions());
    CHECK(results[i].histogram.edges == on_cpu.histogram.edges);
  }
}

TEST_CASE("the CUDA kernels agree with long double in blocks of 256 threads") {
  const DType dtype = GENERATE(DType::float32, DType::bfloat16);
  const auto request =
      request_for({"min", "mean", "std", "isnan", "isinf", "zeros", "histogram", "median"});
  const std::vector<Stored> tensors{{awkward_values(1, 20'001, true, 1), dtype, 3},
                                    {awkward_values(8, 8192, true, 2), dtype, 0},
                                    {awkward_values(5, 5, true, 3), dtype, 1}};
  const auto results = run(full_cpu_gpu(), tensors, dtype, request);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    CHECK_THAT(differences(results[i], request, tensors[i].values), none());
  }
}

TEST_CASE("the CUDA kernels give the same bits alone and in company") {
  const Stored tensor(awkward_values(0, 30'000, true, 1), DType::float32, 0);
  const Stored other(awkward_values(2, 777, true, 2), DType::float32, 1);
  const Summary alone = run(small_cpu_gpu(), {tensor}, DType::float32, {})[0].summary;
  const Summary second = run(small_cpu_gpu(), {other, tensor}, DType::float32, {})[1].summary;
  CHECK(alone.sum == second.sum);
  CHECK(alone.l1 == second.l1);
  CHECK(alone.spread == second.spread);
}
