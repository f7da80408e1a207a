#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#include "tensortap/stats/cpu/kernels.h"
#include "tensortap/stats/cpu/layout.h"
#include "tensortap/stats/reduce.h"

namespace tensortap::detail::cpu {

/// Whether float holds every value of the dtype. Other dtypes are reduced as double.
bool fits_float(DType dtype);

/// Room for one block of elements.
template <typename T>
struct alignas(64) Block {
  T data[block_size + keep_slack];
};

/// The unit of work for a thread. It is fixed, so that sums do not depend on the thread count.
constexpr std::int64_t chunk_size = 32 * block_size;

template <typename T>
constexpr WordOf<T> magnitude_bits = std::numeric_limits<WordOf<T>>::max() / 2;
template <typename T>
constexpr auto infinity_bits = __builtin_bit_cast(WordOf<T>, std::numeric_limits<T>::infinity());

/// Element `index` of a block, which may have any alignment.
template <typename T>
T element(const void* block, std::size_t index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(block) + index * sizeof(T), sizeof(T));
  return value;
}

/// A block of elements, and the loops that can read it.
template <typename T>
struct Reading {
  const void* data;
  std::size_t size;
  const Loops<T>& loops;
};

/// The stored elements of a view, or their absolute values, as blocks of float or double.
template <typename T>
struct Elements {
  /// Up to `block_size` elements, in place if the view allows it and else in `buffer`.
  Reading<T> read(std::int64_t begin, std::size_t size, T* buffer) const;
  /// The same, but always as values of `T`.
  const void* read_reals(std::int64_t begin, std::size_t size, T* buffer) const;

  /// Fills `sample_size` values for `choose_grid`.
  void sample(double* out) const;

  std::int64_t chunks() const { return (layout.count() + chunk_size - 1) / chunk_size; }

  /// Calls task(chunk) for each chunk, on several threads if there are any.
  template <typename Task>
  void for_each_chunk(const Task& task) const {
    if (parallel != nullptr && chunks() > 1) {
      parallel(chunks(), std::cref(task));
    } else {
      for (std::int64_t chunk = 0; chunk < chunks(); ++chunk) task(chunk);
    }
  }

  /// Calls visit(begin, size) for each block of a chunk.
  template <typename Visit>
  void for_each_block(std::int64_t chunk, const Visit& visit) const {
    constexpr auto step = static_cast<std::int64_t>(block_size);
    const std::int64_t end = std::min(layout.count(), (chunk + 1) * chunk_size);
    for (std::int64_t begin = chunk * chunk_size; begin < end; begin += step) {
      visit(begin, static_cast<std::size_t>(std::min(step, end - begin)));
    }
  }

  const View& view;
  const Layout& layout;
  ParallelFor parallel;
  bool absolute;
};

extern template struct Elements<float>;
extern template struct Elements<double>;

}  // namespace tensortap::detail::cpu
