#include <ATen/record_function.h>

#include <set>
#include <thread>

#include "cuda_shim.h"
#include "each_isa.h"
#include "reference.h"
#include "samples.h"
#include "scripted_device.h"
#include "tensortap/device/reducer.h"

using namespace tensortap::detail;
using namespace tensortap::test;

namespace {

struct Rig {
  explicit Rig(const cuda::Kernels* fused = nullptr, std::size_t most_bytes = 64U << 20U)
      : reducer([this](const std::string& message) { warnings.push_back(message); }, device,
                most_bytes) {
    device->fused = fused;
  }

  std::shared_ptr<ScriptedDevice> device = std::make_shared<ScriptedDevice>();
  std::vector<std::string> warnings;
  Reducer reducer;
};

/// The outermost ATen ops that this thread calls while it lives.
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

/// Counts launches, and can spoil them.
struct Faulty final : cuda::Kernels {
  std::size_t scratch_bytes(std::span<const cuda::Job> jobs, DType dtype) const override {
    return small_cpu_gpu().scratch_bytes(jobs, dtype);
  }
  const char* launch(const cuda::Work& work) const override {
    ++launches;
    if (error != nullptr) return error;
    small_cpu_gpu().launch(work);
    if (miscount) work.output[0] ^= std::byte{1};
    return nullptr;
  }

  mutable int launches = 0;
  const char* error = nullptr;
  bool miscount = false;
};

}  // namespace

TEST_CASE("every dtype and layout is measured on a device") {
  Rig rig(GENERATE(true, false) ? &small_cpu_gpu() : nullptr);
  const std::vector<at::Tensor> tensors = strided_samples();
  const auto measurements = rig.reducer.measure(tensors, all_reductions(), true);
  rig.reducer.commit();
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    CAPTURE(rig.device->fused, tensors[i].toString(), tensors[i].sizes(), tensors[i].strides());
    const Measurement measurement = finished(measurements[i]);
    CHECK_THAT(differences(measurement, tensors[i]), none());
    const Measurement on_host = Reducer().measure(tensors[i], all_reductions(), false);
    CHECK(measurement.result.histogram.edges == on_host.result.histogram.edges);
  }
  CHECK(rig.warnings.empty());
}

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

TEST_CASE("the calling thread reads nothing back, and a commit is one copy") {
  Rig rig(GENERATE(true, false) ? &small_cpu_gpu() : nullptr);
  rig.reducer.measure(normal({1}), all_reductions(), false);  // The first use waits for the check.
  rig.reducer.commit();
  rig.device->copies.clear();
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
  for (const char* read :
       {"item", "_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "index",
        "unique", "bincount", "histc", "kthvalue", "quantile", "repeat_interleave"}) {
    CHECK_FALSE(OpLog::names.contains(std::string("aten::") + read));
  }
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

TEST_CASE("staged bytes are bounded, and a larger tensor goes alone") {
  Rig rig(nullptr, 10'000);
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
  const Faulty kernels;
  Rig rig(&kernels);
  const auto request = shared_request({"mean", "std"});
  rig.reducer.measure(normal({1}), request, false);
  std::vector<at::Tensor> tensors;
  tensors.reserve(101);
  for (int i = 0; i <= 100; ++i)
    tensors.push_back(normal({i + 2}, i).to(i == 50 ? at::kHalf : at::kFloat));
  kernels.launches = 0;
  const auto measurements = rig.reducer.measure(tensors, request, false);
  CHECK(kernels.launches == 3);
  for (std::size_t i = 0; i < tensors.size(); ++i)
    CHECK_THAT(differences(finished(measurements[i]), tensors[i]), none());
}

TEST_CASE("kernels that fail give way to ATen, with one warning") {
  Faulty kernels;
  Rig rig(&kernels);
  const at::Tensor tensor = normal({500});
  std::string cause = "no kernel image";
  SECTION("a wrong result in the first check") {
    kernels.miscount = true;
    cause = "disagree with ATen";
  }
  SECTION("a launch error in the first check") { kernels.error = "no kernel image"; }
  SECTION("a later launch error") {
    rig.reducer.measure(tensor, all_reductions(), false);
    kernels.error = "no kernel image";
  }
  kernels.launches = 0;
  for (int i = 0; i < 2; ++i) {
    CHECK_THAT(differences(finished(rig.reducer.measure(tensor, all_reductions(), false)), tensor),
               none());
  }
  CHECK(kernels.launches == 1);
  REQUIRE(rig.warnings.size() == 1);
  CHECK_THAT(rig.warnings[0], mentions(cause));
}
