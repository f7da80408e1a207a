#include <atomic>
#include <future>
#include <thread>

#include "catch.h"
#include "sample_run.h"
#include "scratch_folder.h"
#include "tensortap/base/error.h"

namespace tensortap::detail {
namespace {

using namespace std::chrono_literals;

/// The real disk, with a callback before each operation. It may throw, wait, or shorten a write.
class ScriptedDisk final : public Disk {
 public:
  using Script = std::function<std::size_t(std::size_t bytes)>;
  explicit ScriptedDisk(Script script) : script_(std::move(script)) {}

  std::unique_ptr<OutputFile> create(const std::filesystem::path& path) override {
    script_(0);
    return std::make_unique<File>(real_disk()->create(path), script_);
  }

 private:
  struct File final : OutputFile {
    File(std::unique_ptr<OutputFile> file, Script& given) : real(std::move(file)), script(given) {}
    std::size_t write_some(std::string_view bytes) override {
      return real->write_some(bytes.substr(0, script(bytes.size())));
    }
    void sync() override { script(0); }
    void close() override { script(0); }
    bool is_at_its_path() const override { return real->is_at_its_path(); }
    std::unique_ptr<OutputFile> real;
    Script& script;
  };
  Script script_;
};

struct Fixture {
  Writer& start(ScriptedDisk::Script script, WriterOptions options = {}) {
    options.log.folder = folder.path();
    options.log.disk = std::make_shared<ScriptedDisk>(std::move(script));
    writer.emplace(std::move(options), warnings).start();
    return *writer;
  }
  ScratchFolder folder;
  std::shared_ptr<Warnings> warnings = std::make_shared<Warnings>();
  std::optional<Writer> writer;
};

/// Lets the segment's header be written, and then blocks every write until `open` is called.
struct Valve {
  ScriptedDisk::Script script() {
    return [opened = opening.get_future().share(), calls = 0](std::size_t bytes) mutable {
      if (++calls > 2) opened.wait();
      return bytes;
    };
  }
  void open() { opening.set_value(); }
  std::promise<void> opening;
};

/// A copy from a device, which the test can finish or make fail.
class ScriptedTransfer final : public Transfer,
                               public Pending,
                               public std::enable_shared_from_this<ScriptedTransfer> {
 public:
  bool ready() const override { return has_arrived; }
  const std::byte* bytes() const override { return nullptr; }
  std::string device() const override { return "cuda:3"; }
  std::string error() const override { return error_is_known_ ? "device-side assert" : ""; }
  void ask_for_error() const override {
    error_is_known_ = has_failed.load();
    if (std::this_thread::get_id() != training_thread_) asked_by_writer = true;
  }

  std::shared_ptr<const Transfer> awaited() const override {
    return has_arrived ? nullptr : shared_from_this();
  }
  void finish(Measurement& /*measurement*/) const override {}

  std::atomic<bool> has_arrived = false;
  std::atomic<bool> has_failed = false;
  mutable std::atomic<bool> asked_by_writer = false;

 private:
  std::thread::id training_thread_ = std::this_thread::get_id();
  mutable std::atomic<bool> error_is_known_ = false;
};

/// Pushes five steps, of which only the fourth depends on the transfer.
void push_steps(Writer& writer, const std::shared_ptr<ScriptedTransfer>& transfer) {
  for (std::int64_t step = 0; step < 5; ++step) {
    Batch batch = sample_step(step);
    if (step == 3) batch.values[1].measurement.pending = transfer;
    writer.push(std::move(batch));
  }
}

TEST_CASE("flush returns once all that was pushed can be read") {
  Fixture fixture;
  Writer& writer = fixture.start([](std::size_t bytes) { return std::min<std::size_t>(bytes, 7); });
  for (std::int64_t step = 0; step < 5; ++step) {
    writer.push(sample_step(step));
    REQUIRE(writer.flush());
    CHECK(read_sample(fixture.folder.path()).right == 2 * (step + 1));
  }
  writer.close();
  CHECK(RunReader(fixture.folder.path()).state() == RunState::finished);
}

TEST_CASE(
    "a failure of any operation gives one warning, is thrown by close, and spares earlier steps") {
  constexpr std::int64_t steps = 4;
  const bool recovers = GENERATE(false, true);
  bool failed = true;
  // The first two operations belong to `start`, which throws to its caller.
  for (int failing = 3; failed; ++failing) {
    INFO("operation " << failing);
    std::atomic<int> calls = 0;
    Fixture fixture;
    Writer& writer = fixture.start(
        [&](std::size_t bytes) {
          ++calls;
          if (calls == failing || (calls > failing && !recovers)) {
            throw Error(Error::Kind::storage, "No space left on device.");
          }
          return calls == failing - 1 && calls > 2 ? bytes / 2 + 1 : bytes;
        },
        {.log = {.limits = {.values = 6}}});
    std::int64_t flushed = 0;
    for (std::int64_t step = 0; step < steps; ++step) {
      writer.push(sample_step(step));
      flushed += writer.flush() ? 1 : 0;
    }
    try {
      writer.close();
      failed = false;
      CHECK(failing > 10);
    } catch (const Error& error) {
      CHECK_THAT(error.what(), mentions("No space left"));
    }
    CHECK(fixture.warnings->take().size() == (failed ? 1 : 0));
    CHECK(failed == (calls >= failing));
    const Reading reading = read_sample(fixture.folder.path());
    CHECK(reading.right >= 2 * flushed);
    CHECK(reading.right % 2 == 0);
    CHECK(reading.wrong == 0);
  }
}

TEST_CASE("a segment that cannot be sorted stays as it is") {
  struct NoRoomForDrafts final : Disk {
    std::unique_ptr<OutputFile> create(const std::filesystem::path& path) override {
      return (path.string().ends_with("-draft") ? &full : real.get())->create(path);
    }
    std::shared_ptr<Disk> real = real_disk();
    ScriptedDisk full{[](std::size_t bytes) {
      if (bytes > 0) throw Error(Error::Kind::storage, "No space left on device.");
      return bytes;
    }};
  };
  const ScratchFolder folder;
  write_sample({.folder = folder.path(),
                .limits = {.min_sorted_bytes = 0},
                .disk = std::make_shared<NoRoomForDrafts>()},
               3);
  CHECK(read_sample(folder.path()).right == 6);
  CHECK_FALSE(path_exists(WorkerFiles{folder.path()}.draft(0)));
}

TEST_CASE("a full queue makes the caller wait, and nothing is dropped") {
  Valve valve;
  Fixture fixture;
  std::int64_t pushed = 0;
  std::optional<std::int64_t> pushed_at_first_wait;
  constexpr std::size_t record = 100'000;
  const auto on_wait = [&] {
    if (!pushed_at_first_wait) valve.open();
    pushed_at_first_wait = pushed_at_first_wait.value_or(pushed);
    return false;
  };
  Writer& writer =
      fixture.start(valve.script(), {.max_queue_bytes = 4 * record, .interrupted = on_wait});
  for (; pushed < 20; ++pushed) {
    Batch batch = sample_step(pushed);
    batch.values[0].measurement = raw_measurement(std::string(record, 'x'));
    writer.push(std::move(batch));
  }
  writer.close();
  CHECK(pushed_at_first_wait.value_or(pushed) <= 4);
  CHECK(RunReader(fixture.folder.path()).steps({}).size() == 20);
}

TEST_CASE("a disk that makes no progress stops the recording, not the caller") {
  Valve valve;
  Fixture fixture;
  Writer& writer = fixture.start(valve.script(), {.patience = 100ms});
  writer.push(sample_step(0));
  CHECK_FALSE(writer.flush());
  writer.push(sample_step(1));
  CHECK(fixture.warnings->take().size() == 1);
  valve.open();
  CHECK_THROWS_WITH(writer.close(), mentions("nothing could be written"));
}

TEST_CASE("a device that fails or hangs is named, and every earlier step is kept") {
  const auto transfer = std::make_shared<ScriptedTransfer>();
  Fixture fixture;
  const auto whole = [](std::size_t bytes) { return bytes; };
  const bool flushes = GENERATE(true, false);
  std::string cause;
  SECTION("an error") {
    transfer->has_failed = true;
    push_steps(fixture.start(whole), transfer);
    cause = "has failed (device-side assert)";
  }
  SECTION("a hang") {
    push_steps(fixture.start(whole, {.patience = 1s}), transfer);
    cause = "may be hung";
  }
  SECTION("a hang that the training thread has found") {
    push_steps(fixture.start(whole), transfer);
    fixture.writer->stop_for_device(transfer->describe_hang(60s));
    cause = "may be hung";
  }
  if (flushes) CHECK_FALSE(fixture.writer->flush());
  CHECK_THROWS_WITH(fixture.writer->close(),
                    mentions(cause) && mentions("cuda:3") && !mentions("disk"));
  CHECK(fixture.warnings->take().size() == 1);
  CHECK_FALSE(transfer->asked_by_writer);
  const Reading reading = read_sample(fixture.folder.path());
  CHECK(reading.right == 6);
  CHECK(reading.wrong == 0);
}

TEST_CASE("earlier steps can be read while the writer waits for a device") {
  const auto transfer = std::make_shared<ScriptedTransfer>();
  Fixture fixture;
  const auto on_wait = [&] {
    if (read_sample(fixture.folder.path()).right == 6) transfer->has_arrived = true;
    return false;
  };
  Writer& writer = fixture.start([](std::size_t bytes) { return bytes; }, {.interrupted = on_wait});
  push_steps(writer, transfer);
  writer.close();
  CHECK(read_sample(fixture.folder.path()).right == 10);
  CHECK(fixture.warnings->take().empty());
}

TEST_CASE("an interrupt ends a wait and loses nothing") {
  Valve valve;
  Fixture fixture;
  std::atomic<bool> interrupting = true;
  Writer& writer =
      fixture.start(valve.script(), {.interrupted = [&] { return interrupting.load(); }});
  writer.push(sample_step(0));
  CHECK_FALSE(writer.flush());
  interrupting = false;
  valve.open();
  CHECK(writer.flush());
  CHECK(read_sample(fixture.folder.path()).right == 2);
}

TEST_CASE("a step whose end never came is not read") {
  const ScratchFolder folder;
  {
    Writer writer({.log = {.folder = folder.path()}}, std::make_shared<Warnings>());
    writer.start();
    writer.push(sample_step(0));
    Batch part = sample_step(1);
    part.ends_step = false;
    writer.push(std::move(part));
  }
  CHECK(read_sample(folder.path()).right == 2);
}

}  // namespace
}  // namespace tensortap::detail
