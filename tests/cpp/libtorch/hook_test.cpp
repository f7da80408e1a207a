#include <torch/csrc/autograd/autograd.h>
#include <torch/nn.h>
#include <torch/optim.h>

#include <cmath>
#include <thread>

#include "tensortap/tensortap.h"

// After torch, whose logging defines CHECK too.
#undef CHECK
#include "catch.h"
#include "run_folder.h"

namespace {

using namespace torch::nn;
using at::Tensor;
using tensortap::Hook;
using tensortap::Mode;
using tensortap::Trial;
using Names = std::vector<std::string>;
using Steps = std::vector<std::int64_t>;

tensortap::Options raw(Names collections = {"layers", "weights", "biases", "buffers", "gradients",
                                            "activation_gradients"}) {
  return {.save_config = {.save_interval = 1},
          .reduction_config = tensortap::ReductionConfig{.save_raw_tensor = true},
          .include_collections = std::move(collections)};
}

Names names_in(const RunFolder& run, const std::string& collection) {
  return Trial(run.path).collection(collection);
}

struct NetImpl : Module {
  Tensor forward(const Tensor& x) {
    return tensortap::traced(*this, [&] { return norm(fc(relu(fc(x)))); }, x);
  }
  Linear fc = register_module("fc", Linear(3, 3));
  ReLU relu = register_module("relu", ReLU(ReLUOptions(true)));
  BatchNorm1d norm = register_module("norm", BatchNorm1d(3));
};
TORCH_MODULE(Net);

TEST_CASE("a table gives the reductions of many tensors as a tensor") {
  const RunFolder run;
  const Tensor values = torch::randn({3, 5});
  {
    Hook hook(run.path);
    for (std::int64_t step = 0; step < 3; ++step) {
      hook.save_tensor("every", values[step]);
      if (step == 1) hook.save_tensor("once", values[0]);
      hook.step();
    }
  }
  const auto table = Trial(run.path).table({.steps = Steps{2, 1, 9}});
  CHECK(table.names() == Names{"every", "once"});
  CHECK(table.steps() == Steps{1, 2});
  CHECK(table["l2"][0].allclose(values.to(at::kDouble).norm(2, 1).slice(0, 1)));
  CHECK(table["l2"][1][1].isnan().item<bool>());
  CHECK_THROWS_WITH(table["median"], mentions("has no reduction 'median'"));
}

template <typename T>
struct Untraced : Module {
  Tensor forward(const Tensor& x) { return std::get<0>(attention(x, x, x)); }
  MultiheadAttention attention = register_module("attention", MultiheadAttention(2, 1));
  ModuleList list = register_module("list", ModuleList());
};

void train_step(Hook& hook, NetImpl& net, const Tensor& x) {
  net.zero_grad();
  net.forward(x).pow(3).sum().backward();
  hook.step();
}

}  // namespace

TEST_CASE("a step's inputs, outputs, state and gradients are those of a plain computation") {
  const RunFolder run;
  NetImpl net;
  const Tensor x = torch::randn({4, 3});
  Hook hook(run.path, raw());
  hook.register_module(net);
  train_step(hook, net, x);
  hook.close();

  const Tensor weight = net.fc->weight.detach().requires_grad_();
  const Tensor first = torch::linear(x, weight, net.fc->bias);
  const Tensor second = torch::linear(first.relu(), weight, net.fc->bias);
  const Tensor out =
      torch::batch_norm(second, net.norm->weight, net.norm->bias, {}, {}, true, 0, 1e-5, false);
  const auto gradients = torch::autograd::grad({out.pow(3).sum()}, {first, second, weight});

  const Trial trial(run.path);
  CHECK(trial.collection("outputs") == Names{"fc_0/output_0", "relu_0/output_0", "fc_1/output_0",
                                             "norm_0/output_0", "Net_0/output_0"});
  const std::map<std::string, Tensor> expected = {{"Net_0/input_0", x},
                                                  {"relu_0/input_0", first},
                                                  {"fc_1/output_0", second},
                                                  {"norm_0/input_0", second},
                                                  {"norm_0/output_0", out},
                                                  {"fc.weight", weight},
                                                  {"norm.running_mean", torch::zeros(3)},
                                                  {"gradient/fc_0/output_0", gradients[0]},
                                                  {"gradient/fc_1/output_0", gradients[1]},
                                                  {"gradient/fc.weight", gradients[2]}};
  for (const auto& [name, value] : expected) {
    INFO(name);
    CHECK(trial.tensor(name).value(0).equal(value));
  }
  const auto tensor = trial.tensor("fc_1/output_0");
  CHECK((tensor.layer() == "fc" && tensor.call() == 1 && tensor.kind() == "output"));
  CHECK(tensor.layer_class() == "Linear");
  CHECK(run.warnings.empty());
}

TEST_CASE("recording leaves training bit-identical") {
  const auto train = [](bool recorded) {
    const RunFolder run;
    torch::manual_seed(1);
    Sequential net(Linear(3, 3), Dropout(), Net(), InstanceNorm1d(4));
    torch::optim::Adam optimizer(net->parameters());
    Hook hook(run.path, {.save_config = {.save_interval = 2}, .save_all = true});
    if (recorded) hook.register_module(net);
    for (int step = 0; step < 4; ++step) {
      optimizer.zero_grad();
      net->forward(torch::randn({4, 3})).pow(3).sum().backward();
      hook.step_optimizer(optimizer);
      hook.step();
    }
    return utils::parameters_to_vector(net->parameters());
  };
  CHECK(train(true).equal(train(false)));
}

TEST_CASE("one warning names the modules that were never seen, with the remedy") {
  const RunFolder run;
  const auto net = std::make_shared<Untraced<std::vector<int>>>();
  Hook hook(run.path, {.save_config = {.save_interval = 1}});
  hook.register_module(net);
  for (int step = 0; step < 2; ++step) {
    net->forward(torch::ones({1, 1, 2})).sum().backward();
    hook.step();
    REQUIRE(run.warnings.size() == 1);
  }
  hook.close();
  REQUIRE(run.warnings.size() == 1);
  CHECK_THAT(run.warnings[0], mentions("of 'Untraced'.") && mentions("tensortap::traced"));
  CHECK(names_in(run, "outputs") == Names{"attention_0/output_0", "attention_0/output_1"});
}

TEST_CASE("a Sequential is recorded, unless its first child is also called from elsewhere") {
  const RunFolder run;
  Linear shared(2, 2);
  Sequential own(Tanh(), shared);
  Sequential borrowing(shared, Tanh());
  ModuleDict root(std::vector<std::pair<std::string, std::shared_ptr<Module>>>{
      {"own", own.ptr()}, {"borrowing", borrowing.ptr()}});
  Hook hook(run.path, raw({"outputs"}));
  hook.register_module(root, "net");
  const Tensor out = own->forward(torch::ones(2));
  borrowing->forward(out);
  hook.close();
  CHECK(names_in(run, "outputs") == Names{"net.own.0_0/output_0", "net.own.1_0/output_0",
                                          "net.own_0/output_0", "net.own.1_1/output_0",
                                          "net.borrowing.1_0/output_0"});
  CHECK(Trial(run.path).tensor("net.own_0/output_0").value(0).equal(out));
  REQUIRE(run.warnings.size() == 1);
  CHECK_THAT(run.warnings[0], mentions("of 'net.borrowing'."));
}

TEST_CASE("a model of bare parameters with an untraced forward has them recorded") {
  const RunFolder run;
  Module net;
  const Tensor weight = net.register_parameter("weight", torch::tensor({1.0, 2.0}));
  torch::optim::SGD optimizer(net.parameters(), 0.5);
  const bool updates = GENERATE(false, true);
  Hook hook(run.path, raw({"weights", "gradients", "updates"}));
  hook.register_module(net);
  weight.square().sum().backward();
  if (updates) hook.step_optimizer(optimizer);
  hook.step();
  hook.close();
  const Trial trial(run.path);
  CHECK(trial.tensor("weight").value(0).equal(torch::tensor({1.0, 2.0})));
  CHECK(trial.tensor("gradient/weight").value(0).equal(torch::tensor({2.0, 4.0})));
  CHECK(trial.collection("gradients") == Names{"gradient/weight"});
  if (updates) CHECK(trial.tensor("update/weight").value(0).equal(torch::tensor({-1.0, -2.0})));
}

TEST_CASE("losses, optimizer state and updates are recorded") {
  const RunFolder run;
  Linear fc(LinearOptions(1, 1).bias(false));
  init::constant_(fc->weight, 3);
  MSELoss criterion;
  Hook hook(run.path, raw({"optimizer_state", "updates"}));
  hook.register_module(fc);
  hook.register_loss(criterion);
  {
    torch::optim::SGD optimizer(fc->parameters(), torch::optim::SGDOptions(0.25).momentum(0.5));
    criterion(fc(torch::ones(1)), torch::ones(1)).backward();
    hook.step_optimizer(optimizer);
  }
  hook.close();
  const Trial trial(run.path);
  CHECK(trial.collection("losses") == Names{"MSELoss_0/output_0"});
  CHECK(trial.tensor("MSELoss_0/output_0").value(0).item<float>() == 4);
  CHECK(trial.tensor("optimizer/weight/momentum_buffer").value(0).item<float>() == 4);
  CHECK(trial.tensor("update/weight").value(0).item<float>() == -1);
}

TEST_CASE("steps are explicit, and the mode follows the root") {
  const RunFolder run;
  Net net;
  const Tensor x = torch::randn({4, 3});
  Hook hook(run.path, raw({"outputs"}));
  hook.register_module(net);
  net(x);
  net(x);
  hook.step();
  net->eval();
  net(x);
  hook.step();
  hook.set_mode(Mode::PREDICT);
  net(x);
  hook.step();
  REQUIRE(hook.flush());

  const Trial live(run.path);
  live.wait_for_steps({0}, Mode::PREDICT, 0);
  CHECK_THROWS_AS(live.wait_for_steps({1}, Mode::PREDICT, 0), tensortap::Error);
  CHECK((live.modes() == std::vector{Mode::TRAIN, Mode::EVAL, Mode::PREDICT}));
  CHECK(live.tensor("Net_1/output_0").steps(Mode::GLOBAL) == Steps{0});
  CHECK((live.mode(1) == Mode::EVAL && live.mode_step(1) == 0));
  CHECK(live.global_step(Mode::PREDICT, 0) == 2);
  CHECK(live.workers() == Names{"worker_0"});
}

TEST_CASE("saved tensors and numbers read back with their types and statistics") {
  const RunFolder run;
  Hook hook(run.path);
  const Tensor half = torch::tensor({{1.0, -2.0}, {0.0, 5.0}}, torch::kBFloat16).t();
  hook.save_tensor("half", half, {"a", "b"});
  hook.save_tensor("empty", torch::zeros({0, 2}), "a");
  hook.save_tensor("flag", true);
  hook.save_scalar("count", (std::int64_t{1} << 60) + 1);
  hook.save_scalar("loss", 0.1);
  hook.step();
  hook.save_scalar("loss", torch::tensor(0.5));
  CHECK_THROWS_WITH(hook.save_scalar("pair", torch::ones(2)), mentions("one element"));
  hook.close();

  const Trial trial(run.path);
  const auto tensor = trial.tensor("half");
  CHECK((tensor.value(0).dtype() == torch::kBFloat16 && tensor.value(0).equal(half)));
  CHECK(tensor.dtype(0) == "bfloat16");
  CHECK(tensor.histogram(0, {}, {}, true).edges.front() == 0);
  CHECK(tensor.reduction_value(0, "median") == 0.5);
  CHECK(tensor.reduction_values(0).at("zeros") == 1);
  const auto histogram = tensor.histogram(0);
  CHECK(torch::tensor(histogram.counts).sum().item<int>() == 4);
  CHECK(histogram.edges.size() == histogram.counts.size() + 1);
  CHECK(trial.collections().at("a") == Names{"half", "empty"});
  CHECK(trial.tensor_names({.regex = "^h", .collection = "b"}) == Names{"half"});
  CHECK(trial.tensor("empty").value(0).sizes().vec() == trial.tensor("empty").shape(0));
  CHECK(trial.tensor("flag").value(0).dtype() == torch::kBool);
  CHECK(trial.tensor("count").value(0).item<std::int64_t>() == (std::int64_t{1} << 60) + 1);
  const auto losses = trial.tensor("loss").values();
  CHECK((losses.at(0).item<double>() == 0.1 && losses.at(1).item<double>() == 0.5));
  CHECK_THROWS_WITH(trial.tensor("hal"), mentions("'half'"));
  CHECK_THROWS_AS(Trial(run.path / "mistyped"), tensortap::Error);
}

TEST_CASE("a collection's settings can be changed") {
  const RunFolder run;
  Net net;
  Hook hook(run.path, raw({"weights", "biases"}));
  auto weights = hook.get_collection("weights");
  weights.save_config = {.save_interval = 2};
  hook.add_collection(weights);
  hook.register_module(net);
  for (int step = 0; step < 3; ++step) train_step(hook, *net, torch::randn({4, 3}));
  hook.close();
  CHECK(Trial(run.path).tensor("fc.weight").steps() == Steps{0, 2});
  CHECK(Trial(run.path).tensor("fc.bias").steps() == Steps{0, 1, 2});
}

TEST_CASE("a forward that throws, or a module registered again, spoils no later step") {
  const RunFolder run;
  Net net;
  Hook hook(run.path, raw({"outputs"}));
  hook.register_module(net);
  hook.register_module(*net);
  CHECK_THROWS_AS(net(torch::ones({1, 3})), c10::Error);
  hook.step();
  train_step(hook, *net, torch::randn({4, 3}));
  const Net other;
  CHECK_THROWS_WITH(hook.register_module(other), mentions("name"));
  hook.close();
  CHECK(Trial(run.path).tensor_names({.step = 1}).size() == 5);
  CHECK(Trial(run.path).tensor("Net_0/output_0").steps() == Steps{1});
}

TEST_CASE("the hook and the model may be destroyed in either order") {
  const RunFolder run;
  const Tensor x = torch::randn({4, 3});
  std::optional<NetImpl> net(std::in_place);
  std::optional<Hook> hook(std::in_place, run.path, raw());
  hook->register_module(*net);
  const Tensor loss = net->forward(x).sum();

  SECTION("the hook first") {
    hook.reset();
    loss.backward();
    net->forward(x);
  }
  SECTION("the model first, and another takes its address") {
    const std::weak_ptr<Module> child = net->fc.ptr();
    net.emplace();
    CHECK(child.expired());
    loss.backward();
    hook->step();
    train_step(*hook, *net, x);
    hook.reset();
  }
  CHECK(Trial(run.path).tensor("Net_0/output_0").steps() == Steps{0});
  CHECK(Trial(run.path).tensor("fc.weight").steps() == Steps{0});
}

TEST_CASE("a hook can be moved, and refuses work once it is closed") {
  const RunFolder run;
  Net net;
  Hook first(run.path / "a", raw());
  first.register_module(net);
  Hook second(run.path / "b");
  second = std::move(first);
  train_step(second, *net, torch::randn({4, 3}));
  second.close();
  second.close();
  CHECK(Trial(run.path / "a").has_tensor("gradient/fc.weight"));
  CHECK_THROWS_WITH(second.step(), mentions("closed"));
  CHECK_THROWS_WITH(second.register_module(net), mentions("closed"));
  CHECK_THROWS_WITH(Hook(run.path / "a"), mentions("overwrite"));
}

TEST_CASE("two hooks record two models in two threads") {
  const RunFolder run;
  const auto train = [&](int id) {
    Net net;
    Hook hook(run.path / std::to_string(id), raw());
    hook.register_module(net);
    for (int step = 0; step < 50; ++step)
      train_step(hook, *net, torch::full({4, 3}, 100.0 * id + step));
  };
  std::thread other(train, 1);
  train(2);
  other.join();
  for (const int id : {1, 2}) {
    const Trial trial(run.path / std::to_string(id));
    const auto inputs = trial.tensor("fc_0/input_0").values();
    REQUIRE(inputs.size() == 50);
    for (const auto& [step, input] : inputs)
      CHECK(input.mean().item<double>() == 100.0 * id + static_cast<double>(step));
    CHECK(trial.tensor("gradient/norm_0/output_0").steps().size() == 50);
    CHECK_FALSE(trial.has_tensor("norm_1/output_0"));
  }
}

TEST_CASE("the watch's alarm warns, throws or calls back") {
  const RunFolder run;
  Net net;
  tensortap::Options options;
  options.watch = GENERATE(as<std::string>(), "full", "light");
  const auto train = [&] {
    Hook hook(run.path, options);
    hook.register_module(net);
    train_step(hook, *net, torch::randn({4, 3}));
    train_step(hook, *net, torch::full({4, 3}, NAN));
  };
  SECTION("warn") {
    train();
    REQUIRE(run.warnings.size() == 1);
    CHECK_THAT(run.warnings[0], mentions("step 1"));
  }
  SECTION("raise") {
    options.on_nonfinite = tensortap::OnNonFinite::raise;
    CHECK_THROWS_AS(train(), tensortap::NonFiniteError);
  }
  SECTION("call back") {
    Names phases;
    options.nonfinite_callback = [&](const auto& finding) { phases.push_back(finding.phase); };
    train();
    CHECK(phases == Names{"input"});
  }
  CHECK(Trial(run.path).first_nonfinite().value().step == 1);
}

TEST_CASE("the watch option takes a flag or a depth") {
  const bool off = tensortap::Options{.watch = false}.watch;
  CHECK_FALSE(off);
  CHECK(tensortap::Options{.watch = std::string("light")}.watch);
  CHECK_THROWS_WITH(tensortap::Options{.watch = "deep"}, mentions("not 'deep'"));
}
