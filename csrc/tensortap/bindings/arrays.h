#pragma once

// Converts a run's values to NumPy arrays.

#include <pybind11/numpy.h>

#include "tensortap/bindings/common.h"
#include "tensortap/store/smdebug/steps.h"
#include "tensortap/store/tensor_reader.h"

namespace tensortap::detail {

/// Returns the value as smdebug's importer read it, or null if tensortap wrote it.
inline const smdebug::ImportedValue* as_imported(const StoredValue& value) {
  // This runs for each row of a table, and costs less than a dynamic_cast that fails.
  if (typeid(value) == typeid(StoredValue)) return nullptr;
  return dynamic_cast<const smdebug::ImportedValue*>(&value);
}

/// Returns the value's elements. A dtype that NumPy lacks becomes float32 or complex64.
py::array to_array(const StoredValue& stored);

/// Returns one tensor's table as a dict of columns. A reduction that a row lacks is NaN there.
py::dict to_columns(const TensorReader& tensor, const Scope& scope);

template <typename T>
py::array_t<T> to_array(const std::vector<T>& items) {
  return py::array_t<T>(std::ssize(items), items.data());
}

}  // namespace tensortap::detail
