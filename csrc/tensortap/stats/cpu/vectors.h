#pragma once

// SIMD vectors of any width.
//
// Note [One copy for each instruction set]
// The loops are compiled once for each instruction set. If two of those builds shared an inline
// function, the linker would keep only one copy, and an older processor might be given AVX-512
// code. So every function in the loops either is a template on `Isa`, a type that is private to one
// source file, or is always inlined. None calls an inline function of the standard library.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

namespace tensortap::detail::cpu {

template <typename T, std::size_t bytes>
struct VectorOf {
  using Type [[gnu::vector_size(bytes)]] = T;
};
template <typename T, std::size_t bytes>
using Vector = typename VectorOf<T, bytes>::Type;

/// The base class of each `Isa`. One that sets `has_masks` also has `compress` and `count_bits`.
template <std::size_t width>
struct VectorTypes {
  static constexpr std::size_t bytes = width;
  using Floats = Vector<float, width>;
  using Doubles = Vector<double, width>;
  using Ints = Vector<std::int32_t, width>;
  using Words = Vector<std::uint32_t, width>;
  using Longs = Vector<std::uint64_t, width>;
};

/// Reads element `index` of an array of `T` that may have any alignment.
template <typename T>
[[gnu::always_inline]] inline T load(const void* data, std::size_t index = 0) {
  T value;
  std::memcpy(&value, static_cast<const char*>(data) + index * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
[[gnu::always_inline]] inline void store(void* data, std::size_t index, T value) {
  std::memcpy(static_cast<char*>(data) + index * sizeof(T), &value, sizeof(T));
}

template <typename T, std::size_t first, typename V, std::size_t... lane>
[[gnu::always_inline]] inline auto some_lanes(V v, std::index_sequence<lane...> /*lanes*/) {
  return Vector<T, sizeof(T) * sizeof...(lane)>{v[first + lane]...};
}

/// Combines the lanes of `v`, halving the vector each time.
template <typename T, typename V, typename Combine>
[[gnu::always_inline]] inline T fold(V v, Combine combine) {
  if constexpr (sizeof(V) == 2 * sizeof(T)) {
    return combine(T{v[0]}, T{v[1]});
  } else {
    constexpr std::size_t half = sizeof(V) / sizeof(T) / 2;
    constexpr std::make_index_sequence<half> lanes;
    return fold<T>(combine(some_lanes<T, 0>(v, lanes), some_lanes<T, half>(v, lanes)), combine);
  }
}

}  // namespace tensortap::detail::cpu
