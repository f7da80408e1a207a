#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace tensortap::detail {

/// A regular expression, searched for anywhere in a name.
class Pattern {
 public:
  /// ECMAScript syntax, and Python's leading `(?i)`, `\A` and `\Z`. Throws an argument error.
  explicit Pattern(const std::string& text);

  bool matches(std::string_view name) const;

 private:
  struct Compiled;  // <regex> is slow to compile.
  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace tensortap::detail
