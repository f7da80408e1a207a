// The Python module tensortap._capture, which holds the recorder. See Note [The GIL].

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include "tensortap/bindings/python_recorder.h"
#include "tensortap/bindings/python_sources.h"
#include "tensortap/bindings/smdebug_conventions.h"
#include "tensortap/recorder/checks.h"
#include "tensortap/torch/device_api.h"

namespace tensortap::detail {
namespace {

using Self = PythonRecorder;
using MaybeInt = std::optional<std::int64_t>;
/// The fields of a LayerSpec.
using LayerTuple =
    std::tuple<std::string, std::string, std::uint64_t, bool, bool, std::string, bool>;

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

/// `frontend` is a `Frontend` of tensortap._record.sources. `spool` is None, or a `Spool` of
/// tensortap._bucket.spool.
std::shared_ptr<PythonRecorder> open_recorder(const std::filesystem::path& out_dir,
                                              const py::dict& options, MaybeInt rank,
                                              MaybeInt world_size, py::handle frontend,
                                              py::object deliver, py::handle spool) {
  auto owner = std::make_shared<PythonRecorder>();
  owner->has_torch_tensors = frontend.attr("has_torch_tensors").cast<bool>();
  owner->flatten = frontend.attr("flatten");
  owner->deliver = std::move(deliver);
  owner->describe = frontend.attr("describe_arguments");

  const auto is_given = [&](const char* name) { return !options.attr("get")(name).is_none(); };
  const auto is_function = [&](const char* name) {
    return PyCallable_Check(options.attr("get")(name).ptr()) != 0;
  };
  Setup setup{.out_dir = out_dir,
              .options = to_options(options),
              .rank = rank,
              .world_size = world_size,
              .names_what_to_save = is_given("save_config") || is_given("reduction_config") ||
                                    is_given("include_collections"),
              .has_logger = is_function("log"),
              .has_nonfinite_callback = is_function("on_nonfinite"),
              .has_spike_callback = is_function("on_spike"),
              .can_take_snapshots = owner->has_torch_tensors,
              .is_python = true,
              .advice_for_unseen_modules =
                  "call them as module(x), not as module.forward(x), and outside "
                  "TorchScript and any compiled torch.cond, vmap or the like",
              .interrupted = interrupted};
  if (!spool.is_none()) {
    setup.bucket = {to_file_system(spool), spool.attr("folder").cast<std::filesystem::path>(),
                    spool.attr("socket").attr("fileno")().cast<int>()};
  }
  setup.patience = test_patience.value_or(setup.patience);
  Frontend own{.starts_late = true,
               .runs_torch_ops = owner->has_torch_tensors,
               .find_shard = python_shard_finder(frontend.attr("find_shard")),
               .find_backward_loss = python_tensor_finder(frontend.attr("find_backward_loss")),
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
  } else if (options.attr("get")("auto_step", true).cast<bool>()) {
    setup.step_policy = std::make_shared<AutomaticSteps>();
  }

  const py::gil_scoped_release released;
  owner->recorder = Recorder::open(std::move(setup), std::move(own));
  return owner;
}

/// Returns a pair of reporters for each layer: one for before its call, and one for after.
py::list register_model(const std::shared_ptr<PythonRecorder>& owner, const std::string& name,
                        const std::vector<LayerTuple>& layers, py::handle source) {
  const auto parallelism = source.attr("parallelism").cast<std::tuple<bool, bool, bool, bool>>();
  ModelSpec model{.name = name,
                  .source = python_model(source),
                  .parallelism = std::make_from_tuple<Parallelism>(parallelism),
                  .may_end_steps = source.attr("may_end_steps").cast<bool>()};
  for (const auto& layer : layers) model.layers.push_back(std::make_from_tuple<LayerSpec>(layer));
  std::vector<Layer*> added;
  PythonRecorder::without_gil([&] { added = owner->recorder->register_model(model); });
  py::list reporters;
  for (Layer* layer : added) {
    reporters.append(py::make_tuple(to_python(Reporter{owner, layer, Phase::before}),
                                    to_python(Reporter{owner, layer, Phase::after})));
  }
  return reporters;
}

/// Holds the recorder's address and releases the GIL, for the rest of the expression that it is in.
/// In `WithoutGil(owner)->method(arguments)`, the arguments are evaluated without the GIL too.
struct WithoutGil {
  explicit WithoutGil(Self& owner) : recorder(owner.recorder.get()) {}
  Recorder* operator->() const { return recorder; }

  Recorder* recorder;
  py::gil_scoped_release released;
};

/// Binds a method that takes no lock, and so can keep the GIL.
auto unlocked(bool (Recorder::*method)() const) {
  return [method](const Self& self) { return (*self.recorder.*method)(); };
}

}  // namespace

// NOLINTNEXTLINE(bugprone-*,performance-*)
PYBIND11_MODULE(_capture, module) {
  translate_errors();

  module.def("layer_handle",
             [](py::handle reporter) { return make_layer_handle(reporter_of(reporter)); });
  module.def("have_same_layer", [](py::handle one, py::handle other) {
    return reporter_of(one).layer == reporter_of(other).layer;
  });
  module.attr("MOST_WALKS_OF_A_MODULE") = most_walks_of_a_module;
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
           [](Self& self, py::object optimizer, py::object scaler,
              std::optional<std::size_t> in_place_of) {
             const auto source = python_optimizer(std::move(optimizer), std::move(scaler));
             const auto earlier = WithoutGil(self)->configure(&Recording::program);
             return WithoutGil(self)->configure(&Recording::add_optimizer, source, in_place_of);
           })
      .def("start", [](Self& self) { WithoutGil(self)->configure(&Recording::start_if_ready); })
      .def("abandon", [](Self& self) { WithoutGil(self)->abandon(); })
      .def("release_model",
           [](Self& self, py::handle reporter) {
             const Layer& root = *reporter_of(reporter).layer;
             WithoutGil(self)->report(&Recording::release_model, root);
           })
      .def("stop_awaiting",
           [](Self& self, std::size_t optimizer) {
             WithoutGil(self)->report(&Recording::stop_awaiting, optimizer);
           })
      .def("await_new_optimizers",
           [](Self& self) { WithoutGil(self)->report(&Recording::await_new_optimizers); })
      .def("collection_patterns",
           [](Self& self, const std::string& name) {
             return WithoutGil(self)->configure(&Recording::get_collection, name).include_regex;
           })
      .def("set_collection",
           [](Self& self, py::handle collection, bool enable) {
             const Collection settings = to_collection(collection);
             WithoutGil(self)->configure(&Recording::set_collection, settings, enable);
           })
      .def("needs_every_before",
           [](Self& self) { return WithoutGil(self)->configure(&Recording::needs_every_before); })
      .def("needs_every_call",
           [](Self& self) { return WithoutGil(self)->configure(&Recording::needs_every_call); })
      .def("needs_ops",
           [](Self& self) { return WithoutGil(self)->configure(&Recording::needs_ops); })
      .def("graph_needs",
           [](Self& self) {
             GraphNeeds train, eval;
             WithoutGil(self)->report(&Recording::find_graph_needs, train, eval);
             return std::tuple(train.of_first_root, eval.of_first_root, train.of_other_roots,
                               eval.of_other_roots);
           })
      .def("pause", [](Self& self, bool paused) { self.paused = paused; })
      .def("on_gathered",
           [](Self& self, const at::Tensor& parameter, const at::Tensor& whole) {
             WithoutGil(self)->report(&Recording::on_gathered, parameter, whole);
           })
      .def("on_optimizer",
           [](Self& self, std::size_t optimizer, bool after, bool has_closure) {
             WithoutGil(self)->report(&Recording::on_optimizer, optimizer,
                                      after ? Phase::after : Phase::before, has_closure);
           })
      .def("must_skip_update",
           [](Self& self, std::size_t optimizer) {
             return WithoutGil(self)->must_skip_update(optimizer);
           })
      .def("describe_arguments",
           [](Self& self, py::handle reporter, const std::string& arguments) {
             const Layer& layer = *reporter_of(reporter).layer;
             WithoutGil(self)->report(&Recording::describe_arguments, layer, arguments);
           })
      .def("report_incident",
           [](Self& self, const std::string& message) {
             WithoutGil(self)->report_incident(message);
           })
      .def("on_gradient",
           [](Self& self, py::handle reporter, const std::string& key, const at::Tensor& gradient) {
             Layer& layer = *reporter_of(reporter).layer;
             WithoutGil(self)->report(&Recording::on_given_gradient, layer, key, gradient);
           })
      .def("end_capture",
           [](Self& self) {
             std::optional<std::uint64_t> graph;
             WithoutGil(self)->report(&Recording::end_capture, graph);
             return graph;
           })
      .def("on_replay",
           [](Self& self, std::uint64_t graph) {
             WithoutGil(self)->report(&Recording::on_replay, graph);
           })
      .def("begin_iteration",
           [](Self& self) { WithoutGil(self)->report(&Recording::begin_iteration); })
      .def("set_mode",
           [](Self& self, int mode) { WithoutGil(self)->set_mode(static_cast<Mode>(mode)); })
      .def("save_tensor",
           [](Self& self, const std::string& name, const at::Tensor& value,
              const std::vector<std::string>& collections) {
             WithoutGil(self)->save(TensorKind::saved_tensor, name, value, collections);
           })
      .def("save_scalar",
           [](Self& self, const std::string& name, const at::Tensor& value) {
             WithoutGil(self)->save(TensorKind::saved_scalar, name, value);
           })
      .def("observe", [](Self& self, const std::string& name,
                         const at::Tensor& value) { WithoutGil(self)->observe(name, value); })
      .def("save_if_selected",
           [](Self& self, const std::string& name, const at::Tensor& value) {
             check_name(name, "a saved value");
             WithoutGil(self)->command(&Recording::save_if_selected, name, value);
           })
      .def("step", [](Self& self) { WithoutGil(self)->command(&Recording::step); })
      .def("advance_to",
           [](Self& self, std::int64_t number) {
             WithoutGil(self)->command(&Recording::advance_to, number);
           })
      .def("end_evaluation",
           [](Self& self) { WithoutGil(self)->command(&Recording::end_evaluation); })
      .def("flush", [](Self& self, bool is_brief) { return WithoutGil(self)->flush(is_brief); })
      .def("close", [](Self& self) { WithoutGil(self)->close(); })
      .def("is_capturing", unlocked(&Recorder::is_capturing))
      .def("is_idle", unlocked(&Recorder::is_idle))
      .def("only_watches_lightly", unlocked(&Recorder::only_watches_lightly))
      .def("has_pending_messages", unlocked(&Recorder::has_pending_messages))
      .def("warn", [](Self& self) { warn(self.recorder->take_warnings()); })
      .def("take_log_call",
           [](Self& self) -> py::object {
             const auto call = WithoutGil(self)->take_log_call();
             return call ? py::object(py::make_tuple(call->metrics, call->step)) : py::none();
           })
      .def("take_alarm", [](Self& self) {
        const auto alarm = WithoutGil(self)->take_alarm();
        return alarm ? to_python(*alarm) : py::none();
      });
}

}  // namespace tensortap::detail
