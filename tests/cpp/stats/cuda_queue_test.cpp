// How cuda::Gpu queues its work and gets the results, as the mock driver sees it.

#include <cmath>
#include <cstring>
#include <thread>

#include "each_isa.h"
#include "fresh_mock.h"
#include "stored.h"
#include "tensortap/stats/cuda/gpu.h"

using namespace tensortap::detail;
using namespace tensortap::mock;
using namespace tensortap::test;

namespace {

Stored floats(std::vector<double> values) { return {std::move(values), DType::float32}; }

std::optional<double> sum_at(const std::byte* row) {
  const auto found = cuda::read_row(row, {});
  return found ? std::optional(found->summary.sum) : std::nullopt;
}

std::optional<double> sum_of(const Staged& row) { return sum_at(row.wait().get()); }

struct Rig : FreshMock {
  void warm_up() {
    REQUIRE_THAT(gpu.prepare(DType::float32), none());
    queue(floats({1}));
    mock_gpu_reset_counters();
  }

  Staged queue(const Stored& tensor, cuda::Condition* sets = nullptr,
               const cuda::Condition* needs = nullptr) {
    const std::array jobs{tensor.job()};
    return gpu.reduce({jobs, DType::float32, pass, stream, 1, 1, sets, needs}).at(0);
  }

  cuda::Gpu gpu{0};
  Pass pass;
  cuda::Stream stream = mock_gpu_new_stream();
};

}  // namespace

TEST_CASE_METHOD(Rig, "a launch neither allocates nor waits, and its reader calls no CUDA") {
  warm_up();
  mock_gpu_set_hung(true);
  const Staged row = queue(floats({1, 2, 4}));
  CHECK_FALSE(row.transfer->ready());
  mock_gpu_set_hung(false);
  std::optional<double> sum;
  std::thread([&] { sum = row.transfer->ready() ? sum_of(row) : std::nullopt; }).join();
  CHECK(sum == 7);
  const Counters counters = mock_gpu_counters();
  CHECK(counters.launches == 1);
  CHECK(counters.driver_allocations == 0);
  CHECK(counters.driver_waits == 0);
  CHECK(counters.other_thread_calls == 0);

  std::thread([&] { gpu.ask_for_error(); }).join();
  CHECK(mock_gpu_counters().other_thread_calls > 0);
}

TEST_CASE_METHOD(Rig, "a wait returns once a lagging GPU has caught up") {
  warm_up();
  mock_gpu_set_lag(0.01);
  CHECK(sum_of(queue(floats({1, 2, 4}))) == 7);
}

TEST_CASE_METHOD(Rig, "a conditional launch reads its tensors only after a NaN or an Inf") {
  warm_up();
  const Stored output = floats(std::vector<double>(50'000, 2));
  // A finite loss comes last too, so that the test catches a flag that was left set.
  for (const double loss : {0.5, std::nan(""), -HUGE_VAL, 0.25}) {
    CAPTURE(loss);
    cuda::Condition condition;
    queue(floats({1, 2}), &condition);
    queue(floats({loss}), &condition);
    queue(floats({3}), &condition);
    mock_gpu_reset_counters();
    const auto sum = sum_of(queue(output, nullptr, &condition));
    CHECK(sum == (std::isfinite(loss) ? std::nullopt : std::optional(100'000.0)));
    CHECK(mock_gpu_counters().kernel_bytes == (std::isfinite(loss) ? 0 : 200'000));
  }
}

TEST_CASE_METHOD(Rig, "the ring's memory is used again, but not while a result is held or late") {
  warm_up();
  const auto copy = [&](char filling) {
    const std::vector bytes(300'000, filling);
    return gpu.copy_to_host(bytes.data(), bytes.size(), stream);
  };
  const auto holds = [](const Staged& staged, char filling) {
    return std::memcmp(staged.wait().get(), std::vector(300'000, filling).data(), 300'000) == 0;
  };
  const Staged held = copy('a');
  for (int i = 0; i < 10; ++i) copy('b');
  mock_gpu_reset_counters();
  for (char i = 0; i < 50; ++i) CHECK(holds(copy(i), i));
  CHECK(mock_gpu_counters().driver_allocations == 0);

  // Nothing refers to these copies, but the GPU will still write them.
  mock_gpu_set_hung(true);
  for (int i = 0; i < 20; ++i) CHECK_FALSE(copy('c').transfer->ready());
  CHECK(mock_gpu_counters().driver_allocations >= 4);
  const Staged last = copy('d');
  mock_gpu_set_hung(false);
  CHECK(holds(last, 'd'));
  CHECK(holds(held, 'a'));
}

TEST_CASE_METHOD(Rig, "a copy may be larger than a chunk of the ring") {
  std::vector<std::uint32_t> numbers(1'000'003);
  for (std::size_t i = 0; i < numbers.size(); ++i) numbers[i] = i;
  const Staged staged = gpu.copy_to_host(numbers.data(), 4 * numbers.size(), stream);
  CHECK(std::memcmp(staged.wait().get(), numbers.data(), 4 * numbers.size()) == 0);
}

TEST_CASE_METHOD(Rig, "a CUDA graph records on each replay, and its capture breaks no rule") {
  if (GENERATE(true, false)) warm_up();
  Stored loss = floats({1});
  const Stored output = floats(std::vector<double>(40'000, 3));
  REQUIRE(mock_gpu_begin_capture(stream, global_mode) == 0);
  REQUIRE_THAT(gpu.prepare(DType::float32), none());
  const auto capture = gpu.capture_on(stream);
  cuda::Condition condition;
  const Staged of_loss = queue(loss, &condition);
  const Staged of_output = queue(output, nullptr, &condition);
  gpu.ask_for_error();
  std::uint64_t graph = 0;
  REQUIRE(mock_gpu_end_capture(stream, &graph) == 0);
  CHECK(mock_gpu_counters().illegal_calls == 0);
  CHECK(capture == graph);
  CHECK_FALSE(gpu.capture_on(stream));
  CHECK_FALSE(of_loss.transfer->ready());

  mock_gpu_set_hung(true);
  std::vector<Staged> replays;
  for (const float value : {5.0F, INFINITY, 6.0F}) {
    std::memcpy(loss.bytes.data(), &value, sizeof value);
    REQUIRE(mock_gpu_replay(graph, nullptr) == 0);
    replays.push_back(gpu.after_replay(graph, nullptr));
  }
  replays.push_back(gpu.after_replay(graph, nullptr));
  mock_gpu_set_hung(false);
  const auto sum = [&](int replay, const Staged& row) {
    return sum_at(replays[replay].wait().get() + row.offset);
  };
  CHECK(sum(0, of_loss) == 5);
  CHECK_FALSE(sum(0, of_output));
  CHECK(sum(1, of_output) == 120'000);
  CHECK(sum(2, of_loss) == 6);
  CHECK_FALSE(sum(2, of_output));
  CHECK_FALSE(sum(3, of_loss));
}

TEST_CASE_METHOD(Rig, "the first use on one thread does not break a capture on another") {
  cuda::Stream captured = mock_gpu_new_stream();
  REQUIRE(mock_gpu_begin_capture(captured, global_mode) == 0);
  std::optional<double> sum;
  std::thread([&] {
    if (gpu.prepare(DType::float32).empty()) sum = sum_of(queue(floats({1, 2})));
  }).join();
  std::uint64_t graph = 0;
  CHECK(mock_gpu_end_capture(captured, &graph) == 0);
  CHECK(sum == 3);
}

TEST_CASE_METHOD(Rig, "the mock driver refuses what CUDA forbids during a capture") {
  const cuda::Driver& driver = cuda::Driver::get();
  cuda::Driver::Handle context = nullptr;
  driver.retain_context(&context, 0);
  driver.push_context(context);
  REQUIRE(mock_gpu_begin_capture(stream, global_mode) == 0);
  void* memory = nullptr;
  SECTION("an allocation") { CHECK(driver.allocate(&memory, 8) == 900); }
  SECTION("a query of the captured stream, in any mode") {
    const cuda::RelaxedCapture relaxed;
    CHECK(driver.allocate(&memory, 8) == 0);
    CHECK(driver.query_stream(stream) == 900);
  }
  std::uint64_t graph = 0;
  CHECK(mock_gpu_end_capture(stream, &graph) == 901);
  CHECK(mock_gpu_counters().illegal_calls == 1);
  driver.pop_context(&context);
}

TEST_CASE_METHOD(Rig, "after a device-side assert, earlier results stay and later ones name it") {
  warm_up();
  const Staged before = queue(floats({1, 2}));
  mock_gpu_set_hung(true);
  const Staged lost = queue(floats({3}));
  mock_gpu_fail();
  CHECK_THAT(lost.transfer->error(), none());
  SECTION("a wait finds the error") {}
  SECTION("a launch finds the error") {
    CHECK_THROWS_WITH(queue(floats({4})), mentions("device-side assert triggered"));
    CHECK_THAT(lost.transfer->error(), mentions("device-side assert triggered"));
  }
  CHECK_THROWS_WITH(lost.wait(), mentions("cuda:0") && mentions("device-side assert triggered"));
  CHECK_FALSE(lost.transfer->ready());
  CHECK(sum_of(before) == 3);
}

TEST_CASE_METHOD(Rig, "an error of one launch is not taken for a failure of the GPU") {
  warm_up();
  mock_gpu_set_launch_error(209);
  CHECK_THROWS_WITH(queue(floats({1})), mentions("no kernel image"));
  CHECK_THAT(gpu.error(), none());
  mock_gpu_set_launch_error(0);
  CHECK(sum_of(queue(floats({1, 2}))) == 3);
}

TEST_CASE_METHOD(Rig, "kernels that cannot be used say why, and are not tried again") {
  std::string cause;
  SECTION("they do not compile") {
    mock_gpu_set_compiler_broken(true);
    cause = "the test broke the compiler";
  }
  SECTION("they do not launch") {
    mock_gpu_set_launch_error(209);
    cause = "no kernel image";
  }
  SECTION("they count wrongly") {
    mock_gpu_set_miscounting(true);
    cause = "differ from the CPU's";
  }
  CHECK_THAT(gpu.prepare(DType::bfloat16), mentions(cause));
  mock_gpu_restore();
  CHECK_THAT(gpu.prepare(DType::bfloat16), mentions(cause));
}
