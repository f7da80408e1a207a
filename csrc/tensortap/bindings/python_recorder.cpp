#include "tensortap/bindings/python_recorder.h"

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <string>
#include <utility>

#include "tensortap/bindings/python_sources.h"

namespace tensortap::detail {
namespace {

using Tensors = c10::SmallVector<KeyedTensor, 4>;

bool is_plain(py::handle object) {
  return object.is_none() || PyBool_Check(object.ptr()) || PyLong_CheckExact(object.ptr()) ||
         PyFloat_CheckExact(object.ptr());
}

// Containers and subclasses are left to Python. Most calls have none.
void flatten_in_python(const PythonRecorder& owner, py::handle key, py::handle object,
                       Tensors& into) {
  if (is_plain(object)) return;
  for (const py::handle entry : owner.flatten(key, object)) {
    const auto pair = py::reinterpret_borrow<py::tuple>(entry);
    if (const auto* tensor = as_tensor(pair[1]))
      into.push_back({pair[0].cast<std::string>(), *tensor});
  }
}

// Transformer blocks take keyword arguments and return tuples. For the light watch it is enough to
// search that one level, which is much faster here than in Python.
void flatten_shallow(std::string key, py::handle object, Tensors& into) {
  constexpr Py_ssize_t longest = 16;
  if (const auto* tensor = as_tensor(object)) {
    into.push_back({key.empty() ? "0" : std::move(key), *tensor});
  } else if (PyTuple_Check(object.ptr()) || PyList_Check(object.ptr())) {
    for (Py_ssize_t i = 0; i < std::min(PySequence_Fast_GET_SIZE(object.ptr()), longest); ++i) {
      if (const auto* item = as_tensor(PySequence_Fast_GET_ITEM(object.ptr(), i))) {
        into.push_back({(key.empty() ? key : key + '.') + std::to_string(i), *item});
      }
    }
  } else if (key.empty() && PyDict_Check(object.ptr())) {
    for (const auto& [name, value] : py::reinterpret_borrow<py::dict>(object)) {
      if (!is_plain(value) && PyUnicode_CheckExact(name.ptr()) && PyUnicode_IS_ASCII(name.ptr()) &&
          PyUnicode_GET_LENGTH(name.ptr()) > 0 && PyUnicode_GET_LENGTH(name.ptr()) < 100) {
        flatten_shallow(name.cast<std::string>(), value, into);
      }
    }
  }
}

void flatten_inputs(const PythonRecorder& owner, py::handle args, py::handle kwargs,
                    bool is_shallow, Tensors& into) {
  if (PyTuple_Check(args.ptr())) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args.ptr()); ++i) {
      const py::handle argument = PyTuple_GET_ITEM(args.ptr(), i);
      if (const auto* tensor = as_plain_tensor(argument)) {
        into.push_back({std::to_string(i), *tensor});
      } else if (is_shallow) {
        flatten_shallow(std::to_string(i), argument, into);
      } else {
        flatten_in_python(owner, py::int_(i), argument, into);
      }
    }
  }
  if (!PyDict_Check(kwargs.ptr()) || PyDict_GET_SIZE(kwargs.ptr()) == 0) return;
  is_shallow ? flatten_shallow({}, kwargs, into)
             : flatten_in_python(owner, py::none(), kwargs, into);
}

// Non-strict export runs the hooks themselves, on fake tensors and under a dispatch mode.
bool is_exporting() {
  constexpr c10::DispatchKeySet modes{c10::DispatchKey::Python, c10::DispatchKey::PreDispatch};
  return c10::impl::tls_local_dispatch_key_set().included_.has_any(modes) &&
         py::module_::import("torch.compiler").attr("is_compiling")().cast<bool>();
}

void report(const Reporter& reporter, PyObject* const* arguments) {
  PythonRecorder& owner = *reporter.owner;
  const CallNeeds needs = owner.needs_of(*reporter.layer, reporter.phase);
  if (needs.call && !is_exporting()) {
    Tensors inputs;
    Tensors outputs;
    // The arrays of another framework become tensors only in Python.
    const bool is_shallow = needs.is_shallow && owner.has_torch_tensors;
    if (needs.inputs) flatten_inputs(owner, arguments[0], arguments[1], is_shallow, inputs);
    if (needs.outputs) {
      if (const auto* tensor = as_plain_tensor(arguments[2])) {
        outputs.push_back({"0", *tensor});
      } else if (is_shallow) {
        flatten_shallow({}, arguments[2], outputs);
      } else {
        flatten_in_python(owner, py::none(), arguments[2], outputs);
      }
    }
    {
      const py::gil_scoped_release released;
      owner.recorder->report(&Recording::on_call, *reporter.layer, reporter.phase,
                             CallTensors{inputs, outputs});
    }
    // A compiled graph gives no `args`, and describes its calls by itself.
    if (owner.recorder->awaits_arguments(*reporter.layer) && PyTuple_Check(arguments[0])) {
      const auto text =
          owner.describe(py::handle(arguments[0]), py::handle(arguments[1])).cast<std::string>();
      const py::gil_scoped_release released;
      owner.recorder->report(&Recording::describe_arguments, *reporter.layer, text);
    }
  }
  if (owner.recorder->has_pending_messages()) owner.deliver();
}

/// The reporter is stored within the Python object, since a second object would cost a cache miss
/// at every call.
struct ReporterObject {
  PyObject base;
  vectorcallfunc call;
  Reporter reporter;
};

PyObject* call_reporter(PyObject* self, PyObject* const* arguments, std::size_t flags,
                        PyObject* /*keywords*/) {
  const Reporter& reporter = reporter_of(self);
  const Py_ssize_t count = PyVectorcall_NARGS(flags);
  try {
    if (count != (reporter.phase == Phase::after ? 3 : 2)) throw py::type_error("wrong arguments");
    report(reporter, arguments);
    Py_RETURN_NONE;
  } catch (const abi::__forced_unwind&) {
    throw;  // Python is ending this daemon thread.
  } catch (...) {
    py::detail::try_translate_exceptions();
    return nullptr;
  }
}

PyTypeObject* reporter_type() {
  static PyTypeObject type{
      .ob_base = {PyObject_HEAD_INIT(nullptr) 0},
      .tp_name = "tensortap._capture.Reporter",
      .tp_basicsize = sizeof(ReporterObject),
      .tp_dealloc =
          [](PyObject* self) {
            std::destroy_at(&reinterpret_cast<ReporterObject*>(self)->reporter);
            PyObject_Free(self);
          },
      .tp_vectorcall_offset = offsetof(ReporterObject, call),
      .tp_call = PyVectorcall_Call,
      .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL};
  if (PyType_Ready(&type) != 0) throw py::error_already_set();
  return &type;
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): only pybind11's set-up throws, and that has run.
PythonRecorder::~PythonRecorder() {
  without_gil([this] { recorder.reset(); });
  const py::gil_scoped_acquire gil;
  flatten = deliver = describe = py::object();
}

const Reporter& reporter_of(py::handle function) {
  return reinterpret_cast<ReporterObject*>(function.ptr())->reporter;
}

py::object to_python(Reporter reporter) {
  auto* object = PyObject_New(ReporterObject, reporter_type());
  if (object == nullptr) throw py::error_already_set();
  object->call = call_reporter;
  std::construct_at(&object->reporter, std::move(reporter));
  return py::reinterpret_steal<py::object>(&object->base);
}

}  // namespace tensortap::detail
