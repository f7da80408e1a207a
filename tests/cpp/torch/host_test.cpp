#include "tensortap/torch/host.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>

#include <cmath>
#include <fstream>
#include <set>
#include <thread>

#include "each_isa.h"
#include "reference.h"
#include "samples.h"
#include "tensortap/torch/reducer.h"

using namespace tensortap::detail;
using namespace tensortap::test;

TEST_CASE("every dtype and layout is measured on the CPU") {
  Reducer reducer;
  for (const at::Tensor& tensor : strided_samples()) {
    CAPTURE(tensor.toString(), tensor.sizes(), tensor.strides());
    for_each_isa([&] {
      const Measurement measurement = reducer.measure(tensor, all_reductions(), true);
      CHECK(measurement.pending == nullptr);
      CHECK_THAT(differences(measurement, tensor), none());
      if (const auto summary = Reducer().summarize_on_host(tensor)) {
        CHECK(summary->finite == measurement.result.summary.finite);
      }
    });
  }
}

TEST_CASE("every value of the small floats widens as in torch") {
  for (const at::ScalarType type :
       {at::kHalf, at::kBFloat16, at::kFloat8_e4m3fn, at::kFloat8_e4m3fnuz, at::kFloat8_e5m2,
        at::kFloat8_e5m2fnuz, at::kFloat8_e8m0fnu}) {
    const bool one_byte = c10::elementSize(type) == 1;
    const at::Tensor all =
        at::arange(one_byte ? 256 : 65536).to(one_byte ? at::kByte : at::kUInt16).view(type);
    const at::Tensor expected = all.to(at::kFloat);
    CAPTURE(type);
    for_each_isa([&] {
      const at::Tensor widened = expected.clone().zero_();
      widen_to_float(all.const_data_ptr(), dtype_of(type), all.numel(), widened.data_ptr<float>());
      CHECK(widened.allclose(expected, 0, 0, /*equal_nan=*/true));
      CHECK_THAT(differences(Reducer().measure(all,
                                               shared_request({"l1", "std", "isnan", "isinf",
                                                               "zeros", "quantile30"}),
                                               false),
                             all),
                 none());
    });
  }
}

TEST_CASE("16-bit floats are read in place, or through a buffer, alike") {
  Reducer reducer;
  for (const at::ScalarType type : {at::kHalf, at::kBFloat16}) {
    for (int kind = 0; kind < kinds_of_values; ++kind) {
      // This makes two whole blocks and a partial one.
      const at::Tensor tensor = tensor_of(awkward_values(kind, 8300, true, kind), type).slice(0, 1);
      CAPTURE(type, kind);
      for_each_isa([&] {
        CHECK_THAT(differences(reducer.measure(tensor, all_reductions(), false), tensor), none());
      });
    }
  }
}

TEST_CASE("values that overflow their own dtype's arithmetic") {
  const auto& request = all_reductions();
  const auto value = [&](const at::Tensor& tensor, const char* name) {
    return value_of(Reducer().measure(tensor, request, false).result, *request, name);
  };
  CHECK_THAT(value(at::full({4096}, 1e30, at::kBFloat16), "l2"), WithinRel(64e30, 0.004));
  CHECK(value(at::full({1000}, 100, at::kHalf), "sum") == 100'000);
  CHECK(value(at::full({300}, -1, at::kChar), "sum") == -300);
  CHECK(value(at::full({2}, -128, at::kChar), "abs_max") == 128);
  CHECK(value(at::arange(50257), "mean") == 25128);
  CHECK(value(at::arange(3).add(1'000'000'000'000), "std") == 1);
  CHECK(value(at::full({4}, std::numeric_limits<std::int64_t>::min()), "l1") == 0x1p65);
}

TEST_CASE("an empty request gives the summary, and none gives the shape") {
  Reducer reducer;
  const at::Tensor tensor = tensor_of({1, 2, HUGE_VAL});
  const Measurement summary = reducer.measure(tensor, std::make_shared<Request>(), false);
  CHECK(summary.result.summary.sum == 3);
  CHECK(summary.result.summary.infs == 1);
  CHECK_FALSE(summary.raw);

  const Measurement shape = reducer.measure(tensor, nullptr, false);
  CHECK(shape.shape == std::vector<std::int64_t>{3});
  CHECK(shape.result.summary.finite == 0);
}

TEST_CASE("a raw copy is not altered later, and keeps no tensor alive") {
  const at::Tensor tensor = normal({700, 1000});
  const at::Tensor before = tensor.clone();
  const auto owners = tensor.storage().use_count();
  const Measurement measurement = Reducer().measure(tensor, nullptr, true);
  tensor.zero_();
  CHECK_THAT(differences(measurement, before), none());
  CHECK(tensor.storage().use_count() == owners);
}

TEST_CASE("a channels-last raw copy is row-major") {
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kDouble}) {
    for (const auto& sizes :
         {std::vector<std::int64_t>{2, 19, 7, 11}, {5, 64, 32, 32}, {9, 8, 3, 3}}) {
      const at::Tensor images = normal(sizes).to(type).contiguous(at::MemoryFormat::ChannelsLast);
      CAPTURE(type, sizes);
      CHECK_THAT(differences(Reducer().measure(images, nullptr, true), images), none());
    }
  }
}

TEST_CASE("measuring does not affect autograd, autocast or the generator") {
  const at::Tensor weight = normal({6, 4}).requires_grad_();
  const at::Tensor output = weight.mul(2).t();
  const at::Tensor sparse = output.to_sparse();
  const at::Tensor state = at::detail::getDefaultCPUGenerator().get_state();
  Reducer reducer;

  at::autocast::set_autocast_enabled(at::kCPU, true);
  const auto measurements = reducer.measure(std::vector{output, sparse}, all_reductions(), true);
  const bool still_autocast = at::autocast::is_autocast_enabled(at::kCPU);
  at::autocast::set_autocast_enabled(at::kCPU, false);

  CHECK(still_autocast);
  CHECK(at::GradMode::is_enabled());
  CHECK(output._version() == 0);
  CHECK(state.equal(at::detail::getDefaultCPUGenerator().get_state()));
  for (const Measurement& each : measurements)
    CHECK_THAT(differences(each, output.detach()), none());
  output.sum().backward();
  CHECK(weight.grad().eq(2).all().item<bool>());
}

TEST_CASE("large tensors use torch's threads, and no second OpenMP runtime") {
  const int before = at::get_num_threads();
  at::set_num_threads(2);
  std::vector<std::thread::id> ids(8);
  on_torch_threads(8, [&](std::int64_t i) { ids[i] = std::this_thread::get_id(); });
  const at::Tensor large = normal({300'001});
  const Measurement measurement =
      Reducer().measure(large, shared_request({"std", "histogram", "median"}), true);
  at::set_num_threads(before);
  CHECK(std::set(ids.begin(), ids.end()).size() == 2);
  CHECK_THAT(differences(measurement, large), none());

  std::set<std::string> runtimes;
  std::ifstream maps("/proc/self/maps");
  for (std::string word; maps >> word;) {
    for (const char* name : {"/libgomp", "/libomp", "/libiomp"}) {
      if (word.find(name) != std::string::npos) runtimes.insert(word);
    }
  }
  CHECK(runtimes.size() <= 1);
}

TEST_CASE("the pool uses buffers again, up to its bound") {
  BufferPool pool(100'000);
  const std::byte* first = pool.take(40'000).get();
  CHECK(pool.idle_bytes() >= 40'000);
  std::vector held{pool.take(39'999), pool.take(40'000), pool.take(40'000)};
  CHECK(held[0].get() == first);
  CHECK(pool.idle_bytes() == 0);
  held.clear();
  CHECK(pool.idle_bytes() >= 80'000);
  CHECK(pool.idle_bytes() <= 100'000);

  // A new size displaces the old ones.
  first = pool.take(90'000).get();
  CHECK(pool.idle_bytes() >= 90'000);
  CHECK(pool.take(90'000).get() == first);
}
