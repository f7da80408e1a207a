#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tensortap/base/collections.h"
#include "tensortap/base/options.h"
#include "tensortap/base/pattern.h"
#include "tensortap/base/tensor_info.h"
#include "tensortap/recorder/schedule.h"
#include "tensortap/recorder/scheme.h"
#include "tensortap/stats/request.h"

namespace tensortap::detail {

/// What to save of a tensor at one step.
struct Demand {
  bool due = false;
  bool raw = false;
  std::shared_ptr<const Request> request;  ///< Null for no reduction.
};

/// What decides a tensor's collections, beside its name and kind.
struct Traits {
  bool is_bias = false;
  bool is_loss = false;
  bool of_activation_layer = false;
  bool only_by_regex = false;
  std::vector<std::string> collections;  ///< Those that the user named for it.
};

/// The enabled collections that some tensors share. Their demand is worked out once a step.
struct Route {
  std::vector<std::size_t> collections;
  bool of_activation_layer = false;
  std::uint64_t stamp = 0;
  Demand demand;
};

/// The collections: which tensors are saved, when, and how.
class Selection {
 public:
  explicit Selection(const Options& options, Scheme scheme = {});

  const Scheme& scheme() const { return scheme_; }

  /// Creates it if it is new.
  Collection get(const std::string& name);
  /// Replaces the collection's settings, from the next step on. A new one is enabled.
  void set(const Collection& collection, bool enable);
  /// Whether all of `include_collections` exist; `check_names` throws if not.
  bool knows_all_names() const;
  void check_names() const;
  /// Rises whenever a tensor's collections may have changed.
  std::uint64_t version() const { return version_; }

  /// Fills `info.collections`.
  Route& classify(TensorInfo& info, const Traits& traits);
  /// Whether any step may save a tensor of this kind.
  bool may_save(TensorKind kind) const;
  /// Whether `include_collections` names one that only an optimizer can fill.
  bool asks_for_optimizer() const;
  /// The enabled collections of the user's own that no tensor has joined.
  std::vector<std::string> empty_collections() const;

  /// The kinds of tensor that this step saves, or will save when it comes.
  Kinds due_kinds(const Step& step) const;
  void begin_step(const Step& step);
  /// The global number of the step that began last.
  std::int64_t step() const { return step_; }
  bool is_due(TensorKind kind) const { return (due_kinds_ & bit(kind)) != 0; }
  /// Whether one-element losses are kept at this step.
  bool keeps_losses() const { return keeps_losses_; }
  const Demand& demand(Route& route);

 private:
  struct Entry {
    Collection config;
    Kinds kinds = 0;  // Of the tensors that join it by what they are.
    bool enabled = false;
    bool built_in = false;
    bool joined = false;
    bool due = false;
    std::vector<Pattern> patterns;
    std::optional<Schedule> schedule;

    Kinds possible_kinds() const { return !enabled ? 0 : patterns.empty() ? kinds : ~Kinds{0}; }
    bool is_due(const Step& step, bool by_hook) const {
      return schedule ? schedule->is_due(step, by_hook) : by_hook;
    }
    bool holds_by_kind(const TensorInfo& info, const Traits& traits) const;
  };

  bool is_due_by_hook(const Step& step) const;
  Entry& find_or_add(const std::string& name);
  std::vector<std::string> names() const;
  Demand combine(const std::vector<std::size_t>& due, bool of_activation_layer) const;

  Scheme scheme_;
  Schedule schedule_;
  std::optional<ReductionConfig> reductions_;
  std::vector<std::string> included_;
  std::vector<Entry> entries_;
  using Key = std::pair<std::vector<std::size_t>, bool>;
  std::map<Key, Route> routes_;
  std::map<Key, Demand> demands_;
  std::uint64_t version_ = 1;
  std::uint64_t stamp_ = 1;
  std::int64_t step_ = -1;
  Kinds due_kinds_ = 0;
  bool keeps_losses_ = true;
};

}  // namespace tensortap::detail
