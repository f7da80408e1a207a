#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "tensortap/base/tensor_info.h"

namespace tensortap::detail {

/// A set of tensor kinds, with one bit for each.
using Kinds = std::uint32_t;

/// Returns the set that holds only `kind`.
constexpr Kinds bit(TensorKind kind) { return Kinds{1} << static_cast<int>(kind); }

/// A collection that every run has. docs/recording.md says what each one holds.
struct BuiltInCollection {
  std::string_view name;
  Kinds kinds;  ///< The kinds of tensor that can join it without matching a regex.
};

constexpr std::array<BuiltInCollection, 15> built_in_collections{{
    {"weights", bit(TensorKind::parameter)},
    {"biases", bit(TensorKind::parameter)},
    {"buffers", bit(TensorKind::buffer)},
    {"gradients", bit(TensorKind::gradient)},
    {"inputs", bit(TensorKind::input)},
    {"outputs", bit(TensorKind::output)},
    {"layers", bit(TensorKind::input) | bit(TensorKind::output)},
    {"activation_gradients", bit(TensorKind::activation_gradient)},
    {"optimizer_state", bit(TensorKind::optimizer_state)},
    {"updates", bit(TensorKind::update)},
    {"losses", 0},
    {"scalars", bit(TensorKind::saved_scalar)},
    {"default", 0},
    {"vitals", 0},
    {"snapshot", 0},
}};

}  // namespace tensortap::detail
