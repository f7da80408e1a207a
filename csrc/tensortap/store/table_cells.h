#pragma once

// Turns stored values into the numbers of a table. table_reader.h finds those values.

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tensortap/store/chunk.h"
#include "tensortap/store/source.h"

namespace tensortap::detail {

/// One column of a table: a reduction, or another number that describes a value.
struct TableColumn {
  enum class Kind : std::uint8_t {
    reduction,
    value,  ///< The element of a raw value that has only one.
    numel,
    shape_id,  ///< Equal for equal shapes. All shapes of one element count as equal.
    is_raw,    ///< 1 or 0. So it is NaN exactly where nothing was saved.
    step,      ///< In the step's own mode.
    global_step,
    mode,
    rank,
    wall_time,
    loss_scale,
  };

  /// Throws for an unknown name, and for a reduction that is no single number.
  explicit TableColumn(const std::string& name);

  const Reduction& reduction() const { return request.reductions().front(); }

  Kind kind = Kind::reduction;
  Request request;  ///< Holds the one reduction.
};

/// Some rows of a chunk, and their places in a table.
struct ChunkCells {
  /// Adjacent rows of one tensor and form, which go to adjacent cells.
  struct Run {
    std::uint32_t offset = 0;  ///< From `first`.
    std::uint32_t count = 0;
    std::uint32_t row = 0;  ///< Of the table.
    std::size_t cell = 0;   ///< The row times the number of steps, plus the step's position.
  };

  std::size_t first = 0;
  /// These have an entry for each row of the chunk from `first` on, whether it is wanted or not.
  std::vector<std::uint64_t> blocks, forms;
  std::vector<Run> runs;

  /// Calls `visit` with a run of one for each wanted row.
  template <typename Visit>
  void for_each(const Visit& visit) const {
    for (const Run& run : runs) {
      for (std::uint32_t i = 0; i < run.count; ++i)
        visit(Run{run.offset + i, 1, run.row, run.cell + i});
    }
  }
};

/// Fills a table's columns, each of which is an array of tensors by steps.
class TableCells {
 public:
  /// `saved` has a flag for each column and tensor, which is set if the
  /// tensor has that column at any step. With `computes`, any reduction that was not saved is
  /// computed from the raw value. Without it, only the ten statistics of a value with no reductions
  /// are.
  TableCells(std::span<const TableColumn> columns, std::span<double* const> arrays,
             std::size_t cells, std::span<std::uint8_t> saved, bool computes);

  /// Whether `put` needs the raw bytes that this value lacks.
  bool needs_bytes(const StoredValue& value) const;
  void put(std::uint32_t row, std::size_t cell, const StoredValue& value, std::int64_t rank);
  /// Sets the cells that nothing was put into to NaN. Call it last.
  void finish();
  void clear(std::size_t cell) { is_filled_[cell] = 0; }
  /// Puts the numbers of all these shards together.
  void put_merged(std::uint32_t row, std::size_t cell,
                  std::span<const std::unique_ptr<StoredValue>> shards);
  /// Puts many rows at once. Returns those that must be read and `put` one by one, because they
  /// need their raw values.
  std::vector<ChunkCells::Run> put(const Chunk& chunk, const ChunkCells& cells,
                                   const SegmentIndex& index, std::int64_t rank);

 private:
  void set(std::size_t column, std::uint32_t row, std::size_t cell, std::optional<double> number);
  std::optional<double> number_of(const TableColumn& column, const StoredValue& value) const;
  void read_shapes(const Chunk& chunk, const ChunkCells& cells);
  void put_reduction(std::size_t column, const Chunk& chunk, const ChunkCells& cells,
                     const SegmentIndex& index);
  bool has(TableColumn::Kind kind) const;

  std::span<const TableColumn> columns_;
  std::span<double* const> arrays_;
  std::span<std::uint8_t> saved_;
  bool computes_;
  std::vector<std::uint8_t> is_filled_;  // For each cell.

  // These describe the chunk that is being put. They are members to avoid allocations.
  std::vector<std::uint64_t> words_;
  std::vector<double> sizes_, shape_ids_;
  std::vector<std::uint64_t> summaries_, abs_summaries_;  // One field after the other.
  bool has_summaries_ = false;
  bool has_abs_summaries_ = false;
};

}  // namespace tensortap::detail
