#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <thread>

#include "each_isa.h"
#include "reference.h"

using namespace tensortap::detail;
using namespace tensortap::test;

namespace {

void on_three_threads(std::int64_t count, const std::function<void(std::int64_t)>& task) {
  std::vector<std::jthread> threads;
  threads.reserve(3);
  for (std::int64_t t = 1; t <= 3; ++t) {
    threads.emplace_back([&, t] {
      for (std::int64_t i = count - t; i >= 0; i -= 3) task(i);
    });
  }
}

}  // namespace

TEST_CASE("every kernel path agrees with long double on awkward values") {
  unsigned seed = 0;
  for (const bool single : {true, false}) {
    for (int kind = 0; kind < kinds_of_values; ++kind) {
      for (const std::size_t count : {0, 1, 2, 3, 17, 64, 129, 700, 4096, 4097, 21001}) {
        const auto values = awkward_values(kind, count, single, ++seed);
        CAPTURE(single, kind, count);
        for_each_isa([&] {
          CHECK_THAT(differences(reduce_values(values, single, everything()), everything(), values),
                     none());
        });
      }
    }
  }
}

TEST_CASE("the reference notices small errors") {
  const auto values = normal_values(1000, 0, 1, 1);
  Result result = reduce_values(values, false, everything());
  result.summary.spread *= 1.0002;
  result.extras[2] += 1e-12;
  std::swap(result.histogram.counts[0], result.histogram.counts[20]);
  CHECK_THAT(differences(result, everything(), values),
             mentions("std:") && mentions("median:") && mentions("histogram:"));
}

TEST_CASE("random sizes, starts and percentages") {
  std::mt19937 random(GENERATE(1U, 2U));
  for (int round = 0; round < 300; ++round) {
    const bool single = random() % 4 != 0;
    const int kind = static_cast<int>(random() % kinds_of_values);
    const auto values = awkward_values(kind, random() % 3000, single, random());
    const auto request = request_for(
        {"mean", "std", "histogram", "quantile" + std::to_string(random() % 100) + ".37"});

    const std::size_t start = random() % 64;
    std::vector<char> bytes(start + values.size() * (single ? 4 : 8));
    for (std::size_t i = 0; i < values.size(); ++i) {
      const auto narrow = static_cast<float>(values[i]);
      if (single) std::memcpy(&bytes[start + 4 * i], &narrow, 4);
      if (!single) std::memcpy(&bytes[start + 8 * i], &values[i], 8);
    }
    const std::vector sizes{static_cast<std::int64_t>(values.size())};
    const View view{bytes.data() + start, single ? DType::float32 : DType::float64, sizes};
    CAPTURE(round, single, kind, start);
    for_each_isa([&] { CHECK_THAT(differences(reduce(view, request), request, values), none()); });
  }
}

TEST_CASE("the result does not depend on the threads") {
  const int kind = GENERATE(1, 8, 13);
  const auto values = awkward_values(kind, 400'003, true, 5);
  const std::vector<float> data(values.begin(), values.end());
  const std::vector<std::int64_t> sizes{400'003};
  const Result alone = reduce({data.data(), DType::float32, sizes}, everything());
  const Result shared =
      reduce({data.data(), DType::float32, sizes}, everything(), on_three_threads);
  CHECK_THAT(differences(shared, everything(), values), none());
  CHECK(shared.summary.sum == alone.summary.sum);
  CHECK(shared.summary.spread == alone.summary.spread);
  CHECK(shared.extras == alone.extras);
  CHECK(shared.histogram.counts == alone.histogram.counts);
}

TEST_CASE("quantile25 is the 25th percentile") {
  std::vector<double> values(101);
  for (int i = 0; i <= 100; ++i) values[i] = i * 37 % 101;
  const auto request = request_for({"quantile25", "quantile75", "quantile90", "quantile0.5"});
  CHECK(reduce_values(values, true, request).extras == std::vector<double>{25, 75, 90, 0.5});
}

TEST_CASE("a quantile of 2^24 + 1 elements is exact") {
  constexpr std::int64_t count = (1U << 24U) + 1;
  std::vector<float> data(count);
  // A permutation of 0 to 2^24, since 1000003 is prime.
  for (std::int64_t i = 0; i < count; ++i) data[i] = static_cast<float>(i * 1000003 % count);
  const auto request = request_for({"median", "quantile25"});
  CHECK(reduce_flat(data, DType::float32, request).extras == std::vector<double>{0x1p23, 0x1p22});
}

TEST_CASE("a median between two clusters, each too large to copy") {
  // The clusters are in one bin, because the sample sees only the two values.
  std::vector<float> data(1'400'000, 1.0F);
  std::fill(data.begin() + 700'000, data.end(), 1.0F + 0x1p-20F);
  data.front() = -1e30F;
  data.back() = 1e30F;
  const auto request = request_for({"median"});
  CHECK(reduce_flat(data, DType::float32, request).extras[0] == 1 + 0x1p-21);
  std::fill(data.begin() + 1, data.begin() + 700'000, 0.0F);
  CHECK(reduce_flat(data, DType::float32, request).extras[0] == 0.5 + 0x1p-21);
}

TEST_CASE("NaN and Inf are counted, and the rest is described") {
  const double inf = std::numeric_limits<double>::infinity();
  const Result some = reduce_values({1, std::nan(""), -inf, 3, inf, 0}, true, everything());
  CHECK(std::get<std::int64_t>(statistic(some, Reduction::parse("isnan"))) == 1);
  CHECK(value_of(some, everything(), "isinf") == 2);
  CHECK(value_of(some, everything(), "sum") == 4);
  CHECK(value_of(some, everything(), "median") == 1);

  const std::vector<double> only_nan(5000, std::nan(""));
  const Result nothing = reduce_values(only_nan, true, everything());
  CHECK(nothing.summary.nans == 5000);
  CHECK_THAT(differences(nothing, everything(), only_nan), none());
}

TEST_CASE("the largest values of a dtype") {
  const auto request = request_for({"min", "max", "histogram", "median", "quantile40"});
  for (const bool single : {true, false}) {
    const double top =
        single ? std::numeric_limits<float>::max() : std::numeric_limits<double>::max();
    const double next =
        single ? std::nextafter(static_cast<float>(top), 0.0F) : std::nextafter(top, 0);
    for (const std::vector<double>& values :
         {std::vector{-top, top}, {top, top}, {next, top}, {-top, -next}, {-top, 0, 1, top}}) {
      CAPTURE(values);
      CHECK_THAT(differences(reduce_values(values, single, request), request, values), none());
    }
  }
  const std::vector<double> tops(100, std::numeric_limits<float>::max());
  CHECK_THAT(differences(reduce_values(tops, true, everything()), everything(), tops), none());
}

TEST_CASE("a product overflows only if the whole does") {
  const auto request = request_for({"prod"});
  const double product =
      reduce_values({1e300, 1e300, -1e-300, 1e-300, 3}, false, request).extras[0];
  CHECK_THAT(product, WithinRel(-3.0, 1e-12));
}

TEST_CASE("each reduction merges and scales as its row in the table says") {
  const std::vector<double> first{0.5, -3, 1.25};
  const std::vector<double> second{7, -0.75};
  const std::vector<double> both{0.5, -3, 1.25, 7, -0.75};
  const std::vector<double> scaled{2, -12, 5};
  for (const Reduction& reduction : everything().reductions()) {
    CAPTURE(reduction.name);
    const auto request = request_for({reduction.name});
    if (request.can_divide()) {
      Result result = reduce_values(scaled, false, request);
      divide(result, request, 4);
      CHECK_THAT(differences(result, request, first), none());
    }
    if (reduction.is_extra() && reduction.kind->merge != nullptr) {
      Result result = reduce_values(first, false, request);
      result.extras[0] =
          reduction.kind->merge(result.extras[0], reduce_values(second, false, request).extras[0]);
      CHECK_THAT(differences(result, request, both), none());
    }
  }
  CHECK(request_for({"std", "histogram", "median", "dead_units"}).can_divide());
  CHECK_FALSE(request_for({"std", "abs_prod"}).can_divide());
  for (const char* name : {"std", "histogram", "prod"}) CHECK(Reduction::parse(name).can_merge());
  for (const char* name : {"median", "dead_units"}) CHECK_FALSE(Reduction::parse(name).can_merge());
}

TEST_CASE("summaries of parts merge to that of the whole") {
  const auto request = request_for({"min", "max", "mean", "std", "l1", "l2", "isnan", "zeros"});
  for (int kind = 0; kind < kinds_of_values; ++kind) {
    const auto values = awkward_values(kind, 9000, false, 3);
    Result whole;
    for (const auto& [from, to] : {std::pair{0, 1}, {1, 1}, {1, 4000}, {4000, 9000}}) {
      const std::vector part(values.begin() + from, values.begin() + to);
      whole.summary = merge(whole.summary, reduce_values(part, false, {}).summary);
    }
    CAPTURE(kind);
    CHECK_THAT(differences(whole, request, values), none());
  }
}
