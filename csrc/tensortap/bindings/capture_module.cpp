// tensortap._capture: the recorder, for PyTorch in Python. See Note [The GIL].

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "tensortap/bindings/compiled_calls.h"
#include "tensortap/bindings/module_hooks.h"
#include "tensortap/bindings/python_sources.h"
#include "tensortap/torch/device_api.h"

namespace tensortap::detail {
namespace {

using MaybeInt = std::optional<std::int64_t>;
/// (path, class name, identity, is a loss, expects calls)
using LayerTuple = std::tuple<std::string, std::string, std::uint64_t, bool, bool>;

/// Set only by tests, which cannot wait a minute for a hung device.
std::optional<std::chrono::milliseconds> test_patience;

// Only peeks, so that no handler runs under the recorder's lock. Python raises the interrupt as
// soon as the recorder has returned.
bool interrupted() {
  const py::gil_scoped_acquire gil;
  if (PyOS_InterruptOccurred() == 0) return false;
  PyErr_SetInterrupt();
  return true;
}

std::shared_ptr<Session> open_session(const std::filesystem::path& out_dir, py::handle options,
                                      const std::string& scheme, MaybeInt rank, MaybeInt world_size,
                                      py::object flatten, py::object deliver) {
  auto session = std::make_shared<Session>();
  session->has_torch_tensors =
      flatten.is(py::module_::import("tensortap._record.flatten").attr("flatten"));
  session->flatten = std::move(flatten);
  session->deliver = std::move(deliver);
  RecorderSetup setup{.out_dir = out_dir,
                      .options = to_options(options),
                      .rank = rank,
                      .world_size = world_size,
                      .scheme = scheme_named(scheme, options.attr("auto_step").cast<bool>()),
                      .remedy_for_unseen =
                          "call them as module(x), not as module.forward(x), and outside "
                          "TorchScript and any compiled torch.cond, vmap or the like",
                      .interrupted = interrupted,
                      .find_shard = python_shard_finder()};
  setup.patience = test_patience.value_or(setup.patience);
  // Through torch's own queue, which knows how to carry a Python exception out of backward.
  setup.on_news = [weak = std::weak_ptr(session)] {
    const py::gil_scoped_acquire gil;
    if (const auto alive = weak.lock()) {
      const py::object variable = py::module_::import("torch.autograd").attr("Variable");
      variable.attr("_execution_engine").attr("queue_callback")(alive->deliver);
    }
  };
  const py::gil_scoped_release released;
  session->recorder = std::make_unique<Recorder>(std::move(setup));
  return session;
}

// Gives a (before, after) pair of reporters for each layer.
py::list register_model(const std::shared_ptr<Session>& session, const std::string& name,
                        const std::vector<LayerTuple>& layers, const py::list& modules,
                        const std::tuple<bool, bool, bool>& parallelism,
                        py::object is_reducing_gradients) {
  ModelSpec model{.name = name,
                  .source = python_model(modules),
                  .parallelism = std::make_from_tuple<Parallelism>(parallelism),
                  .is_reducing_gradients = python_question(std::move(is_reducing_gradients))};
  for (const auto& layer : layers) model.layers.push_back(std::make_from_tuple<LayerSpec>(layer));
  py::list reporters;
  for (Layer* layer :
       session->call([&](Recorder& recorder) { return recorder.register_model(model); })) {
    reporters.append(py::make_tuple(make_call_reporter(session, *layer, Phase::before),
                                    make_call_reporter(session, *layer, Phase::after)));
  }
  return reporters;
}

at::Tensor tensor_of(py::handle object) {
  const auto* tensor = as_tensor(object);
  if (tensor == nullptr) throw py::type_error("expected a tensor");
  return *tensor;
}

/// A method of the recorder whose arguments need no conversion of ours.
template <typename Result, typename... Arguments>
auto method(Result (Recorder::*member)(Arguments...)) {
  return [member](Session& session, Arguments... arguments) {
    return session.call([&](Recorder& recorder) { return (recorder.*member)(arguments...); });
  };
}

}  // namespace

// NOLINTNEXTLINE(bugprone-*,performance-*)
PYBIND11_MODULE(_capture, module) {
  translate_errors();
  module.def("layer_handle", [](py::handle reporter) {
    const Reporter& own = reporter_of(reporter);
    return to_python(make_layer_handle(own.session, *own.layer));
  });
  module.def("use_cuda_driver_for_tests",
             [] { use_cuda_driver_for(c10::DeviceType::PrivateUse1); });
  module.def("set_patience_for_tests", [](MaybeInt milliseconds) {
    test_patience.reset();
    if (milliseconds) test_patience.emplace(*milliseconds);
  });
  py::classh<Session>(module, "Recorder")
      .def(py::init(&open_session))
      .def("register_model", register_model, py::arg(), py::arg(), py::arg(),
           py::arg() = std::tuple(false, false, false), py::arg() = py::none())
      .def("pause", [](Session& session, bool paused) { session.paused = paused; })
      .def("on_gathered",
           [](Session& session, py::handle parameter, py::handle whole) {
             method (&Recorder::on_gathered)(session, tensor_of(parameter), tensor_of(whole));
           })
      .def("register_optimizer",
           [](Session& session, py::object optimizer, py::object scaler) {
             const auto source = python_optimizer(std::move(optimizer), std::move(scaler));
             return method(&Recorder::register_optimizer)(session, source);
           })
      .def("on_optimizer",
           [](Session& session, std::size_t optimizer, bool after) {
             method (&Recorder::on_optimizer)(session, optimizer,
                                              after ? Phase::after : Phase::before);
           })
      .def("on_gradient",
           [](Session& session, py::handle parameter, py::handle gradient) {
             method (&Recorder::on_gradient)(session, tensor_of(parameter), tensor_of(gradient));
           })
      .def("offer",
           [](Session& session, const std::string& name, py::handle value) {
             method (&Recorder::offer)(session, name, tensor_of(value));
           })
      .def("set_mode",
           [](Session& session, int mode) {
             method (&Recorder::set_mode)(session, static_cast<Mode>(mode));
           })
      .def("save_tensor",
           [](Session& session, const std::string& name, py::handle value,
              const std::vector<std::string>& collections) {
             method (&Recorder::save_tensor)(session, name, tensor_of(value), collections);
           })
      .def("save_scalar",
           [](Session& session, const std::string& name, py::handle value) {
             method (&Recorder::save_scalar)(session, name, tensor_of(value));
           })
      .def("collection_patterns",
           [](Session& session, const std::string& name) {
             return method(&Recorder::get_collection)(session, name).include_regex;
           })
      .def("set_collection",
           [](Session& session, py::handle collection, bool enable) {
             method (&Recorder::set_collection)(session, to_collection(collection), enable);
           })
      .def("needs_every_before", method(&Recorder::needs_every_before))
      .def("needs_every_call", method(&Recorder::needs_every_call))
      .def("graph_needs",
           [](Session& session) {
             return session.call([](Recorder& recorder) {
               const GraphNeeds train = recorder.graph_needs(true);
               const GraphNeeds eval = recorder.graph_needs(false);
               return std::tuple(train.of_first_root, eval.of_first_root, train.of_other_roots,
                                 eval.of_other_roots);
             });
           })
      .def("is_capturing", [](const Session& session) { return session.recorder->is_capturing(); })
      .def("end_capture", method(&Recorder::end_capture))
      .def("on_replay", method(&Recorder::on_replay))
      .def("step", method(&Recorder::step))
      .def("end_evaluation", method(&Recorder::end_evaluation))
      .def("flush", method(&Recorder::flush))
      .def("close", method(&Recorder::close))
      .def("is_idle", [](const Session& session) { return session.recorder->is_idle(); })
      .def("only_watches_lightly",
           [](const Session& session) { return session.recorder->only_watches_lightly(); })
      .def("has_news", [](const Session& session) { return session.recorder->has_news(); })
      .def("warn", [](Session& session) { warn(session.recorder->take_warnings()); })
      .def("take_alarm", [](Session& session) -> py::object {
        const auto alarm = method(&Recorder::take_alarm)(session);
        return alarm ? to_python(*alarm) : py::none();
      });
}

}  // namespace tensortap::detail
