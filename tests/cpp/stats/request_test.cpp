#include "catch.h"
#include "reference.h"
#include "tensortap/base/error.h"

using namespace tensortap::detail;
using tensortap::test::request_for;

TEST_CASE("names of reductions are parsed") {
  const Reduction tail = Reduction::parse("abs_quantile99.9");
  CHECK(tail.op == Reduction::Op::quantile);
  CHECK(tail.absolute);
  CHECK(tail.percent == 99.9);
  CHECK(tail.name == "abs_quantile99.9");
  CHECK(Reduction::parse("median") == Reduction::parse("quantile50"));
  CHECK_FALSE(Reduction::parse("max") == Reduction::parse("abs_max"));
  CHECK(Reduction::parse("zeros").is_count());
}

TEST_CASE("a wrong name is refused with a remedy") {
  for (const char* name :
       {"quantile", "quantile101", "quantile100.1", "quantile-1", "quantile1e1", "quantile.5",
        "quantile5.", "quantile1.2.3", "quantile_25", "abs_quantilenan"}) {
    CHECK_THROWS_WITH(Reduction::parse(name), mentions(name) && mentions("from 0 to 100"));
  }
  CHECK_THROWS_WITH(Reduction::parse("Mean"), mentions("Did you mean 'mean'?"));
  CHECK_THROWS_WITH(Reduction::parse("l1_norm"), mentions("Did you mean 'l1'?"));
  CHECK_THROWS_WITH(Reduction::parse("abs_histogramm"), mentions("Did you mean 'abs_histogram'?"));
  CHECK_THROWS_WITH(Reduction::parse("entropy"), mentions("The reductions are min, max"));
  CHECK_THROWS_AS(Reduction::parse(""), tensortap::Error);
  CHECK_THROWS_AS(Reduction::parse("abs_"), tensortap::Error);
  CHECK_THROWS_AS(Reduction::parse("abs_abs_max"), tensortap::Error);
}

TEST_CASE("a request asks only for the passes that it needs") {
  const Request ten(ten_statistics());
  CHECK(ten.reductions().size() == 10);
  CHECK(ten.extras().empty());
  CHECK_FALSE(ten.needs_abs_summary());
  CHECK_FALSE(ten.needs_histogram());

  const Request more = request_for({"prod", "abs_std", "median", "prod", "abs_histogram"});
  CHECK(more.reductions().size() == 4);
  REQUIRE(more.extras().size() == 2);
  CHECK(more.extras()[1].name == "median");
  CHECK(more.needs_abs_summary());
  CHECK(more.needs_abs_histogram());
  CHECK_FALSE(more.needs_histogram());
}

TEST_CASE("a statistic that was not taken is an error") {
  CHECK_THROWS_WITH(statistic({}, Reduction::parse("abs_min")), mentions("was not taken"));
  CHECK_THROWS_WITH(statistic({}, Reduction::parse("median")), mentions("'median'"));
}
