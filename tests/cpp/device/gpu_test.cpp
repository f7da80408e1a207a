#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "each_isa.h"
#include "find_gpu.h"
#include "reference.h"
#include "samples.h"
#include "tensortap/device/device_api.h"
#include "tensortap/device/reducer.h"

using namespace tensortap::detail;
using namespace tensortap::test;

TEST_CASE("tensors are measured on each GPU", "[gpu]") {
  if (!find_gpu()) {
    if (gpu_is_required()) FAIL("TENSORTAP_REQUIRE_CUDA=1, but torch finds no GPU.");
    WARN("Skipped: torch finds no GPU.");
    return;
  }
  const c10::impl::VirtualGuardImpl cuda(at::kCUDA);
  const at::Device device(
      at::kCUDA, static_cast<c10::DeviceIndex>(GENERATE_COPY(range(0, +cuda.deviceCount()))));
  Reducer reducer([](const std::string& message) { FAIL_CHECK(message); });
  const auto check_all = [&](const std::vector<at::Tensor>& tensors) {
    const auto measurements = reducer.measure(tensors, all_reductions(), true);
    reducer.commit();
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      CAPTURE(i, tensors[i].toString(), tensors[i].sizes(), tensors[i].strides());
      CHECK_THAT(differences(finished(measurements[i]), tensors[i].cpu()), none());
    }
  };

  SECTION("the fused kernels were built") {
    normal({1}).to(device);
    CHECK(torch_device_api()->kernels(device) != nullptr);
  }
  SECTION("every dtype and layout") { check_all(strided_samples(device)); }
  SECTION("awkward values, odd sizes and misaligned starts") {
    for (const at::ScalarType type : {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf}) {
      std::vector<at::Tensor> tensors;
      for (int kind = 0; kind < kinds_of_values; ++kind) {
        for (const std::size_t count : {9, 8195, 100'003}) {
          const at::Tensor values =
              tensor_of(awkward_values(kind, count, type != at::kDouble, kind), type);
          tensors.push_back(values.to(device).slice(0, kind % 8));
        }
      }
      check_all(tensors);
    }
  }
  SECTION("a tensor with several tiles for each thread, twice alike") {
    const at::Tensor host = normal({(1U << 24U) + 5});
    const at::Tensor tensor = host.to(device);
    const auto request = shared_request({"sum", "std", "histogram", "median"});
    const Measurement first = finished(reducer.measure(tensor, request, false));
    const Measurement second = finished(reducer.measure(tensor, request, false));
    CHECK_THAT(differences(first, host), none());
    CHECK(first.result.summary.sum == second.result.summary.sum);
    CHECK(first.result.summary.spread == second.result.summary.spread);
  }
  SECTION("a snapshot on a side stream comes before an in-place op") {
    const at::Tensor host = normal({1U << 20U});
    Measurement measurement;
    {
      const c10::StreamGuard on_side(cuda.getStreamFromGlobalPool(device));
      const at::Tensor tensor = host.to(device);
      measurement = reducer.measure(tensor, shared_request({"mean"}), true);
      tensor.zero_();
    }
    reducer.commit();
    CHECK_THAT(differences(finished(measurement), host), none());
  }
}
