#include "tensortap/recorder/naming.h"

namespace tensortap::detail {
namespace {

std::string dotted(const std::string& left, std::string_view right) {
  if (left.empty()) return std::string(right);
  return right.empty() ? left : left + "." + std::string(right);
}

}  // namespace

std::string Naming::layer(const ModulePath& module) const {
  const std::string name = dotted(module.model_name, module.path);
  return name.empty() ? module.root_class : name;
}

std::string Naming::of_call(const ModulePath& module, std::int64_t call,
                            std::string_view key) const {
  return layer(module) + "_" + std::to_string(call) + "/" + std::string(key);
}

std::string Naming::of_state(const ModulePath& module, std::string_view key) const {
  return dotted(dotted(module.model_name, module.path), key);
}

std::string Naming::derived(TensorKind kind, const std::string& source,
                            std::string_view key) const {
  if (kind == TensorKind::optimizer_state) return "optimizer/" + source + "/" + std::string(key);
  return (kind == TensorKind::update ? "update/" : "gradient/") + source;
}

std::string Naming::saved(TensorKind /*kind*/, const std::string& given) const { return given; }

std::string Naming::repeated(const std::string& name, std::int64_t count) const {
  return name + "#" + std::to_string(count);
}

std::optional<std::string> Naming::alternative(const std::string& taken, int attempt) const {
  return taken + "~" + std::to_string(attempt);
}

std::optional<std::string> Naming::key_across_calls(const Layer& /*layer*/, std::int64_t /*call*/,
                                                    TensorKind /*kind*/, std::string_view /*key*/) {
  return std::nullopt;
}

}  // namespace tensortap::detail
