#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tensortap/store/run_reader.h"
#include "tensortap/store/table_cells.h"

namespace tensortap::detail {

/// Chooses the values of a table.
struct TableQuery {
  std::vector<std::string> names;  ///< One for each row, each at most once.
  Mode mode = Mode::TRAIN;
  /// By default, each tensor is read from the first worker that has it. "all" merges the workers.
  std::optional<std::string> worker;
  /// Makes GLOBAL mean the steps that ran without a mode, and not all steps.
  bool is_exact_mode = false;
  /// Reads each value from any worker that has it, in place of one worker for each tensor.
  bool is_any_worker = false;
  /// Only the blocks between these two cursors are read.
  std::optional<Cursor> after;
  std::optional<Cursor> until;
};

/// Reads many tensors at many steps. It never looks for new steps, and it leaves damaged values
/// out, with a warning. `steps` is always in ascending order.
class TableReader {
 public:
  struct Steps {
    std::vector<std::int64_t> numbers;
    /// The segment of each step. Reading the steps of a segment together is fastest.
    std::vector<std::int64_t> segments;
  };

  /// Throws if the run has no such worker.
  TableReader(std::shared_ptr<RunReader> run, TableQuery query);

  RunReader& run() const { return *run_; }
  std::size_t rows() const { return query_.names.size(); }

  /// Returns for each row whether its tensor has any step in the mode.
  std::vector<bool> present() const;
  /// Returns the steps from `first` to `last` at which any of the tensors was saved.
  Steps steps(std::int64_t first = 0,
              std::int64_t last = std::numeric_limits<std::int64_t>::max()) const;
  /// Returns for each row how many steps saved its tensor, and the first of them or else -1.
  std::vector<std::pair<std::int64_t, std::int64_t>> counts() const;
  /// Returns the reductions that any tensor has at these steps, and "value" if any has that.
  std::vector<std::string> saved_columns(std::span<const std::int64_t> steps) const;
  /// Returns a list that contains those, without reading any value.
  std::vector<std::string> possible_columns() const;
  /// Whether any value may have been saved with a histogram.
  bool has_histograms() const;
  void read(std::span<const std::int64_t> steps, TableCells& cells) const;

 private:
  struct Worker;
  struct Part;
  struct Visitor;

  bool is_merged() const { return query_.worker == "all"; }
  std::vector<Worker> workers() const;
  std::vector<Part> parts_between(const Worker& worker, std::int64_t first,
                                  std::int64_t last) const;
  std::vector<Part> parts_at(const Worker& worker, std::span<const std::int64_t> steps) const;
  void visit(const Worker& worker, const Part& part, std::size_t width,
             const Visitor& visitor) const;
  void read_workers(std::span<const std::int64_t> steps, TableCells& cells) const;
  void read_merged(std::span<const std::int64_t> steps, TableCells& cells) const;
  std::vector<std::string> listed_reductions() const;
  std::vector<std::string> without_vectors(std::vector<std::string> names) const;

  std::shared_ptr<RunReader> run_;
  TableQuery query_;
};

}  // namespace tensortap::detail
