#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <limits>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "tensortap/store/segment.h"
#include "tensortap/store/step_table.h"

namespace tensortap::detail {

/// Merges the execution orders of several steps into one list of names.
class NameOrder {
 public:
  NameOrder() = default;
  // It cannot be copied, because the map points into the list.
  NameOrder(NameOrder&&) = default;
  NameOrder& operator=(NameOrder&&) = default;

  /// Adds one step's names. A new name goes before the next name of that step that is already in
  /// the list, or at the end if there is none.
  void add(std::span<const std::string_view> names) {
    auto next = names_.end();
    for (auto name = names.rbegin(); name != names.rend(); ++name) {
      if (const auto known = places_.find(*name); known != places_.end()) {
        next = known->second;
      } else {
        next = names_.emplace(next, *name);
        places_.emplace(*next, next);
      }
    }
  }

  const std::list<std::string>& names() const { return names_; }

 private:
  std::list<std::string> names_;
  std::unordered_map<std::string_view, std::list<std::string>::iterator> places_;
};

enum class RunState : std::uint8_t { finished, dead, live };

/// A place in the sequence of one worker's blocks, in the order in which they were written.
struct LogPosition {
  /// It changes whenever blocks are hidden or replaced. Positions of two generations cannot be
  /// compared.
  std::uint64_t generation = 0;
  std::pair<std::uint32_t, std::uint32_t> block;  ///< (segment, block)
};

/// Reads all segments of one worker as one sequence of steps. If the run was resumed from a step,
/// it hides that step and all later ones of the earlier attempts.
class WorkerLog {
 public:
  struct Tensor {
    TensorInfo info;  ///< Has the collections, aliases and flags of all its definitions.
    std::array<bool, 4> in_mode{};
    /// Its first (segment, block) in each mode. That of GLOBAL is its first step without a mode.
    std::array<std::optional<std::pair<std::uint32_t, std::uint32_t>>, 4> first_blocks;
    std::vector<std::pair<std::uint32_t, std::uint32_t>> ids;  ///< (segment, id), sorted.

    /// Returns those of `ids` that belong to one segment.
    auto ids_in(std::uint32_t segment) const {
      return std::ranges::equal_range(ids, segment, {},
                                      &std::pair<std::uint32_t, std::uint32_t>::first);
    }
  };

  /// The step of one value, and where it is in the files.
  struct Location {
    StepEnd end;
    std::uint32_t segment = 0;
    std::uint32_t id = 0;
    std::uint32_t block = 0;
  };

  WorkerLog(WorkerFiles files, std::shared_ptr<ReaderState> state);
  /// Makes the log of an imported run. The importer adds to `source` and then calls
  /// `update_from_sources`.
  WorkerLog(std::string name, std::shared_ptr<Source> source);

  /// Reads what the writer has added. `numbers` lists the worker's segments that now exist.
  /// Without `asks_lock`, it assumes that no writer holds the lock.
  void refresh(const std::set<std::int64_t>& numbers, bool asks_lock = true);
  /// Whether a `refresh` would find more. It asks the file system twice.
  bool has_changed() const;
  /// Hides the steps that rank 0's later attempts have replaced. Call it after each `refresh`. See
  /// Note [Attempts on other numbers of ranks].
  void hide_abandoned_steps(std::span<const Header> of_rank_0);
  /// Adds the sources' new blocks to the steps and tensors of this log, and sets its state.
  void update_from_sources(RunState state);

  const std::string& name() const { return name_; }
  /// Returns the header of the latest attempt.
  const Header& header() const { return header_; }
  /// Returns a header of each attempt, the earliest first.
  std::vector<Header> attempts() const;
  RunState state() const { return state_; }
  const StepTable& steps() const { return view_.steps; }
  const std::list<std::string>& names() const { return view_.order.names(); }
  /// Looks up a tensor by its name or an alias. Returns null if this worker does not have it.
  const Tensor* tensor(const std::string& name) const;
  /// Returns the tensors that were saved at this step, in execution order.
  std::vector<std::string> names_at(const Step& step);
  std::vector<FindingRecord> findings() const;

  /// Returns the position after the last block.
  LogPosition end() const;
  /// Counts how often a tensor has appeared, or has joined a mode or a collection.
  std::uint64_t tensor_changes() const { return view_.tensor_changes; }
  /// Returns when one of the worker's segments was last written.
  std::optional<FileTime> last_write_time() const;

  std::size_t segments() const { return parts_.size(); }
  const Source& segment(std::uint32_t number) const { return *parts_[number].source; }
  /// Returns a segment for reading, and closes the one that was read before.
  Source& open(std::uint32_t segment);
  /// Whether a later attempt has replaced this step of the segment.
  bool hides(std::uint32_t segment, const Step& step) const {
    return parts_[segment].hides(step.global);
  }

  /// Visits the tensor's values in file order. A step may appear twice, or after a later step.
  void for_each_location(const Tensor& tensor, Mode mode,
                         const std::function<void(const Location&)>& visit);
  /// Visits each of the tensor's steps once, in the order they ran. Here and in `find`, a step's
  /// last value counts, since a gradient that was written at an alarm may have grown afterwards.
  void for_each_step(const Tensor& tensor, Mode mode,
                     const std::function<void(const Location&)>& visit);
  std::optional<Location> find(const Tensor& tensor, const Step& step);
  /// Returns null if the record is damaged.
  std::unique_ptr<StoredValue> read(const Location& location, Detail detail);
  /// The same, but reads the raw bytes only where a chart or a table needs them: for a scalar, and
  /// for a value that was saved without reductions.
  std::unique_ptr<StoredValue> read_for_numbers(const Location& location,
                                                Detail detail = Detail::numbers);
  std::string file_of(const Location& location) const {
    return parts_[location.segment].source->file_name(location.end.step);
  }
  /// Returns the placement that the tensor had when this value was saved.
  const std::optional<Placement>& placement_of(const Location& location) const {
    return parts_[location.segment].source->index().tensors->at(location.id).info->placement;
  }
  /// Returns how many ranks were writing when this value was saved.
  std::int64_t writers_at(const Location& location) const {
    return parts_[location.segment].source->index().header.value_or(Header{}).writers;
  }
  /// Closes the file that reading left open.
  void release();

 private:
  static constexpr auto nothing_hidden = std::numeric_limits<std::int64_t>::max();

  struct Part {
    std::int64_t number;
    std::shared_ptr<Source> source;
    std::int64_t hidden_from;  // A global step.
    std::size_t blocks_added = 0;
    std::size_t orders_added = 0;
    std::optional<std::int64_t> abandoned_from;  // A TRAIN step.
    std::int64_t abandoned_from_global = nothing_hidden;

    bool hides(std::int64_t global) const {
      return global >= std::min(hidden_from, abandoned_from_global);
    }
  };
  static std::uint64_t new_generation();

  struct View {
    StepTable steps{true};
    NameOrder order;
    std::unordered_map<std::string, Tensor> tensors;
    std::unordered_map<std::string, std::string> aliases;
    std::uint64_t tensor_changes = 0;
    std::uint64_t generation = new_generation();
  };

  bool refresh_parts(const std::set<std::int64_t>& numbers, bool is_live);
  void hide_from(std::int64_t global_step);
  void clear_view();
  void warn_of_missing(const std::filesystem::path& segment);
  const Tensor* find_by_name_or_alias(const std::string& name) const;
  void add_new_blocks(std::uint32_t segment);
  void add_tensor(std::uint32_t segment, std::uint32_t block, std::uint32_t id, Mode mode);

  WorkerFiles files_;
  std::string name_;
  std::shared_ptr<ReaderState> shared_;
  std::vector<Part> parts_;
  std::vector<std::shared_ptr<Segment>> segments_;  // The parts' sources, unless they are imported.
  View view_;
  Header header_;
  RunState state_ = RunState::live;
  std::optional<std::uint32_t> open_segment_;
};

/// Opens the log of one worker, with the steps that its files now hold. Its state is not known.
WorkerLog open_log(const WorkerFiles& run, std::shared_ptr<Warnings> warnings);

/// Reads the header of each of a worker's segments, and nothing else.
std::vector<Header> read_headers(const WorkerFiles& files, const std::set<std::int64_t>& numbers);

/// The logs of a run's workers, by rank.
using WorkerLogs = std::map<std::int64_t, WorkerLog>;

/// Finds the workers and the new steps in a run's folder. Each file format has one implementation.
class RunFolder {
 public:
  virtual ~RunFolder() = default;
  /// Brings `logs` up to date with the files, and returns the state of the run. Every call must get
  /// the same `logs`, to which nothing else adds or removes a worker.
  virtual RunState refresh(WorkerLogs& logs) = 0;
  /// Whether a job may have resumed or overwritten the run since the last `refresh`. It is cheap.
  virtual bool may_have_restarted() const { return false; }
  /// Returns when the run was last written to.
  virtual std::optional<FileTime> last_write_time(const WorkerLogs& logs) const = 0;
  /// Whether the files define a collection of this name, even though no tensor may belong to it.
  virtual bool declares_collection(const std::string& /*name*/) const { return false; }
};

}  // namespace tensortap::detail
