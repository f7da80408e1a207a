#pragma once

// Reads a View of any dtype and any strides as blocks of float or double.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "tensortap/stats/cpu/kernels.h"
#include "tensortap/stats/cpu/vectors.h"
#include "tensortap/stats/reduce.h"

namespace tensortap::detail::cpu {

/// One dimension of a view. The stride counts elements.
struct Axis {
  std::int64_t size;
  std::int64_t stride;
};

/// Returns the axes of a view, starting with the last dimension.
std::vector<Axis> axes_of(const View& view);

/// Sorts the axes by increasing stride, and joins those that are contiguous with each other. The
/// result is never empty.
std::vector<Axis> in_memory_order(std::vector<Axis> axes);

/// Returns the offset of element `index`, where the first axis varies fastest.
std::int64_t offset_of(const std::vector<Axis>& axes, std::int64_t index);

/// Where the elements of a view lie in memory. For a row-major view it allocates nothing.
class Layout {
 public:
  /// With `keeps_order`, the elements are read in row-major order, even if that is slower.
  explicit Layout(const View& view, bool keeps_order = false);

  std::int64_t count() const { return count_; }
  /// Whether the elements fill one range of memory, in whatever order.
  bool dense() const { return axes_.empty(); }
  bool is_row_major() const { return logical_.empty(); }
  /// The axes in the order of reading. They are empty if the view is dense.
  const std::vector<Axis>& axes() const { return axes_; }

  std::int64_t row_major_offset(std::int64_t index) const {
    return logical_.empty() ? index : offset_of(logical_, index);
  }

 private:
  std::int64_t count_ = 1;
  std::vector<Axis> logical_;
  std::vector<Axis> axes_;
};

/// Whether float holds every value of the dtype. Other dtypes are reduced as double.
bool fits_float(DType dtype);

/// A buffer for one block of elements.
template <typename T>
struct alignas(64) Block {
  T data[block_size + keep_slack];
};

/// A thread takes one chunk at a time. The size is fixed, so that sums do not depend on the number
/// of threads.
constexpr std::int64_t chunk_size = 32 * block_size;

template <typename T>
constexpr WordOf<T> magnitude_bits = std::numeric_limits<WordOf<T>>::max() / 2;
template <typename T>
constexpr auto infinity_bits = __builtin_bit_cast(WordOf<T>, std::numeric_limits<T>::infinity());

/// A block of elements, and the loops that can read it.
template <typename T>
struct LoadedBlock {
  const void* data;
  std::size_t size;
  const Loops<T>& loops;
};

/// What a pass on the CPU reads. It refers to the view and the layout, which must outlive it.
struct Input {
  const View& view;
  const Layout& layout;
  ParallelFor parallel;
  bool absolute;  ///< Whether to read the absolute values.
};

/// The stored elements of a view, or their absolute values, as blocks of float or double.
template <typename T>
struct Elements : Input {
  /// Reads up to `block_size` elements, in place if the view allows it or else into `buffer`.
  LoadedBlock<T> read(std::int64_t begin, std::size_t size, T* buffer) const;
  /// Like `read`, but the elements are always values of `T`, never 16-bit floats.
  const void* read_reals(std::int64_t begin, std::size_t size, T* buffer) const;

  /// Writes the `sample_size` values that `choose_grid` needs.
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
};

extern template struct Elements<float>;
extern template struct Elements<double>;

/// Returns use(elements), where `elements` reads the input as float or double, as its dtype needs.
template <typename Use>
auto with_elements(const Input& input, const Use& use) {
  return fits_float(input.view.dtype) ? use(Elements<float>{input}) : use(Elements<double>{input});
}

/// Calls add(state, x) for each finite element, and returns the State of each chunk for the caller
/// to combine. It does not visit the view's implicit zeros.
template <typename State, typename Add>
std::vector<State> accumulate_finite(const Input& input, const Add& add) {
  return with_elements(input, [&]<typename T>(const Elements<T>& elements) {
    std::vector<State> states(elements.chunks());
    elements.for_each_chunk([&](std::int64_t chunk) {
      Block<T> block;
      State state{};
      elements.for_each_block(chunk, [&](std::int64_t begin, std::size_t size) {
        const void* data = elements.read_reals(begin, size, block.data);
        for (std::size_t i = 0; i < size; ++i) {
          if (const T x = load<T>(data, i); std::isfinite(x)) add(state, x);
        }
      });
      states[chunk] = state;
    });
    return states;
  });
}

}  // namespace tensortap::detail::cpu
