#include "tensortap/store/smdebug/names.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "tensortap/base/collections.h"
#include "tensortap/base/error.h"
#include "tensortap/stats/request.h"

namespace tensortap::detail::smdebug {
namespace {

constexpr auto none = std::string_view::npos;
constexpr std::string_view reduction_prefix = "smdebug/reductions/";
constexpr std::string_view gradient_prefix = "gradient/";
constexpr std::string_view digits = "0123456789";
constexpr std::size_t most_patterns = 4096;
constexpr std::size_t longest_pattern = 512;

bool is_number_valued(std::string_view reduction) {
  try {
    return !Reduction::parse(reduction).is_vector();
  } catch (const Error&) {
    return false;
  }
}

// Guesses a layer's class. smdebug names a loss module by its class, and users mostly name an
// activation after its class, as in `block.relu2`.
std::string class_of(const std::string& layer) {
  if (layer.ends_with("Loss")) return layer;
  std::string letters;
  for (const unsigned char c : layer.substr(layer.rfind('.') + 1)) {
    if (std::isalpha(c) != 0) letters += static_cast<char>(std::tolower(c));
  }
  const auto same = [](unsigned char a, char b) { return std::tolower(a) == b; };
  for (const std::string_view known : {"ReLU", "LeakyReLU", "GELU", "SiLU", "Tanh", "Sigmoid"}) {
    if (std::ranges::equal(known, letters, same)) return std::string(known);
  }
  return {};
}

// Parses `<layer>_input_<i>` or `<layer>_output_<i>`. smdebug counts calls and positions with the
// same number, so the call stays unknown.
bool parse_call(std::string_view name, TensorInfo& info) {
  const std::string_view stem = name.substr(0, name.find_last_not_of(digits) + 1);
  const bool is_input = stem.ends_with("_input_");
  if (stem.size() == name.size() || !(is_input || stem.ends_with("_output_"))) return false;
  const std::size_t split = stem.rfind('_', stem.size() - 2);
  info.kind = is_input ? TensorKind::input : TensorKind::output;
  info.layer = name.substr(0, split);
  info.layer_class = class_of(info.layer);
  info.key = name.substr(split + 1);
  return true;
}

// Parses `<RootClass>_<layer>.<key>` or `<RootClass>_<key>`.
bool parse_parameter(std::string_view name, bool is_known_parameter, TensorInfo& info) {
  const std::size_t split = name.find('_', 1);
  const std::string_view root = name.substr(0, split);
  const auto is_upper = [](unsigned char c) { return std::isupper(c) != 0; };
  const bool has_root = split != none && root.find_first_of("./") == none &&
                        (is_known_parameter || std::ranges::any_of(root, is_upper));
  const std::string_view path = has_root ? name.substr(split + 1) : name;
  const std::size_t dot = path.rfind('.');
  const std::string_view key = path.substr(dot + 1);
  const bool is_usual = is_bias(key) || key.find("weight") != none;
  if (!is_known_parameter && !(is_usual && split != none && (has_root || dot != none)))
    return false;
  info.kind = TensorKind::parameter;
  info.layer = dot != none ? path.substr(0, dot) : has_root ? root : "";
  info.key = key;
  return true;
}

void parse_name(std::string_view name, bool has_gradient, TensorInfo& info) {
  if (name.starts_with("scalar/")) {
    info.kind = TensorKind::saved_scalar;
  } else if (name.starts_with(gradient_prefix)) {
    name.remove_prefix(gradient_prefix.size());
    const bool of_call = parse_call(name, info);
    if (!of_call) parse_parameter(name, true, info);
    info.kind = of_call ? TensorKind::activation_gradient : TensorKind::gradient;
  } else if (!parse_call(name, info)) {
    parse_parameter(name, has_gradient, info);
  }
}

// Adds the built-in collections that tensortap would have put the tensor in.
void add_built_in(TensorInfo& info) {
  auto& names = info.collections;
  const auto add = [&](std::string_view name) {
    if (std::ranges::count(names, name) == 0) names.emplace_back(name);
  };
  if (info.kind == TensorKind::saved_scalar && names_a_loss(info.name)) add("losses");
  if (info.kind == TensorKind::output && names_a_loss(info.layer)) add("losses");
  if (info.kind == TensorKind::parameter) return add(is_bias(info.key) ? "biases" : "weights");
  if (info.kind == TensorKind::output && std::ranges::count(names, "losses") > 0) return;
  for (const auto& [name, kinds, joins_defaults] : built_in_collections) {
    if ((kinds & bit(info.kind)) != 0) add(name);
  }
  if (names.empty()) add("default");
}

}  // namespace

Tag::Tag(std::string_view name) : tensor(name) {
  if (!name.starts_with(reduction_prefix)) return;
  name.remove_prefix(reduction_prefix.size());
  const std::size_t slash = name.find('/');
  if (slash == none || !is_number_valued(name.substr(0, slash))) return;
  reduction = name.substr(0, slash);
  tensor = name.substr(slash + 1);
}

std::string Tag::text() const {
  return reduction.empty() ? tensor : std::string(reduction_prefix) + reduction + "/" + tensor;
}

bool Collections::ListedPattern::matches(const std::string& name) const {
  try {
    return !too_slow && pattern.matches(name);
  } catch (const Error&) {
    too_slow = true;
    return false;
  }
}

std::vector<std::string> Collections::add(const std::vector<ListedCollection>& listed) {
  std::vector<std::string> refused;
  for (const auto& [name, patterns, tensor_names] : listed) {
    Members& members = collections_[name];
    members.names.insert(tensor_names.begin(), tensor_names.end());
    for (const auto& pattern : patterns) {
      if (members.patterns.contains(pattern)) continue;
      try {
        if (pattern.size() <= longest_pattern && patterns_ < most_patterns) {
          members.patterns.emplace(pattern, ListedPattern{Pattern(pattern)});
          ++patterns_;
        } else {
          refused.push_back(pattern);
        }
      } catch (const Error&) {
        refused.push_back(pattern);
      }
    }
  }
  return refused;
}

TensorInfo Collections::describe(const std::string& name, bool has_gradient) const {
  TensorInfo info{.name = name};
  parse_name(name, has_gradient, info);
  const auto matches = [&](const auto& entry) { return entry.second.matches(name); };
  for (const auto& [collection, members] : collections_) {
    if (members.names.contains(name) || std::ranges::any_of(members.patterns, matches)) {
      info.collections.push_back(collection);
    }
  }
  add_built_in(info);
  return info;
}

}  // namespace tensortap::detail::smdebug
