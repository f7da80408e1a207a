#pragma once

#include <list>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace tensortap::detail {

/// Weaves the execution orders of several steps into one.
class NameOrder {
 public:
  NameOrder() = default;
  // The map points into the list.
  NameOrder(NameOrder&&) = default;
  NameOrder& operator=(NameOrder&&) = default;

  /// A new name goes before the next known name of its step, or last if none follows.
  void add(std::span<const std::string_view> names) {
    auto next = names_.end();
    for (auto name = names.rbegin(); name != names.rend(); ++name) {
      if (const auto known = places_.find(*name); known != places_.end()) {
        next = known->second;
      } else {
        next = names_.emplace(next, *name);
        places_.emplace(*next, next);
      }
    }
  }

  const std::list<std::string>& names() const { return names_; }

 private:
  std::list<std::string> names_;
  std::unordered_map<std::string_view, std::list<std::string>::iterator> places_;
};

}  // namespace tensortap::detail
