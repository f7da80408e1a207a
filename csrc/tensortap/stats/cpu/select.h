#pragma once

// Radix selection on the bits of floats.

#include <cstdint>

#include "tensortap/stats/cpu/elements.h"

namespace tensortap::detail::cpu {

/// The `count` elements whose bits lie in [low, high].
template <typename Word>
struct Candidates {
  Word low;
  Word high;
  std::int64_t count;
};

template <typename V>
struct Pair {
  V first;
  V second;
};

/// The bits of the candidates of two ranks, which are equal or adjacent, in the order of the bits.
template <typename T>
Pair<WordOf<T>> select(const Elements<T>& elements, Candidates<WordOf<T>> candidates,
                       Pair<std::int64_t> ranks);

template <typename T>
std::int64_t count_between(const Elements<T>& elements, WordOf<T> low, WordOf<T> high);

}  // namespace tensortap::detail::cpu
