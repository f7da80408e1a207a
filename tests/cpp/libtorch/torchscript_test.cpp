#include <ATen/autocast_mode.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/types.h>

#include <sstream>

#include "tensortap/tensortap.h"

// After torch, whose logging defines CHECK too.
#undef CHECK
#include "catch.h"
#include "run_folder.h"

namespace {

namespace jit = torch::jit;
using at::Tensor;
using Names = std::vector<std::string>;

/// Net(x) is (y, {"twice": scale(y)}), where y is scale(x), and scale multiplies by [2, 3].
jit::Module make_net() {
  jit::Module scale("__torch__.Scale");
  scale.register_attribute("training", c10::BoolType::get(), true);
  scale.register_parameter("weight", torch::tensor({2.0, 3.0}, torch::requires_grad()), false);
  scale.define("def forward(self, x):\n  return x.view(2) * self.weight\n");
  jit::Module net("__torch__.Net");
  net.register_attribute("training", c10::BoolType::get(), true);
  net.register_module("scale", scale);
  net.define(
      "def forward(self, x):\n  y = self.scale.forward(x)\n  return y, {'twice': "
      "self.scale.forward(y)}\n");
  return net;
}

Tensor run_net(jit::Module net, const Tensor& x = torch::ones(2)) {
  return net.forward({x}).toTupleRef().elements()[1].toGenericDict().at("twice").toTensor();
}

const tensortap::Options& every_step() {
  static const tensortap::Options options{
      .save_config = {.save_interval = 1},
      .reduction_config = tensortap::ReductionConfig{.save_raw_tensor = true},
      .save_all = true};
  return options;
}

}  // namespace

TEST_CASE("a TorchScript module is recorded submodule by submodule, even if it has run before") {
  const RunFolder run;
  const jit::Module net = make_net();
  // The executor profiles the first calls, and then optimises.
  constexpr int calls = 5;
  for (int call = 0; call < calls; ++call) run_net(net);
  tensortap::Hook hook(run.path, every_step());
  hook.register_module(net);
  for (int step = 0; step < calls; ++step) {
    for (Tensor parameter : net.parameters()) parameter.mutable_grad().reset();
    run_net(net).sum().backward();
    hook.step();
  }
  hook.close();

  const tensortap::Trial trial(run.path);
  CHECK(trial.collection("outputs") ==
        Names{"scale_0/output_0", "scale_1/output_0", "Net_0/output_0", "Net_0/output_1.twice"});
  for (int step = 0; step < calls; ++step) {
    CHECK(trial.tensor("scale_1/input_0").value(step).equal(torch::tensor({2.0, 3.0})));
    CHECK(trial.tensor("Net_0/output_1.twice").value(step).equal(torch::tensor({4.0, 9.0})));
    CHECK(trial.tensor("gradient/scale_0/output_0").value(step).equal(torch::tensor({2.0, 3.0})));
    CHECK(trial.tensor("gradient/scale.weight").value(step).equal(torch::tensor({4.0, 6.0})));
  }
  CHECK(run.warnings.empty());
}

TEST_CASE("a TorchScript module is recorded after an exception, and under autocast") {
  const RunFolder run;
  const jit::Module net = make_net();
  tensortap::Hook hook(run.path, every_step());
  hook.register_module(net);
  CHECK_THROWS(run_net(net, torch::ones(3)));
  at::autocast::set_autocast_enabled(at::kCPU, true);
  run_net(net);
  at::autocast::set_autocast_enabled(at::kCPU, false);
  hook.close();
  CHECK(tensortap::Trial(run.path).collection("outputs") ==
        Names{"scale_1/output_0", "scale_2/output_0", "Net_1/output_0", "Net_1/output_1.twice"});
}

TEST_CASE("a recorded TorchScript module is saved without any trace of us") {
  const RunFolder run;
  const jit::Module net = make_net();
  tensortap::Hook hook(run.path);
  hook.register_module(net);
  std::stringstream file;
  net.save(file);
  const jit::Module loaded = jit::load(file);
  CHECK_THAT(loaded.dump_to_str(true, false, false),
             mentions("aten::mul") && !mentions("tensortap_script"));
  CHECK(run_net(loaded).equal(torch::tensor({4.0, 9.0})));
}

TEST_CASE("a frozen TorchScript module is refused") {
  const RunFolder run;
  jit::Module net = make_net();
  net.eval();
  tensortap::Hook hook(run.path);
  CHECK_THROWS_WITH(hook.register_module(jit::freeze(net)), mentions("frozen"));
}
