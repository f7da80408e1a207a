#include "harness.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iterator>

#include "scratch_folder.h"
#include "tensortap/base/error.h"
#include "tensortap/store/crc32c.h"
#include "tensortap/store/smdebug/steps.h"
#include "tensortap/store/table_reader.h"
#include "tensortap/store/tensor_reader.h"
#include "tensortap/store/tensorboard/events.h"

namespace fuzz {
namespace {

using namespace tensortap;
using namespace tensortap::detail;

std::filesystem::path fresh_file(const std::string& name) {
  static const ScratchFolder folder;
  auto path = folder.path() / name;
  if (name.empty()) return path;
  std::filesystem::create_directories(path.parent_path());
  std::filesystem::remove(path);
  return path;
}

template <typename Action>
void attempt(const Action& action) {
  try {
    action();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer.
  }
}

// The bindings build an array of this shape on these bytes, so the sizes must agree.
void check_value(std::int64_t /*step*/, const StoredValue& value) {
  std::size_t bytes = value.raw ? size_of(value.dtype) : 1;
  for (const auto length : value.shape) bytes *= static_cast<std::size_t>(length);
  const std::size_t held = value.raw
                               ? value.raw->size
                               : dynamic_cast<const smdebug::ImportedValue&>(value).strings->size();
  if (bytes != held) std::abort();
  if (value.raw) crc32c({reinterpret_cast<const char*>(value.raw->data.get()), bytes});
}

void read_tensor(const TensorReader& tensor) {
  attempt([&] { tensor.for_each_value({Mode::GLOBAL}, check_value); });
  const auto steps = tensor.steps({});
  if (steps.empty()) return;
  const Scope all{.worker = "all"};
  attempt([&] { tensor.shape(steps.front(), all); });
  attempt([&] { tensor.reduction_values(steps.front(), all); });
  attempt([&] { tensor.histogram(steps.back(), all); });
  for (const char* name : {"abs_std", "median", "dead_units"}) {
    attempt([&] { tensor.reduction_value(steps.back(), name, {}); });
  }
}

void read_table(const std::shared_ptr<RunReader>& run, const std::optional<std::string>& worker) {
  const TableReader table(run, {run->tensor_names({}), Mode::GLOBAL, worker});
  const auto steps = table.steps().numbers;
  table.possible_columns();
  auto names = table.saved_columns(steps);
  names.resize(std::min<std::size_t>(names.size(), 20));
  names.insert(names.end(), {"numel", "_shape_id", "_is_raw", "wall_time", "abs_std"});
  const std::vector<TableColumn> columns(names.begin(), names.end());
  const std::size_t size = table.rows() * steps.size();
  std::vector<double> numbers(columns.size() * size);
  std::vector<double*> arrays(columns.size());
  for (std::size_t i = 0; i < arrays.size(); ++i) arrays[i] = numbers.data() + i * size;
  std::vector<std::uint8_t> saved(columns.size() * table.rows());
  TableCells cells(columns, arrays, size, saved, true);
  table.read(steps, cells);
}

void make_events(WorkerLog& log) {
  TagKinds kinds;
  for (const auto& name : log.names()) {
    const auto& tensor = *log.tensor(name);
    log.for_each_step(tensor, Mode::GLOBAL, [&](const WorkerLog::Location& location) {
      const auto value = log.read_for_numbers(location, Detail::vectors);
      if (value) events_of(tensor.info, *value, value->saved_numbers(), value->end, 0, kinds);
    });
  }
}

}  // namespace

std::string_view take(std::string_view& input, std::string_view separator) {
  const auto part = input.substr(0, input.find(separator));
  input.remove_prefix(std::min(input.size(), part.size() + separator.size()));
  return part;
}

std::string read_file(const std::string& path) {
  std::ifstream in(path, std::ios::binary);
  if (!in) std::abort();
  return {std::istreambuf_iterator<char>(in), {}};
}

void write_file(const std::string& name, std::string_view bytes) {
  real_disk()->create(fresh_file(name))->write(bytes);
}

void write_frames(const std::string& name, std::string_view frames) {
  FrameWriter out(real_disk()->create(fresh_file(name)));
  while (!frames.empty()) {
    auto payload = take(frames, "\n--\n");
    const auto message = take(payload, "\n++\n");
    out.append(message, payload);
  }
  out.flush();
}

void read_run() {
  attempt([] {
    const auto run = std::make_shared<RunReader>(fresh_file(""));
    run->collections();
    run->first_nonfinite();
    for (const auto step : run->steps(Mode::GLOBAL)) {
      attempt([&] { run->step(Mode::GLOBAL, step); });
      attempt([&] { run->tensor_names({.step = step, .mode = Mode::GLOBAL}); });
    }
    for (const auto& [rank, log] : run->logs()) log.steps().counts_before_train_step(1);
    attempt([&] { read_table(run, {}); });
    attempt([&] { read_table(run, "all"); });
    for (auto& entry : run->logs()) attempt([&] { make_events(entry.second); });
    for (const auto& name : run->tensor_names({})) {
      attempt([&] { read_tensor(TensorReader(run, name)); });
    }
  });
}

}  // namespace fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  fuzz::run({reinterpret_cast<const char*>(data), size});
  return 0;
}
