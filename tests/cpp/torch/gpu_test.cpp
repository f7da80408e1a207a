#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstdlib>

#include "each_isa.h"
#include "find_gpu.h"
#include "reference.h"
#include "samples.h"
#include "scratch_cache.h"
#include "tensortap/stats/cuda/gpu.h"
#include "tensortap/torch/device_api.h"
#include "tensortap/torch/reducer.h"

using namespace tensortap::detail;
using namespace tensortap::test;

// A program that has the fake accelerator runs the same test on that, through the mock driver.
TEST_CASE("tensors are measured on each GPU", "[gpu]") {
  const bool is_mock = at::isPrivateUse1HooksRegistered();
  if (!is_mock && !find_gpu()) {
    if (gpu_is_required()) FAIL("TENSORTAP_REQUIRE_CUDA=1, but torch finds no GPU.");
    WARN("Skipped: torch finds no GPU.");
    return;
  }
  const at::DeviceType type = is_mock ? at::kPrivateUse1 : at::kCUDA;
  use_cuda_driver_for(type);
  std::optional<ScratchCache> cache;
  if (is_mock) cache.emplace();
  const c10::impl::VirtualGuardImpl backend(type);
  const int gpus = is_mock ? 1 : backend.deviceCount();
  const at::Device device(type, static_cast<c10::DeviceIndex>(GENERATE_COPY(range(0, gpus))));
  Reducer reducer([](const std::string& message) { FAIL_CHECK(message); });
  const auto check_all = [&](const std::vector<at::Tensor>& tensors) {
    const auto measurements = reducer.measure(tensors, all_reductions(), true);
    reducer.commit();
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      CAPTURE(i, tensors[i].toString(), tensors[i].sizes(), tensors[i].strides());
      CHECK_THAT(differences(finished(measurements[i]), tensors[i].cpu()), none());
    }
  };

  SECTION("every floating-point dtype has kernels") {
    for (const at::ScalarType each :
         {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf, at::kFloat8_e4m3fn,
          at::kFloat8_e4m3fnuz, at::kFloat8_e5m2, at::kFloat8_e5m2fnuz, at::kFloat8_e8m0fnu}) {
      CHECK(reducer.has_kernels(normal({1}).to(each).to(device)));
    }
  }
  SECTION("a conditional launch reads its tensors only after a NaN") {
    const std::vector hosts{normal({100'003}), normal({17})};
    const std::vector outputs{hosts[0].to(device), hosts[1].to(device)};
    for (const double loss : {1.0, std::nan(""), 2.0}) {
      cuda::Condition condition;
      reducer.check(std::array{tensor_of({loss}).to(device)}, {.sets = &condition});
      const auto measurements = reducer.check(outputs, {.needs = &condition});
      for (std::size_t i = 0; i < outputs.size(); ++i) {
        const Measurement measurement = finished(measurements[i]);
        CHECK((measurement.request != nullptr) == std::isnan(loss));
        CHECK_THAT(differences(measurement, hosts[i]), none());
      }
    }
  }
  SECTION("every dtype and layout") { check_all(strided_samples(device)); }
  SECTION("awkward values, odd sizes and misaligned starts") {
    for (const at::ScalarType each : {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf}) {
      std::vector<at::Tensor> tensors;
      for (int kind = 0; kind < kinds_of_values; ++kind) {
        for (const std::size_t count : {9, 8195, 100'003}) {
          const at::Tensor values =
              tensor_of(awkward_values(kind, count, each != at::kDouble, kind), each);
          tensors.push_back(values.to(device).slice(0, kind % 8));
        }
      }
      check_all(tensors);
    }
  }
  SECTION("a tensor with several tiles for each thread gives the same bits twice") {
    // compute-sanitizer makes a kernel hundreds of times slower.
    const bool is_slow = std::getenv("TENSORTAP_UNDER_SANITIZER") != nullptr;
    const at::Tensor host = normal({(is_slow ? 1U << 18U : 1U << 24U) + 5});
    const at::Tensor tensor = host.to(device);
    const auto request = shared_request({"sum", "std", "histogram", "median"});
    const Measurement first = finished(reducer.measure(tensor, request, false));
    const Measurement second = finished(reducer.measure(tensor, request, false));
    CHECK_THAT(differences(first, host), none());
    CHECK(first.result.summary.sum == second.result.summary.sum);
    CHECK(first.result.summary.spread == second.result.summary.spread);
  }
  SECTION("a raw copy on a side stream comes before an in-place op") {
    const at::Tensor host = normal({1U << 20U});
    Measurement measurement;
    {
      const c10::StreamGuard on_side(backend.getStreamFromGlobalPool(device));
      const at::Tensor tensor = host.to(device);
      measurement = reducer.measure(tensor, shared_request({"mean"}), true);
      tensor.zero_();
    }
    reducer.commit();
    CHECK_THAT(differences(finished(measurement), host), none());
  }
}
