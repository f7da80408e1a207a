#pragma once

// The hash of the reduction `sketch`.
//
// Note [The sketch]
// A sketch is a CountSketch (Charikar et al., 2002): each finite element is added to one of 256
// sums, or subtracted from it, by a hash of its row-major index in the whole tensor. The distance
// of two sketches estimates that of their tensors, and the sketches of shards add up.
//
// So that vector instructions can do this, the indices are cut into rows of 256. A row's hash
// rotates the row against the sums, and picks its signs from a fixed random sequence.
//
// Runs store sketches, so this hash must never change.

#include <cstdint>

#include "tensortap/stats/arithmetic.h"

namespace tensortap::detail {

constexpr int sketch_size = 256;
/// A row's signs begin at one of this many places of the sequence.
constexpr int sign_offsets = 2048;
constexpr std::uint32_t hash_factors[] = {0x21f0aaad, 0x735a2d97};
constexpr std::uint32_t hash_seed = 0x1e3779b9;

TENSORTAP_SHARED std::uint32_t hashed(std::uint32_t x) {
  constexpr std::uint32_t first = hash_factors[0];
  constexpr std::uint32_t second = hash_factors[1];
  x += hash_seed;
  x = (x ^ x >> 16U) * first;
  x = (x ^ x >> 15U) * second;
  return x ^ x >> 15U;
}

/// Element `i` of a row goes to sum (i + rotation) % 256. It is subtracted if `is_negated` differs
/// from is_minus(first_sign + i).
struct SketchRow {
  TENSORTAP_SHARED explicit SketchRow(std::int64_t row) {
    const std::uint32_t hash = hashed(static_cast<std::uint32_t>(row));
    rotation = hash % sketch_size;
    first_sign = hash / sketch_size % sign_offsets;
    is_negated = hash >> 31U != 0;
  }

  unsigned rotation;
  unsigned first_sign;
  bool is_negated;
};

TENSORTAP_SHARED bool is_minus(std::uint32_t place) { return hashed(~place) >> 31U != 0; }

/// The row-major indices that a shard's elements have in the whole tensor. They are runs of
/// `length` indices, of which the first begins at `first` and each next one `stride` later.
struct Indices {
  std::int64_t first = 0;   ///< It is -1 if the indices are not known. Then there is no sketch.
  std::int64_t length = 0;  ///< With 0, all elements are one run.
  std::int64_t stride = 0;
};

}  // namespace tensortap::detail
