#include "tensortap/stats/request.h"

#include <algorithm>
#include <array>
#include <locale>
#include <sstream>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

using Op = Reduction::Op;

constexpr std::string_view abs_prefix = "abs_";
constexpr std::string_view quantile_prefix = "quantile";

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

/// Finds a known name among the words of `stem`, ignoring case. For `L1_norm` it returns "l1".
std::string_view contained_name(std::string_view stem) {
  std::string words = concat("_", stem, "_");
  for (char& c : words) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  for (const auto& kind : reduction_kinds()) {
    if (words.find(concat("_", kind.name, "_")) != std::string::npos) return kind.name;
  }
  return {};
}

[[noreturn]] void fail_unknown(std::string_view name, std::string_view stem) {
  const std::string_view prefix = name.substr(0, name.size() - stem.size());
  std::vector<std::string> known;
  std::string list;
  for (const auto& kind : reduction_kinds()) {
    known.emplace_back(kind.name);
    if (!kind.name.starts_with(abs_prefix)) known.push_back(concat(abs_prefix, kind.name));
    list += concat(kind.name, ", ");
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
  const bool absolute = name.starts_with(abs_prefix) && name != "abs_argmax";
  const std::string_view stem = name.substr(absolute ? abs_prefix.size() : 0);
  const bool has_percent = stem.starts_with(quantile_prefix);
  for (const auto& kind : reduction_kinds()) {
    if (has_percent ? kind.op != Op::quantile : kind.name != stem) continue;
    if (absolute && kind.op == Op::sketch)
      fail(Error::Kind::argument, "A sketch has no 'abs_' form. Use 'sketch'.");
    Reduction out{std::string(name), &kind, kind.op, absolute};
    if (kind.op == Op::quantile) {
      out.percent = has_percent ? parse_percent(stem.substr(quantile_prefix.size()), name) : 50;
    }
    return out;
  }
  fail_unknown(name, stem);
}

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
    if (added.kind->name == "kurtosis") {
      extras_.push_back({added.absolute ? "abs_skewness" : "skewness", &skewness_kind(),
                         Op::outliers, added.absolute});
    }
    exponents_ |= added.op == Op::exponents;
    channel_rms_ |= added.op == Op::channel_rms;
    sketch_ |= added.op == Op::sketch;
    outliers_[0] |= exponents_;
    if (added.op == Op::outliers) outliers_[added.absolute ? 1 : 0] = true;
    if (added.op == Op::histogram) (added.absolute ? abs_histogram_ : histogram_) = true;
    if (added.absolute && added.kind->abs_needs_pass) abs_summary_ = true;
  }
}

bool Request::can_repeat() const {
  // Repeats change no extra that a factor does not change, except for a position.
  return !channel_rms_ && !sketch_ && std::ranges::all_of(extras_, [](const Reduction& extra) {
    return extra.kind->scaling == ReductionKind::Scaling::unchanged;
  });
}

bool Request::can_divide() const {
  return std::ranges::none_of(extras_, [](const Reduction& extra) {
    return extra.kind->scaling == ReductionKind::Scaling::recomputed;
  });
}

}  // namespace tensortap::detail
