#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <utility>

#include "tensortap/recorder/catalog.h"
#include "tensortap/torch/sources.h"

namespace tensortap::detail {

/// Finds this rank's part of a tensor, and notes where it lies among the ranks. It never talks to
/// another rank.
class Ranks {
 public:
  Ranks(std::int64_t world_size, ShardFinder find_shard, Warnings& warnings)
      : are_many_(world_size > 1), find_shard_(std::move(find_shard)), warnings_(warnings) {}

  bool are_many() const { return are_many_; }
  /// From now on, other ranks may hold the same activations.
  void expect_shared_activations() { shares_activations_ = true; }

  /// The tensor itself, unless it is distributed.
  at::Tensor local(const at::Tensor& tensor) const;
  /// Whether a collective on a device is still writing it. Waiting for that would keep the
  /// communication from overlapping with the next layers, which only a saved value is worth.
  bool is_in_flight(const at::Tensor& tensor) const;
  /// Like `local`, of a value that will be saved in `slot`.
  at::Tensor place(Slot& slot, const at::Tensor& tensor);
  /// For a value that is not distributed, or of which only a summary is left.
  void place(Slot& slot) const;

 private:
  std::optional<Shard> shard_of(const at::Tensor& tensor) const;

  bool are_many_;
  bool shares_activations_ = false;
  ShardFinder find_shard_;
  Warnings& warnings_;
};

}  // namespace tensortap::detail
