#include "tensortap/bindings/arrays.h"

#include <algorithm>
#include <array>
#include <memory>
#include <variant>

namespace tensortap::detail {
namespace {

// Up to this size, copying the bytes is faster than giving them to NumPy with a capsule.
constexpr std::size_t max_copied_bytes = 1024;

py::dtype numpy_type(DType dtype) {
  // These are never released, because the interpreter ends before static objects are destroyed.
  static std::array<py::handle, static_cast<std::size_t>(last_dtype) + 1> known;
  auto& type = known[static_cast<std::size_t>(dtype)];
  if (!type) type = py::dtype(std::string(name_of(dtype))).release();
  return py::reinterpret_borrow<py::dtype>(type);
}

}  // namespace

Elements::Elements(const StoredValue& stored) : dtype(stored.dtype), shape(stored.shape) {
  if (stored.raw) {
    contents = *stored.raw;
  } else {
    contents = *as_imported(stored)->strings;
  }
}

py::array to_array(const Elements& stored) {
  if (const auto* strings = std::get_if<std::vector<std::string>>(&stored.contents)) {
    py::list items;
    for (const auto& text : *strings) items.append(py::str(text));
    return py::module_::import("numpy").attr("array")(items, "str");
  }
  const auto& raw = std::get<Bytes>(stored.contents);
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

}  // namespace tensortap::detail
