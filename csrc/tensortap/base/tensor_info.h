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

/// The numbers are those of proto/run.proto.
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
};

constexpr std::string_view name_of(TensorKind kind) {
  constexpr std::array<std::string_view, 10> names{
      "tensor",          "scalar", "input",    "output",
      "parameter",       "buffer", "gradient", "activation_gradient",
      "optimizer_state", "update"};
  return names[static_cast<std::size_t>(kind)];
}

/// Ranks that name the same part of a tensor hold replicas. Other parts are other shards.
struct Placement {
  std::int64_t part = 0;
  std::int64_t parts = 1;
  std::vector<std::int64_t> whole_shape;

  bool operator==(const Placement&) const = default;
};

/// What stays the same about a tensor from step to step.
struct TensorInfo {
  std::string name;
  TensorKind kind = TensorKind::saved_tensor;
  std::string layer;
  std::string layer_class;
  std::optional<std::int64_t> call;
  std::string key;  ///< Its name within the layer or call: "weight", "output_0".
  std::vector<std::string> collections;
  std::vector<std::string> aliases;
  std::optional<Placement> placement;  ///< None for data of this rank's own.
};

/// Whether a parameter of this key, the last part of its name, is a bias.
bool is_bias(std::string_view key);
/// Whether the name holds the word "loss", as `train/loss` and `valLoss` do and `glossary` does
/// not.
bool names_a_loss(std::string_view name);
/// Whether a module of this class is an activation function.
bool is_activation(std::string_view class_name);

/// How many elements of a tensor were Inf, finite and zero at one step.
struct InfCounts {
  std::int64_t infs = 0;
  std::int64_t finite = 0;
  std::int64_t zeros = 0;
};

/// Whether the Inf values that a tensor holds at these steps are meant, as in an attention mask.
/// They are if all its other elements are zero, or if it has Inf beside finite values at each of
/// several steps. An Inf in a loss, a gradient or the optimizer's tensors is never meant. The
/// watch, the rules and the report all ask this function.
bool holds_mask(TensorKind kind, bool is_loss, std::span<const InfCounts> steps);

}  // namespace tensortap::detail
