#include "tensortap/store/merging.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <span>

#include "tensortap/base/text.h"
#include "tensortap/stats/reduce.h"

namespace tensortap::detail {
namespace {

using Shards = std::span<const ShardResult>;

constexpr double nan = std::numeric_limits<double>::quiet_NaN();

double numel_of(const ShardResult& shard) {
  const Summary& summary = shard.result.summary;
  return static_cast<double>(summary.finite + summary.nans + summary.infs);
}

/// How shards make up their tensor.
struct Joint {
  std::size_t dimension = 0;
  bool is_flat = false;  ///< Each is a range of the flattened tensor, as under FSDP1 and ZeRO.
};

std::optional<Joint> joint_of(Shards shards) {
  const auto& placement = shards.front().placement;
  if (!placement) return Joint{};
  if (placement->parts != std::ssize(shards)) return std::nullopt;
  const auto& whole = placement->whole_shape;
  const auto all_have = [&](std::size_t dimensions) {
    return std::ranges::all_of(shards,
                               [&](const auto& one) { return one.shape.size() == dimensions; });
  };
  if (!all_have(whole.size()))
    return all_have(1) ? std::optional(Joint{.is_flat = true}) : std::nullopt;
  std::vector<std::size_t> split;
  for (std::size_t i = 0; i < whole.size(); ++i) {
    if (std::ranges::any_of(shards, [&](const auto& one) { return one.shape[i] != whole[i]; }))
      split.push_back(i);
  }
  return split.size() == 1 ? std::optional(Joint{split[0]}) : std::nullopt;
}

double merged_position(Shards shards, const Request& request, std::size_t extra) {
  const auto joint = joint_of(shards);
  if (!joint) return nan;
  double largest = -1;
  double position = nan;
  double before = 0;  // The elements of the earlier shards, or their size along the joint.
  for (const ShardResult& shard : shards) {
    Result own{.summary = shard.result.summary, .extras = shard.result.extras};
    if (joint->dimension == 0) {
      own.extras[extra] += before;
      before += numel_of(shard);
    } else {
      move_positions(own, request, shard.shape, shards.front().placement->whole_shape,
                     joint->dimension, static_cast<std::int64_t>(std::min(before, 0x1p62)));
      before += static_cast<double>(shard.shape[joint->dimension]);
    }
    const double magnitude = std::max(-own.summary.min, own.summary.max);
    if (magnitude > largest || (magnitude == largest && own.extras[extra] < position)) {
      largest = magnitude;
      position = own.extras[extra];
    }
  }
  return position;
}

/// The kurtosis is the extra with this index, and its skewness is the next.
HigherMoments merged_moments(Shards shards, std::size_t extra, bool absolute) {
  Summary all;
  HigherMoments moments;
  for (const auto& [result, shape, placement] : shards) {
    const Summary own = absolute ? result.abs_summary.value_or(Summary{}) : result.summary;
    moments = merge(all, moments, own, {result.extras[extra + 1], result.extras[extra]});
    all = merge(all, own);
  }
  return moments;
}

double merged_custom(Shards shards, const Reduction& reduction, std::size_t extra) {
  if (!reduction.can_merge()) {
    fail(Error::Kind::argument, quote(reduction.name),
         " cannot be merged across workers. Ask for it of one worker at a time.");
  }
  std::optional<double> merged;
  for (const auto& [result, shape, placement] : shards) {
    if (result.summary.finite == 0) continue;
    merged = merged ? reduction.kind->merge(*merged, result.extras[extra]) : result.extras[extra];
  }
  return merged.value_or(shards.front().result.extras[extra]);
}

std::vector<double> merged_channels(Shards shards) {
  const auto joint = joint_of(shards);
  const auto& first = shards.front();
  const bool are_split =
      joint && !first.shape.empty() && joint->dimension == channel_dimension(first.shape.size());
  const auto differs = [&](const auto& one) {
    return one.result.channel_rms.size() != first.result.channel_rms.size();
  };
  if (!joint || joint->is_flat || (!are_split && std::ranges::any_of(shards, differs))) {
    fail(Error::Kind::argument,
         "'channel_rms' cannot be merged, since the run does not say which channels "
         "each worker has. Ask for it of one worker at a time.");
  }
  std::vector<double> rms(are_split ? 0 : first.result.channel_rms.size());
  std::vector<double> weights(rms.size());
  for (const ShardResult& shard : shards) {
    const auto& own = shard.result.channel_rms;
    if (are_split) rms.insert(rms.end(), own.begin(), own.end());
    for (std::size_t i = 0; i < weights.size(); ++i) {
      if (std::isnan(own[i])) continue;
      rms[i] += own[i] * own[i] * numel_of(shard);
      weights[i] += numel_of(shard);
    }
  }
  for (std::size_t i = 0; i < weights.size(); ++i) rms[i] = std::sqrt(rms[i] / weights[i]);
  return rms;
}

std::vector<ShardResult> in_order_of_parts(std::vector<ShardResult> shards) {
  std::multimap<std::int64_t, ShardResult*> by_part;
  for (ShardResult& one : shards) by_part.emplace(one.placement ? one.placement->part : 0, &one);
  std::vector<ShardResult> ordered;
  ordered.reserve(shards.size());
  for (const auto& [part, one] : by_part) ordered.push_back(std::move(*one));
  return ordered;
}

}  // namespace

Result merged_answer(std::vector<ShardResult> shards, const Request& request) {
  if (shards.size() == 1) return std::move(shards.front().result);
  shards = in_order_of_parts(std::move(shards));
  Result all;
  while (all.extras.size() < request.extras().size()) {
    const std::size_t extra = all.extras.size();
    const Reduction& reduction = request.extras()[extra];
    if (reduction.is_position()) {
      all.extras.push_back(merged_position(shards, request, extra));
    } else if (reduction.op == Reduction::Op::outliers) {
      const HigherMoments moments = merged_moments(shards, extra, reduction.absolute);
      all.extras.insert(all.extras.end(), {moments.kurtosis, moments.skewness});
    } else {
      all.extras.push_back(merged_custom(shards, reduction, extra));
    }
  }
  if (request.needs_channel_rms()) all.channel_rms = merged_channels(shards);
  std::vector<Histogram> histograms;
  std::vector<Histogram> abs_histograms;
  for (auto& [part, shape, placement] : shards) {
    all.summary = merge(all.summary, part.summary);
    if (part.abs_summary)
      all.abs_summary = merge(all.abs_summary.value_or(Summary{}), *part.abs_summary);
    histograms.push_back(std::move(part.histogram));
    abs_histograms.push_back(std::move(part.abs_histogram));
    all.exponents.resize(std::max(all.exponents.size(), part.exponents.size()));
    for (std::size_t i = 0; i < part.exponents.size(); ++i) all.exponents[i] += part.exponents[i];
  }
  if (request.needs_histogram()) all.histogram = merge(histograms);
  if (request.needs_abs_histogram()) all.abs_histogram = merge(abs_histograms);
  return all;
}

}  // namespace tensortap::detail
