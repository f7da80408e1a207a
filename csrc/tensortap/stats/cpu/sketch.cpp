// The pass that computes a sketch. See Note [The sketch].

#include <algorithm>
#include <array>
#include <vector>

#include "tensortap/stats/cpu/passes.h"

namespace tensortap::detail::cpu {
namespace {

using Sketch = std::array<double, sketch_size>;

/// Returns the sequence of signs as 1 and -1, or its negation.
template <typename T>
const T* signs(bool is_negated) {
  static const auto both = [] {
    std::array<std::array<T, sign_offsets + sketch_size>, 2> made{};
    for (std::uint32_t i = 0; i < made[0].size(); ++i) {
      made[0][i] = is_minus(i) ? -1 : 1;
      made[1][i] = -made[0][i];
    }
    return made;
  }();
  return both[is_negated ? 1 : 0].data();
}

/// Adds a block that begins at element `begin`. Its own sums are few enough to be taken in `T`.
template <typename T>
void add_block(const void* data, std::int64_t begin, std::int64_t size, const Indices& indices,
               Sketch& sketch) {
  // A rotated row runs on into the second half, which belongs to the same sums.
  alignas(64) std::array<T, std::size_t{2} * sketch_size> sums{};
  const auto add_signed = loops_for<T>().add_signed;
  std::int64_t left_in_run = indices.length - begin % indices.length;
  std::int64_t index =
      indices.first + begin / indices.length * indices.stride + begin % indices.length;
  for (std::int64_t at = 0; at < size;) {
    const SketchRow row(index / sketch_size);
    const std::int64_t column = index % sketch_size;
    const std::int64_t count = std::min({size - at, left_in_run, sketch_size - column});
    add_signed(static_cast<const char*>(data) + at * sizeof(T), count,
               signs<T>(row.is_negated) + row.first_sign + column,
               sums.data() + row.rotation + column);
    at += count;
    index += count;
    left_in_run -= count;
    if (left_in_run == 0) {
      left_in_run = indices.length;
      index += indices.stride - indices.length;
    }
  }
  for (int i = 0; i < sketch_size; ++i) sketch[i] += sums[i] + sums[i + sketch_size];
}

}  // namespace

template <typename T>
std::vector<double> sketch(const Elements<T>& elements) {
  Indices indices = elements.view.indices;
  if (indices.first < 0) return {};
  const Layout layout(elements.view, /*keeps_order=*/true);
  if (indices.length == 0) indices.length = layout.count();
  const Elements<T> in_order{{elements.view, layout, elements.parallel}};
  std::vector<Sketch> chunks(in_order.chunks());
  in_order.for_each_chunk([&](std::int64_t chunk) {
    Block<T> block;
    in_order.for_each_block(chunk, [&](std::int64_t begin, std::size_t size) {
      add_block<T>(in_order.read_reals(begin, size, block.data), begin,
                   static_cast<std::int64_t>(size), indices, chunks[chunk]);
    });
  });
  std::vector<double> total(sketch_size);
  for (const Sketch& own : chunks) std::ranges::transform(total, own, total.begin(), std::plus<>());
  return total;
}

template std::vector<double> sketch(const Elements<float>&);
template std::vector<double> sketch(const Elements<double>&);

}  // namespace tensortap::detail::cpu
