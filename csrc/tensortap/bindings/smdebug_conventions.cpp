#include "tensortap/bindings/smdebug_conventions.h"

#include <map>
#include <string>
#include <string_view>

#include "tensortap/recorder/catalog.h"

namespace tensortap::detail {
namespace {

/// Returns the module's path from the outermost module, which may be a wrapper such as DDP.
ModulePath from_outside(const ModulePath& module) {
  const auto colon = module.model_name.find(':');
  if (colon == std::string::npos) return {.root_class = module.root_class, .path = module.path};
  return {.root_class = module.model_name.substr(0, colon),
          .path = Naming().layer({module.model_name.substr(colon + 1), "", module.path})};
}

class SmdebugNaming : public Naming {
 public:
  std::string layer(const ModulePath& module) const override {
    return Naming::layer(from_outside(module));
  }

  std::string of_call(const ModulePath& module, std::int64_t /*call*/,
                      std::string_view key) const override {
    return layer(module) + "_" + std::string(key);
  }

  std::string of_state(const ModulePath& module, std::string_view key) const override {
    const ModulePath outside = from_outside(module);
    return outside.root_class + "_" + Naming::of_state(outside, key);
  }

  std::string saved(TensorKind kind, const std::string& given) const override {
    return kind == TensorKind::saved_scalar ? "scalar/" + given : given;
  }

  // The outputs that a script records by hand are numbered like those of a layer.
  std::string repeated(const std::string& name, std::int64_t count) const override {
    if (!name.ends_with("_output_0")) return Naming::repeated(name, count);
    return name.substr(0, name.size() - 1) + std::to_string(count);
  }

  // Two models of one class have the same names.
  std::optional<std::string> alternative(const std::string& /*taken*/,
                                         int /*attempt*/) const override {
    return std::nullopt;
  }

  // A layer's inputs, and its outputs, are numbered from 0 in each step, through all containers and
  // calls. Asking again for the same tensor gives the same number.
  std::optional<std::string> key_across_calls(const Layer& layer, std::int64_t call,
                                              TensorKind kind, std::string_view key) override {
    auto& [step, seen] = numbered_[{&layer, kind}];
    if (std::exchange(step, layer.last_step) != layer.last_step) seen.clear();
    for (std::size_t i = seen.size(); i > 0 && seen[i - 1].first >= call; --i) {
      if (seen[i - 1].first == call && seen[i - 1].second == key) return std::to_string(i - 1);
    }
    seen.emplace_back(call, key);
    return std::to_string(seen.size() - 1);
  }

 private:
  struct Numbered {
    std::int64_t step = -1;
    std::vector<std::pair<std::int64_t, std::string>> calls_and_keys;
  };

  std::map<std::pair<const Layer*, TensorKind>, Numbered> numbered_;
};

class SmdebugSteps : public StepPolicy {
 public:
  bool forward_ends_step(const ForwardFacts& /*facts*/) const override { return true; }
  bool counts_empty_steps() const override { return false; }
  bool set_mode_ends_step() const override { return false; }
  bool can_precede_forward(TensorKind kind) const override {
    return kind == TensorKind::saved_tensor;
  }
};

class SmdebugSaving : public SavePolicy {
 public:
  // Tensors join collections by their names alone, and the Python layer gives the patterns.
  std::span<const BuiltInCollection> built_in() const override { return {}; }

  Kinds kinds() const override {
    using enum TensorKind;
    return bit(input) | bit(output) | bit(parameter) | bit(gradient) | bit(saved_tensor) |
           bit(saved_scalar);
  }

  bool saves_state(const StateFacts& facts) const override { return facts.model_was_called; }
};

}  // namespace

void use_smdebug_conventions(Setup& setup) {
  setup.naming = std::make_shared<SmdebugNaming>();
  setup.step_policy = std::make_shared<SmdebugSteps>();
  setup.save_policy = std::make_shared<SmdebugSaving>();
  setup.advice_for_unseen_modules.reset();
}

}  // namespace tensortap::detail
