// The module tensortap._store, which reads runs and checks configs. It does not need torch.

#include <malloc.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <thread>

#include "tensortap/base/text.h"
#include "tensortap/bindings/arrays.h"
#include "tensortap/bindings/reading.h"
#include "tensortap/recorder/checks.h"
#include "tensortap/recorder/setup.h"
#include "tensortap/stats/cuda/compiler.h"
#include "tensortap/store/smdebug/folder.h"
#include "tensortap/store/tensorboard/export.h"

namespace tensortap::detail {
namespace {

std::vector<int> to_numbers(const std::vector<Mode>& modes) {
  std::vector<int> numbers(modes.size());
  std::ranges::transform(modes, numbers.begin(), [](Mode mode) { return static_cast<int>(mode); });
  return numbers;
}

// The caller has released the GIL.
void check_signals() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void wait_for_steps(RunReader& run, const std::vector<std::int64_t>& steps, MaybeInt mode,
                    std::optional<double> timeout) {
  {
    const ReleasedGil released;
    run.wait_for_steps(steps, to_mode(mode), timeout, [](std::chrono::milliseconds time) {
      std::this_thread::sleep_for(time);
      check_signals();
    });
  }
  warn(run.warnings().take());
}

void export_events(RunReader& run, const std::filesystem::path& folder,
                   const py::object& progress) {
  read(run, [&] {
    // A second reader, because `progress` may use `run`.
    RunReader reader(run.folder(), run.file_system());
    export_tensorboard(reader, folder, [&](std::size_t done, std::size_t total) {
      check_signals();
      const py::gil_scoped_acquire gil;
      if (!progress.is_none()) progress(done, total);
    });
    for (const auto& message : reader.warnings().take()) run.warnings().once(message, message);
  });
}

RunReader& run_of(RunReader& run) { return run; }
RunReader& run_of(const TensorReader& tensor) { return tensor.run(); }

// Makes a function of a run or of a tensor go through `read`. It must not touch a Python object.
template <typename Result, typename Self, typename... Arguments>
auto locked(Result (*function)(Self&, Arguments...)) {
  return [function](Self& self, Arguments... arguments) {
    return read(run_of(self), [&] { return function(self, arguments...); });
  };
}

template <typename Result, typename... Arguments>
auto locked(Result (RunReader::*method)(Arguments...)) {
  return [method](RunReader& run, Arguments... arguments) {
    return read(run, [&] { return (run.*method)(arguments...); });
  };
}

template <typename Result, typename... Arguments>
auto locked(Result (TensorReader::*method)(Arguments...) const) {
  return [method](const TensorReader& tensor, Arguments... arguments) {
    return read(tensor.run(), [&] { return (tensor.*method)(arguments...); });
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
  const bool is_text = imported != nullptr && imported->strings;
  return std::tuple(stored->has_shape ? std::optional(stored->shape) : std::nullopt,
                    is_text ? "str" : name_of(stored->dtype), stored->has_value(),
                    stored->reduction_names());
}

py::dict read_values(const TensorReader& tensor, const Scope& scope) {
  constexpr std::size_t batch =
      4096;  // Taking the GIL for each value would wait for other threads.
  py::dict values;
  std::vector<std::pair<std::int64_t, Elements>> waiting;
  const auto convert = [&] {
    const py::gil_scoped_acquire gil;
    for (const auto& [step, elements] : waiting) values[py::int_(step)] = to_array(elements);
    waiting.clear();
  };
  read(tensor.run(), [&] {
    tensor.for_each_value(scope, [&](std::int64_t step, const StoredValue& stored) {
      waiting.emplace_back(step, stored);
      if (waiting.size() == batch) convert();
    });
  });
  convert();
  return values;
}

std::shared_ptr<RunReader> open_run(const std::filesystem::path& path, py::handle bucket) {
  auto system = to_file_system(bucket);
  std::shared_ptr<RunReader> run;
  {
    const ReleasedGil released;
    run = std::make_shared<RunReader>(path, std::move(system));
  }
  warn(run->warnings().take());
  return run;
}

auto listed(std::vector<Finding> (RunReader::*method)()) {
  return [method](RunReader& run) {
    py::list findings;
    for (const Finding& finding : locked(method)(run)) findings.append(to_python(finding));
    return findings;
  };
}

void bind_run(py::module_& module) {
  py::classh<RunReader>(module, "Run")
      .def(py::init(&open_run), py::keep_alive<1, 3>())
      .def("state", locked(+[](RunReader& run) {
             return std::array{"finished", "dead", "live"}[static_cast<std::size_t>(run.state())];
           }))
      .def("cursor", locked(+[](RunReader& run) { return run.cursor(); }))
      .def("ranks", locked(+[](RunReader& run) {
             std::map<std::int64_t, std::string> names;
             for (const auto& [rank, log] : run.logs()) names[rank] = log.name();
             return names;
           }))
      .def("step_count",
           locked(+[](RunReader& run, int mode) { return run.step_count(*to_mode(mode)); }))
      .def("last_write_time", locked(+[](RunReader& run) {
             const auto time = run.last_write_time().value_or(FileTime::clock::now());
             return std::chrono::duration<double>(time.time_since_epoch()).count();
           }))
      .def("smdebug_collections", locked(smdebug_collections))
      .def("workers", locked(&RunReader::workers))
      .def("modes", locked(+[](RunReader& run) { return to_numbers(run.modes(true)); }))
      .def("steps", locked(+[](RunReader& run, MaybeInt mode) { return run.steps(to_mode(mode)); }))
      .def("step", locked(+[](RunReader& run, int mode, std::int64_t number) {
             const Step step = run.step(*to_mode(mode), number);
             return std::tuple(static_cast<int>(step.mode), step.number, step.global);
           }))
      .def("tensor_names",
           locked(+[](RunReader& run, std::optional<std::int64_t> step, MaybeInt mode,
                      const MaybeText& regex, const MaybeText& collection) {
             return run.tensor_names({step, to_mode(mode), regex, collection});
           }))
      .def("has_tensor", locked(&RunReader::has_tensor))
      .def("collections", locked(&RunReader::collections))
      .def("export_tensorboard", export_events)
      .def("incidents", listed(&RunReader::incidents))
      .def("findings", listed(&RunReader::findings))
      .def("first_nonfinite",
           [](RunReader& run) -> py::object {
             const auto finding = read(run, [&] { return run.first_nonfinite(); });
             return finding ? to_python(*finding) : py::none();
           })
      .def("wait_for_steps", wait_for_steps);
}

void bind_tensor(py::module_& module) {
  py::class_<Scope>(module, "Scope").def(py::init([](MaybeInt mode, MaybeText worker) {
    return Scope{to_mode(mode), std::move(worker)};
  }));

  py::class_<TensorReader>(module, "Tensor")
      .def(py::init([](const std::shared_ptr<RunReader>& run, const std::string& name) {
             return read(*run, [&] { return TensorReader(run, name); });
           }),
           py::keep_alive<1, 2>())
      .def("info",
           [](const TensorReader& tensor) {
             const TensorInfo& info = tensor.info();
             return std::tuple(info.name, name_of(info.kind), info.layer, info.layer_class,
                               info.call, info.key, info.collections);
           })
      .def("is_trainable", [](const TensorReader& tensor) { return tensor.info().is_trainable; })
      .def("is_optimized", [](const TensorReader& tensor) { return tensor.info().is_optimized; })
      .def("placement",
           locked(+[](const TensorReader& tensor, std::int64_t step, const Scope& scope) {
             const auto placement = tensor.describe(step, scope)->placement;
             return placement ? std::optional(std::pair(placement->part, placement->parts))
                              : std::nullopt;
           }))
      .def("default_mode", locked(+[](const TensorReader& tensor) {
             return static_cast<int>(tensor.default_mode());
           }))
      .def("steps", locked(&TensorReader::steps))
      .def("workers", locked(+[](const TensorReader& tensor, std::int64_t step, MaybeInt mode) {
             return tensor.workers(step, to_mode(mode));
           }))
      .def("describe", locked(describe_value))
      .def("shape", locked(&TensorReader::shape))
      .def("value",
           [](const TensorReader& tensor, std::int64_t step, const Scope& scope) {
             return to_array(
                 read(tensor.run(), [&] { return Elements(*tensor.value(step, scope)); }));
           })
      .def("values", read_values)
      .def("reduction_value", locked(&TensorReader::reduction_value))
      .def("reduction_values", locked(&TensorReader::reduction_values))
      .def("histogram",
           [](const TensorReader& tensor, std::int64_t step, const Scope& scope, bool absolute) {
             const auto histogram = locked(&TensorReader::histogram)(tensor, step, scope, absolute);
             return std::pair(to_array(histogram.edges), to_array(histogram.counts));
           })
      .def("exponents",
           [](const TensorReader& tensor, std::int64_t step, const Scope& scope) {
             return to_array(locked(&TensorReader::exponents)(tensor, step, scope));
           })
      .def("channel_rms",
           [](const TensorReader& tensor, std::int64_t step, const Scope& scope) {
             return to_array(locked(&TensorReader::channel_rms)(tensor, step, scope));
           })
      .def("sketch",
           [](const TensorReader& tensor, std::int64_t step, const Scope& scope) {
             return to_array(locked(&TensorReader::sketch)(tensor, step, scope));
           })
      .def("holds_mask",
           [](const TensorReader& tensor, bool is_loss, const std::vector<std::int64_t>& infs,
              const std::vector<std::int64_t>& finite, const std::vector<std::int64_t>& zeros) {
             std::vector<InfCounts> steps(infs.size());
             for (std::size_t i = 0; i < steps.size(); ++i) {
               steps[i] = {infs[i], finite.at(i), zeros.at(i)};
             }
             return holds_mask(tensor.info().kind, is_loss, steps);
           });
}

// glibc gives each thread a heap of its own, and the freed chunks in each add up to 120 MB in a
// long run. This changes the whole process, so only commands that never train may call it.
void use_one_heap() {
#ifdef M_ARENA_MAX
  ::mallopt(M_ARENA_MAX, 1);
#endif
}

// Returns nothing if the header has not been written yet.
std::optional<Header> segment_header(const std::filesystem::path& folder, std::int64_t rank,
                                     std::int64_t number, py::handle bucket) {
  return Segment::read_header({folder, rank, to_file_system(bucket)}, number);
}

}  // namespace

// NOLINTNEXTLINE(bugprone-*,performance-*)
PYBIND11_MODULE(_store, module) {
  translate_errors();
  module.attr("VERSION") = TENSORTAP_VERSION;
  module.def("compile_kernels", [](int architecture) {
    const ReleasedGil released;
    for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16}) {
      cuda::cached_kernels(dtype, architecture);
    }
  });
  module.def("check_options", [](const py::dict& options) {
    checked({.out_dir = ".", .options = to_options(options), .is_python = true});
  });
  module.def("launched_rank", [] { return checked({.out_dir = "."}).rank.value_or(0); });
  module.def("check_collection_names", [](const py::dict& options) {
    Selection(to_options(options), std::make_shared<SavePolicy>(), false).check_names();
  });
  module.def("check_save_config", [](py::handle config) { check(to_save_config(config)); });
  module.def("check_reduction_config",
             [](py::handle config) { check(to_reduction_config(config)); });
  module.def("check_collection", [](py::handle collection) { check(to_collection(collection)); });
  module.def("suggestion", [](const std::string& given, const std::vector<std::string>& known) {
    return suggestion(given, known);
  });
  py::class_<Header>(module, "SegmentHeader")
      .def_readonly("id", &Header::segment_id)
      .def_readonly("previous_id", &Header::previous_segment_id)
      .def_readonly("writers", &Header::writers)
      .def_readonly("is_sorted", &Header::is_sorted);
  module.def("segment_header", segment_header);
  module.def("use_one_heap", use_one_heap);
  module.def("is_locked", WorkerLock::may_be_held);
  bind_chart_lines(module);
  bind_table(module);
  bind_run(module);
  bind_tensor(module);
}

}  // namespace tensortap::detail
