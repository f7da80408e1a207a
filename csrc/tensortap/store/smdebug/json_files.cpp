#include "tensortap/store/smdebug/json_files.h"

#include <nlohmann/json.hpp>

#include "tensortap/base/step.h"
#include "tensortap/base/tensor_info.h"
#include "tensortap/base/text.h"
#include "tensortap/store/records.h"

namespace tensortap::detail::smdebug {
namespace {

using Json = nlohmann::json;

template <typename... Parts>
[[noreturn]] void reject(const Parts&... cause) {
  fail(Error::Kind::storage, cause..., ".");
}

// Enforces the limit on nesting before parsing, because each open bracket costs memory. The JSON
// library has no such limit, and with a callback its parser takes quadratic time on a list.
void check_depth(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') in_string = !in_string;
    if (in_string) {
      i += c == '\\' ? 1 : 0;
    } else if (c == ']' || c == '}') {
      --depth;
    } else if ((c == '[' || c == '{') && ++depth > max_json_depth) {
      reject("it is nested over ", max_json_depth, " deep");
    }
  }
}

Json parse(std::string_view text) {
  check_depth(text);
  Json json = Json::parse(text, /*cb=*/nullptr, /*allow_exceptions=*/false);
  if (!json.is_object()) reject("it is no JSON object");
  return json;
}

const Json& member(const Json& object, const char* key) {
  const auto found = object.find(key);
  if (found == object.end()) reject("it lacks the key '", key, "'");
  return *found;
}

// Older releases of smdebug leave out a list that is empty.
const Json::array_t& list(const Json& object, const char* key) {
  static const Json::array_t none;
  const auto found = object.find(key);
  if (found == object.end() || found->is_null()) return none;
  if (!found->is_array()) reject("'", key, "' is not a list");
  return found->get_ref<const Json::array_t&>();
}

std::int64_t count(const Json& value, const char* key) {
  if (!value.is_number_unsigned() || value.get<std::uint64_t>() > max_count) {
    reject("'", key, "' holds a value that is no count");
  }
  return value.get<std::int64_t>();
}

const std::string& name(const Json& value, const char* key) {
  if (!value.is_string()) reject("'", key, "' holds a value that is not text");
  const auto& text = value.get_ref<const std::string&>();
  if (text.size() > max_name_bytes) {
    reject("'", key, "' holds a name of over ", max_name_bytes, " bytes");
  }
  return text;
}

std::int64_t count_in(const Json& object, const char* key) {
  return count(member(object, key), key);
}

const std::string& name_in(const Json& object, const char* key) {
  return name(member(object, key), key);
}

std::vector<std::string> names_in(const Json& object, const char* key) {
  std::vector<std::string> names;
  for (const Json& item : list(object, key)) names.push_back(name(item, key));
  return names;
}

Mode mode_named(const std::string& text) {
  for (const Mode mode : {Mode::TRAIN, Mode::EVAL, Mode::PREDICT, Mode::GLOBAL}) {
    if (text == name_of(mode)) return mode;
  }
  reject(quote(text), " is not a mode");
}

}  // namespace

StepIndex parse_index(std::string_view text) {
  const Json json = parse(text);
  const Json& meta = member(json, "meta");
  StepIndex index{mode_named(name_in(meta, "mode")), count_in(meta, "mode_step")};
  for (const Json& item : list(json, "tensor_payload")) {
    const Extent extent{static_cast<std::uint64_t>(count_in(item, "start_idx")),
                        static_cast<std::uint64_t>(count_in(item, "length"))};
    index.records.push_back({name_in(item, "tensorname"), extent});
  }
  for (const Json& item : list(json, "shape_payload")) {
    auto& [tensor, shape] = index.shapes.emplace_back();
    tensor = name_in(item, "tensorname");
    if (member(item, "shape").is_null()) reject("'shape' is not a list");
    for (const Json& length : list(item, "shape")) shape.push_back(count(length, "shape"));
    if (!checked_size(shape)) {
      reject("the shape of ", quote(tensor), " has over ", max_dimensions,
             " dimensions, or over 2^58 elements");
    }
  }
  return index;
}

std::vector<ListedCollection> parse_collections(std::string_view text) {
  const Json json = parse(text);
  const Json& all = member(json, "collections");
  if (!all.is_object()) reject("'collections' is not an object");
  std::vector<ListedCollection> collections;
  for (const Json& item : all) {
    collections.push_back(
        {name_in(item, "name"), names_in(item, "include_regex"), names_in(item, "tensor_names")});
  }
  return collections;
}

}  // namespace tensortap::detail::smdebug
