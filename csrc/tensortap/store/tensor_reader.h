#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tensortap/store/run_reader.h"

namespace tensortap::detail {

/// Whose steps are meant. The mode defaults to TRAIN, or else to the tensor's first mode, and the
/// worker to the first that has the tensor. The worker "all" merges the ranks' summaries.
struct Scope {
  std::optional<Mode> mode;
  std::optional<std::string> worker;
};

/// One tensor of a run, over its steps. What was not saved, or is damaged, throws.
class TensorReader {
 public:
  TensorReader(std::shared_ptr<RunReader> run, const std::string& name);

  const TensorInfo& info() const { return info_; }
  RunReader& run() const { return *run_; }
  /// Its first mode, or GLOBAL if it has only modeless steps.
  Mode default_mode() const;

  /// With no worker named, the steps of all workers.
  std::vector<std::int64_t> steps(const Scope& scope) const;
  std::vector<std::string> workers(std::int64_t step, std::optional<Mode> mode) const;

  /// The dtype, the shape and the reductions, without reading the raw value.
  std::unique_ptr<StoredValue> describe(std::int64_t step, const Scope& scope) const;
  /// Throws if the run does not have it.
  std::vector<std::int64_t> shape(std::int64_t step, const Scope& scope) const;
  /// With its raw bytes, which the caller may keep and change.
  std::unique_ptr<StoredValue> value(std::int64_t step, const Scope& scope) const;
  /// Visits the raw value of each step that has one. A damaged one is left out, with a warning.
  void for_each_value(const Scope& scope,
                      const std::function<void(std::int64_t, const StoredValue&)>& visit) const;

  /// Stored, or else computed from the raw value.
  Number reduction_value(std::int64_t step, const std::string& name, const Scope& scope) const;
  /// All that are stored; of a value that is only raw, the ten statistics.
  NamedNumbers reduction_values(std::int64_t step, const Scope& scope) const;
  Histogram histogram(std::int64_t step, const Scope& scope, bool absolute = false) const;

  /// Visits `reduction_values` of every step; with no worker named, of every worker.
  void for_each_row(const Scope& scope,
                    const std::function<void(const std::string&, const StoredValue&)>& visit) const;

 private:
  struct Found {
    WorkerLog* worker;
    WorkerLog::Place place;
  };

  Mode mode_of(const Scope& scope) const;
  std::vector<WorkerLog*> workers_of(const Scope& scope) const;
  std::vector<Found> look_up(std::int64_t step, const Scope& scope) const;
  std::vector<Found> find(std::int64_t step, const Scope& scope) const;
  std::string describe_damage(const Found& found) const;
  std::unique_ptr<StoredValue> read(const Found& found, bool with_raw) const;
  Result reduce_part(const Found& part, const StoredValue& stored, std::int64_t step,
                     const Scope& scope, const Request& request) const;
  Result reduce(const std::vector<Found>& parts, std::int64_t step, const Scope& scope,
                const Request& request) const;
  void for_each(WorkerLog& worker, Mode mode, bool with_raw,
                const std::function<void(const StoredValue&)>& visit) const;

  std::shared_ptr<RunReader> run_;
  TensorInfo info_;
};

}  // namespace tensortap::detail
