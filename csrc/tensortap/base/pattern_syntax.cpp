#include "tensortap/base/pattern_syntax.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

constexpr std::string_view digits = "0123456789";
constexpr std::string_view octal_digits = "01234567";
constexpr std::string_view hex_digits = "0123456789abcdefABCDEF";

// What \w, \d, \s and their opposites match in Python, written for use inside a character set.
// PCRE2_UCP would not do: its \s differs from Python's, and since release 10.43 so do \w and \b.
// Each entry starts and ends with a property, so that PCRE2 refuses `[\w-z]`, as Python does.
constexpr std::string_view class_letters = "wWdDsS";
constexpr std::array<std::string_view, 6> unicode_classes{
    R"(\p{L}_\p{N})",
    R"(\p{C}\p{M}\p{S}\p{Z}\x{203f}\x{2040}\x{2054}\x{fe33}\x{fe34}\x{fe4d}-\x{fe4f}\x{ff3f})"
    R"(\p{Pd}\p{Ps}\p{Pe}\p{Pi}\p{Pf}\p{Po})",
    R"(\p{Nd})",
    R"(\P{Nd})",
    R"(\p{Zs}\t-\r\x1c-\x1f\x85\p{Zl}\p{Zp})",
    R"(\p{L}\p{M}\p{N}\p{P}\p{S}\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\p{Cf}\p{Cn}\p{Co})"};

bool is_one_of(char c, std::string_view set) { return set.find(c) != std::string_view::npos; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

// Reads a pattern once from left to right, and writes each piece in a form that has the same
// meaning in every release of PCRE2.
class Translator {
 public:
  explicit Translator(std::string_view python) : python_(python), rest_(python) {}

  Pcre2Source run() {
    while (!rest_.empty()) translate_piece();
    if (groups_.size() > 1) refuse("missing closing parenthesis");
    // PCRE2 restarts its count of steps at each position that it tries. With this prefix there is
    // only one, so the limit applies to the whole search.
    return {"(?s:.*?)(?:" + out_ + ")", needs_backtracking_};
  }

 private:
  struct Flags {
    bool ascii = false;
    bool ignore_case = false;
    bool verbose = false;
  };

  [[noreturn]] void refuse(std::string_view reason) const { refuse_pattern(python_, reason); }

  bool skip(std::string_view prefix) {
    if (!rest_.starts_with(prefix)) return false;
    rest_.remove_prefix(prefix.size());
    return true;
  }

  // Takes up to `most` characters, for as long as they are in `set`.
  std::string take_run(std::string_view set, std::size_t most = std::string_view::npos) {
    const auto run = rest_.substr(0, std::min(rest_.find_first_not_of(set), most));
    rest_.remove_prefix(run.size());
    return std::string(run);
  }

  // Takes all the bytes of one UTF-8 character.
  std::string take_character() {
    if (rest_.empty()) refuse("it ends inside a set, a group or an escape");
    std::size_t size = 1;
    while (size < rest_.size() && is_continuation_byte(rest_[size])) ++size;
    return std::string(std::exchange(rest_, rest_.substr(size)).substr(0, size));
  }

  void skip_comment(std::string_view end) {
    while (!skip(end) && !(rest_.empty() && end == "\n")) {
      if (take_character() == "\\") take_character();
    }
  }

  void translate_piece() {
    if (skip("(?#")) return skip_comment(")");
    if (groups_.back().verbose) {
      if (skip("#")) return skip_comment("\n");
      if (!take_run(" \t\n\r\f\v").empty()) return;
    }
    const bool at_start = std::exchange(at_start_, false);
    const std::string repeated = std::exchange(last_character_, {});
    const std::string c = take_character();
    if (c == "(") return open_group(at_start);
    if (c == "[") return write_character(character_set());
    if (c == "\\") return translate_escape();
    if (c == "{") return translate_brace();
    // PCRE2's DFA search keeps one state for each length of `x+`, but only one for `x*`.
    if (c == "+" && !repeated.empty()) return write_repeat(repeated + "*");
    if (is_one_of(c[0], "*+?")) return write_repeat(c);
    if (!is_one_of(c[0], ")|^$")) return write_character(c);
    if (c == ")") groups_.pop_back();
    if (groups_.empty()) refuse("unmatched closing parenthesis");
    out_ += c;
  }

  void write_character(const std::string& text) { out_ += last_character_ = text; }

  void write_repeat(const std::string& text) {
    // PCRE2 would read `(*` as the start of a verb, and `(?` as the start of an extension.
    if (out_.ends_with('(') && !out_.ends_with("\\(")) refuse("nothing to repeat");
    const std::string suffix = take_run("?+", 1);
    needs_backtracking_ |= suffix == "+";
    out_ += text + suffix;
  }

  // In Python, `{,n}` is a repeat and `{ 1}` is plain text. PCRE2's releases differ on both.
  void translate_brace() {
    const std::string_view start = rest_;
    const std::string least = take_run(digits);
    const std::string most = skip(",") ? concat(",", take_run(digits)) : "";
    if (!(least + most).empty() && skip("}")) return write_repeat("{0" + least + most + "}");
    rest_ = start;
    write_character("\\{");
  }

  void open_group(bool at_start) {
    groups_.push_back(groups_.back());
    out_ += '(';
    if (!skip("?")) return;
    out_ += '?';
    for (const std::string_view kind : {":", "=", "!", "<=", "<!", ">", "P<", "P=", "("}) {
      if (!skip(kind)) continue;
      out_ += kind;
      needs_backtracking_ |= kind == ">" || kind == "P=" || kind == "(";
      if (kind[0] != 'P' && kind != "(") return;
      // The name or number of a group follows.
      for (const char end = kind == "P<" ? '>' : ')'; out_.back() != end;) {
        const std::string c = take_character();
        if (is_one_of(c[0], "(?*[\\")) refuse("bad character in the name of a group");
        out_ += c;
      }
      if (kind == "P=") groups_.pop_back();
      return;
    }
    translate_flags(at_start);
  }

  // Translates the rest of `(?i)` or `(?i-s:`.
  void translate_flags(bool at_start) {
    const std::string on = take_run("aimsux");
    const std::string off = skip("-") ? take_run("imsx") : "";
    const bool is_global = !on.empty() && off.empty() && skip(")");
    if (!is_global && !skip(":")) refuse("unknown extension after '(?'");
    if (is_global && !at_start) refuse("global flags must be at the start");
    if (is_global) groups_.pop_back();
    at_start_ = is_global;

    Flags& flags = groups_.back();
    flags.ascii = (flags.ascii || is_one_of('a', on)) && !is_one_of('u', on);
    flags.ignore_case = (flags.ignore_case || is_one_of('i', on)) && !is_one_of('i', off);
    flags.verbose = (flags.verbose || is_one_of('x', on)) && !is_one_of('x', off);
    // In UTF mode, PCRE2 ignores the case of all letters or of none.
    if (flags.ascii && flags.ignore_case) refuse("the flags 'a' and 'i' cannot be combined");
    std::string passed_on = on + "-" + off;
    std::erase_if(passed_on, [](char flag) { return is_one_of(flag, "aux"); });
    out_ += passed_on + (is_global ? ")" : ":");
  }

  // Translates the rest of `[...]`. To Python, `[:alpha:]` and the like are plain characters.
  std::string character_set() {
    std::string set = skip("^") ? "[^" : "[";
    do {
      const std::string c = take_character();
      set += c == "\\" ? escaped_characters() : is_one_of(c[0], "[]:.=") ? "\\" + c : c;
    } while (!skip("]"));
    return set + "]";
  }

  // Translates what follows a backslash outside a character set.
  void translate_escape() {
    const std::size_t octal_run = std::min(rest_.find_first_not_of(octal_digits), rest_.size());
    if (const std::string anchor = take_run("AZzbB", 1); !anchor.empty()) {
      out_ += translate_anchor(anchor[0]);
    } else if (!rest_.empty() && is_one_of(rest_[0], digits.substr(1)) && octal_run < 3) {
      out_ += concat("\\g{", take_run(digits, 2), "}");
      needs_backtracking_ = true;
    } else {
      const bool is_class = !rest_.empty() && is_one_of(rest_[0], class_letters);
      write_character(is_class ? concat("[", escaped_characters(), "]") : escaped_characters());
    }
  }

  std::string translate_anchor(char letter) const {
    if (letter == 'Z') return "\\z";  // PCRE2's \Z also matches before a final newline.
    if (groups_.back().ascii || !is_one_of(letter, "bB")) return {'\\', letter};
    const std::string word = concat("[", unicode_classes[0], "])");
    const bool boundary = letter == 'b';
    return concat("(?:(?<=", word, boundary ? "(?!" : "(?=", word,  //
                  "|(?<!", word, boundary ? "(?=" : "(?!", word, ")");
  }

  // Translates what follows a backslash, where that stands for one character or a class of them.
  std::string escaped_characters() {
    if (const auto octal = take_run(octal_digits, 3); !octal.empty()) return "\\o{" + octal + "}";
    const std::string c = take_character();
    if (is_one_of(c[0], "xuU")) {
      const std::size_t size = c == "x" ? 2 : c == "u" ? 4 : 8;
      const std::string hex = take_run(hex_digits, size);
      if (hex.size() < size) refuse("incomplete escape \\" + c + hex);
      return "\\x{" + hex + "}";
    }
    if (is_one_of(c[0], class_letters) && !groups_.back().ascii) {
      return std::string(unicode_classes[class_letters.find(c)]);
    }
    if (c == "v") return "\\x0b";  // PCRE2's \v is any vertical space.
    if (c == "N") refuse("\\N{...} is not supported, so write the character itself");
    if (is_one_of(c[0], "89") || (is_letter(c[0]) && !is_one_of(c[0], "abfnrtwWdDsS"))) {
      refuse("bad escape \\" + c);
    }
    return "\\" + c;
  }

  std::string_view python_;
  std::string_view rest_;  // The part of python_ that has not been read yet.
  std::string out_;
  std::string last_character_;  // The last piece written, if it matches exactly one character.
  std::vector<Flags> groups_{Flags{}};  // The flags of the whole pattern, and of each open group.
  bool at_start_ = true;                // Only global flags have been read so far.
  bool needs_backtracking_ = false;
};

}  // namespace

Pcre2Source translate_pattern(std::string_view python) { return Translator(python).run(); }

void refuse_pattern(std::string_view python, std::string_view reason) {
  fail(Error::Kind::argument, "bad regex ", quote(python), " (", reason,
       "). Write a regular expression as for Python's re module: '.*' for any text, and a "
       "backslash before a literal bracket.");
}

}  // namespace tensortap::detail
