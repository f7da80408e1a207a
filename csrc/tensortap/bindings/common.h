#pragma once

// What both Python modules need: errors, warnings and the configs.

#include <pybind11/pybind11.h>

#include <string>
#include <vector>

#include "tensortap/base/options.h"

namespace tensortap::detail {

namespace py = pybind11;

/// Makes an Error from this module raise the matching class of tensortap._errors.
void translate_errors();
/// Gives each message to `warnings.warn`.
void warn(const std::vector<std::string>& messages);
/// Never fails: bytes that are not UTF-8, as a path may hold, are escaped.
py::str to_text(const std::string& text);
py::object to_python(const Finding& finding);

// From the Python classes of the same names, whose types are already checked.
SaveConfig to_save_config(py::handle config);
ReductionConfig to_reduction_config(py::handle config);
Collection to_collection(py::handle collection);
Options to_options(py::handle options);

}  // namespace tensortap::detail
