#pragma once

// Helpers for writing errors and warnings, and for checking the text that goes into them.

#include <cstddef>
#include <span>
#include <sstream>
#include <string>
#include <string_view>

#include "tensortap/base/error.h"

namespace tensortap::detail {

/// Joins its arguments into one string, each as `<<` prints it.
template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

/// Throws an Error whose message is the parts, joined.
template <typename... Parts>
[[noreturn]] void fail(Error::Kind kind, const Parts&... parts) {
  throw Error(kind, concat(parts...));
}

/// Writes a number with three digits, and whole numbers up to a million without an exponent.
std::string roughly(double number);

/// Returns at most the first 200 bytes of `text`, with control characters and invalid UTF-8
/// escaped.
std::string printable(std::string_view text);

/// Returns `printable(text)` in single quotes.
std::string quote(std::string_view text);

/// Returns `text` up to its first newline.
inline std::string first_line(std::string_view text) {
  return std::string(text.substr(0, text.find('\n')));
}

/// Quotes `text`, if needed, so that a shell reads it as one argument.
std::string shell_word(std::string_view text);

/// Lists at most `most` names and counts the rest, as in "'a', 'b' and 3 more".
std::string quote_some(std::span<const std::string> names, std::size_t most = 4);

/// Returns " Did you mean 'x'?" for the known name that is most like `given`, or "" if none is
/// close.
std::string suggestion(std::string_view given, std::span<const std::string> known);

/// Whether `text` is valid UTF-8, which Python can decode.
bool is_utf8(std::string_view text);

/// Whether `byte` is a byte of a UTF-8 character other than its first.
constexpr bool is_continuation_byte(char byte) {
  return (static_cast<unsigned char>(byte) & 0xC0) == 0x80;
}

}  // namespace tensortap::detail
