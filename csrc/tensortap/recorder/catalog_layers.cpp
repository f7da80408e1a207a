// The registering of models. catalog.cpp has the names of their tensors.

#include <algorithm>
#include <unordered_set>

#include "tensortap/base/text.h"
#include "tensortap/recorder/catalog.h"
#include "tensortap/recorder/checks.h"

namespace tensortap::detail {
namespace {

ModulePath below(ModulePath root, const LayerSpec& spec) {
  root.path = spec.path;
  return root;
}

// Keras separates the parts of a path with slashes.
bool is_below(const std::string& path, const std::string& parent) {
  return path.starts_with(parent + '.') || path.starts_with(parent + '/');
}

[[noreturn]] void refuse(const std::string& name) {
  fail(Error::Kind::argument, "the name ", quote(name),
       " is taken already. Give this module a name of its own, as the second argument of "
       "register_module.");
}

}  // namespace

void Catalog::check_for_clashes(const ModulePath& root, std::span<const LayerSpec> specs,
                                std::span<const std::pair<std::size_t, std::string>> state) const {
  std::unordered_set<std::string> fresh;
  for (const auto& spec : specs) {
    const std::string name = scheme_.naming->layer(below(root, spec));
    check_name(name, "a module");
    if (scheme_.shares_names || by_identity_.contains(spec.identity)) continue;
    if (by_name_.contains(name) || !fresh.insert(name).second) refuse(name);
  }
  if (scheme_.shares_names) return;
  for (const auto& [spec, key] : state) {
    const std::string name = scheme_.naming->of_state(below(root, specs[spec]), key);
    if (!by_identity_.contains(specs[spec].identity) && names_.contains(name)) refuse(name);
  }
}

std::vector<Layer*> Catalog::add_model(const std::string& name, std::span<const LayerSpec> specs,
                                       std::span<const std::pair<std::size_t, std::string>> state) {
  const ModulePath root{name, specs.front().class_name};
  check_for_clashes(root, specs, state);

  std::vector<Layer*> added;
  std::vector<std::size_t> parents;  // The specs on the path to this one.
  for (const auto& spec : specs) {
    while (parents.size() > 1 && !is_below(spec.path, specs[parents.back()].path)) {
      parents.pop_back();
    }
    Layer* parent = parents.empty() ? nullptr : added[parents.back()];
    parents.push_back(added.size());
    if (parent != nullptr) parent->has_children = true;
    const ModulePath path = below(root, spec);
    const std::string layer_name = scheme_.naming->layer(path);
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

}  // namespace tensortap::detail
