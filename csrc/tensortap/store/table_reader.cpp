#include "tensortap/store/table_reader.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/store/column_segment.h"
#include "tensortap/store/tensor_reader.h"

namespace tensortap::detail {
namespace {

using BlockNumber = std::pair<std::uint32_t, std::uint32_t>;  // (segment, block)

constexpr std::int32_t unwanted = -1;
constexpr BlockNumber no_end{std::numeric_limits<std::uint32_t>::max(), 0};

/// A tensor's id in one segment, and its row in the table.
struct Row {
  std::uint32_t id = 0;
  std::uint32_t row = 0;
};

}  // namespace

/// The blocks that are read from one segment.
struct TableReader::Part {
  std::uint32_t segment = 0;
  std::uint32_t first_block = 0;
  std::vector<std::int32_t> positions;  ///< Of each block's step, or `unwanted`.

  std::int32_t position_of(std::uint64_t block) const {
    return block - first_block < positions.size() ? positions[block - first_block] : unwanted;
  }
  void add(std::uint32_t block, std::int32_t position) {
    if (positions.empty()) first_block = block;
    positions.resize(block - first_block + 1, unwanted);
    positions.back() = position;
  }

  /// Finds the chunk's values of these rows, and returns how many there are.
  std::size_t find_cells(const Chunk& chunk, std::uint32_t chunks_first_block,
                         std::span<const Row> rows, std::size_t width, ChunkCells& cells) const {
    cells.first = chunk.lower_bound(rows.front().id);
    const std::size_t end =
        std::max(cells.first, chunk.lower_bound(rows.back().id + std::uint64_t{1}));
    std::vector<std::uint64_t> ids(end - cells.first);
    cells.blocks.resize(ids.size());
    cells.forms.resize(ids.size());
    chunk.words(column::tensor, cells.first, ids);
    chunk.words(column::block, cells.first, cells.blocks);
    chunk.words(column::form, cells.first, cells.forms);
    for (auto& block : cells.blocks) block += chunks_first_block;

    cells.runs.clear();
    std::size_t found = 0;
    auto row = rows.begin();
    for (std::uint32_t i = 0, next = 1; i < ids.size(); i = next++) {
      while (row + 1 != rows.end() && row->id < ids[i]) ++row;
      const std::int32_t position = position_of(cells.blocks[i]);
      if (row->id != ids[i] || position == unwanted) continue;
      while (next < ids.size() && ids[next] == ids[i] && cells.forms[next] == cells.forms[i] &&
             position_of(cells.blocks[next]) == position + static_cast<std::int32_t>(next - i)) {
        ++next;
      }
      cells.runs.push_back({i, next - i, row->row, row->row * width + position});
      found += next - i;
    }
    return found;
  }
};

/// The rows that are read from one worker, and the range of its blocks.
struct TableReader::Worker {
  std::int64_t rank = 0;
  WorkerLog* log = nullptr;
  BlockNumber begin;
  BlockNumber end = no_end;
  std::vector<std::pair<std::uint32_t, const WorkerLog::Tensor*>> rows;
};

/// A segment of format 2 is visited by chunks, and any other by values.
struct TableReader::Visitor {
  std::function<void(ColumnSegment&, const Chunk&, const ChunkCells&)> on_chunk;
  std::function<void(std::uint32_t row, std::size_t cell, const WorkerLog::Location&)> on_value;
};

TableReader::TableReader(std::shared_ptr<RunReader> run, TableQuery query)
    : run_(std::move(run)), query_(std::move(query)) {
  if (!query_.worker || is_merged()) return;
  std::vector<std::string> names;
  for (const auto& log : run_->workers_ | std::views::values) names.push_back(log.name());
  if (std::ranges::count(names, *query_.worker) > 0) return;
  fail(Error::Kind::not_found, "the run has no worker ", quote(*query_.worker), ". It has ",
       quote_some(names), ".");
}

std::vector<TableReader::Worker> TableReader::workers() const {
  // A worker that has first saved a tensor after the cursor must not take its row from another.
  const auto was_saved_before = [&](const WorkerLog::Tensor& tensor, BlockNumber end) {
    const auto is_before = [&](const auto& first) { return first && *first < end; };
    return query_.mode == Mode::GLOBAL && !query_.is_exact_mode
               ? std::ranges::any_of(tensor.first_blocks, is_before)
               : is_before(tensor.first_blocks[index_of(query_.mode)]);
  };
  std::vector<Worker> workers;
  std::vector<bool> is_taken(rows());
  std::size_t left = rows();
  for (auto& [rank, log] : run_->workers_) {
    if (left == 0 || (query_.worker && !is_merged() && log.name() != *query_.worker)) continue;
    Worker worker{rank, &log};
    // A cursor of an earlier generation says nothing about the present blocks.
    const auto limit = [&](const std::optional<Cursor>& cursor, BlockNumber& block) {
      if (!cursor) return;
      const auto found = cursor->ends.find(worker.rank);
      if (found == cursor->ends.end()) {
        block = {};
      } else if (found->second.generation == worker.log->end().generation) {
        block = found->second.block;
      }
    };
    limit(query_.after, worker.begin);
    limit(query_.until, worker.end);
    for (std::uint32_t row = 0; row < rows(); ++row) {
      const auto* tensor = is_taken[row] ? nullptr : log.tensor(query_.names[row]);
      if (tensor == nullptr || !was_saved_before(*tensor, worker.end)) continue;
      worker.rows.emplace_back(row, tensor);
      if (is_merged() || query_.is_any_worker) continue;
      is_taken[row] = true;
      --left;
    }
    if (!worker.rows.empty()) workers.push_back(std::move(worker));
  }
  return workers;
}

std::vector<bool> TableReader::present() const {
  std::vector<bool> flags(rows());
  for (const Worker& worker : workers()) {
    for (const auto& [row, tensor] : worker.rows) flags[row] = true;
  }
  return flags;
}

// Gives each wanted block the position 0.
std::vector<TableReader::Part> TableReader::parts_between(const Worker& worker, std::int64_t first,
                                                          std::int64_t last) const {
  std::vector<Part> parts;
  const BlockNumber end = std::min(worker.end, worker.log->end().block);
  for (std::uint32_t segment = worker.begin.first; BlockNumber(segment, 0) < end; ++segment) {
    const auto& blocks = worker.log->segment(segment).index().blocks;
    Part part{segment};
    for (std::uint32_t block = segment == worker.begin.first ? worker.begin.second : 0;
         block < blocks.size() && BlockNumber(segment, block) < end; ++block) {
      const Step& step = blocks[block].end.step;
      const std::int64_t number = step.number_in(query_.mode);
      if (blocks[block].has_values && number >= first && number <= last &&
          (query_.is_exact_mode ? step.mode == query_.mode : step.is_in(query_.mode)) &&
          !worker.log->hides(segment, step)) {
        part.add(block, 0);
      }
    }
    if (!part.positions.empty()) parts.push_back(std::move(part));
  }
  return parts;
}

std::vector<TableReader::Part> TableReader::parts_at(const Worker& worker,
                                                     std::span<const std::int64_t> steps) const {
  std::vector<std::pair<BlockNumber, std::int32_t>> found;
  const StepTable& table = worker.log->steps();
  for (std::size_t position = 0; position < steps.size(); ++position) {
    const auto step = table.find(query_.mode, steps[position]);
    if (!step || (query_.is_exact_mode && step->mode != query_.mode)) continue;
    for (const auto& entry : table.blocks_of(*step)) {
      const BlockNumber block(entry.segment, entry.block);
      if (entry.has_values && block >= worker.begin && block < worker.end) {
        found.emplace_back(block, position);
      }
    }
  }
  if (!std::ranges::is_sorted(found)) std::ranges::sort(found);
  std::vector<Part> parts;
  for (const auto& [block, position] : found) {
    if (parts.empty() || parts.back().segment != block.first) parts.push_back({block.first});
    parts.back().add(block.second, position);
  }
  return parts;
}

// Visits the wanted values of one segment. `width` is the table's number of steps. A visitor may
// mark blocks as unwanted meanwhile.
void TableReader::visit(const Worker& worker, const Part& part, std::size_t width,
                        const Visitor& visitor) const {
  std::vector<Row> rows;
  for (const auto& [row, tensor] : worker.rows) {
    for (const auto& [segment, id] : tensor->ids_in(part.segment)) rows.push_back({id, row});
  }
  if (rows.empty()) return;
  std::ranges::sort(rows, {}, &Row::id);
  Source& source = run_->use(*worker.log).open(part.segment);

  auto* segment = dynamic_cast<ColumnSegment*>(&source);
  if (segment == nullptr) {
    for (const auto [id, row] : rows) {
      for (const auto block : source.blocks_of(id)) {
        const std::int32_t position = part.position_of(block);
        if (position == unwanted) continue;
        const StepEnd& end = source.index().blocks[block].end;
        visitor.on_value(row, row * width + position, {end, part.segment, id, block});
      }
    }
    return;
  }

  const ChunkRange all{rows.front().id, rows.back().id, part.first_block,
                       static_cast<std::uint32_t>(part.first_block + part.positions.size() - 1)};
  const auto rows_in = [&](const ChunkRange& range) {
    const auto first = std::ranges::lower_bound(rows, range.first_tensor, {}, &Row::id);
    return std::span(first,
                     std::ranges::upper_bound(first, rows.end(), range.last_tensor, {}, &Row::id));
  };
  const auto wants = [&](const ChunkRange& range) {
    if (rows_in(range).empty()) return false;
    const std::uint32_t last = std::min(range.last_block, all.last_block);
    for (auto block = std::max(range.first_block, all.first_block); block <= last; ++block) {
      if (part.position_of(block) != unwanted) return true;
    }
    return false;
  };
  // Of so many sorted chunks, only the first and the last could serve another table.
  const bool is_large = rows.size() * part.positions.size() >= 8 * max_chunk_rows;
  ChunkCells cells;
  segment->for_each_chunk(all, wants, [&](const ChunkRange& range, const Chunk* chunk) {
    if (chunk == nullptr) return false;
    const std::size_t found =
        part.find_cells(*chunk, range.first_block, rows_in(range), width, cells);
    if (found > 0) visitor.on_chunk(*segment, *chunk, cells);
    return (width > 0 && found == chunk->rows()) || (is_large && segment->is_sorted());
  });
}

TableReader::Steps TableReader::steps(std::int64_t first, std::int64_t last) const {
  std::vector<std::pair<std::int64_t, std::int64_t>> found;
  for (const Worker& worker : workers()) {
    for (Part& part : parts_between(worker, first, last)) {
      const auto& blocks = worker.log->segment(part.segment).index().blocks;
      // Once a block is known to hold a value, no chunk needs to be read for its sake.
      const auto note = [&](std::uint32_t block) {
        if (std::exchange(part.positions[block - part.first_block], unwanted) == unwanted) return;
        found.emplace_back(blocks[block].end.step.number_in(query_.mode), part.segment);
      };
      visit(worker, part, 0,
            {[&](auto&, auto&, const ChunkCells& cells) {
               cells.for_each([&](const auto& one) { note(cells.blocks[one.offset]); });
             },
             [&](auto, auto, const auto& location) { note(location.block); }});
    }
    std::ranges::sort(found);
    found.erase(std::ranges::unique(found, {}, &decltype(found)::value_type::first).begin(),
                found.end());
  }
  Steps steps;
  for (const auto& [number, segment] : found) {
    steps.numbers.push_back(number);
    steps.segments.push_back(segment);
  }
  return steps;
}

std::vector<std::pair<std::int64_t, std::int64_t>> TableReader::counts() const {
  constexpr std::size_t flags_at_once = std::size_t{1} << 26;
  std::vector<std::pair<std::int64_t, std::int64_t>> counts(rows(), {0, -1});
  const auto all = steps().numbers;
  const std::size_t width =
      std::max<std::size_t>(flags_at_once / std::max<std::size_t>(rows(), 1), 1);
  for (std::size_t start = 0; start < all.size(); start += width) {
    const auto some = std::span(all).subspan(start, std::min(width, all.size() - start));
    std::vector<bool> is_counted(rows() * some.size());
    const auto note = [&](std::uint32_t row, std::size_t cell, const auto&...) {
      if (is_counted[cell]) return;
      is_counted[cell] = true;
      auto& [count, first] = counts[row];
      const std::int64_t step = some[cell - row * some.size()];
      first = count++ == 0 ? step : std::min(first, step);
    };
    const auto on_chunk = [&](auto&, auto&, const ChunkCells& cells) {
      cells.for_each([&](const auto& one) { note(one.row, one.cell); });
    };
    for (const Worker& worker : workers()) {
      for (const Part& part : parts_at(worker, some))
        visit(worker, part, some.size(), {on_chunk, note});
    }
  }
  return counts;
}

// Leaves out repeats and vectors, and what cannot be merged if the workers are.
std::vector<std::string> TableReader::without_vectors(std::vector<std::string> names) const {
  std::set<std::string> seen;
  std::erase_if(names, [&](const std::string& name) {
    if (!seen.insert(name).second) return true;
    if (name == "value") return false;
    const Reduction reduction = Reduction::parse(name);
    return reduction.is_vector() || (is_merged() && !reduction.can_merge());
  });
  return names;
}

std::vector<std::string> TableReader::listed_reductions() const {
  std::vector<std::string> names;
  for (const Worker& worker : workers()) {
    for (std::uint32_t segment = 0; segment < worker.log->segments(); ++segment) {
      std::ranges::move(worker.log->segment(segment).reduction_names(), std::back_inserter(names));
    }
  }
  return names;
}

bool TableReader::has_histograms() const {
  return std::ranges::count(listed_reductions(), "histogram") > 0;
}

std::vector<std::string> TableReader::possible_columns() const {
  auto names = listed_reductions();
  names.insert(names.begin(), "value");
  std::ranges::copy(ten_statistics(), std::back_inserter(names));
  return without_vectors(std::move(names));
}

std::vector<std::string> TableReader::saved_columns(std::span<const std::int64_t> steps) const {
  std::map<std::vector<std::string>, std::uint32_t> first_rows;
  const auto note = [&](std::uint32_t row, const StoredValue* value) {
    if (value == nullptr) return;
    std::vector<std::string> names;
    if (is_single(*value)) names.emplace_back("value");
    if (value->raw && !value->request)
      std::ranges::copy(ten_statistics(), std::back_inserter(names));
    std::ranges::move(value->reduction_names(), std::back_inserter(names));
    auto& first = first_rows.try_emplace(std::move(names), row).first->second;
    first = std::min(first, row);
  };
  const auto on_chunk = [&](ColumnSegment& segment, const Chunk& chunk, const ChunkCells& cells) {
    // Values of one form have the same columns. The form of a single element says that it is one,
    // unless that is complex128.
    std::set<std::uint64_t> seen;
    std::optional<std::uint64_t> last;
    cells.for_each([&](const auto& one) {
      const std::uint64_t form = cells.forms[one.offset];
      const bool is_new = std::exchange(last, form) != form && seen.insert(form).second;
      if (!is_new && std::bit_cast<Form>(form).dtype != static_cast<int>(DType::complex128)) return;
      const std::size_t row = cells.first + one.offset;
      note(one.row, segment.read(chunk, row, cells.blocks[one.offset], Detail::numbers).get());
    });
  };
  for (const Worker& worker : workers()) {
    const auto on_value = [&](std::uint32_t row, std::size_t, const auto& location) {
      note(row, worker.log->read(location, Detail::numbers).get());
    };
    for (const Part& part : parts_at(worker, steps)) visit(worker, part, 0, {on_chunk, on_value});
  }

  std::multimap<std::uint32_t, const std::vector<std::string>*> by_row;
  for (const auto& [names, row] : first_rows) by_row.emplace(row, &names);
  std::vector<std::string> names;
  for (const auto* some : by_row | std::views::values) {
    names.insert(names.end(), some->begin(), some->end());
  }
  return without_vectors(std::move(names));
}

void TableReader::read(std::span<const std::int64_t> steps, TableCells& cells) const {
  is_merged() ? read_merged(steps, cells) : read_workers(steps, cells);
  cells.finish();
}

void TableReader::read_workers(std::span<const std::int64_t> steps, TableCells& cells) const {
  for (const Worker& worker : workers()) {
    const auto put = [&](std::uint32_t row, std::size_t cell, const WorkerLog::Location& location,
                         const auto& read) {
      auto value = read(Detail::numbers);
      if (value && cells.needs_bytes(*value)) value = read(Detail::raw);
      if (value) return cells.put(row, cell, *value, worker.rank);
      cells.clear(cell);
      const auto message =
          describe_damage(query_.names[row], *worker.log, location) + " It is left out.";
      run_->warnings().once(message, message);
    };
    const auto on_value = [&](std::uint32_t row, std::size_t cell, const auto& location) {
      put(row, cell, location, [&](Detail detail) { return worker.log->read(location, detail); });
    };
    for (const Part& part : parts_at(worker, steps)) {
      const auto on_chunk = [&](ColumnSegment& segment, const Chunk& chunk,
                                const ChunkCells& some) {
        for (const auto& one : cells.put(chunk, some, segment.index(), worker.rank)) {
          const std::uint32_t block = some.blocks[one.offset];
          put(one.row, one.cell, {segment.index().blocks[block].end, part.segment},
              [&](Detail detail) {
                return segment.read(chunk, some.first + one.offset, block, detail);
              });
        }
      };
      visit(worker, part, steps.size(), {on_chunk, on_value});
    }
  }
}

void TableReader::read_merged(std::span<const std::int64_t> steps, TableCells& cells) const {
  // First find the cells that any worker has saved.
  const TableColumn is_raw("_is_raw");
  std::vector<double> flags(rows() * steps.size());
  std::vector<std::uint8_t> has_any(rows());
  const std::array arrays{flags.data()};
  TableCells saved({&is_raw, 1}, arrays, flags.size(), has_any, false);
  read_workers(steps, saved);
  saved.finish();

  const auto needs_bytes = [&](const auto& shard) { return cells.needs_bytes(*shard); };
  for (std::uint32_t row = 0; row < rows(); ++row) {
    if (has_any[row] == 0) continue;
    const TensorReader tensor(run_, query_.names[row]);
    for (std::size_t position = 0; position < steps.size(); ++position) {
      const std::size_t cell = row * steps.size() + position;
      if (std::isnan(flags[cell])) continue;
      try {
        auto shards = tensor.shards(steps[position], query_.mode, Detail::numbers);
        if (std::ranges::any_of(shards, needs_bytes)) {
          shards = tensor.shards(steps[position], query_.mode, Detail::raw);
        }
        if (shards.size() == 1) cells.put(row, cell, *shards.front(), -1);
        if (shards.size() < 2) continue;
        for (const auto& shard : shards) {
          if (!shard->raw) shard->check_mergeable(query_.names[row]);
        }
        cells.put_merged(row, cell, shards);
      } catch (const DamagedValueError& error) {
        run_->warnings().once(error.what(), error.what());
      }
    }
  }
}

}  // namespace tensortap::detail
