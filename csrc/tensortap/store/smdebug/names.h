#pragma once

// smdebug does not store a tensor's kind or layer. This file infers both from the tensor's name.

#include <map>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "tensortap/base/pattern.h"
#include "tensortap/base/tensor_info.h"
#include "tensortap/store/smdebug/json_files.h"

namespace tensortap::detail::smdebug {

/// Splits a record's name, such as `smdebug/reductions/abs_max/x`, into a tensor and a reduction.
struct Tag {
  explicit Tag(std::string_view name);
  std::string text() const;

  std::string tensor;
  std::string reduction;  ///< Empty for the value itself.
};

/// The collections of all of a run's collections files.
class Collections {
 public:
  /// Adds the collections of one file. Returns the patterns that cannot be used.
  std::vector<std::string> add(const std::vector<ListedCollection>& listed);

  bool lists(const std::string& name) const { return collections_.contains(name); }

  /// Returns the tensor's kind, layer and collections. A tensor that has a gradient counts as a
  /// parameter, unless it is named as a layer's input or output.
  TensorInfo describe(const std::string& name, bool has_gradient) const;

 private:
  /// A pattern from a file must not stall the reader. Once a search has exceeded its limit, the
  /// pattern is not tried again, and its collection holds only the names that the file lists.
  struct ListedPattern {
    bool matches(const std::string& name) const;

    Pattern pattern;
    mutable bool too_slow = false;
  };
  struct Members {
    std::unordered_set<std::string> names;
    std::map<std::string, ListedPattern> patterns;
  };
  std::map<std::string, Members> collections_;
  std::size_t patterns_ = 0;
};

}  // namespace tensortap::detail::smdebug
