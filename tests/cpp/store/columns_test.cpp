// Tests chunks, sorted segments, files in pieces, and tables.

#include <cmath>

#include "catch.h"
#include "sample_run.h"
#include "scratch_folder.h"
#include "tensortap/base/text.h"
#include "tensortap/store/table_reader.h"

namespace tensortap::detail {
namespace {

constexpr SegmentLimits always_sorted{.min_sorted_bytes = 0};

double sum_of(std::int64_t tensor, std::int64_t step) {
  return std::sin(static_cast<double>(2001 * tensor + 2 * step) / 2);
}

/// Writes the statistics of tensors named "0", "1" and so on, whose sum is `sum_of`.
class WideRun {
 public:
  WideRun(const std::filesystem::path& folder, int tensors, SegmentLimits limits,
          std::shared_ptr<const Request> request = unowned(plain_request()))
      : log({.folder = folder, .limits = limits}, {}), request_(std::move(request)) {
    for (int i = 0; i < tensors; ++i) {
      names.push_back(std::to_string(i));
      infos_.push_back(std::make_shared<const TensorInfo>(TensorInfo{names.back()}));
    }
    log.start();
  }

  void write(std::int64_t first, std::int64_t end, double factor = 1) {
    for (std::int64_t step = first; step < end; ++step) {
      Batch batch{.step = {Mode::TRAIN, step, step}, .ends_step = true};
      for (std::int64_t i = 0; i < std::ssize(infos_); ++i) {
        Measurement measurement{DType::float32, {1}, request_};
        measurement.result.summary = {.finite = 1, .sum = factor * sum_of(i, step)};
        measurement.result.extras.assign(request_->extras().size(), sum_of(i, step));
        batch.values.push_back({infos_[i], batch.values.size(), std::move(measurement)});
      }
      log.write(batch);
    }
    log.flush();
  }

  LogWriter log;
  std::vector<std::string> names;

 private:
  std::vector<std::shared_ptr<const TensorInfo>> infos_;
  std::shared_ptr<const Request> request_;
};

struct Cells {
  std::vector<std::int64_t> steps;
  std::vector<double> numbers;
};

Cells read_column(const std::shared_ptr<RunReader>& run, TableQuery query,
                  const char* name = "mean") {
  const TableReader table(run, std::move(query));
  Cells found{table.steps().numbers};
  found.numbers.resize(table.rows() * found.steps.size());
  std::vector<std::uint8_t> saved(table.rows());
  const TableColumn column(name);
  const std::array arrays{found.numbers.data()};
  TableCells cells({&column, 1}, arrays, found.numbers.size(), saved, false);
  table.read(found.steps, cells);
  return found;
}

/// Returns how many of the cells hold `sum_of`. The others must be NaN.
std::size_t count_right(const Cells& cells) {
  std::size_t right = 0;
  std::size_t wrong = 0;
  for (std::size_t i = 0; i < cells.numbers.size(); ++i) {
    const auto tensor = static_cast<std::int64_t>(i / cells.steps.size());
    const double expected = sum_of(tensor, cells.steps[i % cells.steps.size()]);
    if (!std::isnan(cells.numbers[i])) ++(cells.numbers[i] == expected ? right : wrong);
  }
  REQUIRE(wrong == 0);
  return right;
}

TEST_CASE("a table has every value, however the run is cut into segments and chunks") {
  const auto [tensors, steps] = GENERATE(table<int, int>({{1, 70'000}, {70, 1000}, {9000, 5}}));
  const auto limits = GENERATE(SegmentLimits(always_sorted),
                               SegmentLimits{.values = 10'000, .min_sorted_bytes = 1 << 30},
                               SegmentLimits{.decoded_bytes = 100'000, .min_sorted_bytes = 0});
  const ScratchFolder folder;
  WideRun wide(folder.path(), tensors, limits);
  wide.write(0, steps);
  wide.log.finish(SegmentEnd::closed);
  const auto run = std::make_shared<RunReader>(folder.path());
  CHECK(count_right(read_column(run, {wide.names})) == std::size_t{1} * tensors * steps);
  const TensorReader last(run, wide.names.back());
  CHECK(std::ssize(last.steps({})) == steps);
  CHECK(std::get<double>(last.reduction_value(3, "mean", {})) == sum_of(tensors - 1, 3));
  CHECK(run->tensor_names({.step = 4}) == wide.names);
  CHECK(run->warnings().take().empty());
}

TEST_CASE("values with very many reductions get chunks of fewer rows") {
  std::vector<std::string> names;
  names.reserve(2000);
  for (int i = 0; i < 2000; ++i) names.push_back(concat("quantile", i / 20.0));
  const ScratchFolder folder;
  WideRun wide(folder.path(), 2, always_sorted, std::make_shared<const Request>(names));
  wide.write(0, 600);
  wide.log.finish(SegmentEnd::closed);
  const auto run = std::make_shared<RunReader>(folder.path());
  CHECK(count_right(read_column(run, {wide.names}, "median")) == 1200);
}

TEST_CASE("a reader goes on when the segment that it follows is sorted") {
  const ScratchFolder folder;
  WideRun wide(folder.path(), 30, always_sorted);
  wide.write(0, 200);
  const auto run = std::make_shared<RunReader>(folder.path());
  const Cursor before = run->cursor();
  wide.write(200, 300);
  wide.log.finish(SegmentEnd::closed);
  CHECK(count_right(read_column(run, {wide.names})) == 6000);  // It has not looked again yet.
  run->refresh();
  CHECK(run->cursor().extends(before));
  const Cells added = read_column(run, {.names = wide.names, .after = before});
  CHECK(added.steps.front() == 200);
  CHECK(count_right(added) == 3000);
  CHECK(run->warnings().take().empty());
}

TEST_CASE("a cursor counts blocks, so it finds a late value of an earlier step") {
  const ScratchFolder folder;
  WideRun wide(folder.path(), 2, always_sorted);
  wide.write(0, 5, -1);
  const auto run = std::make_shared<RunReader>(folder.path());
  const Cursor before = run->cursor();
  wide.write(1, 2);
  if (GENERATE(false, true)) wide.log.finish(SegmentEnd::closed);
  run->refresh();
  CHECK(count_right(read_column(run, {.names = wide.names, .after = before})) == 2);
  CHECK(read_column(run, {wide.names}).numbers[1] == sum_of(0, 1));
  CHECK(read_column(run, {.names = wide.names, .until = before}).numbers[1] == -sum_of(0, 1));
}

TEST_CASE("a damaged byte in a sorted segment costs at most one chunk") {
  const ScratchFolder folder;
  WideRun wide(folder.path(), 100, always_sorted);
  wide.write(0, 100);
  wide.log.finish(SegmentEnd::closed);
  const auto path = WorkerFiles{folder.path()}.segment(0);
  const std::string whole = read_file(path);
  for (std::size_t at = 0; at < whole.size(); at += at < 300 ? 7 : 499) {
    std::string damaged = whole;
    damaged[at] = static_cast<char>(~damaged[at]);
    write_file(path, damaged);
    const auto run = std::make_shared<RunReader>(folder.path());
    const std::size_t lost = 10'000 - count_right(read_column(run, {wide.names}));
    INFO("damage at " << at);
    REQUIRE(lost <= (run->warnings().take().empty() ? 0 : max_chunk_rows));
  }
}

TEST_CASE(
    "a sorted segment that is cut off shows only whole steps, and the rest once it is whole") {
  const ScratchFolder folder;
  WideRun wide(folder.path(), 1, always_sorted);
  wide.write(0, 20'000);
  wide.log.finish(SegmentEnd::closed);
  const auto path = WorkerFiles{folder.path()}.segment(0);
  const std::string whole = read_file(path);
  const auto [size, steps] =
      GENERATE_COPY(table<std::size_t, std::size_t>({{500, 0}, {whole.size() - 1, 16'000}}));
  write_file(path, whole.substr(0, size));
  const auto run = std::make_shared<RunReader>(folder.path());
  CHECK(run->steps({}).size() == steps);
  CHECK(count_right(read_column(run, {wide.names})) == steps);
  CHECK_THAT(run->warnings().take().at(0), mentions("is cut off"));
  write_file(path, whole);
  CHECK(run->steps({}).size() == 20'000);
}

TEST_CASE("pieces read as one file, and a missing one as damage") {
  const ScratchFolder folder;
  write_sample({.folder = folder.path()}, 20);
  const WorkerFiles files{folder.path()};
  const auto piece = [](const std::filesystem::path& path, std::size_t begin, std::size_t end) {
    return concat(path.string(), ".", begin, "-", end);
  };
  for (const auto& path : {files.segment(0), files.arrays(0)}) {
    const std::string whole = read_file(path);
    std::filesystem::remove(path);
    // The piece from 100 is left over from a merge.
    for (const auto& [begin, end] : {std::pair<std::size_t, std::size_t>{0, 700},
                                     {100, 300},
                                     {700, 1000},
                                     {1000, whole.size()}}) {
      write_file(piece(path, begin, end), whole.substr(begin, end - begin));
    }
  }
  CHECK(read_sample(folder.path()).right == 40);
  std::filesystem::remove(piece(files.segment(0), 700, 1000));
  const Reading reading = read_sample(folder.path());
  CHECK((reading.right >= 34 && reading.right < 40 && reading.wrong == 0));
  CHECK_FALSE(reading.warnings.empty());
}

}  // namespace
}  // namespace tensortap::detail
