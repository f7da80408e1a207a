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

/// These come from within a module's call. Only their own collections have them measured.
constexpr Kinds kinds_of_ops = bit(TensorKind::attention) | bit(TensorKind::activation);

/// A collection that every run has. docs/recording.md says what each one holds.
struct BuiltInCollection {
  std::string_view name;
  Kinds kinds;  ///< The kinds of tensor that can join it without matching a regex.
  /// It is saved by default, unless the program names what to save. A program may also have a
  /// collection of its own by this name, which it has then given a regex.
  bool joins_defaults = false;
};

constexpr std::array<BuiltInCollection, 18> built_in_collections{{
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
    {"vitals", 0, true},
    {"attention", bit(TensorKind::attention), true},
    {"activations", bit(TensorKind::activation), true},
    {"model_inputs", 0, true},
    {"snapshot", 0},
}};

}  // namespace tensortap::detail
