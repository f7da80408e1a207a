#include <ATen/record_function.h>

#include <set>
#include <thread>

#include "each_isa.h"
#include "reference.h"
#include "rig.h"
#include "samples.h"
#include "tensortap/store/records.h"

using namespace tensortap::detail;
using namespace tensortap::mock;
using namespace tensortap::test;

namespace {

/// Collects the names of the outermost ATen ops that this thread calls, until it is destroyed.
class OpLog {
 public:
  OpLog() { names.clear(); }
  ~OpLog() { at::removeCallback(handle_); }

  static inline std::set<std::string> names;

 private:
  static std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& call) {
    if (depth_++ == 0) names.insert(call.name());
    return nullptr;
  }
  static void leave(const at::RecordFunction& /*call*/, at::ObserverContext* /*context*/) {
    --depth_;
  }

  static inline int depth_ = 0;
  at::CallbackHandle handle_ = at::addThreadLocalCallback(at::RecordFunctionCallback(enter, leave));
};

void check_no_op_read_back() {
  for (const char* read :
       {"item", "_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "index",
        "unique", "bincount", "histc", "kthvalue", "quantile", "repeat_interleave"}) {
    CHECK_FALSE(OpLog::names.contains(std::string("aten::") + read));
  }
}

}  // namespace

TEST_CASE("every dtype and layout is measured on a device") {
  Rig rig(GENERATE(true, false));
  const std::vector<at::Tensor> tensors = strided_samples();
  const auto measurements = rig.reducer.measure(tensors, all_reductions(), true);
  rig.reducer.commit();
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    CAPTURE(rig.device->kernels != nullptr, tensors[i].toString(), tensors[i].sizes(),
            tensors[i].strides());
    const Measurement measurement = finished(measurements[i]);
    CHECK_THAT(differences(measurement, tensors[i]), none());
    const Measurement on_host = Reducer().measure(tensors[i], all_reductions(), false);
    CHECK(measurement.result.histogram.edges == on_host.result.histogram.edges);
  }
  CHECK(rig.warnings.empty());
}

TEST_CASE("the calling thread reads nothing back, and a commit is one copy") {
  Rig rig;
  rig.device->instant = false;

  const std::vector tensors{normal({40, 30}), normal({99}).to(at::kLong),
                            normal({400, 300}).to(at::kHalf)};
  const at::Tensor original = tensors[2].clone();
  const auto request = shared_request({"abs_std", "histogram", "median", "prod", "dead_units"});
  std::vector<Measurement> measurements;
  {
    const OpLog log;
    for (const at::Tensor& tensor : tensors)
      measurements.push_back(rig.reducer.measure(tensor, request, true));
    CHECK(rig.device->copies.empty());
    rig.reducer.commit();
    rig.reducer.commit();
  }
  CHECK(OpLog::names.contains("aten::copy_"));
  check_no_op_read_back();
  REQUIRE(rig.device->copies.size() == 1);
  const auto& copy = *rig.device->copies[0];
  CHECK(copy.waits == 0);
  CHECK_FALSE(measurements[0].pending->ready());
  CHECK(measurements[2].raw->size == original.nbytes());
  CHECK(tensors[2].storage().use_count() == 1);

  tensors[2].zero_();
  std::thread writer([&] {
    for (Measurement& each : measurements) each = finished(each);
  });
  const std::thread::id writer_id = writer.get_id();
  rig.device->deliver();
  writer.join();
  CHECK(copy.waiter.load() == writer_id);
  CHECK_THAT(differences(measurements[0], tensors[0]), none());
  CHECK_THAT(differences(measurements[2], original), none());
}

TEST_CASE("with kernels no thread waits for the GPU, and the reader calls no CUDA") {
  Rig rig(true);
  const std::vector tensors{normal({40, 30}), normal({99}).to(at::kLong),
                            normal({400, 300}).to(at::kHalf)};
  const at::Tensor original = tensors[2].clone();
  const auto request = shared_request({"abs_std", "histogram", "median", "prod", "dead_units"});
  rig.reducer.measure(tensors, request, false);  // The first use waits for the kernels' self-test.
  mock_gpu_reset_counters();
  mock_gpu_set_hung(true);
  std::vector<Measurement> measurements;
  {
    const OpLog log;
    measurements = rig.reducer.measure(tensors, request, true);
    rig.reducer.commit();
  }
  check_no_op_read_back();
  CHECK(rig.device->copies.empty());
  CHECK_FALSE(measurements[0].pending->ready());
  CHECK(measurements[2].raw->size == original.nbytes());
  CHECK(tensors[2].storage().use_count() == 1);

  tensors[2].zero_();
  mock_gpu_set_hung(false);
  std::thread([&] {
    for (Measurement& each : measurements) each = finished(each);
  }).join();
  CHECK(mock_gpu_counters().driver_waits == 0);
  CHECK(mock_gpu_counters().other_thread_calls == 0);
  CHECK_THAT(differences(measurements[0], tensors[0]), none());
  CHECK_THAT(differences(measurements[1], tensors[1]), none());
  CHECK_THAT(differences(measurements[2], original), none());
}

TEST_CASE("each stream has its own copy") {
  Rig rig;
  const at::Tensor tensor = normal({10});
  std::vector<Measurement> measurements;
  for (const c10::StreamId stream : {3, 4, 3}) {
    rig.device->stream = stream;
    measurements.push_back(rig.reducer.measure(tensor.add(stream), nullptr, true));
  }
  rig.reducer.commit();
  REQUIRE(rig.device->copies.size() == 2);
  CHECK(rig.device->copies[0]->stream == 3);
  CHECK(rig.device->copies[1]->stream == 4);
  CHECK(measurements[1].pending->ready());
  CHECK_THAT(differences(finished(measurements[1]), tensor.add(4)), none());
  CHECK_THAT(differences(finished(measurements[2]), tensor.add(3)), none());
}

TEST_CASE("staged bytes are bounded, and a larger tensor is copied on its own") {
  Rig rig(false, 10'000);
  std::vector<at::Tensor> tensors;
  for (const std::int64_t count : {1000, 1000, 1000, 5000, 1000})
    tensors.push_back(normal({count}, tensors.size()));
  const auto measurements = rig.reducer.measure(tensors, nullptr, true);
  rig.reducer.commit();
  std::vector<std::size_t> sizes;
  for (const auto& copy : rig.device->copies) sizes.push_back(copy->bytes);
  CHECK(sizes == std::vector<std::size_t>{8000, 4000, 20'000, 4000});
  for (std::size_t i = 0; i < tensors.size(); ++i)
    CHECK_THAT(differences(finished(measurements[i]), tensors[i]), none());
}

TEST_CASE("during a graph capture only shapes are taken, with one warning") {
  Rig rig;
  const at::Tensor tensor = normal({2, 3});
  const Measurement before = rig.reducer.measure(tensor, all_reductions(), true);
  rig.device->stream = rig.device->captured_stream = 9;
  rig.reducer.measure(tensor, all_reductions(), true);
  const Measurement during = rig.reducer.measure(tensor, all_reductions(), true);
  rig.reducer.commit();
  CHECK(during.shape == std::vector<std::int64_t>{2, 3});
  CHECK_FALSE((during.request || during.raw || during.pending));
  CHECK(rig.device->copies.empty());
  REQUIRE(rig.warnings.size() == 1);
  CHECK_THAT(rig.warnings[0], mentions("CUDA graph"));

  rig.device->captured_stream = -1;
  rig.reducer.commit();
  CHECK(before.pending->ready());
  CHECK_THAT(differences(finished(before), tensor), none());
}

TEST_CASE("many tensors share a launch") {
  Rig rig(true);
  const auto request = shared_request({"mean", "std"});
  std::vector<at::Tensor> tensors;
  tensors.reserve(201);
  for (int i = 0; i <= 200; ++i)
    tensors.push_back(normal({i + 2}, i).to(i == 50 ? at::kHalf : at::kFloat));
  rig.reducer.measure(tensors, request, false);
  mock_gpu_reset_counters();
  const auto measurements = rig.reducer.measure(tensors, request, false);
  CHECK(mock_gpu_counters().launches == 3);
  for (std::size_t i = 0; i < tensors.size(); ++i)
    CHECK_THAT(differences(finished(measurements[i]), tensors[i]), none());
}

TEST_CASE("ATen replaces kernels that fail, with one warning") {
  Rig rig(true);
  const at::Tensor tensor = normal({500});
  std::string cause = "no kernel image";
  int launches = 1;
  SECTION("an error of the compiler") {
    mock_gpu_set_compiler_broken(true);
    cause = "the test broke the compiler";
    launches = 0;
  }
  SECTION("a wrong result in the first check") {
    mock_gpu_set_miscounting(true);
    cause = "differ from the CPU's";
  }
  SECTION("a launch error in the first check") { mock_gpu_set_launch_error(209); }
  SECTION("a later launch error") {
    rig.reducer.measure(tensor, all_reductions(), false);
    mock_gpu_set_launch_error(209);
  }
  mock_gpu_reset_counters();
  for (int i = 0; i < 2; ++i) {
    CHECK_THAT(differences(finished(rig.reducer.measure(tensor, all_reductions(), false)), tensor),
               none());
  }
  CHECK(mock_gpu_counters().launches == launches);
  REQUIRE(rig.warnings.size() == 1);
  CHECK_THAT(rig.warnings[0], mentions(cause));
}

TEST_CASE("after a CUDA error a measurement names it, and the kernels are not blamed") {
  Rig rig(true);
  const at::Tensor tensor = normal({500});
  const Measurement before = rig.reducer.measure(tensor, all_reductions(), true);
  mock_gpu_fail();
  const Measurement after = rig.reducer.measure(tensor, all_reductions(), true);
  CHECK_THAT(differences(finished(before), tensor), none());
  REQUIRE_FALSE(after.pending->ready());
  CHECK_THAT(after.pending->awaited()->error(), mentions("device-side assert triggered"));
  CHECK(rig.warnings.empty());
}

TEST_CASE("a measurement is divided on the host, as if the tensor had been") {
  Rig rig(GENERATE(true, false));
  const auto request = shared_request({"min", "max", "mean", "std", "l2", "abs_min", "isinf",
                                       "zeros", "histogram", "median", "dead_units"});
  const at::ScalarType type = GENERATE(at::kFloat, at::kHalf);
  const at::Tensor tensor = normal({GENERATE(1, 900)}).mul(100).to(type);
  const auto over = [&](double scale) {
    return finished(
        divided(rig.reducer.measure(tensor, request, false),
                rig.reducer.measure(tensor_of({scale}), shared_request({"max"}), false)));
  };
  CHECK_THAT(differences(over(1024), tensor.to(at::kFloat).div(1024)), none());
  const Summary by_zero = over(0).result.summary;
  CHECK(by_zero.finite == 0);
  CHECK(by_zero.nans + by_zero.infs == tensor.numel());
}
