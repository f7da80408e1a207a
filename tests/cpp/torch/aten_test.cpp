// The reductions of a device that has no kernels of ours.

#include "accelerator.h"
#include "each_isa.h"
#include "reference.h"
#include "rig.h"
#include "samples.h"

using namespace tensortap::detail;
using namespace tensortap::mock;
using namespace tensortap::test;

namespace {

/// The fake accelerator, set up so that the real DeviceApi does not treat it as an NVIDIA GPU.
struct OtherAccelerator : FreshMock {
  OtherAccelerator() { use_cuda_driver_for(at::kCUDA); }
  ~OtherAccelerator() { fake_gpu_set_memory_limit(-1); }

  at::Device device{at::kPrivateUse1, 0};
  std::vector<std::string> warnings;
  Reducer reducer{[this](const std::string& message) { warnings.push_back(message); }};
};

}  // namespace

TEST_CASE("the ATen path agrees with long double on awkward values") {
  Rig rig;
  const auto [single, float64] =
      GENERATE(table<bool, bool>({{true, true}, {false, true}, {true, false}}));
  rig.device->float64 = float64;
  for (int kind = 0; kind < kinds_of_values; ++kind) {
    for (const std::size_t count : {1, 2, 67, 9001}) {
      const at::Tensor tensor =
          tensor_of(awkward_values(kind, count, single, kind), single ? at::kFloat : at::kDouble);
      CAPTURE(single, float64, kind, count);
      CHECK_THAT(
          differences(finished(rig.reducer.measure(tensor, all_reductions(), false)), tensor),
          none());
    }
  }
}

TEST_CASE("the ATen path joins the pieces of a large tensor") {
  constexpr std::int64_t rows = (1U << 13U) + 1;
  const at::Tensor row = normal({1024});
  const at::Tensor tensor = row.repeat({rows, 1});
  tensor[rows - 1][0] = 1e3;
  const Result result =
      finished(Rig().reducer.measure(tensor, shared_request({"histogram"}), false)).result;
  CHECK(result.summary.finite == rows * 1024);
  CHECK(result.summary.max == 1e3);
  CHECK_THAT(result.summary.l2, WithinRel(tensor.to(at::kDouble).norm().item<double>(), 1e-5));
  CHECK(result.histogram.counts[20] == row.ge(result.histogram.edges[20])
                                               .logical_and(row.lt(result.histogram.edges[21]))
                                               .sum()
                                               .item<std::int64_t>() *
                                           rows);
}

TEST_CASE("every reduction of a tensor in pieces agrees with long double") {
  Rig rig;
  // The first tensor is split along its channels, and the second within one image.
  const auto [sizes, type] =
      GENERATE(table<std::vector<std::int64_t>, at::ScalarType>({{{1, 9, 300, 200}, at::kBFloat16},
                                                                 {{2, 1, 700, 760}, at::kDouble},
                                                                 {{530'001}, at::kFloat}}));
  at::Tensor tensor = tensor_of(awkward_values(8, c10::multiply_integers(sizes), true, 1), type);
  tensor = tensor.view(sizes);
  if (sizes[0] == 1) {
    tensor = tensor.contiguous(at::MemoryFormat::ChannelsLast);
    tensor.select(1, 8).zero_();
  }
  CAPTURE(sizes);
  const auto request =
      shared_request({"min", "max", "sum", "std", "l2", "isnan", "isinf", "zeros", "histogram",
                      "quantile25", "abs_median", "prod", "dead_units"});
  const Measurement measurement = finished(rig.reducer.measure(tensor, request, false));
  CHECK_THAT(differences(measurement, tensor), none());
  CHECK(measurement.result.histogram.edges ==
        Reducer().measure(tensor, request, false).result.histogram.edges);
}

TEST_CASE_METHOD(OtherAccelerator,
                 "a large tensor is saved with no copy of its size, and no wait") {
  const at::Tensor host = normal({4096, 1024});
  const at::Tensor tensor = host.to(device);
  mock_gpu_reset_counters();
  const Measurement measurement =
      reducer.measure(tensor, shared_request({"std", "histogram", "dead_units"}), true);
  reducer.commit();
  CHECK(mock_gpu_counters().largest_allocation <= static_cast<std::int64_t>(host.nbytes() / 4));
  CHECK(mock_gpu_counters().host_waits == 0);
  CHECK(mock_gpu_counters().launches == 0);
  CHECK_THAT(differences(finished(measurement), host), none());
}

TEST_CASE_METHOD(OtherAccelerator, "without memory only the shape is taken, with one warning") {
  const at::Tensor host = normal({300, 200});
  const at::Tensor tensor = host.to(device);
  const Measurement before = reducer.measure(tensor, all_reductions(), true);
  fake_gpu_set_memory_limit(fake_gpu_memory_in_use() + 1000);
  for (int i = 0; i < 2; ++i) {
    const Measurement during = reducer.measure(tensor, all_reductions(), true);
    CHECK(during.shape == std::vector<std::int64_t>{300, 200});
    CHECK(during.dtype == DType::float32);
    CHECK_FALSE((during.request || during.raw || during.pending));
  }
  reducer.commit();
  REQUIRE(warnings.size() == 1);
  CHECK_THAT(warnings[0], mentions("no memory"));

  fake_gpu_set_memory_limit(-1);
  CHECK_THAT(differences(finished(before), host), none());
  CHECK_THAT(differences(finished(reducer.measure(tensor, all_reductions(), true)), host), none());
}

TEST_CASE_METHOD(OtherAccelerator, "an event that fails names the error, and earlier copies stay") {
  const at::Tensor host = normal({10});
  const at::Tensor tensor = host.to(device);
  const Measurement before = reducer.measure(tensor, nullptr, true);
  reducer.commit();
  REQUIRE(before.pending->ready());
  mock_gpu_set_hung(true);
  const Measurement lost = reducer.measure(tensor, nullptr, true);
  reducer.commit();
  mock_gpu_fail();
  CHECK_THROWS_WITH(finished(lost), mentions("device-side assert triggered"));
  CHECK_THAT(differences(finished(before), host), none());
}
