#include "tensortap/recorder/catalog.h"

#include <algorithm>

#include "tensortap/base/text.h"
#include "tensortap/recorder/checks.h"

namespace tensortap::detail {
namespace {

Slot* find(const KeyedSlots& slots, std::string_view key) {
  for (const auto& [known, slot] : slots) {
    if (known == key) return slot;
  }
  return nullptr;
}

TensorInfo renamed(TensorInfo info, std::string name, TensorKind kind) {
  info.name = std::move(name);
  info.kind = kind;
  return info;
}

}  // namespace

Slot& Catalog::add(TensorInfo info, Layer* layer, Slot* source) {
  const std::string wanted = info.name;
  if (wanted.size() > max_name_bytes) check_name(wanted, "a tensor");
  for (int suffix = 2; !scheme_.shares_names && names_.contains(info.name); ++suffix) {
    info.name = concat(wanted, "~", suffix);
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
  Slot& slot = slots_.emplace_back(Slot{.layer = layer, .base = std::move(info), .source = source});
  const auto [first, is_new] = names_.try_emplace(slot.base.name, &slot);
  if (!is_new) slot.namesake = first->second;
  return slot;
}

Slot& Catalog::add_of_call(Layer& layer, std::int64_t call, TensorKind kind, std::string_view key) {
  const bool is_output = kind == TensorKind::output;
  const std::string full_key = concat(name_of(kind), "_", key);
  const std::string name = scheme_.naming->of_call(layer.paths.front(), call, full_key);
  Slot& slot = add({.name = name, .kind = kind, .call = call, .key = full_key}, &layer, nullptr);
  slot.traits.is_loss = is_output && (layer.is_loss || (layer.is_root && key == "loss"));
  slot.traits.of_activation_layer = is_output && layer.is_activation;
  return slot;
}

Slot& Catalog::of_call(Layer& layer, std::int64_t call, TensorKind kind, std::string_view key) {
  const bool is_output = kind == TensorKind::output;
  const bool is_first = is_output && call == 0 && key == "0";
  if (is_first && layer.first_output != nullptr) return *layer.first_output;
  if (scheme_.index_runs_on) {
    auto& [index, slots] = layer.numbered[is_output ? 1 : 0];
    const std::size_t number = index.of(layer.last_step, call, key);
    if (number == slots.size()) slots.push_back(&add_of_call(layer, call, kind, concat(number)));
    return *slots[number];
  }
  if (call >= std::ssize(layer.calls)) layer.calls.resize(call + 1);
  KeyedSlots& slots = is_output ? layer.calls[call].outputs : layer.calls[call].inputs;
  if (Slot* known = find(slots, key)) return *known;

  Slot& slot = add_of_call(layer, call, kind, key);
  if (is_first) layer.first_output = &slot;
  return *slots.emplace_back(key, &slot).second;
}

Slot& Catalog::of_state(Layer& layer, TensorKind kind, std::string_view key, Slot* first) {
  if (first != nullptr) {
    const auto is_here = [&](const auto& place) {
      return place.first == &layer && place.second == key;
    };
    if (first->layer != &layer || first->base.key != key) {
      if (std::ranges::none_of(first->tied, is_here)) {
        first->tied.emplace_back(&layer, key);
        ++alias_version_;
      }
    }
    return *first;
  }
  if (Slot* known = find(layer.state, key)) return *known;
  const std::string name = scheme_.naming->of_state(layer.paths.front(), key);
  Slot& slot = add({.name = name, .kind = kind, .key = std::string(key)}, &layer, nullptr);
  slot.traits.is_bias = is_bias(key);
  return *layer.state.emplace_back(key, &slot).second;
}

Slot& Catalog::gradient_of(Slot& source) {
  if (source.gradient == nullptr) {
    const auto kind = source.base.kind == TensorKind::parameter ? TensorKind::gradient
                                                                : TensorKind::activation_gradient;
    const std::string name = scheme_.naming->derived(kind, source.base.name, {});
    source.gradient = &add(renamed(source.base, name, kind), source.layer, &source);
  }
  return *source.gradient;
}

Slot& Catalog::derived_from(Slot& parameter, TensorKind kind, std::string_view key) {
  const std::string entry = std::string(name_of(kind)).append(key);
  if (Slot* known = find(parameter.derived, entry)) return *known;
  TensorInfo info =
      renamed(parameter.base, scheme_.naming->derived(kind, parameter.base.name, key), kind);
  if (!key.empty()) info.key += concat("/", key);
  Slot& slot = add(std::move(info), parameter.layer, &parameter);
  return *parameter.derived.emplace_back(entry, &slot).second;
}

Slot& Catalog::saved(TensorKind kind, const std::string& name,
                     std::span<const std::string> collections, bool step_is_open) {
  for (const auto& collection : collections) selection_.get(collection);
  const std::string full_name = scheme_.naming->saved(kind, name);
  Slot*& slot = saved_[full_name];
  if (slot == nullptr) {
    slot = &add({.name = full_name, .kind = kind}, nullptr, nullptr);
    slot->traits.is_loss = kind == TensorKind::saved_scalar && names_a_loss(name);
    slot->leads_step = !step_is_open;
  }
  auto& own = slot->traits.collections;
  for (const auto& collection : collections) {
    if (std::ranges::find(own, collection) != own.end()) continue;
    own.push_back(collection);
    slot->version = 0;
    for (Slot* repeat : slot->repeats) repeat->version = 0;
  }
  return *slot;
}

Slot& Catalog::use(Slot& slot, std::int64_t global_step) {
  if (std::exchange(slot.last_step, global_step) != global_step) slot.uses = 0;
  if (slot.namesake != nullptr) return use(*slot.namesake, global_step);
  const std::size_t count = slot.uses++;
  if (count == 0) return slot;
  if (count > slot.repeats.size()) {
    const std::string name =
        scheme_.naming->repeated(slot.base.name, static_cast<std::int64_t>(count));
    Slot& repeat = add(renamed(slot.base, name, slot.base.kind), slot.layer, &slot);
    repeat.is_repeat = true;
    slot.repeats.push_back(&repeat);
  }
  Slot& repeat = *slot.repeats[count - 1];
  // Another tensor may have, or later get, the repeat's name.
  return scheme_.shares_names ? use(repeat, global_step) : repeat;
}

bool Catalog::is_of_idle_root(const Slot& slot) const {
  return slot.base.kind == TensorKind::parameter &&
         slot.layer->root->last_step != selection_.step();
}

const Demand& Catalog::demand_of_loss(Slot& slot) {
  if (scheme_.collections_by_name) return demand(slot);
  return selection_.keeps_losses() ? raw_ : nothing_;
}

void Catalog::place(Slot& slot, const std::optional<Placement>& placement) {
  if (slot.base.placement == placement) return;
  slot.base.placement = placement;
  slot.version = 0;
  for (Slot* repeat : slot.repeats) place(*repeat, placement);
}

std::vector<std::string> Catalog::aliases_of(Slot& slot) {
  std::vector<std::string> aliases;
  if (slot.layer == nullptr) return aliases;
  if (slot.source != nullptr) {
    const auto slash = slot.base.key.find('/');
    const std::string key = slash == std::string::npos ? "" : slot.base.key.substr(slash + 1);
    for (const auto& alias : current(*slot.source).info->aliases) {
      aliases.push_back(scheme_.naming->derived(slot.base.kind, alias, key));
    }
    return aliases;
  }
  const auto add_names = [&](const Layer& layer, const std::string& key) {
    for (const auto& path : layer.paths) {
      auto name = slot.base.call ? scheme_.naming->of_call(path, *slot.base.call, key)
                                 : scheme_.naming->of_state(path, key);
      if (name != slot.base.name) aliases.push_back(std::move(name));
    }
  };
  add_names(*slot.layer, slot.base.key);
  for (const auto& [layer, key] : slot.tied) add_names(*layer, key);
  return aliases;
}

void Catalog::classify(Slot& slot) {
  TensorInfo info = slot.base;
  if (slot.is_repeat) {
    slot.traits = current(*slot.source).traits;
    slot.route = slot.source->route;
    info.collections = slot.source->info->collections;
  } else {
    // An input's gradient is saved along with the input.
    slot.traits.only_by_regex = slot.source != nullptr &&
                                slot.source->base.kind == TensorKind::input &&
                                current(*slot.source).route->collections.empty();
    info.aliases = aliases_of(slot);
    slot.route = &selection_.classify(info, slot.traits);
  }
  if (!slot.info || slot.info->collections != info.collections ||
      slot.info->aliases != info.aliases || slot.info->placement != info.placement) {
    slot.info = {infos_, &infos_->emplace_back(std::move(info))};
  }
  slot.version = selection_.version() + alias_version_;
}

}  // namespace tensortap::detail
