#include <cmath>
#include <limits>
#include <numeric>

#include "each_isa.h"
#include "reference.h"

using namespace tensortap::detail;
using namespace tensortap::test;

namespace {

using Sizes = std::vector<std::int64_t>;

struct Strided {
  Sizes sizes;
  Sizes strides;
  std::int64_t offset = 0;
};

void collect(const std::vector<double>& memory, const Strided& view, std::size_t axis,
             std::int64_t offset, std::vector<double>& out) {
  if (axis == view.sizes.size()) return out.push_back(memory.at(offset));
  for (std::int64_t i = 0; i < view.sizes[axis]; ++i) {
    collect(memory, view, axis + 1, offset + i * view.strides[axis], out);
  }
}

}  // namespace

TEST_CASE("any strides give the result of the row-major copy") {
  const Strided views[] = {
      {{}, {}, 5},                           // 0-d
      {{3, 0, 2}, {7, 1, 3}},                // empty
      {{70, 90}, {1, 70}},                   // transposed
      {{4, 6, 17, 19}, {1938, 1, 114, 6}},   // channels-last
      {{50, 130}, {300, 1}, 7},              // a slice of each row
      {{9001}, {2}},                         // every other
      {{5, 1, 1000, 3}, {0, 99, 1, 0}},      // expanded
      {{7, 11, 13, 5}, {2000, 150, 2, 29}},  // no two axes join
      {{60, 80}, {-100, -1}, 9000},          // reversed, as NumPy allows
      {{5000, 3}, {1, 1}},                   // overlapping windows
  };
  const auto memory = awkward_values(8, 20'000, true, 1);
  const std::vector<float> floats(memory.begin(), memory.end());
  for (const Strided& view : views) {
    std::vector<double> values;
    collect(memory, view, 0, view.offset, values);
    CAPTURE(view.sizes, view.strides);
    for (const bool single : {true, false}) {
      const View given = single
                             ? View{&floats[view.offset], DType::float32, view.sizes, view.strides}
                             : View{&memory[view.offset], DType::float64, view.sizes, view.strides};
      const Result result = reduce(given, everything());
      CHECK_THAT(differences(result, everything(), values), none());
      CHECK(result.histogram.edges == reduce_values(values, single, everything()).histogram.edges);
      CHECK(summarize(given).finite == result.summary.finite);
    }
  }
}

TEST_CASE("implicit zeros count as elements") {
  for (const int kind : {0, 1, 2, 3, 6, 8, 11}) {
    for (const std::int64_t stored : {0, 1, 900}) {
      for (const std::int64_t zeros : {1, 300, 5000}) {
        std::vector<double> values = awkward_values(kind, stored, false, 2);
        const Sizes sizes{stored};
        const Result result =
            reduce({values.data(), DType::float64, sizes, {}, zeros}, everything());
        values.resize(stored + zeros);
        CAPTURE(kind, stored, zeros);
        CHECK_THAT(differences(result, everything(), values), none());
      }
    }
  }
}

TEST_CASE("dead units are the channels that are all zero") {
  const auto request = request_for({"dead_units"});
  const auto dead = [&](const std::vector<float>& data, const Sizes& sizes,
                        const Sizes& strides = {}) {
    return reduce({data.data(), DType::float32, sizes, strides}, request).extras[0];
  };
  const float nan = std::numeric_limits<float>::quiet_NaN();
  const std::vector<float> data{0, 0, -0.0F, 0, 0, 0, 0, 0, 0, 0, nan, 2};
  CHECK(dead(data, {12}) == 10.0 / 12);
  CHECK(dead(data, {3, 4}) == 0.5);
  CHECK(dead(data, {2, 2, 3}) == 1.0 / 3);
  CHECK(dead(data, {2, 3, 1, 2}) == 2.0 / 3);
  CHECK(dead(data, {1, 6, 1, 1, 2}) == 5.0 / 6);
  CHECK(dead(data, {2, 3, 1, 2}, {6, 1, 6, 3}) == 1.0 / 3);
  CHECK(dead(data, {}) == 1);
  CHECK(dead({1, 0, 0, 1}, {2, 2}) == 0);
  CHECK(std::isnan(dead({}, {0, 4})));
}

TEST_CASE("a summary finds one bad value anywhere") {
  for_each_isa([] {
    for (const std::int64_t count : {1, 31, 32, 33, 300, 300'001}) {
      std::vector<float> data(count, std::numeric_limits<float>::max());
      const Sizes sizes{count};
      const View view{data.data(), DType::float32, sizes};
      CHECK(summarize(view).finite == count);
      for (std::int64_t at = count - 1; at >= 0; at -= 1 + count / 40) {
        data[at] = at % 2 == 0 ? -HUGE_VALF : std::nanf("");
        CHECK(summarize(view).finite == count - 1);
        data[at] = -1;
      }
    }
  });
}

TEST_CASE("an unknown dtype is refused") {
  CHECK_THROWS_WITH(reduce({nullptr, DType::unknown}, {}), mentions("only its shape"));
  CHECK_THROWS_WITH(widen_to_float(nullptr, DType::int8, 0, nullptr), mentions("not int8"));
}
