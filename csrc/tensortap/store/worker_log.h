#pragma once

#include <array>
#include <cstdint>
#include <functional>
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

/// Weaves the execution orders of several steps into one.
class NameOrder {
 public:
  NameOrder() = default;
  // The map points into the list.
  NameOrder(NameOrder&&) = default;
  NameOrder& operator=(NameOrder&&) = default;

  /// A new name goes before the next known name of its step, or last if none follows.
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

/// Reads all segments of one worker as one sequence of steps, less those that a resume hides.
class WorkerLog {
 public:
  struct Tensor {
    TensorInfo info;  ///< With the collections and aliases of all definitions.
    std::array<bool, 4> in_mode{};
    std::set<std::pair<std::uint32_t, std::uint32_t>> ids;  ///< (segment, id)
  };

  /// Where one value lies.
  struct Place {
    StepEnd end;
    std::uint32_t segment = 0;
    std::uint32_t id = 0;
    std::uint64_t offset = 0;
  };

  WorkerLog(WorkerFiles files, std::shared_ptr<Warnings> warnings);
  /// Of a worker of smdebug, whose one source is kept up to date by its owner.
  WorkerLog(std::string name, std::shared_ptr<Source> source);

  /// Takes in what is new, given the numbers of the worker's segments.
  void refresh(const std::set<std::int64_t>& numbers);
  /// Takes in what the sources have gained.
  void catch_up(RunState state);

  const std::string& name() const { return name_; }
  /// Of the latest attempt.
  const Header& header() const { return header_; }
  RunState state() const { return state_; }
  const StepTable& steps() const { return view_.steps; }
  const std::list<std::string>& names() const { return view_.order.names(); }
  /// By its name or an alias. Null if this worker does not have it.
  const Tensor* tensor(const std::string& name) const;
  std::vector<std::string> names_at(const Step& step);
  std::vector<FindingRecord> findings() const;

  /// Visits the tensor's values in the order of the files. A step may come twice, or late.
  void for_each_place(const Tensor& tensor, Mode mode,
                      const std::function<void(const Place&)>& visit);
  /// Visits each of the tensor's steps once, in the order they ran.
  void for_each_step(const Tensor& tensor, Mode mode,
                     const std::function<void(const Place&)>& visit);
  std::optional<Place> find(const Tensor& tensor, const Step& step);
  /// Nothing if the record is damaged.
  std::unique_ptr<StoredValue> read(const Place& place, bool with_raw);
  /// The same, but reads the raw bytes only where a chart or a table needs them: for a scalar, and
  /// for a value that was saved without reductions.
  std::unique_ptr<StoredValue> read_for_numbers(const Place& place);
  std::string file_of(const Place& place) const {
    return parts_[place.segment].source->file_name(place.end.step);
  }
  /// That of the value's own definition.
  const std::optional<Placement>& placement_of(const Place& place) const {
    return parts_[place.segment].source->index().tensors.at(place.id).info->placement;
  }
  /// Closes the file that reading left open.
  void release();

 private:
  struct Part {
    std::int64_t number;
    std::shared_ptr<Source> source;
    std::int64_t hidden_from;  // A global step.
    std::size_t blocks_taken = 0;
    std::size_t orders_taken = 0;
  };
  struct View {
    StepTable steps{true};
    NameOrder order;
    std::unordered_map<std::string, Tensor> tensors;
    std::unordered_map<std::string, std::string> aliases;
  };

  bool refresh_parts(const std::set<std::int64_t>& numbers);
  void hide_from(std::int64_t global_step);
  void take_news(std::uint32_t segment);
  void take_tensor(std::uint32_t segment, std::uint32_t id, Mode mode);
  Source& open(std::uint32_t segment);

  WorkerFiles files_;
  std::string name_;
  std::shared_ptr<Warnings> warnings_;
  std::vector<Part> parts_;
  std::shared_ptr<Segment> last_segment_;  // The only one that can grow.
  View view_;
  Header header_;
  RunState state_ = RunState::live;
  std::optional<std::uint32_t> open_segment_;
};

/// Reads the worker's run as it is now.
WorkerLog open_log(const WorkerFiles& run, std::shared_ptr<Warnings> warnings);

/// The logs of a run's workers, by rank.
using WorkerLogs = std::map<std::int64_t, WorkerLog>;

/// Finds the workers and the new steps in a run's folder. Each file format has one implementation.
class RunFolder {
 public:
  virtual ~RunFolder() = default;
  /// Brings `logs` up to date with the files, and returns the state of the run. Every call must get
  /// the same `logs`, to which nothing else adds or removes a worker.
  virtual RunState refresh(WorkerLogs& logs) = 0;
  /// Whether the files name this collection apart from any tensor, so that it may be empty.
  virtual bool declares_collection(const std::string& /*name*/) const { return false; }
};

}  // namespace tensortap::detail
