// The Python module tensortap._capture, which holds the recorder. See Note [The GIL].

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "tensortap/bindings/compiled_calls.h"
#include "tensortap/bindings/python_recorder.h"
#include "tensortap/bindings/python_sources.h"
#include "tensortap/bindings/smdebug_conventions.h"
#include "tensortap/torch/device_api.h"

namespace tensortap::detail {
namespace {

using MaybeInt = std::optional<std::int64_t>;
/// The fields of a LayerSpec.
using LayerTuple = std::tuple<std::string, std::string, std::uint64_t, bool, bool>;

/// Only tests set this, since they cannot wait a minute for a hung device.
std::optional<std::chrono::milliseconds> test_patience;

/// Keras changes the mode several callbacks before the batch. What those save must wait for it.
class KerasSteps : public AutomaticSteps {
 public:
  bool set_mode_ends_step() const override { return false; }
};

// This only reads Python's flag and sets it again, so no handler runs under the recorder's lock.
// Python raises KeyboardInterrupt as soon as the recorder has returned.
bool interrupted() {
  const py::gil_scoped_acquire gil;
  if (PyOS_InterruptOccurred() == 0) return false;
  PyErr_SetInterrupt();
  return true;
}

bool is_from_signal_handler(const std::exception& error) {
  const auto* raised = dynamic_cast<const py::error_already_set*>(&error);
  if (raised == nullptr) return false;
  const py::gil_scoped_acquire gil;
  const auto sources = py::module_::import("tensortap._record.sources");
  return sources.attr("is_interruption")(raised->value(), raised->trace()).cast<bool>();
}

/// `frontend` is a `Frontend` of tensortap._record.sources.
std::shared_ptr<PythonRecorder> open_recorder(const std::filesystem::path& out_dir,
                                              py::handle options, MaybeInt rank,
                                              MaybeInt world_size, py::handle frontend,
                                              py::object deliver) {
  auto owner = std::make_shared<PythonRecorder>();
  owner->has_torch_tensors = frontend.attr("has_torch_tensors").cast<bool>();
  owner->flatten = frontend.attr("flatten");
  owner->deliver = std::move(deliver);

  Setup setup{.out_dir = out_dir,
              .options = to_options(options),
              .rank = rank,
              .world_size = world_size,
              .advice_for_unseen_modules =
                  "call them as module(x), not as module.forward(x), and outside "
                  "TorchScript and any compiled torch.cond, vmap or the like",
              .interrupted = interrupted};
  setup.patience = test_patience.value_or(setup.patience);
  Frontend own{.find_shard = python_shard_finder(frontend.attr("find_shard")),
               .is_from_program = is_from_signal_handler};
  // Torch's own queue of callbacks knows how to carry a Python exception out of backward.
  own.on_pending_messages = [weak = std::weak_ptr(owner)] {
    const py::gil_scoped_acquire gil;
    if (const auto alive = weak.lock()) {
      const py::object variable = py::module_::import("torch.autograd").attr("Variable");
      variable.attr("_execution_engine").attr("queue_callback")(alive->deliver);
    }
  };

  const auto conventions = frontend.attr("conventions").cast<std::string>();
  if (conventions == "smdebug") {
    use_smdebug_conventions(setup);
    own.saved_gradient = ParameterGradient::of_last_pass;
  } else if (conventions == "keras") {
    setup.step_policy = std::make_shared<KerasSteps>();
  } else if (options.attr("auto_step").cast<bool>()) {
    setup.step_policy = std::make_shared<AutomaticSteps>();
  }

  const py::gil_scoped_release released;
  owner->recorder = std::make_unique<Recorder>(std::move(setup), std::move(own));
  return owner;
}

/// Returns a pair of reporters for each layer: one for before its call, and one for after.
py::list register_model(const std::shared_ptr<PythonRecorder>& owner, const std::string& name,
                        const std::vector<LayerTuple>& layers, py::handle source) {
  const auto parallelism = source.attr("parallelism").cast<std::tuple<bool, bool, bool>>();
  ModelSpec model{.name = name,
                  .source = python_model(source),
                  .parallelism = std::make_from_tuple<Parallelism>(parallelism),
                  .may_end_steps = source.attr("may_end_steps").cast<bool>()};
  for (const auto& layer : layers) model.layers.push_back(std::make_from_tuple<LayerSpec>(layer));
  py::list reporters;
  for (Layer* layer :
       owner->call([&](Recorder& recorder) { return recorder.register_model(model); })) {
    reporters.append(py::make_tuple(to_python(Reporter{owner, layer, Phase::before}),
                                    to_python(Reporter{owner, layer, Phase::after})));
  }
  return reporters;
}

/// Calls a method of the recorder without the GIL.
template <typename Method, typename... Arguments>
auto call(PythonRecorder& owner, Method method, Arguments&&... arguments) {
  return owner.call([&](Recorder& recorder) { return (recorder.*method)(arguments...); });
}

/// Binds a method whose arguments pybind11 can convert by itself.
template <typename Result, typename... Arguments>
auto bound(Result (Recorder::*method)(Arguments...)) {
  return [method](PythonRecorder& owner, Arguments... arguments) {
    return call(owner, method, arguments...);
  };
}

/// Binds a method that takes no lock, and so can keep the GIL.
auto bound(bool (Recorder::*method)() const) {
  return [method](const PythonRecorder& owner) { return (*owner.recorder.*method)(); };
}

/// Binds a method that takes a name and a tensor.
auto bound(void (Recorder::*method)(const std::string&, const at::Tensor&)) {
  return [method](PythonRecorder& owner, const std::string& name, py::handle value) {
    call(owner, method, name, tensor_of(value));
  };
}

}  // namespace

// NOLINTNEXTLINE(bugprone-*,performance-*)
PYBIND11_MODULE(_capture, module) {
  translate_errors();

  module.def("layer_handle", [](py::handle reporter) {
    return to_python(make_layer_handle(reporter_of(reporter)));
  });
  module.def("use_cuda_driver_for_tests",
             [] { use_cuda_driver_for(c10::DeviceType::PrivateUse1); });
  module.def("set_patience_for_tests", [](MaybeInt milliseconds) {
    test_patience.reset();
    if (milliseconds) test_patience.emplace(*milliseconds);
  });

  py::classh<PythonRecorder>(module, "Recorder")
      .def(py::init(&open_recorder))
      .def("register_model", register_model)
      .def("register_optimizer",
           [](PythonRecorder& owner, py::object optimizer, py::object scaler) {
             return call(owner, &Recorder::register_optimizer,
                         python_optimizer(std::move(optimizer), std::move(scaler)));
           })
      .def("pause", [](PythonRecorder& owner, bool paused) { owner.paused = paused; })
      .def("on_gathered",
           [](PythonRecorder& owner, py::handle parameter, py::handle whole) {
             call(owner, &Recorder::on_gathered, tensor_of(parameter), tensor_of(whole));
           })
      .def("on_optimizer",
           [](PythonRecorder& owner, std::size_t optimizer, bool after) {
             call(owner, &Recorder::on_optimizer, optimizer, after ? Phase::after : Phase::before);
           })
      .def("on_gradient",
           [](PythonRecorder& owner, py::handle reporter, const std::string& key,
              py::handle gradient) {
             call(owner, &Recorder::on_gradient, *reporter_of(reporter).layer, key,
                  tensor_of(gradient));
           })
      .def("set_mode", [](PythonRecorder& owner,
                          int mode) { call(owner, &Recorder::set_mode, static_cast<Mode>(mode)); })
      .def("save_tensor",
           [](PythonRecorder& owner, const std::string& name, py::handle value,
              const std::vector<std::string>& collections) {
             call(owner, &Recorder::save_tensor, name, tensor_of(value), collections);
           })
      .def("save_scalar", bound(&Recorder::save_scalar))
      .def("save_if_selected", bound(&Recorder::save_if_selected))
      .def("collection_patterns",
           [](PythonRecorder& owner, const std::string& name) {
             return call(owner, &Recorder::get_collection, name).include_regex;
           })
      .def("set_collection",
           [](PythonRecorder& owner, py::handle collection, bool enable) {
             call(owner, &Recorder::set_collection, to_collection(collection), enable);
           })
      .def("graph_needs",
           [](PythonRecorder& owner) {
             const auto [train, eval] = call(owner, &Recorder::graph_needs);
             return std::tuple(train.of_first_root, eval.of_first_root, train.of_other_roots,
                               eval.of_other_roots);
           })
      .def("needs_every_before", bound(&Recorder::needs_every_before))
      .def("needs_every_call", bound(&Recorder::needs_every_call))
      .def("end_capture", bound(&Recorder::end_capture))
      .def("on_replay", bound(&Recorder::on_replay))
      .def("begin_iteration", bound(&Recorder::begin_iteration))
      .def("step", bound(&Recorder::step))
      .def("end_evaluation", bound(&Recorder::end_evaluation))
      .def("flush", bound(&Recorder::flush))
      .def("close", bound(&Recorder::close))
      .def("is_capturing", bound(&Recorder::is_capturing))
      .def("is_idle", bound(&Recorder::is_idle))
      .def("only_watches_lightly", bound(&Recorder::only_watches_lightly))
      .def("has_pending_messages", bound(&Recorder::has_pending_messages))
      .def("warn", [](PythonRecorder& owner) { warn(owner.recorder->take_warnings()); })
      .def("take_alarm", [](PythonRecorder& owner) -> py::object {
        const auto alarm = call(owner, &Recorder::take_alarm);
        return alarm ? to_python(*alarm) : py::none();
      });
}

}  // namespace tensortap::detail
