#include "tensortap/plan/naming.h"

#include <algorithm>
#include <array>
#include <cctype>

namespace tensortap::detail {
namespace {

std::string dotted(const std::string& left, std::string_view right) {
  if (left.empty()) return std::string(right);
  return right.empty() ? left : left + "." + std::string(right);
}

bool is_lower(char c) { return c >= 'a' && c <= 'z'; }
bool is_upper(char c) { return c >= 'A' && c <= 'Z'; }

std::string lower(std::string_view text) {
  std::string out(text);
  for (char& c : out) c = is_upper(c) ? static_cast<char>(c - 'A' + 'a') : c;
  return out;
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

bool is_bias(std::string_view key) { return key.find("bias") != std::string_view::npos; }

bool names_a_loss(std::string_view name) {
  const std::string small = lower(name);
  for (auto at = small.find("loss"); at != std::string::npos; at = small.find("loss", at + 1)) {
    const std::size_t end = at + (small.compare(at, 6, "losses") == 0 ? 6 : 4);
    const bool starts_word =
        at == 0 || !is_lower(small[at - 1]) || (is_upper(name[at]) && is_lower(name[at + 1]));
    const bool ends_word = end == name.size() || !is_lower(small[end]) ||
                           (is_upper(name[end]) && is_lower(name[end - 1]));
    if (starts_word && ends_word) return true;
  }
  return false;
}

bool is_activation(std::string_view class_name) {
  // Endings, so that LeakyReLU, Hardtanh, QuickGELU and NewGELUActivation count.
  constexpr std::array<std::string_view, 12> endings{
      "elu",    "relu6",    "silu",     "mish",      "swish",      "sigmoid",
      "shrink", "softplus", "softsign", "threshold", "activation", "tanh"};
  const std::string small = lower(class_name);
  return small == "glu" ||
         std::ranges::any_of(endings, [&](auto ending) { return small.ends_with(ending); });
}

}  // namespace tensortap::detail
