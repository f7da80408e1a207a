// The arithmetic of the CUDA kernels, which the mock driver runs on the CPU.

#include <random>

#include "each_isa.h"
#include "fresh_mock.h"
#include "reference.h"
#include "stored.h"
#include "tensortap/stats/cuda/gpu.h"

using namespace tensortap::detail;
using namespace tensortap::mock;
using namespace tensortap::test;

namespace {

std::vector<Result> run(const std::vector<Stored>& tensors, DType dtype, const Request& request) {
  cuda::Gpu& gpu = cuda::Gpu::at(0);
  REQUIRE_THAT(gpu.prepare(dtype), none());
  mock_gpu_reset_counters();
  std::vector<cuda::Job> jobs;
  jobs.reserve(tensors.size());
  for (const Stored& tensor : tensors) jobs.push_back(tensor.job());
  std::vector<Result> results(jobs.size());
  for (const Pass& pass : passes_for(request)) {
    const std::vector<Staged> rows = gpu.reduce({jobs, dtype, pass});
    for (std::size_t i = 0; i < jobs.size(); ++i) {
      fill_in(results[i], request, pass.absolute,
              cuda::read_row(rows.at(i).wait().get(), pass).value());
    }
  }
  return results;
}

void check_all(const std::vector<Stored>& tensors, DType dtype, const Request& request) {
  const auto results = run(tensors, dtype, request);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    CAPTURE(name_of(dtype), i, tensors[i].values.size());
    CHECK_THAT(differences(results[i], request, tensors[i].values), none());
    const std::vector sizes{tensors[i].job().count};
    const Result on_cpu = reduce({tensors[i].job().data, dtype, sizes}, request);
    CHECK(results[i].histogram.edges == on_cpu.histogram.edges);
  }
}

const Request& fused_reductions() {
  static const Request request = request_for(
      {"min", "max", "sum", "std", "l1", "l2", "isnan", "isinf", "zeros", "histogram", "median",
       "quantile99.9", "abs_min", "abs_std", "abs_histogram", "abs_quantile25"});
  return request;
}

const Request& statistics() {
  static const Request request(ten_statistics());
  return request;
}

}  // namespace

TEST_CASE_METHOD(FreshMock, "the CUDA kernels agree with long double, many tensors to a launch") {
  const DType dtype = GENERATE(DType::float32, DType::float64, DType::bfloat16, DType::float16);
  std::mt19937 random(static_cast<unsigned>(dtype));
  std::vector<Stored> tensors;
  for (int kind = 0; kind < kinds_of_values; ++kind) {
    // The last size takes two blocks.
    for (const std::size_t count :
         {1 + random() % 9, 120 + random() % 16, random() % 999 + 1, 9001UL, 33'001UL}) {
      tensors.emplace_back(awkward_values(kind, count, dtype != DType::float64, random()), dtype,
                           random() % 8);
    }
  }
  check_all(tensors, dtype, fused_reductions());
}

TEST_CASE_METHOD(FreshMock, "the CUDA kernels merge more blocks than a block has threads") {
  const DType dtype = GENERATE(DType::float32, DType::float64);
  std::vector<Stored> tensors;
  tensors.reserve(kinds_of_values);
  for (int kind = 0; kind < kinds_of_values; ++kind) {
    tensors.emplace_back(awkward_values(kind, 170'001, dtype == DType::float32, kind), dtype, kind);
  }
  check_all(tensors, dtype, statistics());
}

TEST_CASE_METHOD(FreshMock, "the CUDA kernels agree with long double on every float8") {
  const DType dtype = GENERATE(DType::float8_e4m3fn, DType::float8_e4m3fnuz, DType::float8_e5m2,
                               DType::float8_e5m2fnuz, DType::float8_e8m0fnu);
  std::mt19937 random(static_cast<unsigned>(dtype));
  std::vector<Stored> tensors;
  for (unsigned bits = 0; bits < 256; ++bits) {
    const std::vector<std::uint8_t> constant(bits % 2 == 0 ? 1 : 200, bits);
    tensors.emplace_back(dtype, constant, bits % 16);
  }
  // Without its bit 0x40 no element is NaN or Inf, except in the formats that have no -0.
  for (const unsigned mask : {0xffU, 0xbfU, 0x3fU, 0x83U}) {
    for (const std::size_t count : {7, 1000, 40'001}) {
      std::vector<std::uint8_t> elements(count);
      for (std::uint8_t& bits : elements) bits = random() & mask;
      tensors.emplace_back(dtype, elements, random() % 16);
    }
  }
  check_all(tensors, dtype, fused_reductions());
}

TEST_CASE_METHOD(FreshMock, "the CUDA kernels agree with long double in blocks of 256 threads") {
  const DType dtype = GENERATE(DType::float32, DType::bfloat16, DType::float64);
  mock_gpu_set_full_blocks(true);
  const auto request =
      request_for({"min", "mean", "std", "isnan", "isinf", "zeros", "histogram", "median"});
  check_all({{awkward_values(1, 70'001, true, 1), dtype, 3},
             {awkward_values(8, 8192, true, 2), dtype, 0},
             {awkward_values(5, 5, true, 3), dtype, 1}},
            dtype, request);
  check_all({{awkward_values(9, 40'000, true, 4), dtype, 1}}, dtype, statistics());
}

TEST_CASE_METHOD(FreshMock, "the CUDA kernels give the same bits alone and in a batch") {
  const Stored tensor(awkward_values(0, 100'000, true, 1), DType::float32, 0);
  const Stored other(awkward_values(2, 777, true, 2), DType::float32, 1);
  const Summary alone = run({tensor}, DType::float32, {})[0].summary;
  const Summary second = run({other, tensor}, DType::float32, {})[1].summary;
  CHECK(alone.sum == second.sum);
  CHECK(alone.l1 == second.l1);
  CHECK(alone.spread == second.spread);
}

TEST_CASE_METHOD(FreshMock, "the statistics of 192 tensors take one launch, and read them once") {
  const auto [count, launches] = GENERATE(table<int, int>({{1, 1}, {192, 1}, {193, 2}, {400, 3}}));
  std::vector<Stored> tensors;
  tensors.reserve(count);
  for (int i = 0; i < count; ++i) {
    tensors.emplace_back(normal_values(i + 1, i, 1, i), DType::float32, i % 4);
  }
  check_all(tensors, DType::float32, statistics());
  CHECK(mock_gpu_counters().launches == launches);
  CHECK(mock_gpu_counters().kernel_bytes == 4 * count * (count + 1) / 2);
}
