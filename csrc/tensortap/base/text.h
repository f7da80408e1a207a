#pragma once

// Pieces of messages.

#include <cstddef>
#include <span>
#include <sstream>
#include <string>
#include <string_view>

#include "tensortap/base/error.h"

namespace tensortap::detail {

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

template <typename... Parts>
[[noreturn]] void fail(Error::Kind kind, const Parts&... parts) {
  throw Error(kind, concat(parts...));
}

/// `text` shortened, with control characters escaped.
std::string printable(std::string_view text);

/// The same in single quotes.
std::string quote(std::string_view text);

inline std::string first_line(std::string_view text) {
  return std::string(text.substr(0, text.find('\n')));
}

/// `text` as one word of a shell command.
std::string shell_word(std::string_view text);

/// "'a', 'b' and 3 more".
std::string quote_some(std::span<const std::string> names, std::size_t most = 4);

/// " Did you mean 'x'?" for the nearest of `known`, or nothing if none is near.
std::string suggestion(std::string_view given, std::span<const std::string> known);

bool is_utf8(std::string_view text);

}  // namespace tensortap::detail
