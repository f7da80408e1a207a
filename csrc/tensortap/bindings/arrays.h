#pragma once

// Stored values as NumPy arrays.

#include <pybind11/numpy.h>

#include "tensortap/bindings/common.h"
#include "tensortap/store/tensor_reader.h"

namespace tensortap::detail {

/// The raw value. A type that NumPy lacks is widened.
py::array to_array(const Stored& measurement);

/// One tensor's rows as columns, each a list or an array. A reduction that a row lacks is NaN.
py::dict to_columns(const TensorReader& tensor, const Scope& scope);

template <typename T>
py::array_t<T> to_array(const std::vector<T>& items) {
  return py::array_t<T>(std::ssize(items), items.data());
}

}  // namespace tensortap::detail
