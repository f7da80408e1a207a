// Trains a small network to tell two spirals apart, records it, and reads the run back.
//
//     train [out_dir]

#include <tensortap/tensortap.h>
#include <torch/nn.h>
#include <torch/optim/adam.h>

#include <cstdio>
#include <exception>
#include <numbers>
#include <string>
#include <utility>

namespace {

namespace nn = torch::nn;

constexpr int steps = 301;
constexpr int save_interval = 100;

struct Net : nn::Module {
  Net() : nn::Module("Net") {}

  // Built-in modules are recorded automatically. `traced` also records Net's own input and output.
  torch::Tensor forward(const torch::Tensor& x) {
    return tensortap::traced(*this, [&] { return head(relu(hidden(relu(norm(stem(x)))))); }, x);
  }

  nn::Linear stem = register_module("stem", nn::Linear(2, 64));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(64));
  nn::ReLU relu = register_module("relu", nn::ReLU());
  nn::Linear hidden = register_module("hidden", nn::Linear(64, 64));
  nn::Linear head = register_module("head", nn::Linear(64, 2));
};

std::pair<torch::Tensor, torch::Tensor> spirals(int count) {
  const auto labels = torch::randint(2, {count}, torch::kLong);
  const auto radius = 0.2 + torch::rand({count});
  const auto angle = std::numbers::pi * (2 * radius + labels);
  return {torch::stack({radius * angle.cos(), radius * angle.sin()}, 1), labels};
}

void train(const std::string& out_dir) {
  Net net;
  torch::optim::Adam optimizer(net.parameters(), 1e-2);

  tensortap::Hook hook(out_dir,
                       {.save_config = {.save_interval = save_interval}, .overwrite = true});
  hook.register_module(net);

  for (int step = 0; step < steps; ++step) {
    const auto [points, labels] = spirals(128);
    optimizer.zero_grad();
    const auto logits = net.forward(points);
    const auto loss = nn::functional::cross_entropy(logits, labels);
    if (step % save_interval == 0) {
      hook.save_tensor("labels", labels);
      hook.save_tensor("predictions", logits.argmax(1));
    }
    loss.backward();
    optimizer.step();
    hook.save_scalar("loss", loss);
    hook.step();
  }
  hook.close();
}

void report(const std::string& out_dir) {
  const tensortap::Trial trial(out_dir);
  const auto labels = trial.tensor("labels");

  std::printf("%5s %8s %9s\n", "step", "loss", "accuracy");
  for (const auto step : labels.steps()) {
    const auto correct = trial.tensor("predictions").value(step) == labels.value(step);
    std::printf("%5d %8.4f %9.2f\n", static_cast<int>(step),
                trial.tensor("loss").value(step).item<double>(),
                correct.to(torch::kDouble).mean().item<double>());
  }

  const auto last = labels.steps().back();
  std::printf("\n%-20s %8s %8s %12s\n", "last step", "mean", "std", "gradient l2");
  for (const auto& name : trial.tensor_names({.collection = "outputs"})) {
    const auto output = trial.tensor(name);
    std::printf("%-20s %8.3f %8.3f %12.2e\n", name.c_str(), output.reduction_value(last, "mean"),
                output.reduction_value(last, "std"),
                trial.tensor("gradient/" + name).reduction_value(last, "l2"));
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string out_dir = argc > 1 ? argv[1] : "runs/libtorch";
  torch::manual_seed(0);
  train(out_dir);
  report(out_dir);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
