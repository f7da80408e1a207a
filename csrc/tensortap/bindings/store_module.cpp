// The module tensortap._store, which reads runs and checks configs. It does not need torch.

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <thread>

#include "tensortap/base/text.h"
#include "tensortap/bindings/arrays.h"
#include "tensortap/recorder/checks.h"
#include "tensortap/store/smdebug/folder.h"
#include "tensortap/store/tensorboard/export.h"

namespace tensortap::detail {
namespace {

using MaybeInt = std::optional<int>;
using MaybeText = std::optional<std::string>;

std::optional<Mode> to_mode(MaybeInt mode) {
  return mode ? std::optional(static_cast<Mode>(*mode)) : std::nullopt;
}

std::vector<int> to_numbers(const std::vector<Mode>& modes) {
  std::vector<int> numbers(modes.size());
  std::ranges::transform(modes, numbers.begin(), [](Mode mode) { return static_cast<int>(mode); });
  return numbers;
}

void sleep_interruptibly(std::chrono::milliseconds time) {
  {
    const py::gil_scoped_release released;
    std::this_thread::sleep_for(time);
  }
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void export_events(const RunReader& run, const std::filesystem::path& folder,
                   const py::object& progress) {
  RunReader reader(run.folder());  // A second reader, because `progress` may use `run`.
  export_tensorboard(reader, folder, [&](std::size_t done, std::size_t total) {
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    if (!progress.is_none()) progress(done, total);
  });
  warn(reader.warnings().take());
}

// Binds a method that may merge workers, and so may warn of those that are missing or that differ.
template <typename Result, typename... Arguments>
auto with_warnings(Result (TensorReader::*method)(Arguments...) const) {
  return [method](const TensorReader& tensor, Arguments... arguments) {
    Result result = (tensor.*method)(arguments...);
    warn(tensor.run().warnings().take());
    return result;
  };
}

// Returns the text of each collections file if smdebug wrote the run, and otherwise nothing.
std::optional<std::vector<std::string>> smdebug_collections(RunReader& run) {
  const auto* folder = dynamic_cast<const smdebug::Folder*>(&run.format());
  if (folder == nullptr) return std::nullopt;
  run.refresh();
  return folder->collections_files();
}

// Returns the shape, the name of the dtype, whether the elements were saved, and the names of the
// saved reductions.
auto describe_value(const TensorReader& tensor, std::int64_t step, const Scope& scope) {
  const auto stored = tensor.describe(step, scope);
  const auto* imported = as_imported(*stored);
  const bool has_shape = imported == nullptr || imported->has_shape;
  const bool is_text = imported != nullptr && imported->strings;
  return std::tuple(has_shape ? std::optional(stored->shape) : std::nullopt,
                    is_text ? "str" : name_of(stored->dtype), stored->has_value(),
                    stored->reduction_names());
}

void bind_run(py::module_& module) {
  py::classh<RunReader>(module, "Run")
      .def(py::init<const std::filesystem::path&>())
      .def("warn", [](RunReader& run) { warn(run.warnings().take()); })
      .def("state",
           [](RunReader& run) {
             return std::array{"finished", "dead", "live"}[static_cast<std::size_t>(run.state())];
           })
      .def("smdebug_collections", smdebug_collections)
      .def("workers", &RunReader::workers)
      .def("modes", [](RunReader& run) { return to_numbers(run.modes(true)); })
      .def("steps", [](RunReader& run, MaybeInt mode) { return run.steps(to_mode(mode)); })
      .def("step",
           [](RunReader& run, int mode, std::int64_t number) {
             const Step step = run.step(*to_mode(mode), number);
             return std::tuple(static_cast<int>(step.mode), step.number, step.global);
           })
      .def(
          "tensor_names",
          [](RunReader& run, std::optional<std::int64_t> step, MaybeInt mode, MaybeText regex,
             MaybeText collection) {
            return run.tensor_names({step, to_mode(mode), std::move(regex), std::move(collection)});
          })
      .def("has_tensor", &RunReader::has_tensor)
      .def("collections", &RunReader::collections)
      .def("export_tensorboard", export_events)
      .def("first_nonfinite",
           [](RunReader& run) -> py::object {
             const auto finding = run.first_nonfinite();
             return finding ? to_python(*finding) : py::none();
           })
      .def("wait_for_steps", [](RunReader& run, const std::vector<std::int64_t>& steps,
                                MaybeInt mode, std::optional<double> timeout) {
        run.wait_for_steps(steps, to_mode(mode), timeout, sleep_interruptibly);
      });
}

void bind_tensor(py::module_& module) {
  py::class_<Scope>(module, "Scope").def(py::init([](MaybeInt mode, MaybeText worker) {
    return Scope{to_mode(mode), std::move(worker)};
  }));

  py::class_<TensorReader>(module, "Tensor")
      .def(py::init<std::shared_ptr<RunReader>, const std::string&>())
      .def("info",
           [](const TensorReader& tensor) {
             const TensorInfo& info = tensor.info();
             return std::tuple(info.name, name_of(info.kind), info.layer, info.layer_class,
                               info.call, info.key, info.collections);
           })
      .def("default_mode",
           [](const TensorReader& tensor) { return static_cast<int>(tensor.default_mode()); })
      .def("steps", &TensorReader::steps)
      .def("workers", [](const TensorReader& tensor, std::int64_t step,
                         MaybeInt mode) { return tensor.workers(step, to_mode(mode)); })
      .def("describe", describe_value)
      .def("shape", &TensorReader::shape)
      .def("value", [](const TensorReader& tensor, std::int64_t step,
                       const Scope& scope) { return to_array(*tensor.value(step, scope)); })
      .def("values",
           [](const TensorReader& tensor, const Scope& scope) {
             py::dict values;
             tensor.for_each_value(scope, [&](std::int64_t step, const StoredValue& stored) {
               values[py::int_(step)] = to_array(stored);
             });
             return values;
           })
      .def("reduction_value", with_warnings(&TensorReader::reduction_value))
      .def("reduction_values", with_warnings(&TensorReader::reduction_values))
      .def("histogram",
           [](const TensorReader& tensor, std::int64_t step, const Scope& scope, bool absolute) {
             const Histogram histogram = tensor.histogram(step, scope, absolute);
             warn(tensor.run().warnings().take());
             return std::pair(to_array(histogram.edges), to_array(histogram.counts));
           })
      .def("holds_mask",
           [](const TensorReader& tensor, bool is_loss, const std::vector<std::int64_t>& infs,
              const std::vector<std::int64_t>& finite, const std::vector<std::int64_t>& zeros) {
             std::vector<InfCounts> steps(infs.size());
             for (std::size_t i = 0; i < steps.size(); ++i) {
               steps[i] = {infs[i], finite.at(i), zeros.at(i)};
             }
             return holds_mask(tensor.info().kind, is_loss, steps);
           })
      .def("columns", to_columns);
}

}  // namespace

// NOLINTNEXTLINE(bugprone-*,performance-*)
PYBIND11_MODULE(_store, module) {
  translate_errors();
  module.attr("VERSION") = TENSORTAP_VERSION;
  module.attr("TORCH_VERSION") = TENSORTAP_TORCH_VERSION;
  module.def("check_save_config", [](py::handle config) { check(to_save_config(config)); });
  module.def("check_reduction_config",
             [](py::handle config) { check(to_reduction_config(config)); });
  module.def("check_collection", [](py::handle collection) { check(to_collection(collection)); });
  module.def("suggestion", [](const std::string& given, const std::vector<std::string>& known) {
    return suggestion(given, known);
  });
  bind_run(module);
  bind_tensor(module);
}

}  // namespace tensortap::detail
