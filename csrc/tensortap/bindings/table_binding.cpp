#include <pybind11/stl.h>

#include "tensortap/bindings/arrays.h"
#include "tensortap/bindings/reading.h"
#include "tensortap/store/table_reader.h"

namespace tensortap::detail {
namespace {

using Steps = py::array_t<std::int64_t, py::array::c_style | py::array::forcecast>;

std::span<const std::int64_t> span_of(const Steps& steps) {
  return {steps.data(), static_cast<std::size_t>(steps.size())};
}

// The commands read thousands of arrays of one size. Fresh memory from the operating system would
// cost more than reading them, so a few that NumPy has freed are kept. The GIL guards them.
class Buffers {
 public:
  static py::array_t<double> array(py::ssize_t rows, py::ssize_t steps) {
    const auto size = static_cast<std::size_t>(rows * steps);
    if (size < smallest || size > largest) return py::array_t<double>({rows, steps});
    auto& spare = spare_buffers();
    const auto fits = [&](const Buffer* one) { return size <= one->size && one->size <= 2 * size; };
    const auto found = std::find_if(spare.rbegin(), spare.rend(), fits);
    Buffer* buffer = found != spare.rend() ? *found : new Buffer(size + size / 8);
    std::erase(spare, buffer);
    const py::capsule owner(buffer, [](void* freed) { keep(static_cast<Buffer*>(freed)); });
    return py::array_t<double>({rows, steps}, buffer->numbers.get(), owner);
  }

 private:
  static constexpr std::size_t smallest = std::size_t{1} << 14;
  static constexpr std::size_t largest = std::size_t{1} << 19;
  static constexpr std::size_t most_kept = std::size_t{1} << 23;

  struct Buffer {
    explicit Buffer(std::size_t count)
        : size(count), numbers(std::make_unique_for_overwrite<double[]>(count)) {}
    std::size_t size;
    std::unique_ptr<double[]> numbers;
  };

  static std::vector<Buffer*>& spare_buffers() {
    static auto* const spare = new std::vector<Buffer*>;  // An array may be freed during exit.
    return *spare;
  }

  static void keep(Buffer* buffer) {
    auto& spare = spare_buffers();
    spare.push_back(buffer);
    std::size_t total = 0;
    for (const Buffer* one : spare) total += one->size;
    while (total > most_kept) {
      total -= spare.front()->size;
      delete spare.front();
      spare.erase(spare.begin());
    }
  }
};

// Returns an array for each column, and flags of tensors by columns that say which were saved.
auto read_columns(const TableReader& table, const Steps& steps,
                  const std::vector<std::string>& names, bool computes) {
  const std::vector<TableColumn> columns(names.begin(), names.end());
  const auto rows = static_cast<py::ssize_t>(table.rows());
  py::list arrays;
  std::vector<double*> places;
  for (std::size_t i = 0; i < columns.size(); ++i) {
    auto array = Buffers::array(rows, steps.size());
    places.push_back(array.mutable_data());
    arrays.append(array);
  }
  py::array_t<bool> saved({rows, std::ssize(columns)});
  const std::span flags(reinterpret_cast<std::uint8_t*>(saved.mutable_data()), saved.size());
  const auto numbers = span_of(steps);
  read(table.run(), [&] {
    TableCells cells(columns, places, table.rows() * numbers.size(), flags, computes);
    table.read(numbers, cells);
  });
  return std::pair(arrays, saved);
}

}  // namespace

void bind_table(py::module_& module) {
  py::class_<Cursor>(module, "Cursor")
      .def_readonly("tensor_changes", &Cursor::tensor_changes)
      .def("extends", &Cursor::extends);

  module.def("check_column", [](const std::string& name) { TableColumn{name}; });

  py::class_<TableReader>(module, "Table")
      .def(py::init([](const std::shared_ptr<RunReader>& run, std::vector<std::string> names,
                       int mode, MaybeText worker, bool is_exact_mode, bool is_any_worker,
                       std::optional<Cursor> after, std::optional<Cursor> until) {
             TableQuery query{std::move(names), *to_mode(mode),   std::move(worker), is_exact_mode,
                              is_any_worker,    std::move(after), std::move(until)};
             return read(*run, [&] { return TableReader(run, std::move(query)); });
           }),
           py::keep_alive<1, 2>())
      .def("present",
           [](const TableReader& table) {
             return read(table.run(), [&] { return table.present(); });
           })
      .def("steps",
           [](const TableReader& table, std::int64_t first, std::int64_t last) {
             const auto steps = read(table.run(), [&] { return table.steps(first, last); });
             return std::pair(to_array(steps.numbers), to_array(steps.segments));
           })
      .def("counts",
           [](const TableReader& table) {
             return read(table.run(), [&] { return table.counts(); });
           })
      .def("saved_columns",
           [](const TableReader& table, const Steps& steps) {
             const auto numbers = span_of(steps);
             return read(table.run(), [&] { return table.saved_columns(numbers); });
           })
      .def("possible_columns",
           [](const TableReader& table) {
             return read(table.run(), [&] { return table.possible_columns(); });
           })
      .def("has_histograms",
           [](const TableReader& table) {
             return read(table.run(), [&] { return table.has_histograms(); });
           })
      .def("read", read_columns);
}

}  // namespace tensortap::detail
