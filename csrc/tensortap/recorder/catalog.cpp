#include "tensortap/recorder/catalog.h"

#include <algorithm>
#include <unordered_set>

#include "tensortap/base/text.h"
#include "tensortap/recorder/checks.h"

namespace tensortap::detail {
namespace {

TensorEntry* find(const KeyedEntries& entries, std::string_view key) {
  for (const auto& [known, entry] : entries) {
    if (known == key) return entry;
  }
  return nullptr;
}

ModulePath path_of(ModulePath root, const LayerSpec& spec) {
  root.path = spec.path;
  return root;
}

// Keras separates the parts of a path with slashes.
bool is_below(const std::string& path, const std::string& parent) {
  return path.starts_with(parent + '.') || path.starts_with(parent + '/');
}

}  // namespace

void Catalog::check_names_are_free(const ModulePath& root, std::span<const LayerSpec> specs,
                                   std::span<const StateKey> state) const {
  const auto refuse = [&](const std::string& name) {
    if (!naming_->alternative(name, 2)) return;  // This naming lets tensors share a name.
    fail(Error::Kind::argument, "the name ", quote(name),
         " is taken already. Give this module a name of its own, as the second argument of "
         "register_module.");
  };
  std::unordered_set<std::string> new_names;
  for (const auto& spec : specs) {
    const std::string name = naming_->layer(path_of(root, spec));
    check_name(name, "a module");
    if (by_identity_.contains(spec.identity)) continue;
    if (by_name_.contains(name) || !new_names.insert(name).second) refuse(name);
  }
  for (const auto& [spec, key] : state) {
    const std::string name = naming_->of_state(path_of(root, specs[spec]), key);
    if (!by_identity_.contains(specs[spec].identity) && names_.contains(name)) refuse(name);
  }
}

std::vector<Layer*> Catalog::add_model(const std::string& name, std::span<const LayerSpec> specs,
                                       std::span<const StateKey> state) {
  if (!name.empty()) check_name(name, "a module");
  const ModulePath root{name, specs.front().class_name};
  check_names_are_free(root, specs, state);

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
    Layer*& layer = by_identity_[spec.identity];
    if (layer == nullptr) {
      layer = &layers_.emplace_back();
      layer->name = layer_name;
      layer->root = added.empty() ? layer : added.front();
      layer->parent = parent;
      layer->class_name = spec.class_name;
      layer->expects_calls = spec.expects_calls;
      layer->is_activation = is_activation(spec.class_name);
    }
    const bool is_new_name = by_name_.try_emplace(layer_name, layer).second;
    if (is_new_name || layer->paths.empty()) layer->paths.push_back(path);
    layer->is_loss = layer->is_loss || spec.is_loss;
    added.push_back(layer);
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
  if (TensorEntry* known = find(entries, key)) return *known;

  const std::string full_key = concat(name_of(kind), "_", key);
  const std::string name = naming_->of_call(layer.paths.front(), call, full_key);
  TensorEntry& entry =
      add({.name = name, .kind = kind, .call = call, .key = full_key}, &layer, nullptr,
          {.is_loss = is_output && layer.gives_loss(key),
           .of_activation_layer = is_output && layer.is_activation});
  if (is_first && !shared_key) layer.first_output = &entry;
  return *entries.emplace_back(key, &entry).second;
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
  if (TensorEntry* known = find(layer.state, key)) return *known;
  const std::string name = naming_->of_state(layer.paths.front(), key);
  TensorEntry& entry = add({.name = name, .kind = kind, .key = std::string(key)}, &layer, nullptr,
                           {.is_bias = is_bias(key)});
  return *layer.state.emplace_back(key, &entry).second;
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
  if (TensorEntry* known = find(parameter.derived_, kind_and_key)) return *known;
  TensorEntry& entry =
      add_derived(parameter, kind, naming_->derived(kind, parameter.name(), key), key);
  return *parameter.derived_.emplace_back(kind_and_key, &entry).second;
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

std::vector<std::string> Catalog::aliases_of(TensorEntry& entry) {
  std::vector<std::string> aliases;
  if (entry.layer_ == nullptr) return aliases;
  if (entry.source_ != nullptr) {
    const auto slash = entry.key().find('/');
    const std::string key = slash == std::string::npos ? "" : entry.key().substr(slash + 1);
    for (const auto& alias : info(*entry.source_)->aliases) {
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
    entry.traits_.only_by_regex =
        source != nullptr && source->kind() == TensorKind::input && !is_selected(*source);
    fresh.aliases = aliases_of(entry);
    entry.collections_ = &selection_.classify(fresh, entry.traits_);
  }
  const TensorInfo* old = entry.info_.get();
  if (old == nullptr || old->collections != fresh.collections || old->aliases != fresh.aliases ||
      old->placement != fresh.placement) {
    entry.info_ = {infos_, &infos_->emplace_back(std::move(fresh))};
  }
  entry.version_ = selection_.version() + alias_version_;
}

}  // namespace tensortap::detail
