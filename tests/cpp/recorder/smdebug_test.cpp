#include "catch.h"
#include "tensortap/bindings/smdebug_conventions.h"
#include "tensortap/recorder/catalog.h"

namespace tensortap::detail {
namespace {

using Names = std::vector<std::string>;
using enum TensorKind;

struct SmdebugFixture {
  std::vector<Layer*> add(const std::string& name, const std::vector<LayerSpec>& specs) {
    return catalog.add_model(name, specs, {});
  }
  static Setup smdebug_setup() {
    Setup setup;
    use_smdebug_conventions(setup);
    return setup;
  }

  Setup setup = smdebug_setup();
  Selection selection{Options{.include_collections = {}}, setup.save_policy};
  Warnings warnings;
  Catalog catalog{setup.naming, selection, warnings};
};

TEST_CASE("smdebug's index runs on through containers and calls, and restarts at each step") {
  SmdebugFixture fixture;
  Layer& cell = *fixture.add("", {{"", "Net", 0}, {"blk.0", "Cell", 1}})[1];
  const auto name = [&](std::int64_t call, TensorKind kind, std::string_view key) {
    return fixture.catalog.of_call(cell, call, kind, key).name();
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
  SmdebugFixture fixture;
  const auto plain = fixture.add("", {{"", "Net", 0}, {"fc", "Linear", 1}});
  const auto wrapped = fixture.add("Wrapper:module", {{"", "Net", 2}, {"fc", "Linear", 3}});
  const auto name = [&](Layer* layer) {
    return fixture.catalog.of_state(*layer, parameter, "bias", nullptr).name();
  };
  CHECK(Names{name(plain[0]), name(plain[1]), name(wrapped[0]), name(wrapped[1])} ==
        Names{"Net_bias", "Net_fc.bias", "Wrapper_module.bias", "Wrapper_module.fc.bias"});
  CHECK(Names{plain[0]->name, wrapped[0]->name, wrapped[1]->name} ==
        Names{"Net", "module", "module.fc"});
}

TEST_CASE("roots may share smdebug's names, and a step has the parameters of the one it called") {
  SmdebugFixture fixture;
  fixture.selection.set({"all", {".*"}}, true);
  Layer& first = *fixture.add("", {{"", "Net", 0}})[0];
  Layer& second = *fixture.add("", {{"", "Net", 1}})[0];
  TensorEntry& idle = fixture.catalog.of_state(first, parameter, "weight", nullptr);
  TensorEntry& called = fixture.catalog.of_state(second, parameter, "weight", nullptr);
  fixture.selection.begin_step({Mode::GLOBAL, 0, 0});
  second.last_step = 0;
  const auto is_saved = [&](TensorEntry& entry) {
    return fixture.catalog.spec(entry).due &&
           fixture.selection.policy().saves_state(
               {.model_was_called = entry.layer()->root->last_step == 0});
  };
  CHECK_FALSE(is_saved(idle));
  CHECK(is_saved(called));
  CHECK_FALSE(fixture.catalog.spec(fixture.catalog.of_state(second, buffer, "mean", nullptr)).due);

  Names gradients;
  for (TensorEntry* entry : {&called, &idle})
    gradients.push_back(fixture.catalog.use(fixture.catalog.gradient_of(*entry), 0).name());
  CHECK(gradients == Names{"gradient/Net_weight", "gradient/Net_weight#1"});
}

}  // namespace
}  // namespace tensortap::detail
