#include "tensortap/recorder/catalog.h"

#include <algorithm>
#include <unordered_set>

#include "tensortap/base/text.h"
#include "tensortap/recorder/checks.h"

namespace tensortap::detail {
namespace {

constexpr std::size_t most_keys_to_scan = 16;
// A module that n parents share is called n times, so listing every alias of every call would take
// n^2 names. Beyond this many paths only call 0 lists them, and the reader infers the others.
constexpr std::size_t most_aliases_of_later_calls = 8;

ModulePath path_of(ModulePath root, const LayerSpec& spec) {
  root.path = spec.path;
  return root;
}

// Keras separates the parts of a path with slashes.
bool is_below(const std::string& path, const std::string& parent) {
  return path.starts_with(parent + '.') || path.starts_with(parent + '/');
}

}  // namespace

TensorEntry* KeyedEntries::find(std::string_view key) const {
  if (by_key_) {
    const auto found = by_key_->find(std::string(key));
    return found != by_key_->end() ? found->second : nullptr;
  }
  for (const auto& [known, entry] : entries_) {
    if (known == key) return entry;
  }
  return nullptr;
}

TensorEntry& KeyedEntries::add(std::string_view key, TensorEntry& entry) {
  entries_.emplace_back(key, &entry);
  if (by_key_) {
    by_key_->emplace(key, &entry);
  } else if (entries_.size() > most_keys_to_scan) {
    by_key_ = std::make_unique<std::unordered_map<std::string, TensorEntry*>>(begin(), end());
  }
  return entry;
}

void Catalog::check_names_are_free(const ModulePath& root, std::span<const LayerSpec> specs,
                                   std::span<const StateKey> state, const Layer* known_root) const {
  const auto refuse = [&](const std::string& name) {
    if (!naming_->alternative(name, 2)) return;  // This naming lets tensors share a name.
    fail(Error::Kind::argument, "the name ", quote(name),
         " is taken already. Give this module a name of its own, as the second argument of "
         "register_module.");
  };
  const auto is_of_others = [&](const Layer* owner) {
    return owner == nullptr || owner->root != known_root;
  };
  std::unordered_set<std::string> new_names;
  for (const auto& spec : specs) {
    const std::string name = naming_->layer(path_of(root, spec));
    check_name(name, "a module");
    if (by_identity_.contains(spec.identity)) continue;
    const auto owner = by_name_.find(name);
    if ((owner != by_name_.end() && is_of_others(owner->second)) ||
        !new_names.insert(name).second) {
      refuse(name);
    }
  }
  for (const auto& [spec, key] : state) {
    const std::string name = naming_->of_state(path_of(root, specs[spec]), key);
    const auto owner = names_.find(name);
    if (!by_identity_.contains(specs[spec].identity) && owner != names_.end() &&
        is_of_others(owner->second->layer())) {
      refuse(name);
    }
  }
}

// A layer whose module has left its path is free for whichever module is there now.
void Catalog::free_changed_layers(Layer& root, const ModulePath& path,
                                  std::span<const LayerSpec> specs) {
  std::unordered_map<std::uint64_t, const std::string*> first_paths;
  for (const auto& spec : specs) first_paths.try_emplace(spec.identity, &spec.path);
  for (Layer* layer : root.members) {
    auto& paths = layer->paths;
    if (layer->is_root || paths.front().model_name != path.model_name) continue;
    const auto is_own = [&](const ModulePath& alias) {
      const bool own =
          alias.model_name == path.model_name && alias.root_class == paths.front().root_class;
      if (own) by_name_.erase(naming_->layer(alias));
      return own;
    };
    paths.erase(std::remove_if(paths.begin() + 1, paths.end(), is_own), paths.end());
    layer->has_children = false;
    const auto now = first_paths.find(layer->identity);
    if (now != first_paths.end() && *now->second == paths.front().path) continue;
    if (is_in_use(*layer)) by_identity_.erase(layer->identity);
    layer->expects_calls = layer->is_loss = false;
  }
}

bool Catalog::is_in_use(const Layer& layer) const {
  const auto found = by_identity_.find(layer.identity);
  return found != by_identity_.end() && found->second == &layer;
}

Layer& Catalog::layer_for(const LayerSpec& spec, const std::string& name, Layer* root) {
  if (const auto known = by_identity_.find(spec.identity); known != by_identity_.end()) {
    return *known->second;
  }
  const auto named = by_name_.find(name);
  const bool is_free = named != by_name_.end() && !is_in_use(*named->second);
  Layer& layer = is_free ? *named->second : layers_.emplace_back();
  if (!is_free) (root != nullptr ? *root : layer).members.push_back(&layer);
  layer.identity = spec.identity;
  layer.name = name;
  layer.root = root != nullptr ? root : &layer;
  layer.class_name = spec.class_name;
  layer.expects_calls = spec.expects_calls;
  layer.is_activation = is_activation(spec.class_name);
  layer.activation = spec.activation;
  layer.has_channels_last = spec.has_channels_last;
  return *(by_identity_[spec.identity] = &layer);
}

std::vector<Layer*> Catalog::add_model(const std::string& name, std::span<const LayerSpec> specs,
                                       std::span<const StateKey> state) {
  if (!name.empty()) check_name(name, "a module");
  const ModulePath root{name, specs.front().class_name};
  const auto known = by_identity_.find(specs.front().identity);
  Layer* known_root = known != by_identity_.end() ? known->second : nullptr;
  check_names_are_free(root, specs, state, known_root);
  if (known_root != nullptr) free_changed_layers(*known_root, root, specs);

  std::vector<Layer*> added;
  std::vector<std::size_t> parents;  // The indices of the specs from the root down to this one.
  for (const auto& spec : specs) {
    while (parents.size() > 1 && !is_below(spec.path, specs[parents.back()].path)) {
      parents.pop_back();
    }
    Layer* parent = parents.empty() ? nullptr : added[parents.back()];
    parents.push_back(added.size());
    if (parent != nullptr) parent->has_children = true;

    const ModulePath path = path_of(root, spec);
    const std::string layer_name = naming_->layer(path);
    const bool is_new = !by_identity_.contains(spec.identity);
    Layer& layer = layer_for(spec, layer_name, added.empty() ? nullptr : added.front());
    if (is_new || (!layer.is_root && layer.root == known_root && layer.name == layer_name)) {
      layer.parent = parent;
    }
    const bool is_new_name = by_name_.try_emplace(layer_name, &layer).second;
    if (is_new_name || layer.paths.empty()) layer.paths.push_back(path);
    layer.is_loss = layer.is_loss || spec.is_loss;
    added.push_back(&layer);
  }
  added.front()->is_root = true;
  ++alias_version_;
  return added;
}

TensorEntry& Catalog::add(TensorInfo info, Layer* layer, TensorEntry* source,
                          const Traits& traits) {
  const std::string wanted = info.name;
  if (wanted.size() > max_name_bytes) check_name(wanted, "a tensor");
  for (int attempt = 2; names_.contains(info.name); ++attempt) {
    auto other = naming_->alternative(wanted, attempt);
    if (!other) break;
    info.name = std::move(*other);
  }
  if (info.name != wanted) {
    warnings_.once("clash " + wanted, concat("two different tensors are named ", quote(wanted),
                                             ", so the later is saved as ", quote(info.name),
                                             ". Give one of them another name."));
  }
  if (layer != nullptr) {
    info.layer = layer->name;
    info.layer_class = layer->class_name;
  }
  TensorEntry& entry = entries_.emplace_back();
  entry.number_ = entries_.size();
  entry.kind_ = info.kind;
  entry.is_loss_ = traits.is_loss;
  entry.layer_ = layer;
  entry.source_ = source;
  entry.base_ = std::move(info);
  entry.traits_ = traits;
  const auto [first, is_new] = names_.try_emplace(entry.name(), &entry);
  if (!is_new) entry.namesake_ = first->second;
  return entry;
}

TensorEntry& Catalog::add_derived(TensorEntry& source, TensorKind kind, std::string name,
                                  std::string_view key) {
  TensorInfo info = source.base_;
  info.name = std::move(name);
  info.kind = kind;
  info.is_trainable = info.is_optimized = false;
  if (!key.empty()) info.key += concat("/", key);
  return add(std::move(info), source.layer_, &source);
}

TensorEntry& Catalog::of_call(Layer& layer, std::int64_t call, TensorKind kind,
                              std::string_view key) {
  const bool is_output = kind == TensorKind::output;
  const bool is_first = is_output && call == 0 && key == "0";
  if (is_first && layer.first_output != nullptr) return *layer.first_output;

  const auto shared_key = naming_->key_across_calls(layer, call, kind, key);
  if (shared_key) key = *shared_key;
  const std::int64_t list = shared_key ? 0 : call;
  if (list >= std::ssize(layer.calls)) layer.calls.resize(list + 1);
  KeyedEntries& entries = is_output ? layer.calls[list].outputs : layer.calls[list].inputs;
  if (TensorEntry* known = entries.find(key)) return *known;

  const std::string full_key = concat(name_of(kind), "_", key);
  const std::string name = naming_->of_call(layer.paths.front(), call, full_key);
  TensorEntry& entry =
      add({.name = name, .kind = kind, .call = call, .key = full_key}, &layer, nullptr,
          {.is_loss = is_output && layer.gives_loss(key),
           .is_model_input = !is_output && layer.is_root && !layer.is_loss});
  if (is_first && !shared_key) layer.first_output = &entry;
  return entries.add(key, entry);
}

TensorEntry& Catalog::of_op(Layer& layer, std::int64_t call, TensorKind kind,
                            const std::string& key) {
  const std::string name = naming_->of_call(layer.paths.front(), call, key);
  TensorEntry*& entry = of_ops_[name];
  if (entry == nullptr)
    entry = &add({.name = name, .kind = kind, .call = call, .key = key}, &layer, nullptr);
  return *entry;
}

TensorEntry& Catalog::of_state(Layer& layer, TensorKind kind, std::string_view key,
                               TensorEntry* first) {
  if (first != nullptr) {
    const std::pair place(&layer, std::string(key));
    const bool is_own_place = first->layer_ == &layer && first->key() == key;
    if (!is_own_place && std::ranges::find(first->tied_, place) == first->tied_.end()) {
      first->tied_.push_back(place);
      ++alias_version_;
    }
    return *first;
  }
  if (TensorEntry* known = layer.state.find(key)) return *known;
  const std::string name = naming_->of_state(layer.paths.front(), key);
  TensorEntry& entry = add({.name = name, .kind = kind, .key = std::string(key)}, &layer, nullptr,
                           {.is_bias = is_bias(key)});
  return layer.state.add(key, entry);
}

TensorEntry& Catalog::gradient_of(TensorEntry& source) {
  if (source.gradient_ == nullptr) {
    using enum TensorKind;
    const TensorKind kind = source.kind() == parameter ? gradient : activation_gradient;
    source.gradient_ = &add_derived(source, kind, naming_->derived(kind, source.name(), {}));
  }
  return *source.gradient_;
}

TensorEntry& Catalog::derived_from(TensorEntry& parameter, TensorKind kind, std::string_view key) {
  const std::string kind_and_key = std::string(name_of(kind)).append(key);
  if (TensorEntry* known = parameter.derived_.find(kind_and_key)) return *known;
  TensorEntry& entry =
      add_derived(parameter, kind, naming_->derived(kind, parameter.name(), key), key);
  return parameter.derived_.add(kind_and_key, entry);
}

TensorEntry& Catalog::saved(TensorKind kind, const std::string& name,
                            std::span<const std::string> collections) {
  for (const auto& collection : collections) selection_.get(collection);
  const std::string full_name = naming_->saved(kind, name);
  TensorEntry*& entry = saved_[full_name];
  if (entry == nullptr) {
    entry = &add({.name = full_name, .kind = kind}, nullptr, nullptr,
                 {.is_loss = kind == TensorKind::saved_scalar && names_a_loss(name)});
  }
  auto& own = entry->traits_.collections;
  for (const auto& collection : collections) {
    if (std::ranges::find(own, collection) != own.end()) continue;
    own.push_back(collection);
    entry->version_ = 0;
    for (TensorEntry* repeat : entry->repeats_) repeat->version_ = 0;
  }
  return *entry;
}

TensorEntry& Catalog::own(TensorKind kind, const std::string& collection, const std::string& name) {
  const std::string full_name = collection + '/' + name;
  TensorEntry*& entry = own_[full_name];
  if (entry == nullptr) {
    entry = &add({.name = full_name, .kind = kind}, nullptr, nullptr,
                 {.only_by_regex = true, .collections = {collection}});
  }
  return *entry;
}

TensorEntry& Catalog::use(TensorEntry& entry, std::int64_t global_step) {
  if (std::exchange(entry.last_step_, global_step) != global_step) entry.times_saved_ = 0;
  if (entry.namesake_ != nullptr) return use(*entry.namesake_, global_step);
  const std::uint32_t count = entry.times_saved_++;
  if (count == 0) return entry;
  if (count > entry.repeats_.size()) {
    TensorEntry& repeat = add_derived(entry, entry.kind(), naming_->repeated(entry.name(), count));
    repeat.is_repeat_ = true;
    entry.repeats_.push_back(&repeat);
  }
  // Another tensor may share the repeat's name, so the repeat is counted too.
  return use(*entry.repeats_[count - 1], global_step);
}

void Catalog::place(TensorEntry& entry, const std::optional<Placement>& placement) {
  if (entry.base_.placement == placement) return;
  entry.base_.placement = placement;
  entry.version_ = 0;
  for (TensorEntry* repeat : entry.repeats_) place(*repeat, placement);
}

std::vector<std::string> Catalog::aliases_of(const TensorEntry& entry) const {
  std::vector<std::string> aliases;
  if (entry.layer_ == nullptr) return aliases;
  if (entry.source_ != nullptr) {
    const auto slash = entry.key().find('/');
    const std::string key = slash == std::string::npos ? "" : entry.key().substr(slash + 1);
    for (const auto& alias : aliases_of(*entry.source_)) {
      aliases.push_back(naming_->derived(entry.kind(), alias, key));
    }
    return aliases;
  }
  const auto add_names = [&](const Layer& layer, const std::string& key) {
    for (const auto& path : layer.paths) {
      const auto& call = entry.base_.call;
      auto name = call ? naming_->of_call(path, *call, key) : naming_->of_state(path, key);
      if (name != entry.name()) aliases.push_back(std::move(name));
    }
  };
  add_names(*entry.layer_, entry.key());
  for (const auto& [layer, key] : entry.tied_) add_names(*layer, key);
  return aliases;
}

void Catalog::classify(TensorEntry& entry) {
  TensorInfo fresh = entry.base_;
  TensorEntry* source = entry.source_;
  if (entry.is_repeat_) {
    fresh.collections = info(*source)->collections;
    entry.collections_ = source->collections_;
  } else {
    // The gradient of an input is saved only along with that input.
    if (source != nullptr) {
      entry.traits_.only_by_regex = source->kind() == TensorKind::input && !is_selected(*source);
    }
    const Layer* layer = entry.layer_;
    const bool lists_aliases = fresh.call.value_or(0) == 0 || layer == nullptr ||
                               layer->paths.size() <= most_aliases_of_later_calls;
    if (lists_aliases || selection_.has_patterns()) fresh.aliases = aliases_of(entry);
    // The layer's module may have been replaced by one of another class.
    if (layer != nullptr) fresh.layer_class = layer->class_name;
    // With the defaults, the collection "activations" has the dead units of a layer's own ReLU.
    const bool ends_in_relu =
        layer != nullptr && layer->activation == "relu" && !selection_.uses_defaults();
    entry.traits_.of_activation_layer =
        entry.kind() == TensorKind::activation ||
        (entry.kind() == TensorKind::output && (layer->is_activation || ends_in_relu));
    entry.collections_ = &selection_.classify(fresh, entry.traits_);
    if (!lists_aliases) fresh.aliases = {};
  }
  if (!entry.info_ || *entry.info_ != fresh) {
    entry.info_ = {infos_, &infos_->emplace_back(std::move(fresh))};
  }
  entry.version_ = selection_.version() + alias_version_;
}

}  // namespace tensortap::detail
