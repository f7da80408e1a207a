#pragma once

#include <cstdint>

namespace tensortap::detail {

/// The parts of a step, in their order.
enum class Section : std::uint8_t { state, flow, optimizer };

/// Numbers the tensors of a step, so that a reader can list them in execution order.
class Order {
 public:
  std::uint64_t next(Section section) {
    return std::uint64_t{static_cast<std::uint8_t>(section)} << 28U | count_++;
  }
  void restart() { count_ = 0; }

 private:
  std::uint64_t count_ = 0;
};

}  // namespace tensortap::detail
