// Thins a curve for a chart. A large report has tens of thousands, which NumPy is too slow for.

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "tensortap/bindings/reading.h"

namespace tensortap::detail {
namespace {

template <typename T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

// Returns the lowest and the highest value, or nothing if any is not finite. It has no branch that
// depends on the data, and works on several values at once.
std::optional<std::pair<double, double>> finite_range(std::span<const double> values) {
  using Lanes = double __attribute__((vector_size(16)));
  const auto load = [&](std::size_t i) {
    return Lanes{values[i], values[std::min(i + 1, values.size() - 1)]};
  };
  Lanes low = load(0);
  Lanes high = low;
  Lanes zero{};
  for (std::size_t i = 0; i < values.size(); i += 2) {
    const Lanes two = load(i);
    low = two < low ? two : low;
    high = two > high ? two : high;
    zero += two * 0;
  }
  if (zero[0] != 0 || zero[1] != 0) return std::nullopt;
  return std::pair(std::min(low[0], low[1]), std::max(high[0], high[1]));
}

// Adds the positions of the lowest and of the highest finite value, and of the first other one.
void add_extremes(std::span<const double> values, std::size_t first, std::size_t end,
                  std::vector<std::size_t>& picks) {
  const auto some = values.subspan(first, end - first);
  std::array<std::size_t, 3> found{end, end, end};
  auto& [lowest, highest, nonfinite] = found;
  if (const auto range = finite_range(some)) {
    lowest = first + (std::ranges::find(some, range->first) - some.begin());
    highest = first + (std::ranges::find(some, range->second) - some.begin());
  } else {
    for (std::size_t i = first; i < end; ++i) {
      if (!std::isfinite(values[i])) {
        nonfinite = std::min(nonfinite, i);
        continue;
      }
      if (lowest == end || values[i] < values[lowest]) lowest = i;
      if (highest == end || values[i] > values[highest]) highest = i;
    }
  }
  std::ranges::sort(found);
  std::ranges::copy_if(found, std::back_inserter(picks), [&](std::size_t i) { return i < end; });
}

// Chooses about `most` positions, including the first and the last. No spike is left out.
std::vector<std::size_t> thinned(std::span<const double> values, std::size_t most) {
  if (values.empty()) return {};
  const std::size_t stretches = std::max<std::size_t>(most / 2, 1);
  const std::size_t length =
      values.size() <= most ? 1 : (values.size() + stretches - 1) / stretches;
  std::vector<std::size_t> picks{0};
  for (std::size_t first = 0; first < values.size(); first += length) {
    add_extremes(values, first, std::min(first + length, values.size()), picks);
  }
  picks.push_back(values.size() - 1);
  picks.erase(std::ranges::unique(picks).begin(), picks.end());
  return picks;
}

template <typename Number, typename... Format>
void append(std::string& text, Number number, Format... format) {
  std::array<char, 32> digits{};
  text.append(digits.data(), std::to_chars(digits.begin(), digits.end(), number, format...).ptr);
  text += ',';
}

// Returns the JSON of a line. Its values are one string, since JSON has no NaN or Inf.
std::string line_as_json(std::span<const std::int64_t> steps, std::span<const double> values,
                         std::size_t most) {
  constexpr int digits = 6;
  std::string xs;
  std::string ys;
  for (const auto pick : thinned(values.first(std::min(steps.size(), values.size())), most)) {
    append(xs, steps[pick]);
    append(ys, std::isnan(values[pick]) ? NAN : values[pick], std::chars_format::general, digits);
  }
  const auto joined = [](const std::string& text) { return text.substr(0, text.rfind(',')); };
  return R"({"steps":[)" + joined(xs) + R"(],"values":")" + joined(ys) + R"("})";
}

}  // namespace

void bind_chart_lines(py::module_& module) {
  module.def("chart_lines", [](const Array<std::int64_t>& steps,
                               const std::vector<Array<double>>& curves, std::size_t most) {
    std::vector<std::string> lines;
    lines.reserve(curves.size());
    const ReleasedGil released;
    for (const auto& values : curves) {
      lines.push_back(line_as_json(std::span(steps.data(), steps.size()),
                                   std::span(values.data(), values.size()), most));
    }
    return lines;
  });
}

}  // namespace tensortap::detail
