#include "tensortap/torch/rounded_updates.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <array>
#include <utility>

namespace tensortap::detail {
namespace {

constexpr std::size_t most_parameters = 8;
constexpr std::int64_t most_elements = 1 << 14U;

// Such an optimizer keeps what rounding has lost, and adds it to a later update.
bool is_compensation(const KeyedTensor& state) {
  return std::ranges::any_of(std::array{"kahan", "compensation", "master"}, [&](const char* word) {
    return state.key.find(word) != std::string::npos;
  });
}

}  // namespace

at::Tensor RoundedUpdates::first_elements(const at::Tensor& tensor) const {
  const at::Tensor part = observer_.readable_part(tensor);
  if (!part.defined() || part.layout() != at::kStrided || part.is_nested() || part.numel() == 0)
    return {};
  const std::int64_t rows =
      std::clamp<std::int64_t>(most_elements * part.size(0) / part.numel(), 1, part.size(0));
  return part.narrow(0, 0, rows).reshape(-1).slice(0, 0, most_elements);
}

void RoundedUpdates::before_update(std::size_t optimizer, const KeyedTensors& tensors) {
  sample_.reset();
  if (std::ranges::any_of(tensors, is_compensation)) return;
  std::vector<const at::Tensor*> candidates;
  for (const auto& [key, tensor] : tensors) {
    if (key.empty() && is_half_precision(tensor) && tensor.dim() > 1 && has_gradient(tensor) &&
        (candidates.empty() || tensor.device() == candidates.front()->device())) {
      candidates.push_back(&tensor);
    }
  }
  observer_.if_memory_allows([&] {
    const Unobserved unobserved;
    Sample sample{optimizer};
    std::vector<at::Tensor> weights;
    std::vector<at::Tensor> gradients;
    const std::size_t count = std::min(candidates.size(), most_parameters);
    for (std::size_t i = 0; i < count; ++i) {
      const at::Tensor& parameter = *candidates[i * candidates.size() / count];
      const at::Tensor weight = first_elements(parameter);
      const at::Tensor gradient = first_elements(parameter.grad());
      if (!weight.defined() || !gradient.defined() || weight.numel() != gradient.numel()) continue;
      sample.parameters.push_back(parameter.unsafeGetTensorImpl());
      weights.push_back(weight);
      gradients.push_back(gradient);
    }
    if (weights.empty()) return;
    sample.weights = at::cat(weights);
    sample.have_gradient = at::cat(gradients).ne(0);
    sample_ = std::move(sample);
  });
}

std::optional<Measurement> RoundedUpdates::after_update(const KeyedTensors& tensors) {
  const Sample sample = *std::exchange(sample_, std::nullopt);
  std::optional<Measurement> share;
  observer_.if_memory_allows([&] {
    const Unobserved unobserved;
    std::vector<at::Tensor> weights;
    for (const auto& [key, tensor] : tensors) {
      if (!key.empty() || std::ranges::count(sample.parameters, tensor.unsafeGetTensorImpl()) == 0)
        continue;
      if (at::Tensor weight = first_elements(tensor); weight.defined())
        weights.push_back(std::move(weight));
    }
    const at::Tensor now = weights.empty() ? at::Tensor() : at::cat(weights);
    if (!now.defined() || now.numel() != sample.weights.numel() ||
        now.device() != sample.weights.device())
      return;
    const at::Tensor unchanged = now.eq(sample.weights).logical_and_(sample.have_gradient).sum();
    share = observer_.reducer().measure(unchanged.to(at::kFloat).div(sample.have_gradient.sum()),
                                        nullptr, /*raw=*/true);
  });
  return share;
}

}  // namespace tensortap::detail
