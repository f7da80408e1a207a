#include "tensortap/bindings/python_sources.h"

#include <pybind11/stl.h>

#include <span>
#include <string_view>
#include <utility>

#include <torch/csrc/autograd/python_variable.h>

namespace tensortap::detail {
namespace {

py::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

// Returns None once the target of the weak reference is gone.
py::object target_of(py::handle weak) {
  return py::reinterpret_steal<py::object>(PyObject_CallNoArgs(weak.ptr()));
}

std::string_view view_of(py::handle text) {
  Py_ssize_t size = 0;
  const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (data == nullptr) throw py::error_already_set();
  return {data, static_cast<std::size_t>(size)};
}

/// Makes a Python object that may be destroyed on any thread, with or without the GIL.
template <typename Object, typename... Arguments>
std::shared_ptr<Object> make_shared_with_gil(Arguments&&... arguments) {
  return {new Object(std::forward<Arguments>(arguments)...), [](Object* object) {
            if (Py_IsInitialized() == 0) return;
            const py::gil_scoped_acquire gil;
            delete object;
          }};
}

class PythonModel final : public ModelSource {
 public:
  explicit PythonModel(py::handle source)
      : modules_(source.attr("modules")),
        read_state_(source.attr("read_state")),
        is_training_(source.attr("is_training")),
        is_reentered_(source.attr("is_reentered")),
        is_reducing_gradients_(source.attr("is_reducing_gradients")) {}

  bool is_training() override {
    const py::gil_scoped_acquire gil;
    static const py::handle training = interned("training");
    if (!is_training_.is_none()) return py::bool_(is_training_());
    if (const py::object root = target_of(modules_[0]); !root.is_none()) {
      was_training_ = py::bool_(root.attr(training));
    }
    return was_training_;
  }

  std::vector<bool> training_flags() override {
    const py::gil_scoped_acquire gil;
    std::vector<bool> flags;
    for (const py::handle weak : modules_) {
      flags.push_back(py::bool_(py::getattr(target_of(weak), "training", py::bool_(true))));
    }
    return flags;
  }

  void visit_state(const StateVisitor& visit, bool needs_buffers) override {
    const py::gil_scoped_acquire gil;
    if (read_state_.is_none()) return visit_modules(visit, needs_buffers);
    using Item = std::tuple<std::size_t, bool, py::str, at::Tensor>;
    for (const auto& [layer, is_buffer, key, tensor] : read_state_().cast<std::vector<Item>>()) {
      visit(layer, is_buffer ? TensorKind::buffer : TensorKind::parameter, view_of(key), tensor);
    }
  }

  bool is_reentered() override { return ask(is_reentered_); }
  bool is_reducing_gradients() override { return ask(is_reducing_gradients_); }

 private:
  static bool ask(const py::object& function) {
    if (function.is_none()) return false;
    const py::gil_scoped_acquire gil;
    return py::bool_(function());
  }

  // This runs at every step, and is several times as fast as a loop in Python.
  void visit_modules(const StateVisitor& visit, bool needs_buffers) const {
    static const std::array<std::pair<py::handle, TensorKind>, 2> tables{
        {{interned("_parameters"), TensorKind::parameter},
         {interned("_buffers"), TensorKind::buffer}}};
    for (std::size_t layer = 0; layer < modules_.size(); ++layer) {
      const py::object module = target_of(modules_[layer]);
      if (module.is_none()) continue;
      for (const auto& [attribute, kind] : std::span(tables).first(needs_buffers ? 2 : 1)) {
        py::object table = module.attr(attribute);
        // A scripted module has a wrapper in place of the dictionary.
        if (!PyDict_Check(table.ptr())) table = py::dict(table.attr("items")());
        for (const auto& [key, value] : py::reinterpret_borrow<py::dict>(table)) {
          if (const auto* tensor = as_tensor(value)) visit(layer, kind, view_of(key), *tensor);
        }
      }
    }
  }

  py::list modules_;
  py::object read_state_;
  py::object is_training_;
  py::object is_reentered_;
  py::object is_reducing_gradients_;
  bool was_training_ = true;
};

class PythonOptimizer final : public OptimizerSource {
 public:
  PythonOptimizer(py::object optimizer, py::object scaler)
      : optimizer_(std::move(optimizer)),
        scaler_(std::move(scaler)),
        last_table_(py::getattr(scaler_, "_per_optimizer_states", py::none())) {}

  bool has_scaler() const override { return !scaler_.is_none(); }

  void visit(const Visitor& visit) override {
    const py::gil_scoped_acquire gil;
    const py::object optimizer = optimizer_.is_none() ? optimizer_ : target_of(optimizer_);
    if (optimizer.is_none()) return;
    // Parameters are looked up by their address, since hashing a tensor runs Python code.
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

  std::vector<LearningRate> learning_rates() override {
    const py::gil_scoped_acquire gil;
    static const py::handle groups = interned("param_groups");
    static const py::handle lr = interned("lr");
    std::vector<LearningRate> rates;
    const py::object optimizer = optimizer_.is_none() ? optimizer_ : target_of(optimizer_);
    for (const py::handle group : py::getattr(optimizer, groups, py::tuple())) {
      const py::handle rate =
          PyDict_Check(group.ptr()) ? PyDict_GetItem(group.ptr(), lr.ptr()) : nullptr;
      if (const auto* tensor = rate ? as_tensor(rate) : nullptr) {
        if (!is_single(*tensor) || !has_elements(*tensor)) return {};
        rates.push_back(tensor->is_cpu() ? LearningRate{tensor->item<double>()}
                                         : LearningRate{0, *tensor});
        continue;
      }
      // Adafactor's is None, since it works out its own.
      py::detail::make_caster<double> number;
      if (!rate || !number.load(rate, /*convert=*/true)) return {};
      rates.push_back({py::detail::cast_op<double>(number)});
    }
    return rates;
  }

  at::Tensor loss_scale() override {
    if (!has_scaler()) return {};
    const py::gil_scoped_acquire gil;
    const py::object scale = py::getattr(scaler_, "_scale", py::none());
    const auto* tensor = as_tensor(scale);
    return tensor != nullptr ? *tensor : at::Tensor();
  }

  // GradScaler.update() replaces this dictionary, whether or not it has let the optimizer step.
  // Its keys are the ids of the optimizers that it was given.
  std::optional<bool> take_scaler_update() override {
    if (!has_scaler()) return std::nullopt;
    const py::gil_scoped_acquire gil;
    const py::object table = py::getattr(scaler_, "_per_optimizer_states", py::none());
    const py::object last = std::exchange(last_table_, table);
    if (last.is(table)) return std::nullopt;
    return !optimizer_.is_none() && PyDict_Check(last.ptr()) &&
           last.contains(reinterpret_cast<std::uintptr_t>(target_of(optimizer_).ptr()));
  }

 private:
  py::object optimizer_;
  py::object scaler_;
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

ShardFinder python_shard_finder(py::object find_shard) {
  return [find = make_shared_with_gil<py::object>(std::move(find_shard))](
             const at::Tensor& tensor) -> std::optional<Shard> {
    const py::gil_scoped_acquire gil;
    const py::object found = (*find)(tensor);
    if (found.is_none()) return std::nullopt;
    Shard shard{.local = found.attr("local").cast<at::Tensor>(),
                .place = {.spans_all_ranks = found.attr("spans_all_ranks").cast<bool>(),
                          .is_addend = found.attr("is_addend").cast<bool>()},
                .is_in_flight = found.attr("is_in_flight").cast<bool>(),
                .first_index = found.attr("first_index").cast<std::int64_t>()};
    if (const auto parts = found.attr("parts").cast<std::int64_t>(); parts > 0) {
      shard.place.placement = {found.attr("part").cast<std::int64_t>(), parts,
                               tensor.sizes().vec()};
    }
    return shard;
  };
}

std::function<at::Tensor()> python_tensor_finder(py::object find) {
  return [find = make_shared_with_gil<py::object>(std::move(find))] {
    const py::gil_scoped_acquire gil;
    const py::object found = (*find)();
    const auto* tensor = as_tensor(found);
    return tensor != nullptr ? *tensor : at::Tensor();
  };
}

std::shared_ptr<ModelSource> python_model(py::handle source) {
  return make_shared_with_gil<PythonModel>(source);
}

std::shared_ptr<OptimizerSource> python_optimizer(py::object optimizer, py::object scaler) {
  return make_shared_with_gil<PythonOptimizer>(std::move(optimizer), std::move(scaler));
}

}  // namespace tensortap::detail
