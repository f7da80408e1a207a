#include "reference.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <iomanip>
#include <limits>
#include <random>
#include <sstream>
#include <stdexcept>

namespace tensortap::test {
namespace {

using detail::Reduction;
using Op = Reduction::Op;
using Wide = long double;

constexpr double nan = std::numeric_limits<double>::quiet_NaN();
constexpr double inf = std::numeric_limits<double>::infinity();

struct Expected {
  Wide value;
  Wide tolerance = 0;
};

class Reference {
 public:
  Reference(const std::vector<double>& values, bool absolute) {
    double largest = -1;
    for (const double& x : values) {
      if (std::isfinite(x) && std::abs(x) > largest) {
        largest = std::abs(x);
        abs_argmax_ = static_cast<Wide>(&x - values.data());
      }
      if (std::isfinite(x) && x != 0) ++exponents_[std::clamp(std::ilogb(x) + 127, 0, 255)];
      nans_ += std::isnan(x);
      infs_ += std::isinf(x);
      zeros_ += x == 0;
      if (std::isfinite(x)) sorted_.push_back(absolute ? std::abs(x) : x);
    }
    std::sort(sorted_.begin(), sorted_.end());
    for (const Wide x : sorted_) {
      sum_ += x;
      l1_ += std::abs(x);
      squares_ += x * x;
    }
    if (sorted_.empty() || sorted_.front() == sorted_.back()) return;
    for (const Wide x : sorted_) deviations_ += (x - sum_ / size()) * (x - sum_ / size());
  }

  Expected expected(const Reduction& reduction) const {
    const std::string_view name = reduction.kind->name;
    if (name == "isnan") return {nans_};
    if (name == "isinf") return {infs_};
    if (name == "zeros") return {zeros_};
    if (sorted_.empty()) return {nan};
    const Wide variance = size() > 1 ? deviations_ / (size() - 1) : nan;
    if (name == "min") return {sorted_.front()};
    if (name == "max") return {sorted_.back()};
    if (name == "sum") return {sum_, 1e-5 * l1_};
    if (name == "mean") return {sum_ / size(), 1e-5 * l1_ / size()};
    if (name == "l1") return {l1_, 1e-5 * l1_};
    if (name == "l2") return {std::sqrt(squares_), 1e-5 * std::sqrt(squares_)};
    if (name == "std") return {std::sqrt(variance), 1e-4 * std::sqrt(variance)};
    if (name == "variance") return {variance, 2e-4 * variance};
    if (name == "kurtosis") return kurtosis();
    if (name == "abs_argmax") return {abs_argmax_};
    if (name == "prod") return product();
    if (name == "median") return quantile(reduction.percent);
    throw std::logic_error("Add the expected value of " + reduction.name + " to reference.cpp.");
  }

  /// Returns "" if `histogram` is what numpy.histogram gives for its edges, and otherwise the
  /// problem.
  std::string problem_with(const detail::Histogram& histogram) const {
    const auto& [edges, counts] = histogram;
    if (sorted_.empty()) return edges.empty() && counts.empty() ? "" : "bins of nothing";
    if (counts.empty() || counts.size() > 62 || edges.size() != counts.size() + 1) return "size";
    if (std::adjacent_find(edges.begin(), edges.end(), std::greater_equal<>()) != edges.end() ||
        !std::isfinite(edges.front()) || !std::isfinite(edges.back())) {
      return "edges not finite and rising";
    }
    if (edges.front() > sorted_.front() || edges.back() < sorted_.back()) return "range too narrow";
    for (std::size_t i = 0; i < counts.size(); ++i) {
      const auto from = std::lower_bound(sorted_.begin(), sorted_.end(), edges[i]);
      const auto to = i + 1 == counts.size() ? sorted_.end()
                                             : std::lower_bound(from, sorted_.end(), edges[i + 1]);
      if (to - from != counts[i]) return "wrong count in bin " + std::to_string(i);
    }
    return "";
  }

  bool has_exponents(std::vector<std::int64_t> counts) const {
    counts.resize(exponents_.size());
    return counts == exponents_;
  }

 private:
  Wide size() const { return static_cast<Wide>(sorted_.size()); }

  Expected kurtosis() const {
    if (deviations_ == 0) return {nan};
    Wide fourth = 0;
    for (const Wide x : sorted_) {
      const Wide square = (x - sum_ / size()) * (x - sum_ / size());
      fourth += square * square;
    }
    const Wide value = size() * fourth / (deviations_ * deviations_);
    return {value, 1e-3 * value};
  }

  Expected product() const {
    if (zeros_ > 0) return {0};
    Wide logarithm = 0;
    Wide sign = 1;
    for (const double x : sorted_) {
      logarithm += std::log(std::abs(x));
      sign = x < 0 ? -sign : sign;
    }
    const Wide magnitude = std::exp(logarithm);
    return {sign * magnitude, 1e-5 * magnitude};
  }

  Expected quantile(double percent) const {
    const double position = static_cast<double>(sorted_.size() - 1) * (percent / 100);
    const Wide below = sorted_[static_cast<std::size_t>(std::floor(position))];
    const Wide above = sorted_[static_cast<std::size_t>(std::ceil(position))];
    return {below + (above - below) * (position - std::floor(position)),
            below == above ? 0 : 1e-15 * std::max(std::abs(below), std::abs(above))};
  }

  std::vector<double> sorted_;
  std::vector<std::int64_t> exponents_ = std::vector<std::int64_t>(256);
  Wide abs_argmax_ = 0;
  Wide nans_ = 0, infs_ = 0, zeros_ = 0, sum_ = 0, l1_ = 0, squares_ = 0, deviations_ = 0;
};

bool matches(double actual, Expected expected) {
  if (std::isnan(expected.value)) return std::isnan(actual);
  const auto rounded = static_cast<double>(expected.value);
  if (std::isinf(rounded)) return actual == rounded;
  // A subnormal result is rounded more coarsely than any relative tolerance.
  const Wide step = expected.tolerance > 0 ? std::numeric_limits<double>::denorm_min() : 0;
  return std::abs(actual - expected.value) <= expected.tolerance + step;
}

}  // namespace

detail::Request request_for(const std::vector<std::string>& names) {
  return detail::Request(names);
}

const detail::Request& everything() {
  static const detail::Request request = [] {
    std::vector<std::string> names;
    const auto add = [&](std::string_view name) {
      names.emplace_back(name);
      names.push_back("abs_" + std::string(name));
    };
    for (const auto& kind : detail::reduction_kinds()) {
      if (kind.name != "dead_units" && kind.name != "channel_rms" && kind.name != "sketch")
        add(kind.name);
    }
    for (const char* name : {"quantile0", "quantile25", "quantile99.9", "quantile100"}) add(name);
    return detail::Request(names);
  }();
  return request;
}

double value_of(const detail::Result& result, const detail::Request& request,
                const std::string& name) {
  const Reduction reduction = Reduction::parse(name);
  if (!reduction.is_extra()) {
    return std::visit([](auto x) { return static_cast<double>(x); }, statistic(result, reduction));
  }
  const auto& extras = request.extras();
  return result.extras.at(std::find(extras.begin(), extras.end(), reduction) - extras.begin());
}

std::string differences(const detail::Result& result, const detail::Request& request,
                        const std::vector<double>& values, double dead_units) {
  const Reference plain(values, false);
  const Reference absolute(values, true);
  std::ostringstream out;
  out << std::setprecision(17);
  for (const Reduction& reduction : request.reductions()) {
    const Reference& reference = reduction.absolute ? absolute : plain;
    if (reduction.op == Op::histogram) {
      const auto problem =
          reference.problem_with(reduction.absolute ? result.abs_histogram : result.histogram);
      if (!problem.empty()) out << reduction.name << ": " << problem << '\n';
      continue;
    }
    if (reduction.op == Op::exponents) {
      if (!reference.has_exponents(result.exponents)) out << reduction.name << ": wrong counts\n";
      continue;
    }
    const double actual = value_of(result, request, reduction.name);
    const Expected expected = reduction.kind->name == "dead_units" ? Expected{dead_units, 1e-15}
                                                                   : reference.expected(reduction);
    if (!matches(actual, expected)) {
      out << reduction.name << ": " << actual << ", not " << expected.value << '\n';
    }
  }
  return out.str();
}

std::vector<double> normal_values(std::size_t count, double mean, double deviation, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<double> normal(mean, deviation);
  std::vector<double> values(count);
  for (double& x : values) x = normal(random);
  return values;
}

std::vector<double> awkward_values(int kind, std::size_t count, bool single, unsigned seed) {
  std::vector<double> values = normal_values(count, 0, 1, seed);
  for (std::size_t i = 0; i < count; ++i) {
    const double x = values[i];
    const double kinds[kinds_of_values] = {
        x,
        1e4 + 1e-2 * x,
        x * (single ? 1e30 : 1e200),
        x * (single ? 1e-30 : 1e-200),
        x * (single ? 1e-42 : 1e-315),
        std::max(x, 0.0),
        std::min(x + 1, 0.0),
        i == 0 ? 1e7 : x,
        i % 37 == 5 ? nan : (i % 41 == 3 ? x * inf : x),
        i % 8000 < 4500 ? -inf : 5 + x,
        std::round(2 * x),
        -0.3,
        std::copysign(std::exp(std::fmod(x * 1e3, single ? 80 : 600)), std::sin(x * 1e5)),
        i / 3000 % 2 == 0 ? 1e6 + x : 1e-3 * x,
        x > 3 ? 1 + 0x1p-23 : 1,
        i % 50 == 1 ? -1e-44 : (i % 100 == 2 ? -1e9 : 1e3 * x),
    };
    values[i] = single ? static_cast<float>(kinds[kind]) : kinds[kind];
  }
  return values;
}

}  // namespace tensortap::test
