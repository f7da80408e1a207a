#pragma once

#include <cstdint>

namespace tensortap::detail {

/// Tells whether an object now lives in a forked child. There, its threads are gone and its locks
/// may be held for ever, so it must be abandoned untouched.
class ForkCheck {
 public:
  ForkCheck();
  bool in_child() const;

 private:
  std::uint64_t generation_;
};

}  // namespace tensortap::detail
