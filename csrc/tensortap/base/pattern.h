#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace tensortap::detail {

/// A regular expression in the syntax of Python's `re`, for selecting names. It is cheap to copy,
/// and any number of threads may use it at once.
///
/// It differs from `re` in two cases. Under `(?i)`, the Turkish dotted and dotless I (U+0130 and
/// U+0131) match only themselves. And `\w` and `\d` follow PCRE2's version of Unicode, not
/// Python's.
class Pattern {
 public:
  /// Throws an argument Error if `text` is malformed, contains `\N{...}`, or combines the flags `a`
  /// and `i`.
  explicit Pattern(const std::string& text);

  /// Whether the pattern matches anywhere in `name`, as with `re.search`. A byte that is not valid
  /// UTF-8 counts as one character, which is not a letter, a digit or a space.
  ///
  /// Throws an argument Error if the search takes too many steps, as `^(a+)+\1$` does on a long row
  /// of a's. Nested repeats alone, as in `(a*)*b`, do not cause that.
  bool matches(std::string_view name) const;

 private:
  struct Compiled;
  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace tensortap::detail
