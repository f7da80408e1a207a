#pragma once

// Reads a finished or a live run. docs/reading.md gives the meaning of each method.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tensortap/base/finding.h"
#include "tensortap/base/mode.h"

namespace tensortap {

namespace detail {
class RunReader;
class TensorReader;
}  // namespace detail

/// Reads one tensor of a run. The mode defaults to the first of TRAIN, EVAL and PREDICT in which
/// the tensor was saved. The worker defaults to the first one that has the tensor, and "all" merges
/// the reductions of all ranks. A method throws an Error if what it is asked for was not saved.
class TrialTensor {
 public:
  struct Histogram {
    std::vector<double> edges;
    std::vector<std::int64_t> counts;
  };

  std::string name() const;
  std::string layer() const;
  std::string layer_class() const;
  std::optional<std::int64_t> call() const;
  std::string kind() const;

  std::vector<std::int64_t> steps(std::optional<Mode> mode = {}) const;
  std::vector<std::string> workers(std::int64_t step, std::optional<Mode> mode = {}) const;

  /// Returns the raw value on the CPU, with the dtype that was saved.
  at::Tensor value(std::int64_t step, std::optional<Mode> mode = {},
                   const std::optional<std::string>& worker = {}) const;
  std::map<std::int64_t, at::Tensor> values(std::optional<Mode> mode = {},
                                            const std::optional<std::string>& worker = {}) const;
  std::vector<std::int64_t> shape(std::int64_t step, std::optional<Mode> mode = {},
                                  const std::optional<std::string>& worker = {}) const;

  /// Returns torch's name for the dtype that the tensor had in training, such as "bfloat16".
  std::string dtype(std::int64_t step, std::optional<Mode> mode = {},
                    const std::optional<std::string>& worker = {}) const;

  /// Returns the saved reduction, or else computes it from the raw value.
  double reduction_value(std::int64_t step, const std::string& name, std::optional<Mode> mode = {},
                         const std::optional<std::string>& worker = {}) const;
  std::map<std::string, double> reduction_values(
      std::int64_t step, std::optional<Mode> mode = {},
      const std::optional<std::string>& worker = {}) const;
  Histogram histogram(std::int64_t step, std::optional<Mode> mode = {},
                      const std::optional<std::string>& worker = {}, bool absolute = false) const;
  /// Entry i of 256 counts the elements whose magnitude is from 2^(i - 127) up to twice that.
  std::vector<std::int64_t> exponents(std::int64_t step, std::optional<Mode> mode = {},
                                      const std::optional<std::string>& worker = {}) const;
  std::vector<double> channel_rms(std::int64_t step, std::optional<Mode> mode = {},
                                  const std::optional<std::string>& worker = {}) const;

 private:
  friend class Trial;
  explicit TrialTensor(std::shared_ptr<const detail::TensorReader> reader);

  std::shared_ptr<const detail::TensorReader> reader_;
};

/// Makes `Trial::tensor_names` return only the tensors that match every field that is set.
struct TensorFilter {
  std::optional<std::int64_t> step{};
  std::optional<Mode> mode{};
  std::optional<std::string> regex{};
  std::optional<std::string> collection{};
};

/// Chooses the values of `Trial::table`. The mode and the worker default as for a TrialTensor.
struct TableFilter {
  std::optional<std::string> regex{};
  std::optional<std::string> collection{};
  std::optional<Mode> mode{};
  std::optional<std::string> worker{};
  std::optional<std::vector<std::int64_t>> steps{};
  std::optional<std::vector<std::string>> reductions{};  ///< By default, all that were saved.
};

/// The reductions of many tensors at many steps.
class Table {
 public:
  const std::vector<std::string>& names() const { return names_; }
  const std::vector<std::int64_t>& steps() const { return steps_; }
  const std::vector<std::string>& reductions() const { return reductions_; }
  /// Returns a float64 tensor of names by steps, which is NaN where nothing was saved. Throws if
  /// the table lacks the reduction.
  at::Tensor operator[](const std::string& reduction) const;

 private:
  friend class Trial;

  std::vector<std::string> names_;
  std::vector<std::int64_t> steps_;
  std::vector<std::string> reductions_;
  at::Tensor numbers_;
};

/// A recorded run. Several threads may use a trial, its copies and its tensors at once.
class Trial {
 public:
  /// Throws if the folder holds no run.
  explicit Trial(const std::filesystem::path& path);

  /// Returns the names in execution order.
  std::vector<std::string> tensor_names(const TensorFilter& filter = {}) const;
  bool has_tensor(const std::string& name) const;
  TrialTensor tensor(const std::string& name) const;
  /// Reads many values at once, which is much faster than asking each tensor.
  Table table(const TableFilter& filter = {}) const;

  std::vector<std::int64_t> steps(std::optional<Mode> mode = {}) const;
  std::vector<Mode> modes() const;
  Mode mode(std::int64_t global_step) const;
  std::int64_t mode_step(std::int64_t global_step) const;
  std::int64_t global_step(Mode mode, std::int64_t mode_step) const;
  std::vector<std::string> workers() const;

  /// Returns the names of each collection's tensors.
  std::map<std::string, std::vector<std::string>> collections() const;
  std::vector<std::string> collection(const std::string& name) const;

  /// Waits until a live run has finished these steps. Throws if it ends first, or on a timeout.
  void wait_for_steps(const std::vector<std::int64_t>& steps, std::optional<Mode> mode = {},
                      std::optional<double> timeout_seconds = {}) const;

  /// Returns the findings of the watch and of `Hook::report_incident`, in step order.
  std::vector<Finding> incidents() const;
  /// Returns the earliest NaN or Inf that the watch found on any worker.
  std::optional<Finding> first_nonfinite() const;

 private:
  std::shared_ptr<detail::RunReader> reader_;
};

}  // namespace tensortap
