#include "catch.h"
#include "tensortap/recorder/catalog.h"

namespace tensortap::detail {
namespace {

using Names = std::vector<std::string>;
using enum TensorKind;

struct SmdebugPlan {
  std::vector<Layer*> add(const std::string& name, const std::vector<LayerSpec>& specs) {
    return catalog.add_model(name, specs, {});
  }
  Scheme scheme = scheme_named("smdebug", true);
  Selection selection{Options{.include_collections = {}}, scheme};
  Warnings warnings;
  Catalog catalog{scheme, selection, warnings};
};

TEST_CASE("smdebug's index runs on through containers and calls, and restarts at each step") {
  SmdebugPlan plan;
  Layer& cell = *plan.add("", {{"", "Net", 0}, {"blk.0", "Cell", 1}})[1];
  const auto name = [&](std::int64_t call, TensorKind kind, std::string_view key) {
    return plan.catalog.of_call(cell, call, kind, key).base.name;
  };
  cell.last_step = 0;
  CHECK(Names{name(0, output, "0"), name(0, output, "1.0"), name(1, input, "0"),
              name(1, output, "0"),
              name(0, output, "1.0")} == Names{"blk.0_output_0", "blk.0_output_1", "blk.0_input_0",
                                               "blk.0_output_2", "blk.0_output_1"});
  cell.last_step = 1;
  CHECK(Names{name(0, output, "0"), name(1, output, "0")} ==
        Names{"blk.0_output_0", "blk.0_output_1"});
}

TEST_CASE("smdebug names a parameter after the outermost class") {
  SmdebugPlan plan;
  const auto plain = plan.add("", {{"", "Net", 0}, {"fc", "Linear", 1}});
  const auto wrapped = plan.add("Wrapper:module", {{"", "Net", 2}, {"fc", "Linear", 3}});
  const auto name = [&](Layer* layer) {
    return plan.catalog.of_state(*layer, parameter, "bias", nullptr).base.name;
  };
  CHECK(Names{name(plain[0]), name(plain[1]), name(wrapped[0]), name(wrapped[1])} ==
        Names{"Net_bias", "Net_fc.bias", "Wrapper_module.bias", "Wrapper_module.fc.bias"});
  CHECK(Names{plain[0]->name, wrapped[0]->name, wrapped[1]->name} ==
        Names{"Net", "module", "module.fc"});
}

TEST_CASE("roots may share smdebug's names, and a step has the parameters of the one it called") {
  SmdebugPlan plan;
  plan.selection.set({"all", {".*"}}, true);
  Layer& first = *plan.add("", {{"", "Net", 0}})[0];
  Layer& second = *plan.add("", {{"", "Net", 1}})[0];
  Slot& idle = plan.catalog.of_state(first, parameter, "weight", nullptr);
  Slot& called = plan.catalog.of_state(second, parameter, "weight", nullptr);
  plan.selection.begin_step({Mode::GLOBAL, 0, 0});
  second.last_step = 0;
  CHECK_FALSE(plan.catalog.demand(idle).due);
  CHECK(plan.catalog.demand(called).due);
  CHECK_FALSE(plan.catalog.demand(plan.catalog.of_state(second, buffer, "mean", nullptr)).due);

  Names gradients;
  for (Slot* slot : {&called, &idle})
    gradients.push_back(plan.catalog.use(plan.catalog.gradient_of(*slot), 0).base.name);
  CHECK(gradients == Names{"gradient/Net_weight", "gradient/Net_weight#1"});
}

}  // namespace
}  // namespace tensortap::detail
