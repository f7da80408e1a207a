#pragma once

#include <cstddef>

namespace tensortap::detail {

/// Note [Cold caches]: a step sweeps the caches, so all that we touch once a step has to come from
/// memory. That is most of our cost on a model of small layers, unless it is asked for early.
/// Any address will do, even null.
template <typename Object>
void prefetch(const Object* object, std::size_t bytes = sizeof(Object)) {
  constexpr std::size_t line = 64;
  for (std::size_t offset = 0; offset < bytes; offset += line) {
    __builtin_prefetch(reinterpret_cast<const char*>(object) + offset);
  }
}

}  // namespace tensortap::detail
