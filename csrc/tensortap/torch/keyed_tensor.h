#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace tensortap {

/// A tensor among a module's inputs or outputs. Its key gives its place: "0", "1.0", "logits".
struct KeyedTensor {
  std::string key;
  at::Tensor tensor;
};

using KeyedTensors = std::vector<KeyedTensor>;

}  // namespace tensortap
