// Programs that die, that forget `step()`, or whose models are not traced or change.

#include <sys/wait.h>
#include <torch/nn.h>
#include <torch/optim.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <cstdlib>

#include "tensortap/tensortap.h"

// After torch, whose logging defines CHECK too.
#undef CHECK
#include "catch.h"
#include "run_folder.h"

namespace {

using namespace torch::nn;
using at::Tensor;
using tensortap::Hook;
using tensortap::Trial;

/// It is written as in PyTorch's examples, with no call of tensortap.
struct Plain : Module {
  Tensor forward(const Tensor& x) { return head(torch::linear(x, table)); }
  Tensor table = register_parameter("table", torch::randn({3, 3}));
  Linear head = register_module("head", Linear(3, 1));
};

class KeptWarnings : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override { text += warning.msg() + '\n'; }
  std::string text;

 private:
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

/// Runs the job in a child process, and returns its status.
template <typename Job>
int status_of(const Job& job) {
  const pid_t child = fork();
  if (child == 0) {
    for (const int signal : {SIGABRT, SIGTERM, SIGINT}) std::signal(signal, SIG_DFL);  // Catch's.
    job();
    _exit(99);
  }
  int status = 0;
  waitpid(child, &status, 0);
  return WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status);
}

}  // namespace

TEST_CASE("a program that is ended keeps its ended steps, and ends as it would have") {
  using End = std::pair<void (*)(), int>;
  const auto [end, expected] = GENERATE(
      End{[] { std::terminate(); }, -SIGABRT}, End{[] { std::exit(3); }, 3},
      End{[] { std::raise(SIGTERM); }, -SIGTERM}, End{[] { std::raise(SIGINT); }, -SIGINT});
  const RunFolder run;
  const int status = status_of([&, end = end] {
    Hook hook(run.path);
    for (int step = 0; step < 20; ++step) {
      hook.save_scalar("loss", step);
      hook.step();
    }
    end();
  });
  CHECK(status == expected);
  CHECK(Trial(run.path).steps().size() == 20);
}

TEST_CASE("a program that aborts at its NaN has stored the finding") {
  const RunFolder run;
  const int status = status_of([&] {
    const KeptWarnings warnings;
    Hook hook(run.path);
    hook.save_scalar("loss", std::nan(""));
    std::abort();
  });
  CHECK(status == -SIGABRT);
  CHECK(Trial(run.path).first_nonfinite().has_value());
}

TEST_CASE("a NaN weight of a module that is not traced is not blamed on the data") {
  const RunFolder run;
  const KeptWarnings warnings;
  Plain net;
  Hook hook(run.path);
  hook.register_module(net);
  net.table.data()[0] = std::nan("");
  hook.save_scalar("loss", net.forward(torch::randn({2, 3})).sum());
  const auto finding = Trial(run.path).first_nonfinite();
  REQUIRE(finding);
  CHECK(finding->phase == "parameter");
  CHECK(finding->tensor == "table");
  CHECK_THAT(finding->message, mentions("a command of the Python package"));
}

TEST_CASE("a loop without step() gets a warning after a few updates") {
  const RunFolder run;
  const KeptWarnings warnings;
  Plain net;
  torch::optim::SGD optimizer(net.parameters(), 0.01);
  Hook hook(run.path);
  hook.register_module(net);
  for (int iteration = 0; iteration < 40; ++iteration) {
    optimizer.zero_grad();
    net.forward(torch::randn({2, 3})).square().mean().backward();
    optimizer.step();
  }
  CHECK_THAT(warnings.text, mentions("Call the hook's step() at the end of each iteration"));
}

TEST_CASE("a model can be registered again after one of its modules was replaced") {
  const RunFolder run;
  const KeptWarnings warnings;
  Plain net;
  Hook hook(run.path, {.reduction_config = tensortap::ReductionConfig{.save_raw_tensor = true}});
  hook.register_module(net);
  Linear old = net.head;
  net.head = net.replace_module("head", Linear(3, 2));
  hook.register_module(net);
  const Tensor output = net.forward(torch::randn({2, 3}));
  old(torch::randn({2, 3}));
  output.sum().backward();
  hook.close();
  Trial trial(run.path);
  CHECK(trial.tensor("head_0/output_0").value(0).equal(output));
  CHECK(trial.tensor("gradient/head.weight").value(0).equal(net.head->weight.grad()));
  CHECK(!trial.has_tensor("head_1/output_0"));
}
