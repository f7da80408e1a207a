#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tensortap::detail {

constexpr std::size_t max_name_bytes = 4096;

/// What a tensor is to the model. The values must equal those in proto/run.proto.
enum class TensorKind : std::uint8_t {
  saved_tensor,
  saved_scalar,
  input,
  output,
  parameter,
  buffer,
  gradient,
  activation_gradient,
  optimizer_state,
  update,
  snapshot,    ///< A part of an incident's snapshot. Readers list it only on request.
  attention,   ///< A number for each head of an attention op.
  activation,  ///< The result of an activation function that is no module of its own.
};

constexpr std::string_view name_of(TensorKind kind) {
  constexpr std::array<std::string_view, 13> names{
      "tensor",          "scalar", "input",    "output",
      "parameter",       "buffer", "gradient", "activation_gradient",
      "optimizer_state", "update", "snapshot", "attention",
      "activation"};
  return names[static_cast<std::size_t>(kind)];
}

/// Says which shard of a distributed tensor a rank holds. Ranks with the same `part` hold replicas
/// of one shard.
struct Placement {
  std::int64_t part = 0;
  std::int64_t parts = 1;
  std::vector<std::int64_t> whole_shape;

  bool operator==(const Placement&) const = default;
};

/// The properties of a tensor that stay the same from step to step.
struct TensorInfo {
  std::string name;
  TensorKind kind = TensorKind::saved_tensor;
  std::string layer;
  std::string layer_class;
  std::optional<std::int64_t> call;
  std::string key;  ///< Its name within the layer or call: "weight", "output_0".
  std::vector<std::string> collections;
  std::vector<std::string> aliases;
  std::optional<Placement> placement;  ///< Empty if the tensor belongs to this rank alone.
  // These two are about a parameter. Each is set from the first time that it holds.
  bool is_trainable = false;  ///< It has required a gradient in a forward pass of training.
  bool is_optimized = false;  ///< A registered optimizer that holds it has stepped.

  bool operator==(const TensorInfo&) const = default;
};

/// Whether such a tensor belongs to the model, and not to one rank's batch.
constexpr bool is_of_model(TensorKind kind) {
  using enum TensorKind;
  return kind == parameter || kind == buffer || kind == gradient || kind == optimizer_state ||
         kind == update;
}
/// Whether a parameter is a bias, judging by `key`, the last part of its name.
bool is_bias(std::string_view key);
/// Whether the name holds the word "loss", as `train/loss` and `valLoss` do and `glossary` does
/// not.
bool names_a_loss(std::string_view name);
/// Whether the name holds a word such as "val" or "test", as that of a validation loss does.
bool names_a_validation(std::string_view name);
/// Whether a module of this class is an activation function.
bool is_activation(std::string_view class_name);

/// How many elements of a tensor were Inf, finite and zero at one step.
struct InfCounts {
  std::int64_t infs = 0;
  std::int64_t finite = 0;
  std::int64_t zeros = 0;
};

/// Whether the Inf values that a tensor holds at these steps are intentional, as in an attention
/// mask. They are if all its other elements are zero, if it has Inf beside finite values at each of
/// several steps, or if it is a parameter or a buffer that has had them from the start. An Inf in a
/// loss, a gradient or the optimizer's tensors is never intentional. The watch, the rules and the
/// report all ask this function.
bool holds_mask(TensorKind kind, bool is_loss, std::span<const InfCounts> steps);

}  // namespace tensortap::detail
