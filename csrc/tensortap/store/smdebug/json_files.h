#pragma once

// Parses smdebug's index files and collections files. Both functions throw a storage error that
// says what is wrong with the text.

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tensortap/base/mode.h"

namespace tensortap::detail::smdebug {

constexpr std::size_t max_json_bytes = std::size_t{64} << 20;
constexpr int max_json_depth = 32;

/// The position of a record in the step's event file.
struct Extent {
  std::uint64_t start = 0;
  std::uint64_t length = 0;
};

/// The contents of an index file: what one worker saved at one step.
struct StepIndex {
  struct Record {
    std::string name;
    Extent extent;
  };
  struct Shape {
    std::string name;
    std::vector<std::int64_t> shape;
  };
  Mode mode = Mode::GLOBAL;
  std::int64_t mode_step = 0;
  std::vector<Record> records;
  std::vector<Shape> shapes;
};

/// One entry of a collections file.
struct ListedCollection {
  std::string name;
  std::vector<std::string> patterns;
  std::vector<std::string> tensor_names;
};

StepIndex parse_index(std::string_view text);
std::vector<ListedCollection> parse_collections(std::string_view text);

}  // namespace tensortap::detail::smdebug
