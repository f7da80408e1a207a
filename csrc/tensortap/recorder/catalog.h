#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "tensortap/base/warnings.h"
#include "tensortap/recorder/naming.h"
#include "tensortap/recorder/selection.h"

namespace tensortap::detail {

/// Describes one module of a model that is being registered.
struct LayerSpec {
  std::string path;  ///< It is empty for the root.
  std::string class_name;
  /// The same for every path to one module, and never used again for another module.
  std::uint64_t identity = 0;
  bool is_loss = false;
  bool expects_calls = true;  ///< False for a module that is never called, such as a ModuleList.
  /// For a layer of another framework that ends with "relu", "tanh" or "sigmoid", that name.
  std::string activation;
  bool has_channels_last = false;  ///< Its images have their channels in the last dimension.
};

/// How a model is split across ranks, apart from their batches.
struct Parallelism {
  bool splits_layers = false;    ///< It uses tensor parallelism.
  bool receives_inputs = false;  ///< It is a pipeline stage other than the first.
  bool sends_outputs = false;    ///< It is a pipeline stage other than the last.
  bool is_replicated = false;    ///< Each rank has a copy of all parameters, as under DDP.
};

class TensorEntry;

/// Finds entries by their keys. Most have one or two, but a model may return a dictionary whose
/// keys change with every batch.
class KeyedEntries {
 public:
  /// Returns null for an unknown key.
  TensorEntry* find(std::string_view key) const;
  TensorEntry& add(std::string_view key, TensorEntry& entry);

  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

 private:
  std::vector<std::pair<std::string, TensorEntry*>> entries_;
  std::unique_ptr<std::unordered_map<std::string, TensorEntry*>> by_key_;  // Only for many.
};

/// A module that has more paths than this is walked only along the first ones. Modules that refer
/// to each other would otherwise have exponentially many.
constexpr int most_walks_of_a_module = 64;

/// A registered module. The fields that every step uses come first, to share a cache line.
struct alignas(64) Layer {
  // These two are read without the recorder's lock.
  std::atomic<bool> is_root = false;
  std::atomic<bool> is_loss = false;

  std::int64_t last_step = -1;          ///< The last global step in which it was called.
  std::int64_t call_count = 0;          ///< Its calls in that step.
  TensorEntry* first_output = nullptr;  ///< `output_0` of call 0, which is all that most have.

  // The light watch counts calls by itself, since it also counts those in a CUDA graph.
  std::uint64_t counted_in = 0;  ///< The step or graph that `light_calls` is about.
  std::int64_t light_calls = 0;
  std::int64_t position = -1;  ///< How many other layers were called before it in that step.

  bool expects_calls = true;
  bool is_activation = false;
  bool has_children = false;
  Parallelism parallelism;  ///< Only a root has one.
  std::uint64_t identity = 0;
  std::vector<Layer*> members;  ///< A root lists the layers that were first registered with it.
  std::string name;
  std::string class_name;
  std::string activation;  ///< See LayerSpec for these two.
  bool has_channels_last = false;
  const Layer* root = nullptr;    ///< The root of the model that it was first registered in.
  const Layer* parent = nullptr;  ///< Its parent in that model, or null for the root.
  std::vector<ModulePath> paths;  ///< The first path names it, and the others are aliases.

  struct CallEntries {
    KeyedEntries inputs;
    KeyedEntries outputs;
  };
  std::vector<CallEntries> calls;
  KeyedEntries state;  ///< Its own parameters and buffers.

  /// Whether its output with this key is a loss.
  bool gives_loss(std::string_view key) const { return is_loss || (is_root && key == "loss"); }
};

/// One tensor name, which gets at most one value in a step. Code that runs at every step holds
/// entries, so that it builds no strings. Only the Catalog changes an entry.
class alignas(64) TensorEntry {
 public:
  const std::string& name() const { return base_.name; }
  TensorKind kind() const { return kind_; }
  /// Its name within the layer or the call, such as "weight" or "output_0".
  const std::string& key() const { return base_.key; }
  /// Which call of its layer it belongs to, if any.
  std::optional<std::int64_t> call() const { return base_.call; }
  bool is_loss() const { return is_loss_; }
  /// Entries are numbered in the order in which they are created.
  std::size_t number() const { return number_; }
  bool has_placement() const { return base_.placement.has_value(); }
  /// Null for a value that the user saved.
  const Layer* layer() const { return layer_; }
  /// The tensor that a gradient, an update or an optimizer's state belongs to.
  const TensorEntry* source() const { return source_; }
  /// Null until its gradient is first followed.
  TensorEntry* gradient() const { return gradient_; }
  /// The other layers and keys under which a tied parameter is registered.
  const std::vector<std::pair<Layer*, std::string>>& tied() const { return tied_; }
  /// The last global step in which it was saved, or -1.
  std::int64_t last_step() const { return last_step_; }
  /// How often it was saved in that step.
  std::uint32_t times_saved() const { return times_saved_; }
  /// The last global step that was given to Catalog::visit_once.
  std::int64_t visited_step() const { return visited_step_; }

 private:
  friend class Catalog;

  // The fields that every step uses come first, so that they share a cache line.
  std::uint64_t version_ = 0;
  CollectionSet* collections_ = nullptr;
  TensorEntry* gradient_ = nullptr;
  std::int64_t visited_step_ = -1;
  std::int64_t last_step_ = -1;
  std::uint32_t times_saved_ = 0;
  TensorKind kind_ = TensorKind::saved_tensor;
  bool is_loss_ = false;
  bool is_repeat_ = false;
  std::shared_ptr<const TensorInfo> info_;

  std::size_t number_ = 0;
  Layer* layer_ = nullptr;
  TensorEntry* namesake_ = nullptr;  // The earlier entry with the same name, if Naming allows one.
  TensorEntry* source_ = nullptr;
  TensorInfo base_;  // It is `info_` without the collections and the aliases.
  Traits traits_;
  std::vector<std::pair<Layer*, std::string>> tied_;
  KeyedEntries derived_;
  std::vector<TensorEntry*> repeats_;
};

/// Owns all layers and all tensor entries of a recording. Their addresses never change.
class Catalog {
 public:
  /// The index of a LayerSpec, and the key of one of that layer's parameters or buffers.
  using StateKey = std::pair<std::size_t, std::string>;

  Catalog(std::shared_ptr<Naming> naming, Selection& selection, Warnings& warnings)
      : naming_(std::move(naming)), selection_(selection), warnings_(warnings) {}

  /// Returns a layer for each spec. The root comes first, and each parent before its children.
  /// If a name is taken already, it throws and changes nothing.
  ///
  /// A layer stands for a name. So if a model is added again after its modules have been replaced
  /// or moved, each name keeps its layer, and those modules get other layers than before.
  std::vector<Layer*> add_model(const std::string& name, std::span<const LayerSpec> specs,
                                std::span<const StateKey> state);
  std::deque<Layer>& layers() { return layers_; }

  // These return an entry, and create it the first time.

  /// `kind` is input or output, and `key` is such as "0" or "logits".
  TensorEntry& of_call(Layer& layer, std::int64_t call, TensorKind kind, std::string_view key);
  /// The entry of something that an op within a call gives. `key` is such as "relu_0".
  TensorEntry& of_op(Layer& layer, std::int64_t call, TensorKind kind, const std::string& key);
  /// For a tied tensor, `first` is the entry under which it was met before. Otherwise it is null.
  TensorEntry& of_state(Layer& layer, TensorKind kind, std::string_view key, TensorEntry* first);
  TensorEntry& gradient_of(TensorEntry& source);
  /// `kind` is optimizer_state or update.
  TensorEntry& derived_from(TensorEntry& parameter, TensorKind kind, std::string_view key);
  /// The entry of a value that the user saves. It also joins `collections`.
  TensorEntry& saved(TensorKind kind, const std::string& name,
                     std::span<const std::string> collections);
  /// The entry of a value that the recorder itself saves. It joins no other built-in collection.
  TensorEntry& own(TensorKind kind, const std::string& collection, const std::string& name);

  /// Counts a value of the entry, and returns the entry to store that value under: the entry itself
  /// the first time in a step, and then its repeats, such as "x#1".
  TensorEntry& use(TensorEntry& entry, std::int64_t global_step);
  /// Returns true the first time that it is called for an entry in a step.
  static bool visit_once(TensorEntry& entry, std::int64_t global_step) {
    return std::exchange(entry.visited_step_, global_step) != global_step;
  }
  /// Says which part of a distributed tensor the entry's next values are.
  static void place(TensorEntry& entry, const std::optional<Placement>& placement);
  /// Sets TensorInfo::is_trainable or TensorInfo::is_optimized.
  static void mark(TensorEntry& parameter, bool TensorInfo::* flag) {
    if (!std::exchange(parameter.base_.*flag, true)) parameter.version_ = 0;
  }

  const std::shared_ptr<const TensorInfo>& info(TensorEntry& entry) { return current(entry).info_; }
  /// Whether the entry is in an enabled collection.
  bool is_selected(TensorEntry& entry) { return !current(entry).collections_->collections.empty(); }
  /// What to save of the entry at the current step.
  const SaveSpec& spec(TensorEntry& entry) { return selection_.spec(*current(entry).collections_); }
  const SaveSpec& spec_at(TensorEntry& entry, const Step& step) {
    return selection_.spec_at(*current(entry).collections_, step);
  }

 private:
  TensorEntry& current(TensorEntry& entry) {
    if (entry.version_ != selection_.version() + alias_version_) classify(entry);
    return entry;
  }
  void check_names_are_free(const ModulePath& root, std::span<const LayerSpec> specs,
                            std::span<const StateKey> state, const Layer* known_root) const;
  void free_changed_layers(Layer& root, const ModulePath& path, std::span<const LayerSpec> specs);
  bool is_in_use(const Layer& layer) const;
  Layer& layer_for(const LayerSpec& spec, const std::string& name, Layer* root);
  TensorEntry& add(TensorInfo info, Layer* layer, TensorEntry* source, const Traits& traits = {});
  TensorEntry& add_derived(TensorEntry& source, TensorKind kind, std::string name,
                           std::string_view key = {});
  std::vector<std::string> aliases_of(const TensorEntry& entry) const;
  void classify(TensorEntry& entry);

  std::shared_ptr<Naming> naming_;
  Selection& selection_;
  Warnings& warnings_;
  std::deque<Layer> layers_;
  std::deque<TensorEntry> entries_;
  // All infos share one reference count, which therefore stays in the cache.
  std::shared_ptr<std::deque<TensorInfo>> infos_ = std::make_shared<std::deque<TensorInfo>>();
  std::unordered_map<std::uint64_t, Layer*> by_identity_;
  std::unordered_map<std::string, Layer*> by_name_;
  std::unordered_map<std::string, TensorEntry*> saved_;
  std::unordered_map<std::string, TensorEntry*> own_;
  std::unordered_map<std::string, TensorEntry*> of_ops_;
  std::unordered_map<std::string, TensorEntry*> names_;
  std::uint64_t alias_version_ = 0;
};

}  // namespace tensortap::detail
