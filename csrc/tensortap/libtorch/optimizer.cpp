#include "tensortap/libtorch/sources.h"

#include <torch/optim.h>

#include <utility>

namespace tensortap::detail {
namespace {

namespace optim = torch::optim;
using Entries = std::vector<std::pair<std::string_view, at::Tensor>>;

at::Tensor count(std::int64_t steps) { return at::scalar_tensor(steps, at::kFloat); }

template <typename State>
Entries adam_entries(const State& state) {
  return {{"step", count(state.step())},
          {"exp_avg", state.exp_avg()},
          {"exp_avg_sq", state.exp_avg_sq()},
          {"max_exp_avg_sq", state.max_exp_avg_sq()}};
}

/// Returns the state's tensors with the keys and the dtypes that Python's optimizers use.
Entries entries_of(const optim::OptimizerParamState* state) {
  if (const auto* adam = dynamic_cast<const optim::AdamParamState*>(state))
    return adam_entries(*adam);
  if (const auto* adam = dynamic_cast<const optim::AdamWParamState*>(state))
    return adam_entries(*adam);
  if (const auto* sgd = dynamic_cast<const optim::SGDParamState*>(state)) {
    return {{"momentum_buffer", sgd->momentum_buffer()}};
  }
  if (const auto* adagrad = dynamic_cast<const optim::AdagradParamState*>(state)) {
    return {{"step", count(adagrad->step())}, {"sum", adagrad->sum()}};
  }
  if (const auto* rms = dynamic_cast<const optim::RMSpropParamState*>(state)) {
    return {{"step", count(rms->step())},
            {"square_avg", rms->square_avg()},
            {"momentum_buffer", rms->momentum_buffer()},
            {"grad_avg", rms->grad_avg()}};
  }
  if (const auto* lbfgs = dynamic_cast<const optim::LBFGSParamState*>(state)) {
    return {{"d", lbfgs->d()},
            {"H_diag", lbfgs->H_diag()},
            {"prev_flat_grad", lbfgs->prev_flat_grad()}};
  }
  return {};
}

class TorchOptimizer : public OptimizerSource {
 public:
  explicit TorchOptimizer(const optim::Optimizer& optimizer) : optimizer_(&optimizer) {}

  void visit(const Visitor& visit) override {
    for (const auto& group : optimizer_->param_groups()) {
      for (const auto& parameter : group.params()) {
        visit({}, parameter);
        const auto state = optimizer_->state().find(parameter.unsafeGetTensorImpl());
        if (state == optimizer_->state().end()) continue;
        for (const auto& [key, tensor] : entries_of(state->second.get())) {
          if (tensor.defined()) visit(key, tensor);
        }
      }
    }
  }

  std::vector<LearningRate> learning_rates() override {
    std::vector<LearningRate> rates;
    try {
      for (const auto& group : optimizer_->param_groups())
        rates.push_back({group.options().get_lr()});
    } catch (const c10::Error&) {
      rates.clear();  // The options of a user's own optimizer need not have one.
    }
    return rates;
  }

 private:
  const optim::Optimizer* optimizer_;
};

}  // namespace

std::shared_ptr<OptimizerSource> source_of(optim::Optimizer& optimizer) {
  return std::make_shared<TorchOptimizer>(optimizer);
}

at::Tensor run_step(optim::Optimizer& optimizer, const std::function<at::Tensor()>& closure) {
  return optimizer.step(closure);
}

}  // namespace tensortap::detail
