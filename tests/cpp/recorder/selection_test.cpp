#include <algorithm>

#include "catch.h"
#include "tensortap/recorder/catalog.h"

namespace tensortap::detail {
namespace {

using Names = std::vector<std::string>;
using Numbers = std::vector<std::int64_t>;

struct Fixture {
  explicit Fixture(const Options& options = {}) : selection(options) {}
  std::vector<Layer*> add(const std::string& name, const std::vector<LayerSpec>& specs) {
    return catalog.add_model(name, specs, {});
  }
  Selection selection;
  Warnings warnings;
  Catalog catalog{std::make_shared<Naming>(), selection, warnings};
};

Numbers due_steps(const SaveConfig& config, Mode mode) {
  const Schedule schedule(config);
  Numbers due;
  for (std::int64_t step = 0; step < 12; ++step) {
    if (schedule.is_due({mode, step}, step == 5)) due.push_back(step);
  }
  return due;
}

TEST_CASE("a schedule takes its interval, its steps, or else the inherited choice") {
  CHECK(due_steps({.save_interval = 4}, Mode::TRAIN) == Numbers{0, 4, 8});
  CHECK(due_steps({.save_interval = 2, .start_step = 3, .end_step = 8}, Mode::TRAIN) ==
        Numbers{4, 6});
  CHECK(due_steps({.save_steps = Numbers{9, 1}}, Mode::TRAIN) == Numbers{1, 9});
  CHECK(due_steps({}, Mode::TRAIN) == Numbers{5});
  const SaveConfig by_mode{.save_interval = 4,
                           .mode_save_configs = {{Mode::EVAL, {.start_step = 1}}}};
  CHECK(due_steps(by_mode, Mode::EVAL) == Numbers{4, 8});
  CHECK(due_steps(by_mode, Mode::PREDICT) == Numbers{0, 4, 8});
  CHECK_THROWS_WITH(Schedule({.save_interval = 0}), mentions("1 or more"));
}

TEST_CASE("tensors are named by path, call and key") {
  Fixture fixture;
  const auto layers =
      fixture.add("", {{"", "Net", 0}, {"blocks.0.fc", "Linear", 1}, {"head", "Linear", 1}});
  Catalog& catalog = fixture.catalog;
  CHECK(catalog.of_call(*layers[0], 0, TensorKind::output, "logits").name() ==
        "Net_0/output_logits");
  TensorEntry& output = catalog.of_call(*layers[2], 2, TensorKind::output, "1.0");
  TensorEntry& gradient = catalog.gradient_of(output);
  CHECK(catalog.info(gradient)->name == "gradient/blocks.0.fc_2/output_1.0");
  CHECK(catalog.info(gradient)->aliases == Names{"gradient/head_2/output_1.0"});

  TensorEntry& bias = catalog.of_state(*layers[1], TensorKind::parameter, "bias_ih", nullptr);
  CHECK(catalog.info(bias)->collections == Names{"biases"});
  CHECK(catalog.derived_from(bias, TensorKind::optimizer_state, "exp_avg").name() ==
        "optimizer/blocks.0.fc.bias_ih/exp_avg");

  CHECK_THROWS_WITH(fixture.add("", {{"", "Other", 2}, {"head", "Linear", 3}}),
                    mentions("'head' is taken"));
  const auto named = fixture.add("disc", {{"", "Other", 2}, {"head", "Linear", 3}});
  CHECK(Names{named[0]->name, named[1]->name} == Names{"disc", "disc.head"});
}

TEST_CASE("a name that comes again in a step is numbered") {
  Fixture fixture;
  TensorEntry& entry = fixture.catalog.saved(TensorKind::saved_tensor, "x", {});
  Names names;
  for (const std::int64_t step : {0, 0, 0, 1, 1})
    names.push_back(fixture.catalog.use(entry, step).name());
  CHECK(names == Names{"x", "x#1", "x#2", "x", "x#1"});
}

TEST_CASE("a tensor is saved as all of its due collections ask") {
  Fixture fixture(
      {.save_config = {.save_interval = 2}, .reduction_config = ReductionConfig{{"min"}}});
  fixture.selection.set(
      {"mine", {"^fc"}, ReductionConfig{.save_raw_tensor = true}, SaveConfig{.save_interval = 3}},
      true);
  Layer& layer = *fixture.add("", {{"", "Net", 0}, {"fc", "Linear", 1}})[1];
  TensorEntry& weight = fixture.catalog.of_state(layer, TensorKind::parameter, "weight", nullptr);
  for (std::int64_t step = 0; step < 6; ++step) {
    fixture.selection.begin_step({Mode::TRAIN, step});
    const SaveSpec& spec = fixture.catalog.spec(weight);
    CHECK(spec.due == (step % 2 == 0 || step % 3 == 0));
    CHECK((spec.request != nullptr) == (step % 2 == 0));
    CHECK(spec.raw == (step % 3 == 0));
  }
}

TEST_CASE("activation functions are known by their class") {
  for (const auto* name :
       {"ReLU", "LeakyReLU", "ReLU6", "GELU", "Tanh", "Hardswish", "NewGELUActivation"}) {
    CHECK(is_activation(name));
  }
  for (const auto* name : {"Linear", "Softmax", "MultiheadAttention", "Sequential"}) {
    CHECK_FALSE(is_activation(name));
  }
}

}  // namespace
}  // namespace tensortap::detail
