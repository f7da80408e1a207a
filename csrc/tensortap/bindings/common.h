#pragma once

// Converts errors, warnings and configs between C++ and Python, for both Python modules.

#include <pybind11/pybind11.h>

#include <memory>
#include <string>
#include <vector>

#include "tensortap/base/options.h"

namespace tensortap::detail {

namespace py = pybind11;

class FileSystem;

/// Makes an Error from this module raise the matching class of tensortap._errors.
void translate_errors();
/// Gives each message to `warnings.warn`.
void warn(const std::vector<std::string>& messages);
/// Escapes any bytes that are not UTF-8, such as a path may hold.
py::str to_text(const std::string& text);
py::object to_python(const Finding& finding);

/// Takes a `Bucket` of tensortap._bucket.client or the like, which the caller must keep alive, or
/// None for the local file system. The result takes the GIL for each request, so a thread must
/// never wait for a reader's lock while it holds the GIL.
std::shared_ptr<FileSystem> to_file_system(py::handle bucket);

// These take the Python classes of the same names, whose fields have been checked already.
SaveConfig to_save_config(py::handle config);
ReductionConfig to_reduction_config(py::handle config);
Collection to_collection(py::handle collection);
/// Takes the checked keywords of a Hook. Those that are missing keep the defaults of Options.
Options to_options(const py::dict& options);

}  // namespace tensortap::detail
