#pragma once

// Converts a run's values to NumPy arrays.

#include <pybind11/numpy.h>

#include <variant>

#include "tensortap/bindings/common.h"
#include "tensortap/store/smdebug/steps.h"
#include "tensortap/store/tensor_reader.h"

namespace tensortap::detail {

/// Returns the value as smdebug's importer read it, or null if tensortap wrote it.
inline const smdebug::ImportedValue* as_imported(const StoredValue& value) {
  // This runs for each step of a tensor, and costs less than a dynamic_cast that fails.
  if (typeid(value) == typeid(StoredValue)) return nullptr;
  return dynamic_cast<const smdebug::ImportedValue*>(&value);
}

/// A value's elements, which can be kept until the GIL is held.
struct Elements {
  explicit Elements(const StoredValue& stored);

  DType dtype;
  std::vector<std::int64_t> shape;
  std::variant<Bytes, std::vector<std::string>> contents;
};

/// A dtype that NumPy lacks becomes float32 or complex64.
py::array to_array(const Elements& stored);

template <typename T>
py::array_t<T> to_array(const std::vector<T>& items) {
  return py::array_t<T>(std::ssize(items), items.data());
}

}  // namespace tensortap::detail
