#include "tensortap/base/pattern.h"

#include <regex>
#include <tuple>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

// std::regex would read Python's anchors as plain letters, and so match nothing in silence.
std::string with_plain_anchors(std::string_view text) {
  std::string out;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '\\' || i + 1 == text.size()) {
      out += text[i];
    } else if (const char escaped = text[++i]; escaped == 'A' || escaped == 'Z') {
      out += escaped == 'A' ? '^' : '$';
    } else {
      out += {'\\', escaped};
    }
  }
  return out;
}

// The result is matched from a name's start, so that one pass tries all places.
std::regex compile(const std::string& body, std::regex::flag_type flags) {
  std::ignore = std::regex(body, flags);  // Throws here, or the brackets below could close its own.
  const std::string anywhere = "[\\s\\S]*(?:" + body + ")";
#ifdef __GLIBCXX__
  // Without backtracking, `(a*)*b` takes no exponential time.
  try {
    return std::regex(anywhere, flags | std::regex_constants::__polynomial);
  } catch (const std::regex_error&) {  // NOLINT(bugprone-empty-catch): it has a backreference.
  }
#endif
  return std::regex(anywhere, flags);
}

}  // namespace

struct Pattern::Compiled {
  std::regex regex;
};

Pattern::Pattern(const std::string& text) {
  constexpr std::string_view ignore_case = "(?i)";
  std::string_view body = text;
  auto flags = std::regex::ECMAScript;
  if (body.starts_with(ignore_case)) {
    body.remove_prefix(ignore_case.size());
    flags |= std::regex::icase;
  }
  try {
    compiled_ = std::make_shared<Compiled>(Compiled{compile(with_plain_anchors(body), flags)});
  } catch (const std::regex_error& error) {
    fail(Error::Kind::argument, "bad regex ", quote(text), " (", error.what(),
         "). Write '.*' for any text, and a backslash before a literal bracket; lookbehind and "
         "named groups are not supported.");
  }
}

bool Pattern::matches(std::string_view name) const {
  return std::regex_search(name.begin(), name.end(), compiled_->regex,
                           std::regex_constants::match_continuous);
}

}  // namespace tensortap::detail
