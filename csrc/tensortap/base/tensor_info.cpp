#include "tensortap/base/tensor_info.h"

#include <algorithm>

namespace tensortap::detail {
namespace {

bool is_lower(char c) { return c >= 'a' && c <= 'z'; }
bool is_upper(char c) { return c >= 'A' && c <= 'Z'; }

std::string lower(std::string_view text) {
  std::string out(text);
  for (char& c : out) c = is_upper(c) ? static_cast<char>(c - 'A' + 'a') : c;
  return out;
}

// Words are set apart by anything but letters, or by a capital as in "trainLoss".
bool has_word(std::string_view name, std::string_view word) {
  const std::string small = lower(name);
  for (auto at = small.find(word); at != std::string::npos; at = small.find(word, at + 1)) {
    const std::size_t end = at + word.size();
    const bool starts_word =
        at == 0 || !is_lower(small[at - 1]) || (is_upper(name[at]) && is_lower(name[at + 1]));
    const bool ends_word = end == name.size() || !is_lower(small[end]) ||
                           (is_upper(name[end]) && is_lower(name[end - 1]));
    if (starts_word && ends_word) return true;
  }
  return false;
}

}  // namespace

bool is_bias(std::string_view key) { return key.find("bias") != std::string_view::npos; }

bool names_a_loss(std::string_view name) {
  // A record such as `best_loss` starts at infinity, which is no fault.
  return (has_word(name, "loss") || has_word(name, "losses")) && !has_word(name, "best") &&
         !has_word(name, "lowest");
}

bool names_a_validation(std::string_view name) {
  constexpr std::array<std::string_view, 6> words{"val",  "valid", "validation",
                                                  "eval", "test",  "dev"};
  return std::ranges::any_of(words, [&](auto word) { return has_word(name, word); });
}

bool is_activation(std::string_view class_name) {
  // Only the end of the name is compared, so that LeakyReLU, Hardtanh, QuickGELU and
  // NewGELUActivation count.
  constexpr std::array<std::string_view, 12> endings{
      "elu",    "relu6",    "silu",     "mish",      "swish",      "sigmoid",
      "shrink", "softplus", "softsign", "threshold", "activation", "tanh"};
  const std::string small = lower(class_name);
  return small == "glu" ||
         std::ranges::any_of(endings, [&](auto ending) { return small.ends_with(ending); });
}

bool holds_mask(TensorKind kind, bool is_loss, std::span<const InfCounts> steps) {
  using enum TensorKind;
  if (is_loss || kind == gradient || kind == activation_gradient || kind == optimizer_state ||
      kind == update) {
    return false;
  }
  if ((kind == parameter || kind == buffer) && !steps.empty() && steps.front().infs > 0)
    return true;
  const auto is_additive_mask = [](const InfCounts& step) {
    return step.infs == 0 || (step.finite > 0 && step.zeros == step.finite);
  };
  const auto is_partly_inf = [](const InfCounts& step) { return step.infs > 0 && step.finite > 0; };
  return std::ranges::all_of(steps, is_additive_mask) ||
         (steps.size() > 1 && std::ranges::all_of(steps, is_partly_inf));
}

}  // namespace tensortap::detail
