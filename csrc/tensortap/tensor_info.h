#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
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

}  // namespace tensortap::detail
