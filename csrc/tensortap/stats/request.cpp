#include "tensortap/stats/request.h"

#include <algorithm>
#include <array>
#include <locale>
#include <sstream>
#include <utility>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

using Op = Reduction::Op;

constexpr std::string_view abs_prefix = "abs_";
constexpr std::string_view quantile_prefix = "quantile";

constexpr std::array<std::pair<std::string_view, Op>, 15> plain_names{{
    {"min", Op::min},
    {"max", Op::max},
    {"mean", Op::mean},
    {"std", Op::std},
    {"l1", Op::l1},
    {"l2", Op::l2},
    {"isnan", Op::isnan},
    {"isinf", Op::isinf},
    {"zeros", Op::zeros},
    {"sum", Op::sum},
    {"variance", Op::variance},
    {"prod", Op::prod},
    {"median", Op::quantile},
    {"dead_units", Op::dead_units},
    {"histogram", Op::histogram},
}};

double parse_percent(std::string_view digits, std::string_view name) {
  const bool decimal = !digits.empty() && digits.front() != '.' && digits.back() != '.' &&
                       digits.find_first_not_of("0123456789.") == std::string_view::npos &&
                       digits.find('.') == digits.rfind('.');
  std::istringstream in{std::string(digits)};
  in.imbue(std::locale::classic());
  double percent = 0;
  if (!decimal || !(in >> percent) || percent > 100) {
    fail(Error::Kind::argument, "The reduction ", quote(name),
         " needs a percentage from 0 to 100 after 'quantile', as in 'quantile25' or "
         "'quantile99.9'.");
  }
  return percent;
}

/// The known name that `stem` holds as a word or differs from only in case, as in `l1_norm`.
std::string_view contained_name(std::string_view stem) {
  std::string words = concat("_", stem, "_");
  for (char& c : words) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  for (const auto& [known, op] : plain_names) {
    if (words.find(concat("_", known, "_")) != std::string::npos) return known;
  }
  return {};
}

[[noreturn]] void refuse(std::string_view name, std::string_view stem) {
  const std::string_view prefix = name.substr(0, name.size() - stem.size());
  std::vector<std::string> known;
  std::string list;
  for (const auto& [plain, op] : plain_names) {
    known.emplace_back(plain);
    known.push_back(concat(abs_prefix, plain));
    list += concat(plain, ", ");
  }
  std::string hint = suggestion(name, known);
  if (const auto inner = contained_name(stem); hint.empty() && !inner.empty()) {
    hint = concat(" Did you mean '", prefix, inner, "'?");
  }
  fail(Error::Kind::argument, "Unknown reduction ", quote(name), ".", hint, " The reductions are ",
       list, "quantile<percent>, and each of these after 'abs_'.");
}

}  // namespace

Reduction Reduction::parse(std::string_view name) {
  Reduction out{std::string(name)};
  out.absolute = name.starts_with(abs_prefix);
  const std::string_view stem = name.substr(out.absolute ? abs_prefix.size() : 0);
  if (stem.starts_with(quantile_prefix)) {
    out.op = Op::quantile;
    out.percent = parse_percent(stem.substr(quantile_prefix.size()), name);
    return out;
  }
  for (const auto& [known, op] : plain_names) {
    if (stem != known) continue;
    out.op = op;
    out.percent = op == Op::quantile ? 50 : 0;
    return out;
  }
  refuse(name, stem);
}

bool Reduction::is_extra() const {
  return op == Op::prod || op == Op::quantile || op == Op::dead_units;
}

bool Reduction::is_count() const { return op == Op::isnan || op == Op::isinf || op == Op::zeros; }

std::span<const std::string> ten_statistics() {
  static const std::array<std::string, 10> names{"min", "max",     "mean",  "std",   "l1",
                                                 "l2",  "abs_max", "isnan", "isinf", "zeros"};
  return names;
}

Request::Request(std::span<const std::string> names) {
  for (const std::string& name : names) {
    const auto same_name = [&](const Reduction& other) { return other.name == name; };
    if (std::any_of(reductions_.begin(), reductions_.end(), same_name)) continue;
    const Reduction& added = reductions_.emplace_back(Reduction::parse(name));
    if (added.is_extra()) extras_.push_back(added);
    if (added.op == Op::histogram) (added.absolute ? abs_histogram_ : histogram_) = true;
    if (added.absolute &&
        (added.op == Op::min || added.op == Op::std || added.op == Op::variance)) {
      abs_summary_ = true;
    }
  }
}

}  // namespace tensortap::detail
