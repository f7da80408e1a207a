#include <random>

#include "catch.h"
#include "sample_run.h"
#include "scratch_folder.h"
#include "tensortap/base/text.h"
#include "tensortap/store/crc32c.h"

namespace tensortap::detail {
namespace {

constexpr std::int64_t steps = 3;
constexpr std::int64_t values = 2 * steps;

struct Sample {
  Sample() { write_sample({.folder = folder.path()}, steps); }
  ScratchFolder folder;
  WorkerFiles files{folder.path()};
};

std::uint32_t bitwise_crc32c(std::string_view bytes) {
  std::uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc & 1) != 0 ? crc >> 1 ^ 0x82F63B78U : crc >> 1;
  }
  return ~crc;
}

TEST_CASE("CRC-32C is the standard one, on both paths and at any length") {
  CHECK(crc32c("123456789") == 0xE3069283);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::string bytes(10'000, 0);
  for (char& byte : bytes) byte = static_cast<char>(random());
  for (const std::size_t size : {0, 1, 7, 8, 9, 3071, 3072, 3073, 9999}) {
    const auto part = std::string_view(bytes).substr(1, size);
    CHECK(crc32c(part) == bitwise_crc32c(part));
    CHECK(portable_crc32c(part) == bitwise_crc32c(part));
    CHECK(crc32c(part.substr(size / 3), crc32c(part.substr(0, size / 3))) == bitwise_crc32c(part));
  }
}

TEST_CASE("a run of format 1 reads the same with a stale or a damaged index") {
  const ScratchFolder folder;
  std::filesystem::copy(TEST_DATA "/format-1", folder.path());
  const auto all_numbers = [&] {
    const auto run = std::make_shared<RunReader>(folder.path());
    std::string text;
    for (const auto& name : run->tensor_names({})) {
      const TensorReader tensor(run, name);
      for (const auto step : tensor.steps({Mode::GLOBAL})) {
        text += concat(name, step, tensor.describe(step, {Mode::GLOBAL})->result.summary.l1, ";");
      }
    }
    return text + concat(run->warnings().take().size());
  };
  const std::string expected = all_numbers();
  const WorkerFiles files{folder.path()};
  const std::string whole = read_file(files.index(1));
  for (std::size_t at = 0; at < whole.size(); ++at) {
    std::string damaged = whole;
    damaged[at] = static_cast<char>(~damaged[at]);
    write_file(files.index(1), damaged);
    REQUIRE(all_numbers() == expected);
  }
  write_file(files.index(1), read_file(files.index(0)));
  CHECK(all_numbers() == expected);
}

TEST_CASE("segments are sealed at a size, and each can be read alone") {
  const ScratchFolder folder;
  write_sample({.folder = folder.path(), .limits = {.values = 8}}, 10);
  CHECK(list_segments(folder.path())[0] == std::set<std::int64_t>{0, 1, 2});
  CHECK(read_sample(folder.path()).right == 20);

  std::filesystem::remove(WorkerFiles{folder.path()}.segment(0));
  const Reading reading = read_sample(folder.path());
  CHECK(reading.right == 12);
  REQUIRE(reading.warnings.size() == 1);
  CHECK_THAT(reading.warnings[0], mentions("000000.tensortap' is missing"));
}

TEST_CASE("a run that is cut at any byte reads as its whole steps, with no warning") {
  const Sample sample;
  const std::string whole = read_file(sample.files.segment(0));
  std::int64_t before = 0;
  for (std::size_t size = 0; size <= whole.size(); ++size) {
    write_file(sample.files.segment(0), whole.substr(0, size));
    const Reading reading = read_sample(sample.folder.path());
    INFO("cut at " << size);
    REQUIRE(reading.wrong == 0);
    REQUIRE(reading.right % 2 == 0);
    REQUIRE(reading.right >= std::exchange(before, reading.right));
    REQUIRE(reading.warnings.empty());
  }
  CHECK(before == values);
}

TEST_CASE("any one damaged byte costs at most one chunk or one array, and then gives a warning") {
  const Sample sample;
  const bool in_arrays = GENERATE(false, true);
  const auto path = in_arrays ? sample.files.arrays(0) : sample.files.segment(0);
  const std::int64_t most_lost = in_arrays ? 1 : 2;  // Each step is a chunk here.
  const std::string whole = read_file(path);
  for (std::size_t at = 0; at < whole.size(); ++at) {
    std::string damaged = whole;
    damaged[at] = static_cast<char>(damaged[at] ^ 1 << at % 8);
    write_file(path, damaged);
    const Reading reading = read_sample(sample.folder.path());
    INFO("damage at " << at);
    REQUIRE(reading.wrong == 0);
    REQUIRE(reading.right >= (reading.warnings.empty() ? values : values - most_lost));
  }
}

TEST_CASE("frames within a payload never pass for records") {
  const Sample inner;
  const ScratchFolder folder;
  LogWriter({.folder = folder.path()}, {}).start();
  const auto segment = WorkerFiles{folder.path()}.segment(0);
  const std::string headers = read_file(segment);
  // With the outer frame's header gone, the reader must search through its payload.
  write_file(segment,
             headers + std::string(frame_header_bytes, 'x') + read_file(inner.files.segment(0)));
  CHECK(RunReader(folder.path()).steps({}).empty());
}

TEST_CASE("an unknown kind of record is skipped, and a newer format is refused") {
  const ScratchFolder folder;
  SECTION("unknown") {
    LogWriter({.folder = folder.path()}, {}).start();
    const auto segment = WorkerFiles{folder.path()}.segment(0);
    FrameReader in(segment);
    std::filesystem::remove(segment);
    FrameWriter out(real_disk()->create(segment));
    out.append(in.read(0).message);
    out.append("\xF2\x07\x03new", "with a payload");      // Field 126.
    out.append({"\x52\x06\x08\x01\x1A\x02\x2A\x00", 8});  // Contents that end the segment.
    out.flush();
    RunReader run(folder.path());
    CHECK(run.logs().at(0).segment(0).index().end == SegmentEnd::sealed);
    CHECK(run.warnings().take().empty());
  }
  SECTION("newer") {
    FrameWriter out(real_disk()->create(WorkerFiles{folder.path()}.segment(0)));
    out.append("\x0A\x02\x08\x03");  // A header with format_version 3.
    out.flush();
    CHECK_THROWS_WITH(RunReader(folder.path()), mentions("Upgrade tensortap"));
  }
}

TEST_CASE("a later block adds to an earlier step") {
  const ScratchFolder folder;
  LogWriter log({.folder = folder.path()}, {});
  log.start();
  Batch early = sample_step(1);
  Batch late = early;
  early.values.pop_back();
  late.values.erase(late.values.begin());
  for (const auto& batch : {early, sample_step(2), late, sample_step(0)}) log.write(batch);
  log.flush();
  CHECK(read_sample(folder.path()).right == values);
  RunReader run(folder.path());
  CHECK(run.steps({}) == std::vector<std::int64_t>{0, 1, 2});
  CHECK(run.tensor_names({.step = 1}) == std::vector<std::string>{"a", "b"});
  CHECK(run.state() == RunState::live);
}

TEST_CASE("modeless steps go by their global numbers") {
  const ScratchFolder folder;
  LogWriter log({.folder = folder.path()}, {});
  log.start();
  const auto write = [&](const Step& step) {
    Batch batch = sample_step(step.global);
    batch.step = step;
    log.write(batch);
    log.flush();
  };
  write({Mode::GLOBAL, 0, 0});
  write({Mode::GLOBAL, 2, 2});
  const auto live = std::make_shared<RunReader>(folder.path());
  CHECK(live->modes().empty());
  CHECK(live->steps({}) == std::vector<std::int64_t>{0, 2});
  CHECK(read_sample(folder.path()).right == 4);

  for (const Step& step : {Step{Mode::TRAIN, 0, 4}, {Mode::EVAL, 0, 6}, {Mode::GLOBAL, 7, 7}}) {
    write(step);
  }
  log.finish(SegmentEnd::closed);
  for (const auto& run : {live, std::make_shared<RunReader>(folder.path())}) {
    CHECK(run->modes() == std::vector{Mode::TRAIN, Mode::EVAL});
    CHECK(run->steps({}) == std::vector<std::int64_t>{0});
    CHECK(TensorReader(run, "a").steps({Mode::GLOBAL}) == std::vector<std::int64_t>{0, 2, 4, 6, 7});
    CHECK(run->step(Mode::GLOBAL, 3) == Step{Mode::GLOBAL, 3, 3});
    CHECK(run->step(Mode::GLOBAL, 5) == Step{Mode::TRAIN, 1, 5});
    CHECK(run->step(Mode::GLOBAL, 7) == Step{Mode::GLOBAL, 7, 7});
  }
}

TEST_CASE("values of unknown placement count once for each content") {
  const ScratchFolder folder;
  for (const std::int64_t rank : {0, 1, 2}) {
    LogWriter log({.folder = folder.path(), .header = {.rank = rank, .world_size = 3}}, {});
    log.start();
    const auto write = [&](std::int64_t step, const Placement& placement, const char* bytes) {
      const TensorInfo info{.name = "w", .placement = placement};
      log.write({.step = {Mode::TRAIN, step, step},
                 .values = {{std::make_shared<const TensorInfo>(info), 0, raw_measurement(bytes)}},
                 .ends_step = true});
    };
    write(0, {0, 0}, "\1\2\6");
    write(1, {0, 0}, rank == 1 ? "\1\3\6" : "\1\2\6");
    write(2, {rank, 3, {9}}, "\1\2\6");
    log.finish(SegmentEnd::closed);
  }
  const TensorReader tensor(std::make_shared<RunReader>(folder.path()), "w");
  const auto merged = [&](std::int64_t step, const char* name) {
    return std::get<double>(tensor.reduction_value(step, name, {.worker = "all"}));
  };
  CHECK(merged(0, "median") == 2);
  CHECK(merged(0, "sum") == 9);
  CHECK(merged(1, "sum") == 19);
  CHECK(merged(2, "sum") == 27);
}

TEST_CASE("the first finding goes by step and precedence, not by global step or time") {
  const ScratchFolder folder;
  const auto write = [&](std::int64_t rank, const Step& step, std::uint64_t precedence) {
    LogWriter log({.folder = folder.path(), .header = {.rank = rank}}, {});
    log.start();
    const Finding finding{.rule = "nonfinite", .step = step.number};
    const FindingRecord record{finding, step.global, static_cast<double>(rank), precedence};
    log.write({.step = step, .findings = {record}, .ends_step = true});
    log.finish(SegmentEnd::closed);
  };
  write(0, {Mode::TRAIN, 6, 6}, 0);
  write(1, {Mode::TRAIN, 5, 5}, 2);
  write(2, {Mode::TRAIN, 5, 9}, 1);
  CHECK(RunReader(folder.path()).first_nonfinite()->worker == "worker_2");
}

TEST_CASE("replicas count once when workers are merged, and shards each once") {
  const ScratchFolder folder;
  for (const std::int64_t rank : {0, 1, 2, 3}) {
    LogWriter log({.folder = folder.path(), .header = {.rank = rank, .world_size = 4}}, {});
    log.start();
    const TensorInfo info{.name = "w", .placement = Placement{rank / 2, 2, {6}}};
    log.write({.values = {{std::make_shared<const TensorInfo>(info), 0,
                           raw_measurement(rank < 2 ? "\1\2\3" : "\4\5\6")}},
               .ends_step = true});
    log.finish(SegmentEnd::closed);
  }
  const TensorReader tensor(std::make_shared<RunReader>(folder.path()), "w");
  CHECK(std::get<double>(tensor.reduction_value(0, "sum", {.worker = "all"})) == 21);
  CHECK(tensor.describe(0, {.worker = "all"})->shape == std::vector<std::int64_t>{6});
}

}  // namespace
}  // namespace tensortap::detail
