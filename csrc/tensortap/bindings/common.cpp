#include "tensortap/bindings/common.h"

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "tensortap/base/error.h"
#include "tensortap/store/bucket.h"
#include "tensortap/store/tensor_reader.h"

namespace tensortap::detail {
namespace {

py::object from_package(const char* module, const char* name) {
  return py::module_::import(module).attr(name);
}

const char* class_of(Error::Kind kind) {
  switch (kind) {
    case Error::Kind::argument:
      return "ArgumentError";
    case Error::Kind::not_found:
      return "NotFoundError";
    case Error::Kind::exists:
      return "RunExistsError";
    case Error::Kind::storage:
      return "StorageError";
    case Error::Kind::timeout:
      return "WaitTimeoutError";
    default:
      return "TensortapError";
  }
}

// Leaves the field at its default if the value is None, or is missing from a dictionary.
template <typename Field, typename Convert = Field (*)(py::handle)>
void read(
    py::handle from, const char* name, Field& field,
    Convert convert = [](py::handle value) { return value.cast<Field>(); }) {
  const py::object value =
      PyDict_Check(from.ptr()) ? from.attr("get")(name) : py::object(from.attr(name));
  if (!value.is_none()) field = convert(value);
}

template <typename Config>
Config to_schedule(py::handle from) {
  Config config;
  read(from, "save_interval", config.save_interval);
  read(from, "start_step", config.start_step);
  read(from, "end_step", config.end_step);
  read(from, "save_steps", config.save_steps);
  return config;
}

class PythonBucket final : public Bucket {
 public:
  explicit PythonBucket(py::handle bucket) : bucket_(bucket) {}

  Listing fetch_listing(const std::string& folder) override {
    using Entries = std::vector<std::tuple<std::string, std::uint64_t, double, bool>>;
    const py::gil_scoped_acquire gil;
    Listing listing;
    for (const auto& [name, size, time, is_folder] : bucket_.attr("list")(folder).cast<Entries>()) {
      const auto since_1970 = std::chrono::duration_cast<FileTime::duration>(Seconds(time));
      listing[name] = {size, FileTime(since_1970), is_folder};
    }
    return listing;
  }

  bool fetch_range(const std::string& path, std::uint64_t offset, std::span<char> into) override {
    const py::gil_scoped_acquire gil;
    const py::object bytes = bucket_.attr("read")(path, offset, into.size());
    if (bytes.is_none() || py::len(bytes) != into.size()) return false;
    const py::buffer_info buffer = py::buffer(bytes).request();
    std::copy_n(static_cast<const char*>(buffer.ptr), into.size(), into.data());
    return true;
  }

  bool is_beating(const std::string& path, FileTime written) override {
    const py::gil_scoped_acquire gil;
    return bucket_.attr("is_beating")(path, Seconds(written.time_since_epoch()).count())
        .cast<bool>();
  }

 private:
  using Seconds = std::chrono::duration<double>;

  py::handle bucket_;  // Not owned, since this object may be destroyed without the GIL.
};

}  // namespace

std::shared_ptr<FileSystem> to_file_system(py::handle bucket) {
  return bucket.is_none() ? local_file_system() : std::make_shared<PythonBucket>(bucket);
}

void translate_errors() {
  py::register_local_exception_translator([](std::exception_ptr thrown) {  // NOLINT(performance-*)
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const EarlierRunError& error) {
      const py::object type = from_package("tensortap._errors", "RunExistsError");
      const py::object raised = type(to_text(error.what()));
      raised.attr("rank") = error.rank();
      py::set_error(type, raised);
    } catch (const DamagedValueError& error) {
      py::set_error(from_package("tensortap._errors", "DamagedValueError"), to_text(error.what()));
    } catch (const Error& error) {
      py::set_error(from_package("tensortap._errors", class_of(error.kind())),
                    to_text(error.what()));
    }
  });
}

void warn(const std::vector<std::string>& messages) {
  for (const auto& message : messages) from_package("tensortap._errors", "warn")(to_text(message));
}

py::str to_text(const std::string& text) {
  PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace");
  if (decoded == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::str>(decoded);
}

py::object to_python(const Finding& finding) {
  using namespace py::literals;
  const auto text_or_none = [](const std::string& text) -> py::object {
    return text.empty() ? py::object(py::none()) : to_text(text);
  };
  return from_package("tensortap._finding", "Finding")(
      "rule"_a = to_text(finding.rule), "step"_a = finding.step,
      "tensor"_a = text_or_none(finding.tensor), "message"_a = to_text(finding.message),
      "mode"_a = from_package("tensortap._modes", "modes")(static_cast<int>(finding.mode)),
      "worker"_a = finding.worker, "phase"_a = text_or_none(finding.phase),
      "layer"_a = text_or_none(finding.layer), "call"_a = finding.call);
}

SaveConfig to_save_config(py::handle config) {
  auto result = to_schedule<SaveConfig>(config);
  if (const py::object by_mode = config.attr("mode_save_configs"); !by_mode.is_none()) {
    for (const auto& [mode, own] : py::dict(by_mode)) {
      result.mode_save_configs[static_cast<Mode>(mode.attr("value").cast<int>())] =
          to_schedule<ModeSaveConfig>(own);
    }
  }
  return result;
}

ReductionConfig to_reduction_config(py::handle config) {
  ReductionConfig result;
  read(config, "reductions", result.reductions);
  read(config, "save_raw_tensor", result.save_raw_tensor);
  read(config, "save_shape", result.save_shape);
  return result;
}

Collection to_collection(py::handle collection) {
  Collection result;
  read(collection, "name", result.name);
  read(collection, "include_regex", result.include_regex);
  read(collection, "reduction_config", result.reduction_config, to_reduction_config);
  read(collection, "save_config", result.save_config, to_save_config);
  return result;
}

Options to_options(const py::dict& options) {
  Options result;
  read(options, "save_config", result.save_config, to_save_config);
  read(options, "save_interval", result.save_interval);
  read(options, "include_collections", result.include_collections);
  read(options, "reduction_config", result.reduction_config, to_reduction_config);
  read(options, "include_regex", result.include_regex);
  read(options, "save_all", result.save_all);
  read(options, "watch", result.watch, [](py::handle watch) {
    return py::isinstance<py::str>(watch) ? WatchOption(watch.cast<std::string>())
                                          : WatchOption(watch.cast<bool>());
  });
  read(options, "export_tensorboard", result.export_tensorboard);
  read(options, "tensorboard_dir", result.tensorboard_dir);
  read(options, "overwrite", result.overwrite);
  read(options, "resume_from_step", result.resume_from_step);
  read(options, "max_queue_bytes", result.max_queue_bytes);
  read(options, "max_bytes", result.max_bytes);
  read(options, "dry_run", result.dry_run);
  read(options, "snapshot", result.snapshot);
  read(options, "max_snapshots", result.max_snapshots);
  read(options, "max_snapshot_bytes", result.max_snapshot_bytes);
  const auto is = [&](const char* name, const char* text) {
    return options.attr("get")(name).equal(py::str(text));
  };
  if (is("on_nonfinite", "raise")) result.on_nonfinite = OnNonFinite::raise;
  if (is("on_nonfinite", "skip")) result.on_nonfinite = OnNonFinite::skip;
  if (is("on_spike", "raise")) result.on_spike = OnSpike::raise;
  if (is("on_spike", "skip")) result.on_spike = OnSpike::skip;
  if (options.contains("on_spike") && options["on_spike"].is_none()) result.on_spike.reset();
  if (is("include_workers", "one")) result.include_workers = Workers::one;
  return result;
}

}  // namespace tensortap::detail
