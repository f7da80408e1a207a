#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "tensortap/base/tensor_info.h"

namespace tensortap::detail {

struct Layer;

/// Where a module is in its model.
struct ModulePath {
  std::string model_name;  ///< The name that the model was registered with, or empty.
  std::string root_class;
  std::string path;  ///< Such as "blocks.0.fc". It is empty for the root.
};

/// Gives layers and tensors the names that docs/recording.md describes. A frontend that needs
/// other names derives from it.
class Naming {
 public:
  virtual ~Naming() = default;

  virtual std::string layer(const ModulePath& module) const;
  /// Names an input or an output. `key` is such as "output_0" or "input_mask".
  virtual std::string of_call(const ModulePath& module, std::int64_t call,
                              std::string_view key) const;
  /// Names a parameter or a buffer.
  virtual std::string of_state(const ModulePath& module, std::string_view key) const;
  /// Names a gradient, an update or an optimizer's state after the tensor that it belongs to.
  virtual std::string derived(TensorKind kind, const std::string& source,
                              std::string_view key) const;
  /// Names a value that the user saves.
  virtual std::string saved(TensorKind kind, const std::string& given) const;
  /// Names the second and later values of one tensor in a step. `count` starts at 1.
  virtual std::string repeated(const std::string& name, std::int64_t count) const;

  /// Offers another name for a tensor whose name is taken. `attempt` starts at 2. If it offers
  /// none, the two tensors share the name.
  virtual std::optional<std::string> alternative(const std::string& taken, int attempt) const;

  /// May replace the key of an input or an output by one that is unique among all of the layer's
  /// calls in the current step. By default, each call has keys of its own.
  virtual std::optional<std::string> key_across_calls(const Layer& layer, std::int64_t call,
                                                      TensorKind kind, std::string_view key);
};

}  // namespace tensortap::detail
