// Tests killed writers, reading during writing, many workers, and files that exceed the limits.

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <future>
#include <random>
#include <thread>

#include "catch.h"
#include "sample_run.h"
#include "scratch_folder.h"
#include "tensortap/base/error.h"
#include "tensortap/store/crc32c.h"

namespace tensortap::detail {
namespace {

// Large enough for several writes, so that a kill can fall within a frame.
std::string bulk_of(std::int64_t step) {
  std::string bytes(step % 3 == 0 ? 300'000 : 1000, static_cast<char>('a' + step % 26));
  return bytes;
}

/// Each step pushes "a", "b" and "bulk" as three separate batches.
void write_steps(const std::filesystem::path& folder, std::atomic<std::int64_t>& flushed,
                 std::int64_t steps) {
  const auto bulk = std::make_shared<const TensorInfo>(TensorInfo{.name = "bulk"});
  Writer writer({.log = {.folder = folder, .limits = {.values = 12, .min_sorted_bytes = 0}},
                 .max_queue_bytes = 400'000},
                std::make_shared<Warnings>());
  writer.start();
  flushed = 0;
  for (std::int64_t step = 0; step < steps; ++step) {
    Batch batch = sample_step(step);
    for (const auto& value : batch.values) writer.push({batch.step, {value}});
    batch.values = {{bulk, 2, raw_measurement(bulk_of(step))}};
    writer.push(std::move(batch));
    if (step % 2 == 1 && writer.flush()) flushed = step + 1;
  }
  writer.close();
}

/// Checks that the steps from `first` on are consecutive, complete and correct. Returns the number
/// of steps in the run.
std::int64_t check_steps(const std::shared_ptr<RunReader>& run, std::int64_t first = 0) {
  const auto steps = run->steps({});
  for (std::int64_t step = first; step < std::ssize(steps); ++step) {
    REQUIRE(steps[step] == step);
    for (const std::string name : {"a", "b", "bulk"}) {
      const bool is_right = text_of(*TensorReader(run, name).value(step, {})) ==
                            (name == "bulk" ? bulk_of(step) : sample_bytes(name, step));
      REQUIRE(is_right);
    }
  }
  REQUIRE(run->warnings().take().empty());
  return std::ssize(steps);
}

TEST_CASE("after kill -9 at any moment, every flushed step reads, and no step reads in part") {
  using Counter = std::atomic<std::int64_t>;
  void* shared =
      mmap(nullptr, sizeof(Counter), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  REQUIRE(shared != MAP_FAILED);
  Counter& flushed = *new (shared) Counter;
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed)
  for (int kill = 0; kill < 200; ++kill) {
    const ScratchFolder folder;
    const auto after_steps = static_cast<std::int64_t>(random() % 8);
    const std::chrono::microseconds delay(random() % 1500);
    INFO("kill " << kill << ", " << delay.count() << " us after " << after_steps << " steps");
    flushed = -1;
    const pid_t child = fork();
    REQUIRE(child >= 0);
    if (child == 0) {
      alarm(120);
      try {
        write_steps(folder.path(), flushed, 1000);
      } catch (...) {
        _exit(1);
      }
      _exit(0);
    }
    while (flushed < after_steps) {
      if (waitpid(child, nullptr, WNOHANG) != 0) FAIL("the writer ended by itself");
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    std::this_thread::sleep_for(delay);
    ::kill(child, SIGKILL);
    waitpid(child, nullptr, 0);

    const auto run = std::make_shared<RunReader>(folder.path());
    const std::int64_t kept = check_steps(run);
    REQUIRE(kept >= flushed);
    if (kept == 1000) continue;  // This process was held up until the writer had finished.
    REQUIRE(run->state() == RunState::dead);
    REQUIRE_THROWS_WITH(run->wait_for_steps(std::array{kept}, {}, {}), mentions("died before"));

    REQUIRE_THROWS_WITH(LogWriter({.folder = folder.path()}, {}), mentions("already holds a run"));
    LogWriter resumed({.folder = folder.path(), .resume_from_step = kept}, {});
    resumed.start();
    resumed.write(sample_step(kept));
    resumed.flush();
    REQUIRE(run->state() == RunState::live);
    REQUIRE(std::ssize(TensorReader(run, "b").steps({})) == kept + 1);
    REQUIRE(text_of(*TensorReader(run, "a").value(kept, {})) == sample_bytes("a", kept));
  }
  munmap(shared, sizeof(Counter));
}

TEST_CASE("a reader beside a live writer sees only whole steps, and never a dead run") {
  constexpr std::int64_t steps = 120;
  const ScratchFolder folder;
  std::atomic<std::int64_t> flushed = -1;
  auto writing =
      std::async(std::launch::async, [&] { write_steps(folder.path(), flushed, steps); });
  while (flushed < 0 &&
         writing.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
  }
  const auto run = std::make_shared<RunReader>(folder.path());
  std::int64_t seen = 0;
  for (RunState state = RunState::live; state == RunState::live;) {
    const std::int64_t promised = flushed;
    state = run->state();
    seen = check_steps(run, seen);
    REQUIRE(seen >= promised);
    REQUIRE(state != RunState::dead);
  }
  writing.get();
  CHECK(seen == steps);
}

TEST_CASE("where no lock can be asked, a run is dead once it has long been silent") {
  const ScratchFolder folder;
  const WorkerFiles files{folder.path()};
  LogWriter({.folder = folder.path()}, {}).start();
  std::filesystem::remove(files.lock());
  std::filesystem::create_symlink(files.lock(), files.lock());  // Opening it fails.
  RunReader run(folder.path());
  CHECK(run.state() == RunState::live);
  last_write_time(files.segment(0), last_write_time(files.segment(0)) - std::chrono::minutes(31));
  CHECK(run.state() == RunState::dead);
}

/// While this object exists, the process can open only a few more files.
class FewDescriptors {
 public:
  FewDescriptors() {
    getrlimit(RLIMIT_NOFILE, &before_);
    const rlimit few{24, before_.rlim_max};
    setrlimit(RLIMIT_NOFILE, &few);
  }
  ~FewDescriptors() { setrlimit(RLIMIT_NOFILE, &before_); }

 private:
  rlimit before_{};
};

TEST_CASE("512 workers merge with few descriptors, and a dead one holds up none of the others") {
  constexpr std::int64_t workers = 512;
  constexpr std::int64_t dead = 100;
  const ScratchFolder folder;
  const auto info = std::make_shared<const TensorInfo>(TensorInfo{.name = "x"});
  for (std::int64_t rank = 0; rank < workers; ++rank) {
    LogWriter log({.folder = folder.path(), .header = {0, rank, workers, workers}}, {});
    log.start();
    for (std::int64_t step = 0; step < (rank == dead ? 1 : 2); ++step) {
      const auto value = raw_measurement(std::string(1, static_cast<char>(rank % 128)));
      log.write({{Mode::TRAIN, step, step}, {{info, 0, value}}, {}, true});
    }
    rank == dead ? log.flush() : log.finish(SegmentEnd::closed);
  }
  const FewDescriptors few;
  const auto run = std::make_shared<RunReader>(folder.path());
  CHECK(run->state() == RunState::dead);
  run->wait_for_steps(std::array<std::int64_t, 1>{1}, {}, {});
  const TensorReader tensor(run, "x");
  constexpr double sum = 4 * (127 * 128 / 2.0);
  CHECK(std::get<double>(tensor.reduction_value(0, "sum", {.worker = "all"})) == sum);
  CHECK(std::get<double>(tensor.reduction_value(1, "sum", {.worker = "all"})) == sum - dead);
  CHECK(std::ssize(tensor.workers(1, {})) == workers - 1);
}

TEST_CASE("a length field past the limit or the file's end costs only its record") {
  const ScratchFolder folder;
  {
    LogWriter log({.folder = folder.path()}, {});
    log.start();
    log.write(sample_step(0));
    log.flush();
  }
  const auto segment = WorkerFiles{folder.path()}.segment(0);
  std::string bytes = read_file(segment);
  const auto [payload, message, warnings] =
      GENERATE(table<std::uint64_t, std::uint64_t, std::size_t>(
          {{0, 0xFFFF'FFFF, 1}, {0, max_message_bytes, 0}, {0xFFFF'FFFF'FFFF, 0, 0}}));
  const auto field = [](std::uint64_t number, std::size_t size) {
    return std::string(reinterpret_cast<const char*>(&number), size);
  };
  const std::string header = "\xF7t" + field(payload, 6) + field(message, 4) + field(0, 4);
  bytes += header + field(crc32c(field(bytes.size(), 8) + header), 4);
  write_file(segment, bytes);
  const Reading reading = read_sample(folder.path());
  CHECK(reading.right == 2);
  CHECK(reading.warnings.size() == warnings);
}

TEST_CASE("a shape that does not fit its bytes, or the limits, is never returned") {
  using Shape = std::vector<std::int64_t>;
  const ScratchFolder folder;
  LogWriter log({.folder = folder.path()}, {});
  log.start();
  Batch batch = sample_step(0);
  batch.values[0].measurement = raw_measurement("x");
  batch.values[0].measurement.shape = GENERATE(
      Shape{2}, Shape{1LL << 40}, Shape{1LL << 32, 1LL << 32}, Shape{-1, -1}, Shape(65, 1));
  log.write(batch);
  log.flush();
  const Reading reading = read_sample(folder.path());
  CHECK(reading.right == 1);
  CHECK(reading.wrong == 0);
  CHECK(reading.warnings.size() == 1);
}

}  // namespace
}  // namespace tensortap::detail
