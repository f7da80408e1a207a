// Reducer::check, which is how the light watch reads tensors.

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <array>
#include <cmath>

#include "accelerator.h"
#include "each_isa.h"
#include "reference.h"
#include "rig.h"
#include "samples.h"

using namespace tensortap::detail;
using namespace tensortap::mock;
using namespace tensortap::test;

namespace {

/// The fake accelerator as an NVIDIA GPU, on a stream that can be captured.
struct OnSideStream : FreshMock {
  OnSideStream() { use_cuda_driver_for(device.type()); }

  at::Device device{at::kPrivateUse1, 0};
  c10::StreamGuard on_side{c10::impl::VirtualGuardImpl(device.type()).getNewStream(device)};
  std::vector<std::string> warnings;
  Reducer reducer{[this](const std::string& message) { warnings.push_back(message); }};
};

}  // namespace

TEST_CASE("a check finds a NaN or an Inf, and gives the norms of a finite tensor") {
  const auto [with_kernels, float64] =
      GENERATE(table<bool, bool>({{true, true}, {false, true}, {false, false}}));
  const bool wants_norm = GENERATE(true, false);
  Rig rig(with_kernels);
  rig.device->float64 = float64;
  for (const at::ScalarType type : {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf}) {
    CAPTURE(with_kernels, float64, wants_norm, type);
    const std::vector tensors{normal({30, 20}).to(type).t(), tensor_of({-3}, type),
                              tensor_of({1, std::nan(""), 2}, type),
                              tensor_of({1, -HUGE_VAL}, type)};
    // A single tensor takes a different path from one in a batch.
    auto measurements = rig.reducer.check(tensors, {wants_norm});
    for (const at::Tensor& one : tensors) {
      measurements.push_back(rig.reducer.check(std::array{one}, {wants_norm}).at(0));
    }
    for (std::size_t i = 0; i < measurements.size(); ++i) {
      CAPTURE(i);
      const Measurement found = finished(measurements[i]);
      REQUIRE(found.request);
      CHECK(found.result.summary.nans == (i % 4 == 2 ? 1 : 0));
      CHECK(found.result.summary.infs == (i % 4 == 3 ? 1 : 0));
      if (i % 4 >= 2) continue;
      CHECK_THAT(differences(found, tensors[i % 4]), none());
      const std::size_t norms = wants_norm ? 2 : 1;
      CHECK(found.request->reductions().size() >= (with_kernels ? 10 : norms));
    }
  }
  CHECK(rig.warnings.empty());
}

TEST_CASE("a check takes tensors of every dtype and layout") {
  Rig rig(GENERATE(true, false));
  const std::vector<at::Tensor> tensors = strided_samples();
  const auto measurements = rig.reducer.check(tensors, {.wants_norm = true});
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = tensors[i];
    CAPTURE(tensor.toString(), tensor.sizes(), tensor.strides());
    const Measurement found = finished(measurements[i]);
    const bool can_be_read = tensor.element_size() > 1 || rig.device->kernels;
    if (tensor.is_floating_point() && tensor.numel() > 0) CHECK(bool(found.request) == can_be_read);
    if (!found.request) continue;
    const bool is_finite = tensor.to(at::kComplexDouble).isfinite().all().item<bool>();
    CHECK((found.result.summary.nans + found.result.summary.infs == 0) == is_finite);
  }
}

TEST_CASE("without kernels, a check that has a condition reads nothing") {
  Rig rig;
  const cuda::Condition condition{1};
  const Measurement found = rig.reducer.check(std::array{normal({9})}, {.needs = &condition}).at(0);
  CHECK(found.shape == std::vector<std::int64_t>{9});
  CHECK_FALSE((found.request || found.pending));
}

TEST_CASE_METHOD(OnSideStream, "a check within a CUDA graph reports on each replay") {
  const at::Tensor input = normal({50}).to(device);

  REQUIRE(fake_gpu_begin_capture(global_mode) == 0);
  const auto capture = reducer.capture_on(device);
  const auto captured = reducer.check(std::array{input.mul(2), input.slice(0, 0, 0)}, {});
  reducer.commit();
  std::uint64_t graph = 0;
  REQUIRE(fake_gpu_end_capture(&graph) == 0);
  CHECK(capture == graph);

  for (const unsigned seed : {1, 2}) {
    input.copy_(normal({50}, seed));
    REQUIRE(fake_gpu_replay(graph) == 0);
    Measurement replayed = captured[0];
    Measurement empty = captured[1];
    reducer.after_replay(device, graph, std::array{&empty, &replayed});
    replayed = finished(replayed);
    CHECK(replayed.request);
    CHECK_THAT(differences(replayed, normal({50}, seed).mul(2)), none());
  }
  CHECK(mock_gpu_counters().illegal_calls == 0);
  CHECK(warnings.empty());
  fake_gpu_destroy_graph(graph);
}

TEST_CASE_METHOD(OnSideStream,
                 "a capture that other code has broken does not disable the kernels") {
  const at::Tensor input = normal({50}).to(device);
  REQUIRE(fake_gpu_begin_capture(global_mode) == 0);
  CHECK_THROWS(input.cpu());
  CHECK_FALSE(reducer.check(std::array{input}, {}).at(0).request);
  std::uint64_t graph = 0;
  CHECK(fake_gpu_end_capture(&graph) == capture_invalidated);
  CHECK(reducer.has_kernels(input));
}
