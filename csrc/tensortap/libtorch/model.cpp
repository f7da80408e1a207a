#include "tensortap/libtorch/sources.h"

#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>

#include <string>
#include <string_view>
#include <unordered_map>

#include "tensortap/libtorch/observe.h"

namespace tensortap::detail {
namespace {

namespace jit = torch::jit;
namespace nn = torch::nn;
using WeakObject = c10::weak_intrusive_ptr<c10::ivalue::Object>;

/// Returns the name that Python has for the class: "Linear" for `torch::nn::LinearImpl`, "Net" for
/// `my::Net<float>`.
std::string class_name(const nn::Module& module) {
  std::string name;
  int depth = 0;
  for (const char c : module.name()) {
    depth += c == '<' ? 1 : 0;
    if (depth == 0) name += c;
    depth -= c == '>' && depth > 0 ? 1 : 0;
  }
  if (const auto scope = name.rfind("::"); scope != std::string::npos) name.erase(0, scope + 2);
  constexpr std::string_view suffix = "Impl";
  if (name.ends_with(suffix) && name != suffix) name.resize(name.size() - suffix.size());
  return name;
}

/// Describes a child of `parent`, or the root if `parent` is null.
LayerSpec layer(const LayerSpec* parent, const std::string& key, std::string name, bool built_in) {
  LayerSpec spec{.class_name = std::move(name)};
  const std::string& type = spec.class_name;
  spec.is_loss = built_in && type.ends_with("Loss") && type != "AdaptiveLogSoftmaxWithLoss";
  spec.expects_calls = type != "ModuleList" && type != "ModuleDict" && type != "ParameterList" &&
                       type != "ParameterDict";
  if (parent != nullptr) {
    spec.path = parent->path.empty() ? key : parent->path + '.' + key;
    // MultiheadAttention uses the weights of its projection without calling that module.
    if (parent->class_name == "MultiheadAttention") spec.expects_calls = false;
  }
  return spec;
}

struct NativeSource : ModelSource {
  bool is_training() override {
    const auto root = modules.front().lock();
    return !root || root->is_training();
  }

  std::vector<bool> training_flags() override {
    std::vector<bool> flags;
    for (const auto& weak : modules) {
      const auto module = weak.lock();
      flags.push_back(!module || module->is_training());
    }
    return flags;
  }

  void visit_state(const StateVisitor& visit, bool /*needs_buffers*/) override {
    for (std::size_t i = 0; i < modules.size(); ++i) {
      const auto module = modules[i].lock();
      if (!module) continue;
      for (const auto& item : module->named_parameters(/*recurse=*/false)) {
        visit(i, TensorKind::parameter, item.key(), item.value());
      }
      for (const auto& item : module->named_buffers(/*recurse=*/false)) {
        visit(i, TensorKind::buffer, item.key(), item.value());
      }
    }
  }

  std::vector<std::weak_ptr<const nn::Module>> modules;
};

struct ScriptSource : ModelSource {
  bool is_training() override {
    const auto root = objects.front().lock();
    return !root || jit::Module(root).is_training();
  }

  void visit_state(const StateVisitor& visit, bool /*needs_buffers*/) override {
    for (std::size_t i = 0; i < objects.size(); ++i) {
      const auto object = objects[i].lock();
      if (!object) continue;
      const jit::Module module(object);
      for (const auto& item : module.named_parameters(/*recurse=*/false)) {
        visit(i, TensorKind::parameter, item.name, item.value);
      }
      for (const auto& item : module.named_buffers(/*recurse=*/false)) {
        visit(i, TensorKind::buffer, item.name, item.value);
      }
    }
  }

  std::vector<WeakObject> objects;
};

void walk(const nn::Module& module, const LayerSpec* parent, const std::string& key,
          std::vector<LayerSpec>& layers, std::vector<const nn::Module*>& modules,
          std::unordered_map<const nn::Module*, int>& paths_to) {
  const auto spec =
      layer(parent, key, class_name(module), module.name().starts_with("torch::nn::"));
  layers.push_back(spec);
  modules.push_back(&module);
  if (++paths_to[&module] > most_walks_of_a_module) return;
  for (const auto& child : module.named_children()) {
    walk(*child.value(), &spec, child.key(), layers, modules, paths_to);
  }
}

void walk(const jit::Module& module, const LayerSpec* parent, const std::string& key,
          std::vector<LayerSpec>& layers, std::vector<jit::Module>& modules) {
  const c10::QualifiedName type = *module.type()->name();
  auto spec = layer(parent, key, type.name(), type.prefix().starts_with("__torch__.torch.nn."));
  spec.expects_calls = spec.expects_calls && has_forward(module);
  layers.push_back(spec);
  modules.push_back(module);
  for (const auto& child : module.named_children()) {
    walk(child.value, &spec, child.name, layers, modules);
  }
}

}  // namespace

Model prepare(const nn::Module& root) {
  check_interception();
  Model model;
  std::vector<const nn::Module*> modules;
  std::unordered_map<const nn::Module*, int> paths_to;
  walk(root, nullptr, {}, model.spec.layers, modules, paths_to);

  const auto source = std::make_shared<NativeSource>();
  for (const auto* module : modules) {
    const auto children = module->children();
    const bool owns_first_child =
        children.empty() || paths_to[children.front().get()] == paths_to[module];
    const auto& lifetime = source->modules.emplace_back(lifetime_of(*module));
    model.parts.push_back({module, [lifetime] { return !lifetime.expired(); },
                           [module, owns_first_child](CallObserver observer) {
                             return observe(*module, std::move(observer), owns_first_child);
                           }});
  }
  model.spec.source = source;
  return model;
}

Model prepare(const jit::Module& root) {
  instrument(root);
  Model model;
  std::vector<jit::Module> modules;
  walk(root, nullptr, {}, model.spec.layers, modules);

  const auto source = std::make_shared<ScriptSource>();
  for (const auto& module : modules) {
    const auto& object = source->objects.emplace_back(module._ivalue());
    model.parts.push_back(
        {module._ivalue().get(), [object] { return !object.expired(); },
         [module](CallObserver observer) { return observe(module, std::move(observer)); }});
  }
  model.spec.source = source;
  return model;
}

}  // namespace tensortap::detail
