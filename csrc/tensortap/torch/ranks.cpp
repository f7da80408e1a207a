#include "tensortap/torch/ranks.h"

#include "tensortap/base/text.h"
#include "tensortap/torch/tensors.h"

namespace tensortap::detail {
namespace {

// The reader then tells replicas from shards by their contents.
const Placement unknown{.parts = 0};

// Whether it belongs to the model, and not to this rank's batch.
bool is_of_model(const Slot& slot) {
  using enum TensorKind;
  const TensorKind kind = slot.base.kind;
  return kind == parameter || kind == buffer || kind == gradient || kind == optimizer_state ||
         kind == update;
}

}  // namespace

std::optional<Shard> Ranks::shard_of(const at::Tensor& tensor) const {
  return has_python_dispatch(tensor) && find_shard_.find ? find_shard_.find(tensor) : std::nullopt;
}

bool Ranks::is_in_flight(const at::Tensor& tensor) const {
  return has_python_dispatch(tensor) && !tensor.is_cpu() && find_shard_.is_in_flight &&
         find_shard_.is_in_flight(tensor);
}

at::Tensor Ranks::local(const at::Tensor& tensor) const {
  const auto shard = shard_of(tensor);
  return shard ? shard->local : tensor;
}

void Ranks::place(Slot& slot) const {
  if (!are_many_) return;
  const bool may_be_shared = shares_activations_ || is_of_model(slot);
  Catalog::place(slot, may_be_shared ? std::optional(unknown) : std::nullopt);
}

at::Tensor Ranks::place(Slot& slot, const at::Tensor& tensor) {
  const auto shard = shard_of(tensor);
  if (!shard) {
    place(slot);
    return tensor;
  }
  if (shard->is_addend) {
    Catalog::place(slot, std::nullopt);
    warnings_.once("addend", concat(quote(slot.base.name),
                                    ", and any like it, is a sum that the ranks have not yet "
                                    "formed, so each saves its own addend. For the sum, pass its "
                                    "full_tensor() to save_tensor."));
  } else if (!shard->placement) {
    place(slot);
  } else {
    // Beyond a smaller mesh, other ranks hold the same part of another batch.
    const bool is_sure = shard->spans_all_ranks || is_of_model(slot);
    Catalog::place(slot, is_sure ? *shard->placement : unknown);
  }
  return shard->local;
}

}  // namespace tensortap::detail
