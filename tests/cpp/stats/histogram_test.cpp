#include <algorithm>
#include <cmath>
#include <numeric>

#include "each_isa.h"
#include "reference.h"

using namespace tensortap::detail;
using namespace tensortap::test;

namespace {

using Edges = std::vector<double>;
using Counts = std::vector<std::int64_t>;

Histogram histogram_of_values(const std::vector<double>& values) {
  return reduce_values(values, true, request_for({"histogram"})).histogram;
}

std::int64_t total(const Histogram& histogram) {
  return std::accumulate(histogram.counts.begin(), histogram.counts.end(), std::int64_t{0});
}

std::ptrdiff_t edges_within(const Histogram& histogram, double low, double high) {
  return std::count_if(histogram.edges.begin(), histogram.edges.end(),
                       [&](double edge) { return edge >= low && edge <= high; });
}

}  // namespace

TEST_CASE("a histogram shows a narrow bell") {
  for (unsigned seed = 0; seed < 20; ++seed) {
    const Histogram bell = histogram_of_values(normal_values(10'000, 1, 0.005, seed));
    CHECK(edges_within(bell, 0.985, 1.015) >= 20);
    CHECK(*std::max_element(bell.counts.begin(), bell.counts.end()) < 1000);
  }
}

TEST_CASE("a histogram shows the bulk beside outliers") {
  const bool after_relu = GENERATE(false, true);
  for (unsigned seed = 0; seed < 50; ++seed) {
    std::vector<double> values = normal_values(4096, 0, 1, seed);
    for (double& x : values) x = after_relu ? std::max(x, 0.0) : x;
    values[seed * 61UL] = 1e9;
    values[seed * 67 + 1] = after_relu ? 0 : -1e6;
    const Histogram histogram = histogram_of_values(values);
    CAPTURE(after_relu, seed);
    CHECK(edges_within(histogram, -3, 3) >= 12);
    CHECK(histogram.edges.back() == 1e9);
    CHECK(histogram.counts.back() < 40);
  }
}

TEST_CASE("a tensor that is nearly all zero still shows the rest") {
  std::vector<double> values = normal_values(50'000, -2.5, 1, 1);
  for (double& x : values) x = std::max(x, 0.0);
  const Histogram histogram = histogram_of_values(values);
  CHECK(histogram.edges.front() == 0);
  CHECK(histogram.counts.size() >= 29);
}

TEST_CASE("constants, integers and bool get plain bins") {
  const Histogram zeros = histogram_of_values(std::vector<double>(7, 0));
  CHECK(zeros.edges == Edges{-0.5, 0.5});
  CHECK(zeros.counts == Counts{7});

  const auto request = request_for({"histogram"});
  const Histogram labels =
      reduce_flat<std::int64_t>({3, -1, 3, 0, 2}, DType::int64, request).histogram;
  CHECK(labels.edges == Edges{-1, 0, 1, 2, 3, 4});
  CHECK(labels.counts == Counts{1, 1, 0, 1, 2});

  const Histogram mask = reduce_flat<std::uint8_t>({1, 0, 1}, DType::boolean, request).histogram;
  CHECK(mask.edges == Edges{0, 1, 2});
  CHECK(mask.counts == Counts{1, 2});
}

TEST_CASE("histograms on one grid merge exactly") {
  const Histogram merged =
      merge(std::vector<Histogram>{{{0, 1, 2}, {3, 4}}, {}, {{1, 2, 3}, {5, 6}}});
  CHECK(merged.edges == Edges{0, 1, 2, 3});
  CHECK(merged.counts == Counts{3, 9, 6});
  CHECK(merge(std::vector<Histogram>(2)).edges.empty());
}

TEST_CASE("merged histograms keep the total and the shape") {
  std::vector<Histogram> parts;
  std::vector<double> all;
  for (unsigned rank = 0; rank < 8; ++rank) {
    std::vector<double> values = normal_values(5000, 0.3 * rank, 0.4 * (rank + 1), rank);
    values[0] = 1e6 * rank;
    parts.push_back(histogram_of_values(values));
    all.insert(all.end(), values.begin(), values.end());
  }
  const Histogram merged = merge(parts);
  CHECK(total(merged) == 40'000);
  REQUIRE(merged.counts.size() <= max_histogram_bins);
  REQUIRE(merged.edges.size() == merged.counts.size() + 1);
  CHECK(edges_within(merged, -5, 10) >= 20);
  for (std::size_t i = 0; i < merged.counts.size(); ++i) {
    const auto exact = std::count_if(all.begin(), all.end(), [&](double x) {
      return x >= merged.edges[i] && x < merged.edges[i + 1];
    });
    CHECK(merged.edges[i] < merged.edges[i + 1]);
    CHECK(std::abs(merged.counts[i] - exact) < 80);
  }
}
