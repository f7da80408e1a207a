#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tensortap/store/run_reader.h"

namespace tensortap::detail {

/// Selects a mode and a worker. The mode defaults to `TensorReader::default_mode`, and the worker
/// to the first one that has the tensor. The worker "all" merges the reductions of all ranks.
struct Scope {
  std::optional<Mode> mode;
  std::optional<std::string> worker;
};

class DamagedValueError : public Error {
 public:
  explicit DamagedValueError(const std::string& message) : Error(Kind::storage, message) {}
};

/// Says, for a message, which value is damaged.
std::string describe_damage(const std::string& tensor, const WorkerLog& worker,
                            const WorkerLog::Location& location);

/// Reads one tensor of a run. A method throws if what it is asked for was not saved or is damaged.
class TensorReader {
 public:
  TensorReader(std::shared_ptr<RunReader> run, const std::string& name);

  const TensorInfo& info() const { return info_; }
  RunReader& run() const { return *run_; }
  /// Returns the first of TRAIN, EVAL and PREDICT in which the tensor was saved, or else GLOBAL.
  Mode default_mode() const;

  /// Returns the saved steps. If the scope names no worker, it returns those of all workers.
  std::vector<std::int64_t> steps(const Scope& scope) const;
  /// Returns the workers that saved the tensor at this step.
  std::vector<std::string> workers(std::int64_t step, std::optional<Mode> mode) const;

  /// Reads the dtype, the shape and the reductions, but not the raw bytes.
  std::unique_ptr<StoredValue> describe(std::int64_t step, const Scope& scope) const;
  /// With the worker "all", it returns the whole shape of a sharded tensor.
  std::vector<std::int64_t> shape(std::int64_t step, const Scope& scope) const;
  /// Reads the value with its raw bytes, which the caller may keep and change.
  std::unique_ptr<StoredValue> value(std::int64_t step, const Scope& scope) const;
  /// Visits each step that has a raw value. It skips a damaged value, with a warning.
  void for_each_value(const Scope& scope,
                      const std::function<void(std::int64_t, const StoredValue&)>& visit) const;

  /// Returns the saved reduction, or else computes it from the raw value.
  Number reduction_value(std::int64_t step, const std::string& name, const Scope& scope) const;
  /// Returns all saved reductions. If only the raw value was saved, it computes the ten statistics.
  NamedNumbers reduction_values(std::int64_t step, const Scope& scope) const;
  Histogram histogram(std::int64_t step, const Scope& scope, bool absolute = false) const;
  std::vector<std::int64_t> exponents(std::int64_t step, const Scope& scope) const;
  std::vector<double> channel_rms(std::int64_t step, const Scope& scope) const;
  /// Returns the sketch of the whole tensor, or nothing if what the scope has does not give it.
  std::vector<double> sketch(std::int64_t step, const Scope& scope) const;

  /// Returns the value of each distinct shard at a step, with its raw bytes if `detail` asks for
  /// them. It does not look for new steps.
  std::vector<std::unique_ptr<StoredValue>> shards(std::int64_t step, Mode mode,
                                                   Detail detail) const;

 private:
  struct Found {
    WorkerLog* worker;
    WorkerLog::Location location;
  };

  Mode mode_of(const Scope& scope) const;
  std::vector<WorkerLog*> workers_of(const Scope& scope) const;
  std::vector<Found> look_up(std::int64_t step, const Scope& scope) const;
  std::vector<Found> find(std::int64_t step, const Scope& scope) const;
  void warn_of_missing_workers(const std::vector<Found>& found) const;
  void drop_replicas(std::vector<Found>& found) const;
  std::unique_ptr<StoredValue> read(const Found& found, Detail detail) const;
  Result reduce_part(const Found& part, const StoredValue& stored, std::int64_t step,
                     const Scope& scope, const Request& request) const;
  Result reduce(const std::vector<Found>& parts, std::int64_t step, const Scope& scope,
                const Request& request) const;

  std::shared_ptr<RunReader> run_;
  TensorInfo info_;
};

}  // namespace tensortap::detail
