#include "tensortap/store/table_cells.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/store/merging.h"

namespace tensortap::detail {
namespace {

using Kind = TableColumn::Kind;
using Run = ChunkCells::Run;

constexpr double missing = std::numeric_limits<double>::quiet_NaN();

// In the order of TableColumn::Kind, after `reduction`.
constexpr std::array<std::string_view, 10> kind_names{
    "value",       "numel", "_shape_id", "_is_raw",   "_step",
    "global_step", "_mode", "_rank",     "wall_time", "loss_scale"};

double to_double(const Number& number) {
  return std::visit([](auto held) { return static_cast<double>(held); }, number);
}

// Mixes one more length into the id of a shape. The id has 52 bits, so that a double holds it.
double with_length(double id, std::uint64_t length) {
  const auto bits = static_cast<std::uint64_t>(static_cast<std::int64_t>(id));
  return static_cast<double>(
      static_cast<std::int64_t>((bits + length + 1) * 0x9E3779B97F4A7C15 >> 12));
}

// Returns a column that is the same for all values of a block.
double of_block(Kind kind, const StepEnd& end, std::int64_t rank) {
  switch (kind) {
    case Kind::step:
      return static_cast<double>(end.step.number);
    case Kind::global_step:
      return static_cast<double>(end.step.global);
    case Kind::mode:
      return static_cast<double>(index_of(end.step.mode));
    case Kind::rank:
      return static_cast<double>(rank);
    case Kind::wall_time:
      return end.wall_time;
    default:
      return end.loss_scale > 0 ? end.loss_scale : missing;
  }
}

Form form_of(const ChunkCells& cells, const Run& run) {
  return std::bit_cast<Form>(cells.forms[run.offset]);
}

// Returns nothing if the list lacks the reduction. For an extra, it returns its place among those.
std::optional<std::size_t> position_in(const SegmentIndex& index, std::uint32_t list,
                                       const Reduction& wanted) {
  const auto found = index.reduction_lists.find(list);
  if (found == index.reduction_lists.end()) return std::nullopt;
  const Request& request = *found->second.request;
  const auto& all = wanted.is_extra() ? request.extras() : request.reductions();
  const auto own = std::ranges::find(all, wanted);
  if (own == all.end()) return std::nullopt;
  return wanted.is_extra() ? found->second.positions[own - all.begin()] : 0;
}

double numel_of(const StoredValue& value) {
  double size = value.has_shape ? 1 : missing;
  for (const auto length : value.shape) size *= static_cast<double>(length);
  return size;
}

std::optional<Result> answer_of(const StoredValue& value, const Request& request, bool computes) {
  if (auto stored = stored_answer(value, request)) return stored;
  if (!value.raw || value.lacks_bytes() || (value.request && !computes)) return std::nullopt;
  return computed_answer(value, request);
}

}  // namespace

TableColumn::TableColumn(const std::string& name) {
  if (const auto* known = std::ranges::find(kind_names, name); known != kind_names.end()) {
    kind = static_cast<Kind>(known - kind_names.begin() + 1);
    return;
  }
  request = Request(std::span(&name, 1));
  if (reduction().is_vector()) {
    fail(Error::Kind::argument, quote(name), " is not a single number. Use tensor.",
         reduction().kind->name, "().");
  }
}

TableCells::TableCells(std::span<const TableColumn> columns, std::span<double* const> arrays,
                       std::size_t cells, std::span<std::uint8_t> saved, bool computes)
    : columns_(columns), arrays_(arrays), saved_(saved), computes_(computes), is_filled_(cells) {
  std::ranges::fill(saved, 0);
}

bool TableCells::has(Kind kind) const {
  return std::ranges::find(columns_, kind, &TableColumn::kind) != columns_.end();
}

// A later block replaces all of an earlier value, so a missing number is written too.
void TableCells::set(std::size_t column, std::uint32_t row, std::size_t cell,
                     std::optional<double> number) {
  arrays_[column][cell] = number.value_or(missing);
  is_filled_[cell] = 1;
  if (number) saved_[row * columns_.size() + column] = 1;
}

void TableCells::finish() {
  const std::string_view flags(reinterpret_cast<const char*>(is_filled_.data()), is_filled_.size());
  for (std::size_t first = flags.find('\0'); first < flags.size();) {
    const std::size_t end = std::min(flags.find('\1', first), flags.size());
    for (double* array : arrays_) std::fill(array + first, array + end, missing);
    first = flags.find('\0', end);
  }
}

bool TableCells::needs_bytes(const StoredValue& value) const {
  if (!value.lacks_bytes()) return false;
  return std::ranges::any_of(columns_, [&](const TableColumn& column) {
    if (column.kind != Kind::reduction) return column.kind == Kind::value && is_single(value);
    return !value.request || (computes_ && !value.saved_number(column.request));
  });
}

// Returns any column except for a reduction that `row_numbers` has.
std::optional<double> TableCells::number_of(const TableColumn& column,
                                            const StoredValue& value) const {
  switch (column.kind) {
    case Kind::reduction:
      if (const auto saved = value.saved_number(column.request)) return to_double(*saved);
      if (!computes_ || !value.raw) return std::nullopt;
      return to_double(
          numbers_of(computed_answer(value, column.request), column.request)[0].second);
    case Kind::value:
      return is_single(value) ? std::optional(single_value(value)) : std::nullopt;
    case Kind::numel:
      return numel_of(value);
    case Kind::shape_id: {
      double id = 0;
      for (const auto length : value.shape) id = with_length(id, length);
      return !value.has_shape ? missing : numel_of(value) == 1 ? 0 : id;
    }
    default:
      return value.has_value() ? 1 : 0;
  }
}

void TableCells::put(std::uint32_t row, std::size_t cell, const StoredValue& value,
                     std::int64_t rank) {
  const NamedNumbers numbers = has(Kind::reduction) ? value.row_numbers() : NamedNumbers{};
  for (std::size_t i = 0; i < columns_.size(); ++i) {
    const TableColumn& column = columns_[i];
    if (column.kind >= Kind::step) {
      set(i, row, cell, of_block(column.kind, value.end, rank));
      continue;
    }
    const auto known =
        column.kind != Kind::reduction
            ? numbers.end()
            : std::ranges::find(numbers, column.reduction().name, &NamedNumbers::value_type::first);
    set(i, row, cell, known != numbers.end() ? to_double(known->second) : number_of(column, value));
  }
}

void TableCells::put_merged(std::uint32_t row, std::size_t cell,
                            std::span<const std::unique_ptr<StoredValue>> shards) {
  for (std::size_t i = 0; i < columns_.size(); ++i) {
    const TableColumn& column = columns_[i];
    if (column.kind >= Kind::step) {
      set(i, row, cell, of_block(column.kind, shards.front()->end, -1));
    } else if (column.kind == Kind::numel) {
      double total = 0;
      for (const auto& shard : shards) total += numel_of(*shard);
      set(i, row, cell, total);
    } else if (column.kind != Kind::reduction) {
      set(i, row, cell, column.kind == Kind::is_raw ? std::optional(0.0) : std::nullopt);
    } else {
      std::vector<ShardResult> parts;
      for (const auto& shard : shards) {
        if (auto part = answer_of(*shard, column.request, computes_))
          parts.push_back({std::move(*part), shard->shape, shard->placement});
      }
      if (parts.size() < shards.size()) {
        set(i, row, cell, std::nullopt);
        continue;
      }
      const Result merged = merged_answer(std::move(parts), column.request);
      set(i, row, cell, to_double(numbers_of(merged, column.request)[0].second));
    }
  }
}

void TableCells::read_shapes(const Chunk& chunk, const ChunkCells& cells) {
  const auto dimensions = [&](const Run& run) { return form_of(cells, run).dimensions; };
  const std::size_t most = dimensions(std::ranges::max(cells.runs, {}, dimensions));
  const bool has_ids = has(Kind::shape_id);
  sizes_.assign(words_.size(), 1);
  shape_ids_.assign(has_ids ? words_.size() : 0, 0);
  for (std::size_t dimension = 0; dimension < std::min(most, max_dimensions); ++dimension) {
    chunk.words(column::shape + dimension, cells.first, words_);
    for (const Run& run : cells.runs) {
      if (dimension >= dimensions(run)) continue;
      const std::size_t end = run.offset + run.count;
      for (std::size_t i = run.offset; i < end; ++i) {
        sizes_[i] *= static_cast<double>(static_cast<std::int64_t>(words_[i]));
      }
      for (std::size_t i = run.offset; has_ids && i < end; ++i) {
        shape_ids_[i] = with_length(shape_ids_[i], words_[i]);
      }
    }
  }
}

std::vector<Run> TableCells::put(const Chunk& chunk, const ChunkCells& cells,
                                 const SegmentIndex& index, std::int64_t rank) {
  words_.resize(cells.blocks.size());
  read_shapes(chunk, cells);
  has_summaries_ = has_abs_summaries_ = false;
  for (const Run& run : cells.runs) std::fill_n(&is_filled_[run.cell], run.count, 1);
  for (std::size_t column = 0; column < columns_.size(); ++column) {
    const Kind kind = columns_[column].kind;
    if (kind == Kind::reduction) {
      put_reduction(column, chunk, cells, index);
      continue;
    }
    for (const Run& run : cells.runs) {
      double* const out = arrays_[column] + run.cell;
      const auto fill = [&](const auto& number_at) {
        for (std::size_t i = 0; i < run.count; ++i) out[i] = number_at(run.offset + i);
      };
      if (kind == Kind::value) {
        std::fill_n(out, run.count, missing);
        continue;
      }
      if (kind == Kind::numel) {
        std::copy_n(&sizes_[run.offset], run.count, out);
      } else if (kind == Kind::shape_id) {
        fill([&](std::size_t at) { return sizes_[at] == 1 ? 0 : shape_ids_[at]; });
      } else if (kind == Kind::is_raw) {
        std::fill_n(out, run.count, form_of(cells, run).is_raw != 0 ? 1 : 0);
      } else {
        fill([&](std::size_t at) {
          return of_block(kind, index.blocks[cells.blocks[at]].end, rank);
        });
      }
      saved_[run.row * columns_.size() + column] = 1;
    }
  }

  std::vector<Run> left;
  if (!has(Kind::reduction) && !has(Kind::value)) return left;
  for (const Run& run : cells.runs) {
    const Form form = form_of(cells, run);
    for (std::uint32_t i = 0; form.is_raw != 0 && i < run.count; ++i) {
      if (computes_ || form.reduction_list == 0 || sizes_[run.offset + i] == 1) {
        left.push_back({run.offset + i, 1, run.row, run.cell + i});
      }
    }
  }
  return left;
}

void TableCells::put_reduction(std::size_t column, const Chunk& chunk, const ChunkCells& cells,
                               const SegmentIndex& index) {
  const Reduction& wanted = columns_[column].reduction();
  const bool is_abs = needs_abs_summary(wanted);
  auto& summaries = is_abs ? abs_summaries_ : summaries_;
  std::uint32_t list = 0;
  std::optional<std::size_t> position;
  for (const Run& run : cells.runs) {
    const std::uint32_t own = form_of(cells, run).reduction_list;
    if (std::exchange(list, own) != own) position = position_in(index, list, wanted);
    double* const out = arrays_[column] + run.cell;
    if (!position) {
      std::fill_n(out, run.count, missing);
      continue;
    }
    saved_[run.row * columns_.size() + column] = 1;
    if (wanted.is_extra()) {
      const auto words = std::span(words_).first(run.count);
      chunk.words(column::extras + *position, cells.first + run.offset, words);
      std::ranges::transform(words, out, [](auto word) { return std::bit_cast<double>(word); });
      continue;
    }
    SummaryColumns fields{};
    const std::size_t rows = words_.size();
    if (!std::exchange(is_abs ? has_abs_summaries_ : has_summaries_, true)) {
      summaries.resize(fields.size() * rows);
      for (std::size_t i = 0; i < fields.size(); ++i) {
        chunk.words((is_abs ? column::abs_summary : column::summary) + i, cells.first,
                    std::span(summaries).subspan(i * rows, rows));
      }
    }
    for (std::size_t i = 0; i < fields.size(); ++i) fields[i] = &summaries[i * rows + run.offset];
    evaluate_all(*wanted.kind, fields, wanted.absolute && !is_abs, {out, run.count});
  }
}

}  // namespace tensortap::detail
