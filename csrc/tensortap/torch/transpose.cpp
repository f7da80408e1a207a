#include "tensortap/torch/transpose.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "tensortap/stats/cpu/vectors.h"

namespace tensortap::detail {
namespace {

using cpu::load;
using cpu::store;

template <typename T>
constexpr std::size_t lanes = 16 / sizeof(T);

/// Lanes of `a` and `b` in turn, from lane `first` on.
template <std::size_t first, typename V, std::size_t... lane>
V interleave(V a, V b, std::index_sequence<lane...> /*lanes*/) {
  return V{(lane % 2 == 0 ? a : b)[first + lane / 2]...};
}

/// A square of one vector a side. The steps between its rows are in bytes.
template <typename T>
void transpose_square(const std::byte* from, std::size_t from_step, std::byte* to,
                      std::size_t to_step) {
  using V = cpu::Vector<T, 16>;
  constexpr std::size_t side = lanes<T>;
  constexpr std::make_index_sequence<side> all;
  V rows[side];
  for (std::size_t i = 0; i < side; ++i) rows[i] = load<V>(from + i * from_step);
  for (std::size_t done = 1; done < side; done *= 2) {
    V mixed[side];
    for (std::size_t i = 0; i < side / 2; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + side / 2], all);
      mixed[2 * i + 1] = interleave<side / 2>(rows[i], rows[i + side / 2], all);
    }
    for (std::size_t i = 0; i < side; ++i) rows[i] = mixed[i];
  }
  for (std::size_t i = 0; i < side; ++i) store(to + i * to_step, 0, rows[i]);
}

template <typename T>
void transpose_as(const std::byte* from, std::byte* to, std::size_t rows, std::size_t columns) {
  constexpr std::size_t side = lanes<T>;
  // A band of rows fills whole cache lines of the result before it moves on.
  constexpr std::size_t band = 128 / sizeof(T);
  const std::size_t whole_rows = rows / side * side;
  const std::size_t whole_columns = columns / side * side;
  for (std::size_t top = 0; top < whole_rows; top += band) {
    for (std::size_t column = 0; column < whole_columns; column += side) {
      for (std::size_t row = top; row < std::min(top + band, whole_rows); row += side) {
        transpose_square<T>(from + (row * columns + column) * sizeof(T), columns * sizeof(T),
                            to + (column * rows + row) * sizeof(T), rows * sizeof(T));
      }
    }
  }
  const auto rest = [&](std::size_t first_row, std::size_t first_column, std::size_t end_column) {
    for (std::size_t row = first_row; row < rows; ++row) {
      for (std::size_t column = first_column; column < end_column; ++column) {
        store(to, column * rows + row, load<T>(from, row * columns + column));
      }
    }
  };
  rest(whole_rows, 0, whole_columns);
  rest(0, whole_columns, columns);
}

}  // namespace

void transpose(const std::byte* from, std::byte* to, std::size_t rows, std::size_t columns,
               std::size_t element_bytes) {
  if (element_bytes == 2) {
    transpose_as<std::uint16_t>(from, to, rows, columns);
  } else {
    transpose_as<std::uint32_t>(from, to, rows, columns);
  }
}

}  // namespace tensortap::detail
