#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "tensortap/base/tensor_info.h"

namespace tensortap::detail {

/// Where a module stands in its model.
struct ModulePath {
  std::string model_name;  ///< As given on registering, or empty.
  std::string root_class;
  std::string path;  ///< Empty for the root.
};

/// How tensors are named. docs/recording.md gives this scheme; a subclass may replace it.
class Naming {
 public:
  virtual ~Naming() = default;

  virtual std::string layer(const ModulePath& module) const;
  /// `key` is such as "output_0" or "input_mask".
  virtual std::string of_call(const ModulePath& module, std::int64_t call,
                              std::string_view key) const;
  /// Of a parameter or a buffer.
  virtual std::string of_state(const ModulePath& module, std::string_view key) const;
  /// Of a gradient, an update or an optimizer's state, from the name of what it belongs to.
  virtual std::string derived(TensorKind kind, const std::string& source,
                              std::string_view key) const;
  virtual std::string saved(TensorKind kind, const std::string& given) const;
  /// For a name that comes again in one step; `count` starts at 1.
  virtual std::string repeated(const std::string& name, std::int64_t count) const;
};

}  // namespace tensortap::detail
