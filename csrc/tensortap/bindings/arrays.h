#pragma once

// StoredValue values as NumPy arrays.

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

/// The raw value. A type that NumPy lacks is widened.
py::array to_array(const StoredValue& stored);

/// One tensor's rows as columns, each a list or an array. A reduction that a row lacks is NaN.
py::dict to_columns(const TensorReader& tensor, const Scope& scope);

template <typename T>
py::array_t<T> to_array(const std::vector<T>& items) {
  return py::array_t<T>(std::ssize(items), items.data());
}

}  // namespace tensortap::detail
