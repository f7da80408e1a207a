#include <torch/nn.h>
#include <torch/optim.h>

#include <cmath>

#include "tensortap/tensortap.h"

// After torch, whose logging defines CHECK too.
#undef CHECK
#include "catch.h"
#include "run_folder.h"

namespace {

using at::Tensor;
using tensortap::Hook;
using tensortap::Trial;

// A linear regression whose batches can be spoiled.
struct Job {
  Job(const RunFolder& run, tensortap::Options options) : hook(run.path, std::move(options)) {
    hook.register_module(model);
  }

  /// Returns the gradient norm.
  double train(double factor = 1) {
    optimizer.zero_grad();
    const Tensor x = torch::randn({32, 4}) * factor;
    const Tensor loss = torch::mse_loss(model(x), x.sum(1, true) + torch::randn({32, 1}));
    loss.backward();
    hook.save_scalar("loss", loss);
    hook.step_optimizer(optimizer);
    hook.step();
    return std::hypot(model->weight.grad().norm().item<double>(),
                      model->bias.grad().item<double>());
  }

  torch::nn::Linear model{4, 1};
  torch::optim::Adam optimizer{model->parameters(), 0.01};
  Hook hook;
};

struct WithOps : torch::nn::Module {
  Tensor forward(const Tensor& x) {
    const Tensor heads = torch::relu(layer(x)).view({2, 3, 2, 2}).transpose(1, 2);
    logits = heads.matmul(heads.mT()).div(std::sqrt(2.0)).detach();
    return torch::scaled_dot_product_attention(heads, heads, heads);
  }

  torch::nn::Linear layer = register_module("layer", torch::nn::Linear(4, 4));
  Tensor logits;
};

TEST_CASE("the ops within a call and an observed value are measured") {
  const RunFolder run;
  const auto model = std::make_shared<WithOps>();
  model->layer->bias.data().copy_(torch::tensor({9.0, 9.0, 9.0, -9.0}));
  const Tensor x = torch::rand({2, 3, 4});
  {
    Hook hook(run.path);
    hook.register_module(model);
    tensortap::call(model, x).sum().backward();
    hook.observe("load", torch::tensor({1.0, -5.0, 0.0}));
  }
  const Trial trial(run.path);
  CHECK(trial.tensor("WithOps_0/relu_0").reduction_value(0, "dead_units") == 0.25);
  CHECK(trial.tensor("WithOps_0/attention_max_logit")
            .value(0)
            .allclose(model->logits.amax({0, 2, 3})));
  CHECK(trial.tensor("load").reduction_value(0, "abs_argmax") == 1);
  CHECK(trial.tensor("load").exponents(0).at(127 + 2) == 1);
}

TEST_CASE("save_interval sets the schedule, and keeps the other defaults") {
  const RunFolder run;
  Job job(run, {.save_interval = 3});
  for (int step = 0; step < 8; ++step) job.train(1);
  job.hook.close();
  const Trial trial(run.path);
  const auto weight = trial.tensor(trial.tensor_names({.collection = "weights"}).front());
  CHECK(weight.steps() == std::vector<std::int64_t>{0, 3, 6});
  CHECK(trial.tensor("vitals/grad_norm").steps().size() == 8);
}

TEST_CASE("vitals are saved and logged, and each spike is an incident") {
  torch::manual_seed(0);
  const RunFolder run;
  const std::string watch = GENERATE("full", "light");
  std::vector<std::int64_t> spikes;
  std::vector<double> norms, logged;
  Job job(run, {.watch = watch,
                .spike_callback = [&](const auto& finding) { spikes.push_back(finding.step); },
                .log =
                    [&](const tensortap::Metrics& metrics, std::int64_t step) {
                      CHECK(step == std::ssize(logged));
                      logged.push_back(metrics.at("vitals/grad_norm"));
                    }});
  for (int step = 0; step < 70; ++step)
    norms.push_back(job.train(step == 30 || step == 50 ? 30 : 1));
  job.hook.report_incident("look here");
  job.hook.close();

  const Trial trial(run.path);
  CHECK(spikes == std::vector<std::int64_t>{30, 50});
  const auto incidents = trial.incidents();
  REQUIRE(incidents.size() == 3);
  CHECK(incidents[1].phase == "input");
  CHECK(incidents[2].message == "look here");
  CHECK(trial.tensor("vitals/lr").value(69).item<double>() == 0.01);
  for (const int step : {0, 30, 69}) {
    CHECK(std::abs(trial.tensor("vitals/grad_norm").value(step).item<double>() / norms[step] - 1) <
          1e-5);
    CHECK(std::abs(logged[step] / norms[step] - 1) < 1e-5);
  }
}

TEST_CASE("skip leaves the weights alone, and a snapshot has them") {
  torch::manual_seed(0);
  const RunFolder run;
  Job job(run, {.on_nonfinite = tensortap::OnNonFinite::skip,
                .on_spike = tensortap::OnSpike::skip,
                .snapshot = true});
  for (int step = 0; step < 30; ++step) job.train();
  const Tensor before = job.model->weight.clone();
  job.train(100);
  job.train(NAN);
  CHECK(job.model->weight.equal(before));
  job.train();
  CHECK(!job.model->weight.equal(before));
  job.hook.close();
  CHECK(Trial(run.path).tensor("snapshot/state/weight").value(31).equal(before));
}

TEST_CASE("a spike can be thrown before the update") {
  torch::manual_seed(0);
  const RunFolder run;
  Job job(run, {.on_spike = tensortap::OnSpike::raise});
  for (int step = 0; step < 30; ++step) job.train();
  const Tensor before = job.model->weight.clone();
  CHECK_THROWS_AS(job.train(100), tensortap::SpikeError);
  CHECK(job.model->weight.equal(before));
}

}  // namespace
