#include "tensortap/bindings/python_sources.h"

#include <pybind11/stl.h>

#include <span>
#include <string_view>
#include <utility>

#include <torch/csrc/autograd/python_variable.h>

#include "tensortap/torch/prefetch.h"

namespace tensortap::detail {
namespace {

py::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

// None once its target is gone.
py::object target_of(py::handle weak) {
  return py::reinterpret_steal<py::object>(PyObject_CallNoArgs(weak.ptr()));
}

std::string_view view_of(py::handle text) {
  Py_ssize_t size = 0;
  const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (data == nullptr) throw py::error_already_set();
  return {data, static_cast<std::size_t>(size)};
}

/// A source may be destroyed on a thread that does not hold the GIL.
template <typename Source, typename... Arguments>
std::shared_ptr<Source> make_source(Arguments&&... arguments) {
  return {new Source(std::forward<Arguments>(arguments)...), [](Source* source) {
            if (Py_IsInitialized() == 0) return;
            const py::gil_scoped_acquire gil;
            delete source;
          }};
}

class PythonModel final : public ModelSource {
 public:
  explicit PythonModel(py::list modules) : modules_(std::move(modules)) {}

  bool is_training() override {
    static const py::handle training = interned("training");
    const py::gil_scoped_acquire gil;
    if (const py::object root = target_of(modules_[0]); !root.is_none()) {
      was_training_ = py::bool_(root.attr(training));
    }
    return was_training_;
  }

  void visit_state(const StateVisitor& visit) override { visit_tables(visit, 2); }
  void visit_parameters(const StateVisitor& visit) override { visit_tables(visit, 1); }

  // Torch tells hooks of no KeyboardInterrupt, so the Python stack is the only sure witness.
  bool is_reentered() override {
    const py::gil_scoped_acquire gil;
    const py::object root = target_of(modules_[0]);
    int calls = 0;
    auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    for (; frame && !frame.is_none(); frame = frame.attr("f_back")) {
      if (view_of(frame.attr("f_code").attr("co_name")) != "_call_impl") continue;
      calls += frame.attr("f_locals").attr("get")("self").is(root) ? 1 : 0;
    }
    return calls > 1;
  }

 private:
  void visit_tables(const StateVisitor& visit, std::size_t count) {
    const py::gil_scoped_acquire gil;
    static const std::array<std::pair<py::handle, TensorKind>, 2> tables{
        {{interned("_parameters"), TensorKind::parameter},
         {interned("_buffers"), TensorKind::buffer}}};
    // Each loop's cache misses overlap, which those of one loop over all the work would not.
    std::vector<py::object> modules;
    modules.reserve(modules_.size());
    for (const py::handle weak : modules_) prefetch(weak.ptr());
    for (const py::handle weak : modules_) modules.push_back(target_of(weak));
    for (std::size_t spec = 0; spec < modules.size(); ++spec) {
      if (modules[spec].is_none()) continue;
      for (const auto& [attribute, kind] : std::span(tables).first(count)) {
        py::object table = modules[spec].attr(attribute);
        // A scripted module has a stand-in for the dictionary.
        if (!PyDict_Check(table.ptr())) table = py::dict(table.attr("items")());
        for (const auto& [key, value] : py::reinterpret_borrow<py::dict>(table)) {
          if (const auto* tensor = as_tensor(value)) visit(spec, kind, view_of(key), *tensor);
        }
      }
    }
  }

  py::list modules_;
  bool was_training_ = true;
};

class PythonOptimizer final : public OptimizerSource {
 public:
  PythonOptimizer(py::object optimizer, py::object scaler)
      : optimizer_(std::move(optimizer)),
        scaler_(std::move(scaler)),
        has_scaler_(!scaler_.is_none()) {}

  void visit(const Visitor& visit) override {
    const py::gil_scoped_acquire gil;
    const py::object optimizer = target_of(optimizer_);
    if (optimizer.is_none()) return;
    // By identity, since hashing a tensor runs Python code.
    std::unordered_map<PyObject*, py::handle> states;
    const py::dict all_states(optimizer.attr("state"));
    for (const auto& [parameter, state] : all_states) states.emplace(parameter.ptr(), state);
    for (const py::handle group : optimizer.attr("param_groups")) {
      for (const py::handle parameter : group["params"]) {
        const auto* tensor = as_tensor(parameter);
        if (tensor == nullptr) continue;
        visit({}, *tensor);
        const auto state = states.find(parameter.ptr());
        if (state == states.end() || !PyDict_Check(state->second.ptr())) continue;
        for (const auto& [key, value] : py::reinterpret_borrow<py::dict>(state->second)) {
          if (const auto* held = as_tensor(value)) visit(view_of(py::str(key)), *held);
        }
      }
    }
  }

  at::Tensor loss_scale() override {
    if (!has_scaler_) return {};
    const py::gil_scoped_acquire gil;
    const py::object scale = py::getattr(scaler_, "_scale", py::none());
    const auto* tensor = as_tensor(scale);
    return tensor != nullptr ? *tensor : at::Tensor();
  }

  // GradScaler.update() starts a new table of these, whether or not it let the optimizer step.
  bool take_scaler_update() override {
    if (!has_scaler_) return false;
    const py::gil_scoped_acquire gil;
    const py::object table = py::getattr(scaler_, "_per_optimizer_states", py::none());
    const py::object last = std::exchange(last_table_, table);
    return last && !last.is(table);
  }

 private:
  py::object optimizer_;
  py::object scaler_;
  bool has_scaler_;
  py::object last_table_;
};

}  // namespace

const at::Tensor* as_tensor(py::handle object) {
  const bool is_tensor =
      PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass));
  return is_tensor ? &THPVariable_Unpack(object.ptr()) : nullptr;
}

const at::Tensor* as_plain_tensor(py::handle object) {
  const bool is_plain = Py_IS_TYPE(object.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass));
  return is_plain ? &THPVariable_Unpack(object.ptr()) : nullptr;
}

py::object to_python(const at::Tensor& tensor) {
  return py::reinterpret_steal<py::object>(THPVariable_Wrap(tensor));
}

static std::optional<Shard> find_python_shard(const at::Tensor& tensor) {
  const py::gil_scoped_acquire gil;
  const py::object found =
      py::module_::import("tensortap._record.shards").attr("find_shard")(to_python(tensor));
  if (found.is_none()) return std::nullopt;
  Shard shard{.local = *as_tensor(found.attr("local")),
              .spans_all_ranks = found.attr("spans_all_ranks").cast<bool>(),
              .is_addend = found.attr("is_addend").cast<bool>()};
  if (const auto parts = found.attr("parts").cast<std::int64_t>(); parts > 0) {
    shard.placement = {found.attr("part").cast<std::int64_t>(), parts, tensor.sizes().vec()};
  }
  return shard;
}

ShardFinder python_shard_finder() {
  return {find_python_shard, [](const at::Tensor& tensor) {
            const py::gil_scoped_acquire gil;
            const auto shards = py::module_::import("tensortap._record.shards");
            return shards.attr("is_in_flight")(to_python(tensor)).cast<bool>();
          }};
}

std::function<bool()> python_question(py::object function) {
  if (function.is_none()) return {};
  return [held = make_source<py::object>(std::move(function))] {
    const py::gil_scoped_acquire gil;
    return (*held)().cast<bool>();
  };
}

std::shared_ptr<ModelSource> python_model(const py::list& modules) {
  return make_source<PythonModel>(modules);
}

std::shared_ptr<OptimizerSource> python_optimizer(py::object optimizer, py::object scaler) {
  return make_source<PythonOptimizer>(std::move(optimizer), std::move(scaler));
}

}  // namespace tensortap::detail
