#pragma once

// smdebug stores no kinds and no layers. They are read off its names here, and nowhere else.

#include <map>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "tensortap/base/pattern.h"
#include "tensortap/base/tensor_info.h"
#include "tensortap/store/smdebug/json_files.h"

namespace tensortap::detail::smdebug {

/// A record's name, such as `smdebug/reductions/abs_max/x`, in its parts.
struct Tag {
  explicit Tag(std::string_view name);
  std::string text() const;

  std::string tensor;
  std::string reduction;  ///< Empty for the value itself.
};

/// The collections of all of a run's collections files.
class Collections {
 public:
  /// Returns the patterns that cannot be used.
  std::vector<std::string> add(const std::vector<ListedCollection>& listed);

  bool lists(const std::string& name) const { return collections_.contains(name); }

  /// A tensor that has a gradient is a parameter, whatever its name.
  TensorInfo describe(const std::string& name, bool has_gradient) const;

 private:
  struct Members {
    std::unordered_set<std::string> names;
    std::map<std::string, Pattern> patterns;
  };
  std::map<std::string, Members> collections_;
  std::size_t patterns_ = 0;
};

}  // namespace tensortap::detail::smdebug
