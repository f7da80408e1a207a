#include "tensortap/recorder/smdebug.h"

#include <string>
#include <string_view>

namespace tensortap::detail {
namespace {

/// The module as the outermost one sees it, which may be a wrapper.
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

  // The outputs that a script records itself are numbered on like those of a layer.
  std::string repeated(const std::string& name, std::int64_t count) const override {
    if (!name.ends_with("_output_0")) return Naming::repeated(name, count);
    return name.substr(0, name.size() - 1) + std::to_string(count);
  }
};

class SmdebugSteps : public StepPolicy {
 public:
  bool forward_ends_step(const ForwardFacts& /*facts*/) const override { return true; }
  bool counts_empty_steps() const override { return false; }
  bool has_modeless_steps() const override { return true; }
  bool may_lead_step(TensorKind kind) const override { return kind == TensorKind::saved_tensor; }
};

}  // namespace

Scheme smdebug_scheme() {
  using enum TensorKind;
  return {.naming = std::make_shared<SmdebugNaming>(),
          .steps = std::make_shared<SmdebugSteps>(),
          .gradient_is_last_share = true,
          .repeats_state = true,
          .state_of_called_root = true,
          .index_runs_on = true,
          .shares_names = true,
          .collections_by_name = true,
          .names_omissions = false,
          .kinds = bit(input) | bit(output) | bit(parameter) | bit(gradient) | bit(saved_tensor) |
                   bit(saved_scalar)};
}

}  // namespace tensortap::detail
