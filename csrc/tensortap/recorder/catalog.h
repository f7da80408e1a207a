#pragma once

#include <array>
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
#include "tensortap/recorder/running_index.h"
#include "tensortap/recorder/scheme.h"
#include "tensortap/recorder/selection.h"

namespace tensortap::detail {

/// One module of a model that is being registered.
struct LayerSpec {
  std::string path;  ///< Empty for the root.
  std::string class_name;
  /// The same for each path to one module, and never used again for another module.
  std::uint64_t identity = 0;
  bool is_loss = false;
  /// False for a module that is never called, such as a ModuleList.
  bool expects_calls = true;
};

struct Layer;
struct Slot;
using KeyedSlots = std::vector<std::pair<std::string, Slot*>>;

/// One name, which takes at most one value a step. Hot paths hold slots, and build no string.
/// The fields that each step touches come first, to share a cache line.
struct alignas(64) Slot {
  std::uint64_t version = 0;
  Route* route = nullptr;
  Slot* gradient = nullptr;
  std::int64_t followed_step = -1;  ///< The last global step that looked at it, saved or not.
  std::int64_t last_step = -1;      ///< The last global step that it had a value in.
  std::size_t uses = 0;             ///< In that step.
  std::shared_ptr<const TensorInfo> info;

  Layer* layer = nullptr;
  std::int64_t last_stretch = 0;
  TensorInfo base;  ///< `info` without its collections and aliases.
  Traits traits;
  /// What a gradient, an update, an optimizer's state or a repeat belongs to.
  Slot* source = nullptr;
  Slot* namesake = nullptr;  ///< The earlier slot whose name it shares, if the scheme allows that.
  bool is_repeat = false;
  bool leads_step = false;  ///< A saved name that was first saved with no step open.
  std::vector<std::pair<Layer*, std::string>> tied;  ///< Other places of a parameter or buffer.
  KeyedSlots derived;
  std::vector<Slot*> repeats;
};

struct alignas(64) Layer {
  // Read without a lock, to skip calls that matter to no one.
  std::atomic<bool> is_root = false;
  std::atomic<bool> is_loss = false;
  std::int64_t last_step = -1;   ///< The last global step that it was seen in.
  std::int64_t call_count = 0;   ///< In that step.
  Slot* first_output = nullptr;  ///< `output_0` of call 0, which is all that most layers have.
  Layer* next = nullptr;         ///< The one whose call began after its own, the last time.

  // These three are the light watch's, which also counts the calls in a CUDA graph.
  std::uint64_t counted_in = 0;  ///< The step or graph that `light_calls` is about.
  std::int64_t light_calls = 0;
  std::int64_t position = -1;  ///< Of its first call among those of the last step that had one.

  bool expects_calls = true;
  bool is_activation = false;
  bool has_children = false;
  std::string name;
  std::string class_name;
  const Layer* root = nullptr;    ///< Of the model that it was first registered in.
  const Layer* parent = nullptr;  ///< On its first path. Null for that root.
  std::vector<ModulePath> paths;  ///< The first names it, and the others are aliases.

  struct CallSlots {
    KeyedSlots inputs;
    KeyedSlots outputs;
  };
  std::vector<CallSlots> calls;
  KeyedSlots state;

  /// In place of `calls`, for a scheme whose index runs on: the inputs, and the outputs.
  struct Numbered {
    RunningIndex index;
    std::vector<Slot*> slots;
  };
  std::array<Numbered, 2> numbered;
};

/// All layers and all names of a recording.
class Catalog {
 public:
  Catalog(const Scheme& scheme, Selection& selection, Warnings& warnings)
      : scheme_(scheme), selection_(selection), warnings_(warnings) {}

  /// Gives a layer for each spec, the first of which is the root's. `state` lists the parameters
  /// and buffers as (index of the spec, key). Throws on a clash of names, having changed nothing.
  std::vector<Layer*> add_model(const std::string& name, std::span<const LayerSpec> specs,
                                std::span<const std::pair<std::size_t, std::string>> state);
  std::deque<Layer>& layers() { return layers_; }

  /// `kind` is input or output, and `key` such as "0" or "logits".
  Slot& of_call(Layer& layer, std::int64_t call, TensorKind kind, std::string_view key);
  /// `first` is the slot of the same tensor at an earlier place, if there is one.
  Slot& of_state(Layer& layer, TensorKind kind, std::string_view key, Slot* first);
  Slot& gradient_of(Slot& source);
  /// `kind` is optimizer_state or update.
  Slot& derived_from(Slot& parameter, TensorKind kind, std::string_view key);
  /// `step_is_open` matters only for a new name.
  Slot& saved(TensorKind kind, const std::string& name, std::span<const std::string> collections,
              bool step_is_open);
  /// The slot itself on its first use in a step, and then its repeats.
  Slot& use(Slot& slot, std::int64_t global_step);

  /// Says where the slot's next values, and those of its repeats, lie among the ranks.
  static void place(Slot& slot, const std::optional<Placement>& placement);

  /// Brings `slot.info` and `slot.route` up to date.
  Slot& current(Slot& slot) {
    if (slot.version != selection_.version() + alias_version_) classify(slot);
    return slot;
  }
  const Demand& demand(Slot& slot) {
    if (scheme_.state_of_called_root && is_of_idle_root(slot)) return nothing_;
    return selection_.demand(*current(slot).route);
  }
  /// For a loss of one element.
  const Demand& demand_of_loss(Slot& slot);

 private:
  void check_for_clashes(const ModulePath& root, std::span<const LayerSpec> specs,
                         std::span<const std::pair<std::size_t, std::string>> state) const;
  Slot& add(TensorInfo info, Layer* layer, Slot* source);
  Slot& add_of_call(Layer& layer, std::int64_t call, TensorKind kind, std::string_view key);
  bool is_of_idle_root(const Slot& slot) const;
  std::vector<std::string> aliases_of(Slot& slot);
  void classify(Slot& slot);

  Scheme scheme_;
  const Demand nothing_;
  const Demand raw_{.due = true, .raw = true};
  Selection& selection_;
  Warnings& warnings_;
  std::deque<Layer> layers_;
  std::deque<Slot> slots_;
  // All share one reference count, which thus stays in the cache.
  std::shared_ptr<std::deque<TensorInfo>> infos_ = std::make_shared<std::deque<TensorInfo>>();
  std::unordered_map<std::uint64_t, Layer*> by_identity_;
  std::unordered_map<std::string, Layer*> by_name_;
  std::unordered_map<std::string, Slot*> saved_;
  std::unordered_map<std::string, Slot*> names_;
  std::uint64_t alias_version_ = 0;
};

}  // namespace tensortap::detail
