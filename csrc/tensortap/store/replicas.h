#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <map>
#include <vector>

#include "tensortap/stats/summary.h"

namespace tensortap::detail {

/// Tells replicas by their content, where the recorder could not tell them by their placement.
class SeenContents {
 public:
  /// False if it has seen the like.
  bool add(std::vector<std::int64_t> shape, const Summary& summary) {
    auto& exact = shape;
    exact.insert(exact.end(), {summary.finite, summary.nans, summary.infs, summary.zeros,
                               std::bit_cast<std::int64_t>(summary.min + 0.0),
                               std::bit_cast<std::int64_t>(summary.max + 0.0)});
    auto& alike = seen_[exact];
    // Sums depend on the order of adding, which differs between devices.
    const auto is_near = [&](double a, double b) {
      return a == b || std::abs(a - b) <= 1e-6 * summary.l1;
    };
    for (const Summary& other : alike) {
      if (is_near(other.l1, summary.l1) && is_near(other.sum, summary.sum)) return false;
    }
    alike.push_back(summary);
    return true;
  }

 private:
  std::map<std::vector<std::int64_t>, std::vector<Summary>> seen_;
};

}  // namespace tensortap::detail
