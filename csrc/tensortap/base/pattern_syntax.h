#pragma once

// Translates a regular expression from Python's syntax to PCRE2's. Only Pattern uses this.

#include <string>
#include <string_view>

namespace tensortap::detail {

struct Pcre2Source {
  /// To be compiled in UTF mode, and matched from the start of a name.
  std::string text;
  /// Whether it has a backreference, a condition, an atomic group or a possessive repeat. Those
  /// depend on the order in which a backtracking search tries things.
  bool needs_backtracking = false;
};

/// Returns a pattern that matches at the start of a name if and only if `re.search(python, name)`
/// finds a match. Calls refuse_pattern for syntax that Python does not have, such as `\p{L}`, and
/// for syntax that cannot be translated. Most other mistakes are left for PCRE2 to find.
Pcre2Source translate_pattern(std::string_view python);

/// Throws the argument Error that tells the user why their pattern cannot be used.
[[noreturn]] void refuse_pattern(std::string_view python, std::string_view reason);

}  // namespace tensortap::detail
