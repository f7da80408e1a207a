#include "tensortap/base/text.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <iomanip>
#include <numeric>
#include <utility>
#include <vector>

namespace tensortap::detail {
namespace {

constexpr std::size_t max_quoted_bytes = 200;

bool same_letter(unsigned char a, unsigned char b) { return std::tolower(a) == std::tolower(b); }

// Ignores case. Swapping two neighbouring letters, the most common typo, counts as one edit.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  auto above = row;
  auto two_above = row;
  for (std::size_t i = 1; i <= a.size(); ++i) {
    std::swap(two_above, above);
    std::swap(above, row);
    row[0] = i;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t replace = above[j - 1] + (same_letter(a[i - 1], b[j - 1]) ? 0 : 1);
      row[j] = std::min({replace, above[j] + 1, row[j - 1] + 1});
      if (i > 1 && j > 1 && same_letter(a[i - 1], b[j - 2]) && same_letter(a[i - 2], b[j - 1])) {
        row[j] = std::min(row[j], two_above[j - 2] + 1);
      }
    }
  }
  return row.back();
}

}  // namespace

std::string printable(std::string_view text) {
  std::size_t end = std::min(text.size(), max_quoted_bytes);
  while (end > 0 && end < text.size() && is_continuation_byte(text[end])) --end;
  const bool valid = is_utf8(text);
  std::string out;
  for (const unsigned char byte : text.substr(0, end)) {
    if (byte < 0x20 || byte == 0x7F || (byte > 0x7F && !valid)) {
      constexpr std::string_view digits = "0123456789abcdef";
      out += {'\\', 'x', digits[byte >> 4], digits[byte & 15]};
    } else {
      out += static_cast<char>(byte);
    }
  }
  return out + (end < text.size() ? "..." : "");
}

std::string roughly(double number) {
  const bool is_whole = std::abs(number) >= 100 && std::abs(number) < 1e6;
  return is_whole ? concat(std::llround(number)) : concat(std::setprecision(3), number);
}

std::string quote(std::string_view text) { return concat("'", printable(text), "'"); }

std::string shell_word(std::string_view text) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("_-./=:,@+").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return std::string(text);
  std::string out = "'";
  for (const char c : printable(text)) out += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return out + "'";
}

std::string quote_some(std::span<const std::string> names, std::size_t most) {
  std::string out;
  for (std::size_t i = 0; i < std::min(names.size(), most); ++i) {
    out += (i > 0 ? ", " : "") + quote(names[i]);
  }
  return names.size() > most ? concat(out, " and ", names.size() - most, " more") : out;
}

std::string suggestion(std::string_view given, std::span<const std::string> known) {
  given = given.substr(0, max_quoted_bytes);
  const std::size_t too_far = std::max<std::size_t>(2, given.size() / 2) + 1;
  const std::string* nearest = nullptr;
  std::size_t least = too_far;
  for (const auto& name : known) {
    std::size_t distance = edit_distance(given, std::string_view(name).substr(0, max_quoted_bytes));
    // People often type only a part of a name, such as the layer.
    if (!given.empty() && name.find(given) != std::string::npos) {
      distance = std::min(distance, too_far - 1);
    }
    if (distance < least) {
      least = distance;
      nearest = &name;
    }
  }
  return nearest != nullptr ? " Did you mean " + quote(*nearest) + "?" : "";
}

}  // namespace tensortap::detail
