#include "tensortap/base/pattern.h"

#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <new>

#include "tensortap/base/pattern_syntax.h"
#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

// The limits of one search. A million steps take some tens of milliseconds.
constexpr std::uint32_t max_steps = 1'000'000;
constexpr std::uint32_t max_heap_kib = 16 * 1024;

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// Takes ownership of an object that PCRE2 has just allocated.
template <typename T>
Owned<T> own(T* object, void (*free)(T*)) {
  if (object == nullptr) throw std::bad_alloc();
  return {object, free};
}

PCRE2_SPTR bytes_of(std::string_view text) {
  return reinterpret_cast<PCRE2_SPTR>(text.empty() ? "" : text.data());
}

std::string error_text(int error) {
  std::array<char, 256> text{};
  pcre2_get_error_message(error, reinterpret_cast<PCRE2_UCHAR*>(text.data()), text.size());
  return text.data();
}

bool is_utf8_error(int result) {
  return result <= PCRE2_ERROR_UTF8_ERR1 && result >= PCRE2_ERROR_UTF8_ERR21;
}

// Returns PCRE2's result: zero or more for a match, PCRE2_ERROR_NOMATCH, or another error.
int search(const pcre2_code* code, bool needs_backtracking, std::string_view name,
           pcre2_match_data* match) {
  const auto limits = own(pcre2_match_context_create(nullptr), pcre2_match_context_free);
  pcre2_set_heap_limit(limits.get(), max_heap_kib);
  if (!needs_backtracking) {
    // The DFA search follows all alternatives in one pass, so nested repeats cannot make it take
    // exponential time. Its limit counts lookarounds, each of which may read the whole name.
    pcre2_set_match_limit(limits.get(), static_cast<std::uint32_t>(max_steps / (name.size() + 1)));
    std::array<int, 2000> states;  // NOLINT(*-member-init): PCRE2 writes before it reads.
    const int result = pcre2_dfa_match(code, bytes_of(name), name.size(), 0, PCRE2_DFA_SHORTEST,
                                       match, limits.get(), states.data(), states.size());
    // If it ran out of room or steps, backtracking may still find the answer.
    if (result >= PCRE2_ERROR_NOMATCH) return result;
  }
  pcre2_set_match_limit(limits.get(), max_steps);
  return pcre2_match(code, bytes_of(name), name.size(), 0, 0, match, limits.get());
}

}  // namespace

struct Pattern::Compiled {
  std::string text;  // As the user wrote it.
  Owned<pcre2_code> code;
  bool needs_backtracking;
};

Pattern::Pattern(const std::string& text) {
  const auto [source, needs_backtracking] = translate_pattern(text);
  // As in Python, only "\n" ends a line, `(?m)^` also matches after a final one, and a pattern may
  // name surrogates, as in `[\u0080-\udfff]`.
  const auto context = own(pcre2_compile_context_create(nullptr), pcre2_compile_context_free);
  pcre2_set_newline(context.get(), PCRE2_NEWLINE_LF);
  pcre2_set_compile_extra_options(context.get(), PCRE2_EXTRA_ALLOW_SURROGATE_ESCAPES);
  // A repeat that PCRE2 makes possessive counts as one step, however much it reads.
  constexpr std::uint32_t options =
      PCRE2_UTF | PCRE2_ANCHORED | PCRE2_ALT_CIRCUMFLEX | PCRE2_NO_AUTO_POSSESS;
  int error = 0;
  PCRE2_SIZE at = 0;
  auto* code = pcre2_compile(bytes_of(source), source.size(), options, &error, &at, context.get());
  if (code == nullptr) refuse_pattern(text, error_text(error));
  compiled_ =
      std::make_shared<Compiled>(Compiled{text, own(code, pcre2_code_free), needs_backtracking});
}

bool Pattern::matches(std::string_view name) const {
  const auto& [text, code, needs_backtracking] = *compiled_;
  const auto match = own(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  int result = search(code.get(), needs_backtracking, name, match.get());
  for (std::string repaired; is_utf8_error(result);) {
    if (repaired.empty()) repaired = name;
    repaired[pcre2_get_startchar(match.get())] = '\x1a';  // ASCII's substitute character.
    result = search(code.get(), needs_backtracking, repaired, match.get());
  }
  if (result >= PCRE2_ERROR_NOMATCH) return result != PCRE2_ERROR_NOMATCH;
  fail(Error::Kind::argument, "the regex ", quote(text), " takes too long to match ", quote(name),
       " (", error_text(result), "). Simplify it: avoid backreferences, and repeats inside ",
       "repeats such as '(a+)+'.");
}

// This is declared in text.h, and defined here because PCRE2 checks the text that it searches.
bool is_utf8(std::string_view text) {
  // Each call of save_scalar checks its name, so the usual case avoids the allocations below.
  if (std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80; })) return true;
  static const auto* const empty_pattern = [] {
    int error = 0;
    PCRE2_SIZE at = 0;
    return pcre2_compile(bytes_of(""), 0, PCRE2_UTF, &error, &at, nullptr);
  }();
  const auto match = own(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  return !is_utf8_error(
      pcre2_match(empty_pattern, bytes_of(text), text.size(), 0, 0, match.get(), nullptr));
}

}  // namespace tensortap::detail
