#include "tensortap/torch/attention.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/special_entr.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include "tensortap/torch/tensors.h"

namespace tensortap::detail {
namespace {

/// Models mask a pair with -Inf, with the lowest number of their dtype, or with -10,000, which
/// bfloat16 rounds to -9,984.
constexpr double highest_mask = -9000;

/// A range of the batch, the heads and the queries.
struct Tile {
  std::array<std::int64_t, 3> first;
  std::array<std::int64_t, 3> size;

  /// Returns this tile of a 4-d tensor. It leaves a dimension of size 1 to be broadcast.
  at::Tensor of(at::Tensor tensor) const {
    for (int axis = 0; axis < 3; ++axis) {
      if (tensor.size(axis) > 1) tensor = tensor.narrow(axis, first[axis], size[axis]);
    }
    return tensor;
  }
};

struct Scores {
  at::Tensor logits;     ///< Those of one tile, in float32. Masked pairs are below `highest_mask`.
  at::Tensor bias = {};  ///< It counts for the entropy only.
};

/// `shape` is (batch, heads, queries, keys). A tile never splits the keys, and has either whole
/// groups of the heads that share them, or a single head. `width` is that of a query.
HeadStatistics measure_in_tiles(std::array<std::int64_t, 4> shape, std::int64_t group,
                                std::int64_t width, c10::Device device,
                                const std::function<Scores(const Tile&)>& scores_of) {
  const auto [batch, heads, queries, keys] = shape;
  // A CPU is fastest within its cache, and an accelerator with few launches.
  const std::int64_t budget = std::int64_t{1} << (device.is_cpu() ? 21U : 24U);
  const auto fitting = [&](std::int64_t each, std::int64_t most) {
    return std::clamp<std::int64_t>(budget / each, 1, most);
  };
  const std::int64_t rows = fitting(keys, queries);
  const std::int64_t of_head = std::max(rows * keys, (rows + keys) * width);
  const std::int64_t some_heads =
      std::max<std::int64_t>(fitting(of_head, heads) / group * group, 1);
  const std::int64_t samples = fitting(of_head * heads, batch);

  const auto options = at::device(device).dtype(at::kFloat);
  const at::Tensor largest = at::full({heads}, -HUGE_VAL, options);
  const at::Tensor entropies = at::zeros({heads}, options);
  const at::Tensor counts = at::zeros({heads}, options);
  const auto add = [&](const Tile& tile) {
    const auto [logits, bias] = scores_of(tile);
    const auto own = [&](const at::Tensor& all) {
      return all.narrow(0, tile.first[1], tile.size[1]);
    };
    const at::Tensor of_rows = logits.amax(-1);
    const at::Tensor is_hidden = of_rows.le(highest_mask);
    own(largest).clamp_min_(of_rows.masked_fill_(is_hidden, -HUGE_VAL).amax({0, 2}));
    at::Tensor terms = (bias.defined() ? logits.add_(bias) : logits).softmax(-1);
    at::special_entr_out(terms, terms);
    own(entropies).add_(terms.sum(-1).masked_fill_(is_hidden, 0).sum(at::IntArrayRef{0, 2}));
    own(counts).add_(is_hidden.logical_not().sum(at::IntArrayRef{0, 2}));
  };
  for (std::int64_t sample = 0; sample < batch; sample += samples) {
    for (std::int64_t head = 0; head < heads; head += some_heads) {
      for (std::int64_t row = 0; row < queries; row += rows) {
        add({{sample, head, row},
             {std::min(samples, batch - sample), std::min(some_heads, heads - head),
              std::min(rows, queries - row)}});
      }
    }
  }
  return {largest, entropies.div_(counts)};
}

struct Attention {
  at::Tensor query;  ///< The shapes are those that `scaled_dot_product_attention` takes.
  at::Tensor key;
  at::Tensor mask;
  bool is_causal = false;
  std::optional<double> scale;
};

// Makes all three 4-d, with one dimension for the batch and one for the heads.
Attention with_four_dimensions(Attention attention) {
  const std::int64_t given = std::max(attention.query.dim(), attention.key.dim());
  at::DimVector batch;
  const auto all = {&attention.query, &attention.key, &attention.mask};
  for (at::Tensor* tensor : all) {
    if (!tensor->defined()) continue;
    while (tensor->dim() < std::max<std::int64_t>(given, 3)) *tensor = tensor->unsqueeze(0);
    if (tensor->dim() == 3) *tensor = tensor->unsqueeze(1);
    batch = at::infer_size_dimvector(batch, tensor->sizes().slice(0, tensor->dim() - 3));
  }
  for (at::Tensor* tensor : all) {
    if (!tensor->defined() || (tensor == &attention.mask && tensor->dim() == 4)) continue;
    at::DimVector sizes = batch;
    sizes.append(tensor->sizes().end() - 3, tensor->sizes().end());
    *tensor = tensor->expand(sizes).flatten(0, -4);
  }
  return attention;
}

HeadStatistics measure_fused(const Attention& given) {
  const Attention attention = with_four_dimensions(given);
  const at::Tensor& query = attention.query;
  const at::Tensor& key = attention.key;
  const std::int64_t heads = std::max(query.size(1), key.size(1));
  const std::int64_t group = heads / key.size(1);
  const std::int64_t width = query.size(3);
  const double scale = attention.scale.value_or(1 / std::sqrt(static_cast<double>(width)));
  const auto scores_of = [&](const Tile& tile) {
    const auto [samples, some_heads, rows] = tile.size;
    const std::int64_t first_row = tile.first[2];
    const std::int64_t keys =
        attention.is_causal ? std::min(key.size(2), first_row + rows) : key.size(2);
    const std::int64_t groups = std::max<std::int64_t>(some_heads / group, 1);
    const at::Tensor own_keys =
        Tile{{tile.first[0], tile.first[1] / group, 0}, {samples, groups, keys}}.of(key);
    const at::Tensor queries =
        tile.of(query).to(at::kFloat).mul(scale).expand({samples, some_heads, rows, width});
    Scores scores{queries.reshape({samples, groups, -1, width})
                      .matmul(own_keys.to(at::kFloat).mT())
                      .view({samples, some_heads, rows, keys})};
    if (attention.is_causal && first_row < keys) {
      const auto options = query.options().dtype(at::kBool);
      scores.logits.slice(3, first_row)
          .masked_fill_(at::ones({rows, keys - first_row}, options).triu_(1), -HUGE_VAL);
    }
    if (attention.mask.defined()) {
      const at::Tensor mask = tile.of(attention.mask).slice(3, 0, keys);
      const bool is_additive = mask.is_floating_point();
      scores.logits.masked_fill_(is_additive ? mask.le(highest_mask) : mask.logical_not(),
                                 -HUGE_VAL);
      if (is_additive) scores.bias = mask;
    }
    return scores;
  };
  return measure_in_tiles({query.size(0), heads, query.size(2), key.size(2)}, group, width,
                          query.device(), scores_of);
}

at::Tensor optional_tensor(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor() : at::Tensor();
}

Attention of_fused_op(std::span<const c10::IValue> arguments) {
  return {arguments[0].toTensor(), arguments[1].toTensor(), optional_tensor(arguments[3]),
          arguments[5].toBool(), arguments[6].toOptional<double>()};
}

// This op projects its inputs itself. Its mask is true or not zero where a pair is hidden.
Attention of_multi_head_op(std::span<const c10::IValue> arguments) {
  const std::int64_t width = arguments[3].toInt();
  const auto project = [&](int input) {
    const auto part = [&](int argument) {
      return arguments[argument].toTensor().narrow(0, input * width, width).to(at::kFloat);
    };
    const at::Tensor projected =
        at::linear(arguments[input].toTensor().to(at::kFloat), part(5), part(6));
    return projected.unflatten(-1, {arguments[4].toInt(), -1}).transpose(1, 2);
  };
  at::Tensor mask = optional_tensor(arguments[9]);
  const bool is_of_padding = arguments[12].toOptional<std::int64_t>() == 1;
  if (mask.defined()) mask = (is_of_padding ? mask.unsqueeze(1).unsqueeze(1) : mask).logical_not();
  return {project(0), project(1), mask};
}

// nn.MultiheadAttention folds its heads into the batch. It may add up to two keys of its own.
std::int64_t batch_size_of(const at::Tensor& folded, std::int64_t projected_rows) {
  for (std::int64_t keys = folded.size(2); keys > 0 && keys >= folded.size(2) - 2; --keys) {
    const std::int64_t batch = projected_rows / keys;
    if (batch > 0 && projected_rows % keys == 0 && folded.size(0) % batch == 0) return batch;
  }
  return folded.size(0);
}

HeadStatistics measure_scores(const SeenOp& op, bool may_fold_heads) {
  const at::Tensor& given = op.tensor;
  const std::int64_t batch =
      given.dim() == 3 && may_fold_heads ? batch_size_of(given, op.projected_rows) : given.size(0);
  const at::Tensor scores = given.reshape({batch, -1, given.size(-2), given.size(-1)});
  return measure_in_tiles({batch, scores.size(1), scores.size(2), scores.size(3)}, 1, 0,
                          scores.device(),
                          [&](const Tile& tile) { return Scores{tile.of(scores).to(at::kFloat)}; });
}

}  // namespace

std::optional<HeadStatistics> measure_attention(const SeenOp& op, bool may_fold_heads) {
  if (op.kind == SeenOp::Kind::softmax_of_scores) return measure_scores(op, may_fold_heads);
  const auto is_unreadable = [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined() && !has_elements(value.toTensor());
  };
  if (std::ranges::any_of(op.arguments, is_unreadable)) return std::nullopt;
  const bool is_fused = op.kind == SeenOp::Kind::fused_attention;
  return measure_fused(is_fused ? of_fused_op(op.arguments) : of_multi_head_op(op.arguments));
}

}  // namespace tensortap::detail
