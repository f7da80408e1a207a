#pragma once

// Decides which tensors are saved, at which steps, and with which reductions.

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "tensortap/base/collections.h"
#include "tensortap/base/options.h"
#include "tensortap/base/pattern.h"
#include "tensortap/recorder/step_tracker.h"
#include "tensortap/stats/request.h"

namespace tensortap::detail {

/// The steps that a SaveConfig selects.
class Schedule {
 public:
  /// Throws an argument error if the config is not valid.
  explicit Schedule(const SaveConfig& config);
  /// `inherited` is the answer for a config that gives neither an interval nor steps.
  bool is_due(const Step& step, bool inherited) const;

 private:
  ModeSaveConfig all_modes_;
  std::array<std::optional<ModeSaveConfig>, 4> by_mode_;
};

/// What is known about a parameter or a buffer at a step that is scheduled for saving.
struct StateFacts {
  Mode mode = Mode::TRAIN;
  bool saved_since_mode_changed = false;
  bool model_was_called = true;  ///< Its own model has run in this step.
};

/// The parts of the selection that no option changes. A frontend may derive from it.
class SavePolicy {
 public:
  virtual ~SavePolicy() = default;

  virtual std::span<const BuiltInCollection> built_in() const { return built_in_collections; }
  /// The kinds of tensor that can join a collection.
  virtual Kinds kinds() const { return ~Kinds{0}; }
  /// Parameters do not change during an evaluation, so only its first saved step has them.
  virtual bool saves_state(const StateFacts& facts) const {
    return trains(facts.mode) || !facts.saved_since_mode_changed;
  }
};

/// What to save of a tensor at one step. Its shape and dtype are saved whenever it is due.
struct SaveSpec {
  bool due = false;
  bool raw = false;
  std::shared_ptr<const Request> request;  ///< The reductions, or null for none.
};

/// What decides a tensor's collections, besides its name and its kind.
struct Traits {
  bool is_bias = false;
  bool is_loss = false;
  bool of_activation_layer = false;
  bool is_model_input = false;
  bool only_by_regex = false;            ///< It joins no built-in collection by its kind.
  std::vector<std::string> collections;  ///< The collections that the user saved it to.
};

/// The enabled collections of a tensor. All tensors with the same collections share one set, so
/// that their SaveSpec is worked out once a step.
struct CollectionSet {
  std::vector<std::size_t> collections;
  bool of_activation_layer = false;
  std::uint64_t spec_step = 0;  ///< The step that `spec` was worked out for, as Selection counts.
  SaveSpec spec;
};

/// The collections of one recording.
class Selection {
 public:
  /// With `uses_defaults`, more collections, more reductions and some early steps are saved.
  explicit Selection(const Options& options,
                     std::shared_ptr<const SavePolicy> policy = std::make_shared<SavePolicy>(),
                     bool uses_defaults = false);

  const SavePolicy& policy() const { return *policy_; }
  bool uses_defaults() const { return uses_defaults_; }

  /// Returns a collection's settings, and creates the collection if it is new.
  Collection get(const std::string& name);
  /// Replaces a collection's settings from the next step on. A new collection is enabled.
  void set(const Collection& collection, bool enable);

  /// Whether every name in `include_collections` is a collection by now.
  bool knows_all_names() const;
  /// Throws an argument error if not.
  void check_names() const;

  /// Increases whenever the collections of a tensor may have changed.
  std::uint64_t version() const { return version_; }
  /// Fills in `info.collections`, and returns those of them that are enabled.
  CollectionSet& classify(TensorInfo& info, const Traits& traits);

  /// Whether any step may save a tensor of this kind.
  bool may_save(TensorKind kind) const;
  bool has_patterns() const;
  /// Whether `include_collections` names a collection that only an optimizer can fill.
  bool asks_for_optimizer() const;
  /// The user's own enabled collections that no tensor has joined.
  std::vector<std::string> empty_collections() const;
  /// The kinds of tensor that a step saves. It need not have begun.
  Kinds due_kinds(const Step& step) const;

  /// Whether it is one of the steps before the 100th that the defaults add to the schedule.
  bool is_early(const Step& step) const;
  /// Vitals are saved at every step, unless their collection has a schedule.
  bool saves_vitals(const Step& step) const;

  /// Like `spec`, for a step that has not begun.
  const SaveSpec& spec_at(const CollectionSet& set, const Step& step);

  /// Says that the TRAIN steps from `first` up to `next` have no iteration of their own. What was
  /// due at any of them is then due at `next`.
  void skip(std::int64_t first, std::int64_t next) { skipped_ = {first, next}; }

  /// The methods below are about the step that was last given here.
  void begin_step(const Step& step);
  bool is_due(TensorKind kind) const { return (due_kinds_ & bit(kind)) != 0; }
  bool are_model_inputs_due() const { return are_model_inputs_due_; }
  /// A tensor in several collections is saved with the reductions of each one that is due.
  const SaveSpec& spec(CollectionSet& set);
  /// A loss of one element is saved raw, at every step unless the built-in collection "losses" has
  /// a schedule. Returns null if the policy has no such collection.
  const SaveSpec* spec_of_single_losses() const { return losses_ ? &*losses_ : nullptr; }

 private:
  struct Entry {
    Collection config;
    Kinds kinds = 0;  // Tensors of these kinds may join it without matching a pattern.
    bool enabled = false;
    bool built_in = false;
    bool joins_defaults = false;
    bool joined = false;
    bool due = false;
    std::vector<Pattern> patterns;
    std::optional<Schedule> schedule;

    Kinds possible_kinds() const { return !enabled ? 0 : patterns.empty() ? kinds : ~kinds_of_ops; }
    /// Whether it is on, and is not the program's own collection of a built-in one's name.
    bool has_default_members() const { return enabled && patterns.empty(); }
    bool holds_by_kind(const TensorInfo& info, const Traits& traits) const;
  };

  bool is_due(const Entry& entry, Step step) const;
  Entry& find_or_add(const std::string& name);
  std::vector<std::string> names() const;
  using Key = std::pair<std::vector<std::size_t>, bool>;
  const SaveSpec& shared_spec(const Key& key);
  SaveSpec combine(const std::vector<std::size_t>& due, bool of_activation_layer) const;

  std::shared_ptr<const SavePolicy> policy_;
  bool uses_defaults_;
  std::optional<std::size_t> vitals_;  // The index of that collection, if the policy has it.
  Schedule schedule_;
  std::optional<ReductionConfig> reductions_;
  std::vector<std::string> included_;
  std::vector<Entry> entries_;

  std::map<Key, CollectionSet> sets_;
  std::map<Key, SaveSpec> specs_;
  std::uint64_t version_ = 1;
  std::uint64_t step_ = 1;  // It counts the calls of `begin_step`.
  std::pair<std::int64_t, std::int64_t> skipped_;
  Kinds due_kinds_ = 0;
  bool are_model_inputs_due_ = false;
  std::optional<SaveSpec> losses_;
};

}  // namespace tensortap::detail
