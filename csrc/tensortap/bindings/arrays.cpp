#include "tensortap/bindings/arrays.h"

#include <algorithm>
#include <array>
#include <limits>
#include <memory>
#include <variant>

namespace tensortap::detail {
namespace {

constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

// Up to this size, copying the bytes is faster than giving them to NumPy with a capsule.
constexpr std::size_t max_copied_bytes = 1024;

py::dtype numpy_type(DType dtype) {
  // These are never released, because the interpreter ends before static objects are destroyed.
  static std::array<py::handle, static_cast<std::size_t>(last_dtype) + 1> known;
  auto& type = known[static_cast<std::size_t>(dtype)];
  if (!type) type = py::dtype(std::string(name_of(dtype))).release();
  return py::reinterpret_borrow<py::dtype>(type);
}

struct Column {
  std::string name;
  std::vector<double> numbers;
};

// Most rows have the same columns, so this tries the position `likely` first.
std::vector<double>& column_named(std::vector<Column>& columns, const std::string& name,
                                  std::size_t likely) {
  if (likely < columns.size() && columns[likely].name == name) return columns[likely].numbers;
  const auto found = std::ranges::find(columns, name, &Column::name);
  return (found != columns.end() ? *found : columns.emplace_back(Column{name})).numbers;
}

}  // namespace

py::array to_array(const StoredValue& stored) {
  if (const auto* imported = as_imported(stored); imported != nullptr && imported->strings) {
    py::list items;
    for (const auto& text : *imported->strings) items.append(py::str(text));
    return py::module_::import("numpy").attr("array")(items, "str");
  }
  const Bytes& raw = *stored.raw;
  const DType dtype = stored.dtype;
  const bool is_complex = dtype == DType::complex32;
  if (is_complex || dtype == DType::bfloat16 || name_of(dtype).starts_with("float8")) {
    py::array wide(py::dtype(is_complex ? "complex64" : "float32"), stored.shape);
    widen_to_float(raw.data.get(), is_complex ? DType::float16 : dtype,
                   wide.nbytes() / sizeof(float), static_cast<float*>(wide.mutable_data()));
    return wide;
  }
  if (raw.size <= max_copied_bytes) {
    py::array copy(numpy_type(dtype), stored.shape);
    std::copy_n(raw.data.get(), raw.size, static_cast<std::byte*>(copy.mutable_data()));
    return copy;
  }
  const py::capsule owner(new Bytes(raw), [](void* bytes) { delete static_cast<Bytes*>(bytes); });
  return {numpy_type(dtype), stored.shape, raw.data.get(), owner};
}

py::dict to_columns(const TensorReader& tensor, const Scope& scope) {
  std::vector<std::int64_t> modes;
  std::vector<std::int64_t> steps;
  std::vector<std::int64_t> globals;
  std::vector<std::int64_t> sizes;
  std::vector<double> times;
  std::vector<double> scales;
  std::vector<Column> reductions;
  py::list workers;
  py::str worker;
  const std::string* last_worker = nullptr;
  tensor.for_each_row(scope, [&](const std::string& worker_name, const StoredValue& stored) {
    std::size_t position = 0;
    const auto put = [&](const std::string& name, double number) {
      auto& column = column_named(reductions, name, position++);
      column.resize(steps.size(), not_a_number);
      column.push_back(number);
    };
    const auto* imported = as_imported(stored);
    double size = imported == nullptr || imported->has_shape ? 1 : -1;
    for (const auto length : stored.shape) size *= static_cast<double>(length);
    if (is_single(stored)) put("value", single_value(stored));
    for (const auto& [name, number] : stored.row_numbers()) {
      put(name, std::visit([](auto held) { return static_cast<double>(held); }, number));
    }
    if (std::exchange(last_worker, &worker_name) != &worker_name) worker = worker_name;
    workers.append(worker);
    modes.push_back(static_cast<std::int64_t>(stored.end.step.mode));
    steps.push_back(stored.end.step.number);
    globals.push_back(stored.end.step.global);
    sizes.push_back(static_cast<std::int64_t>(std::min(size, 0x1p62)));
    times.push_back(stored.end.wall_time);
    scales.push_back(stored.end.loss_scale);
  });

  py::dict numbers;
  for (auto& [name, column] : reductions) {
    column.resize(steps.size(), not_a_number);
    numbers[to_text(name)] = to_array(column);
  }
  using namespace py::literals;
  return py::dict("worker"_a = workers, "mode"_a = to_array(modes), "step"_a = to_array(steps),
                  "global_step"_a = to_array(globals), "numel"_a = to_array(sizes),
                  "wall_time"_a = to_array(times), "loss_scale"_a = to_array(scales),
                  "reductions"_a = numbers);
}

}  // namespace tensortap::detail
