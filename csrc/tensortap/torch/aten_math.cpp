#include "tensortap/torch/aten_math.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "tensortap/stats/cpu/elements.h"
#include "tensortap/torch/tensors.h"

namespace tensortap::detail::aten {
namespace {

constexpr double infinity = HUGE_VAL;

bool is_single(const at::Tensor& x) { return x.scalar_type() == at::kFloat; }

at::Tensor bits_of(const at::Tensor& x) { return x.view(is_single(x) ? at::kInt : at::kLong); }

void split(const Piece& piece, std::int64_t most, std::vector<Piece>& into) {
  const at::Tensor& tensor = piece.tensor;
  if (tensor.numel() <= most) return into.push_back(piece);
  std::int64_t dimension = 0;
  while (tensor.size(dimension) == 1) ++dimension;
  const std::int64_t size = tensor.size(dimension);
  const std::int64_t length = std::max<std::int64_t>(most / (tensor.numel() / size), 1);
  const bool is_channel = std::cmp_equal(dimension, channel_dimension(tensor.dim()));
  for (std::int64_t start = 0; start < size; start += length) {
    split({tensor.narrow(dimension, start, std::min(length, size - start)),
           piece.first_channel + (is_channel ? start : 0)},
          most, into);
  }
}

/// Turns the bits of floats into integers of the same order, and those back into the bits.
at::Tensor flip_negatives(const at::Tensor& bits) {
  const bool single = bits.scalar_type() == at::kInt;
  const std::int64_t magnitude = single ? INT32_MAX : INT64_MAX;
  return bits.bitwise_right_shift(single ? 31 : 63).bitwise_and_(magnitude).bitwise_xor_(bits);
}

/// How often each number below `size` occurs among the int64 `indices`.
at::Tensor count_each(const at::Tensor& indices, std::int64_t size) {
  const at::TensorOptions ints = indices.options().dtype(at::kInt);
  return at::zeros({size}, ints)
      .scatter_add_(0, indices, at::ones({1}, ints).expand(indices.sizes()))
      .to(at::kLong);
}

/// The range that the grid should cover.
std::pair<at::Tensor, at::Tensor> bulk_of(const at::Tensor& sample, const at::Tensor& min,
                                          const at::Tensor& max) {
  const at::Tensor usable = sample.isfinite().logical_and(sample.ne(0));
  const at::Tensor count = usable.sum(0, /*keepdim=*/true);
  const at::Tensor sorted = std::get<0>(sample.masked_fill(usable.logical_not(), infinity).sort());
  const at::Tensor trimmed = count.bitwise_right_shift(4).clamp(1, most_trimmed);
  const at::Tensor lowest = sorted.gather(0, trimmed);
  const at::Tensor highest = sorted.gather(0, count.sub(1).sub(trimmed).clamp_min(0));
  const at::Tensor margin = highest.sub(lowest).mul(bulk_margin);
  const at::Tensor trusted = count.ge(least_sample).logical_and(highest.gt(lowest));
  return {lowest.sub(margin).maximum(min).where(trusted, min),
          highest.add(margin).minimum(max).where(trusted, max)};
}

/// Keeps the exponent bits, which is exact where log2 and exp2 are not.
at::Tensor without_fraction(const at::Tensor& x) {
  const std::int64_t exponent_bits = is_single(x) ? 0x7f800000 : 0x7ff0000000000000;
  return bits_of(x).bitwise_and(exponent_bits).view(x.scalar_type());
}

}  // namespace

std::vector<Piece> pieces_of(const at::Tensor& tensor) {
  std::vector<Piece> pieces;
  split({tensor}, std::clamp<std::int64_t>(tensor.numel() / 8, 1U << 19U, 1U << 23U), pieces);
  return pieces;
}

at::Tensor sample_positions(std::int64_t count, c10::Device device) {
  const at::Tensor fractions = at::arange(1, sample_size + 1, at::device(device).dtype(at::kLong))
                                   .mul(golden_step)
                                   .bitwise_and(golden_unit - 1);
  return fractions.mul(count % golden_unit)
      .div(golden_unit, "trunc")
      .add(fractions, count / golden_unit);
}

at::ScalarType reals_for(const at::Tensor& tensor, bool has_float64) {
  return !has_float64 || cpu::fits_float(dtype_of(tensor)) ? at::kFloat : at::kDouble;
}

at::Tensor flat_reals(const at::Tensor& tensor, bool absolute, bool has_float64) {
  const at::ScalarType type = reals_for(tensor, has_float64);
  if (tensor.is_complex()) {
    const at::Tensor parts = at::view_as_real(tensor).to(type);
    return parts.select(-1, 0).hypot(parts.select(-1, 1)).reshape(-1);
  }
  const at::Tensor values = tensor.to(type).reshape(-1);
  return absolute ? values.abs() : values;
}

at::Tensor power_below(const at::Tensor& x) {
  return without_fraction(x).clamp_min(is_single(x) ? 0x1p-126 : 0x1p-1022);
}

at::Tensor grid_of(const at::Tensor& sample, const at::Tensor& min, const at::Tensor& max,
                   Resolution resolution) {
  if (is_single(sample))
    resolution = {std::min(resolution.digits, 23), std::max(resolution.least_exponent, -126)};
  const auto [low, high] = bulk_of(sample.to(min.scalar_type()), min, max);
  const at::Tensor to_cover =
      without_fraction(high.div(bulk_widths).sub(low.div(bulk_widths))).mul(2);
  const at::Tensor to_resolve =
      without_fraction(low.neg().maximum(high)).mul(std::ldexp(1.0, 1 - resolution.digits));
  const at::Tensor width =
      to_cover.maximum(to_resolve).clamp_min(std::ldexp(1.0, resolution.least_exponent));
  const auto bin = [&](const at::Tensor& x) { return x.div(width).floor(); };
  const at::Tensor centred = bin(low).add(bin(high)).sub(grid_bins - 2).div(2).floor();
  const at::Tensor first = centred.minimum(bin(max).sub(grid_bins - 1)).maximum(bin(min));
  return at::stack({width, first}).view(-1);
}

at::Tensor count_bins(const at::Tensor& values, const at::Tensor& grid) {
  const at::Tensor own = grid.to(values.scalar_type());
  at::Tensor bins = values.div(own[0]);
  bins.masked_fill_(bins.eq(0).logical_and_(values.lt(0)), -1);  // The quotient underflowed.
  bins.floor_().sub_(own[1]).clamp_(0, grid_bins - 1);
  // With nothing finite the grid is NaN, and this keeps every index in range then too.
  bins.masked_fill_(values.isfinite().logical_not_(), grid_bins);
  return count_each(bins.to(at::kLong), grid_bins + 1).slice(0, 0, grid_bins);
}

std::pair<at::Tensor, at::Tensor> product_of(const at::Tensor& values) {
  constexpr std::int64_t group = 64;  // So many fractions below 2 cannot overflow.
  const int fraction_bits = is_single(values) ? 23 : 52;
  const int bias = is_single(values) ? 127 : 1023;
  at::Tensor fractions = values.nan_to_num(1, 1, 1);
  at::Tensor exponent = at::zeros({1}, values.options().dtype(at::kLong));
  while (true) {
    const at::Tensor powers = power_below(fractions);
    exponent.add_(bits_of(powers).bitwise_right_shift(fraction_bits).sub_(bias).sum());
    fractions = fractions.div(powers);
    if (fractions.numel() == 1) return {fractions, exponent};
    const std::int64_t padding = (group - fractions.numel() % group) % group;
    fractions = at::constant_pad_nd(fractions, {0, padding}, 1).view({-1, group}).prod(1);
  }
}

at::Tensor select_ranks(std::span<const Piece> pieces, const at::Tensor& ranks, bool absolute,
                        bool has_float64) {
  constexpr int digit_bits = 16;
  constexpr std::int64_t digits = 1U << 16U;
  const at::ScalarType type = reals_for(pieces[0].tensor, has_float64);
  std::vector<at::Tensor> keys;
  for (const at::Tensor& rank : ranks.split(1)) {
    // The lowest value that the key's leading digits can still have.
    at::Tensor lowest = at::full({1}, -digits / 2, ranks.options());
    for (int shift = (type == at::kFloat ? 32 : 64) - digit_bits; shift >= 0; shift -= digit_bits) {
      // The first count is of all smaller keys, and the last of all larger ones.
      at::Tensor counts = at::zeros({digits + 2}, ranks.options());
      for (const Piece& piece : pieces) {
        const at::Tensor values = flat_reals(piece.tensor, absolute, has_float64)
                                      .nan_to_num(infinity, infinity, infinity);
        at::Tensor heads =
            flip_negatives(bits_of(values)).to(at::kLong).bitwise_right_shift_(shift);
        heads.clamp_(lowest.sub(1), lowest.add(digits)).sub_(lowest.sub(1));
        counts.add_(count_each(heads, digits + 2));
      }
      lowest = lowest.add(counts.cumsum(0).le(rank).sum()).sub(1).mul(shift > 0 ? digits : 1);
    }
    keys.push_back(lowest);
  }
  return flip_negatives(at::cat(keys).to(type == at::kFloat ? at::kInt : at::kLong)).view(type);
}

at::Tensor live_channels(const at::Tensor& tensor, bool has_float64) {
  if (tensor.dim() == 0) return flat_reals(tensor, false, has_float64).ne(0).sum();
  const auto channel = static_cast<std::int64_t>(channel_dimension(tensor.dim()));
  std::vector<std::int64_t> others;
  for (std::int64_t i = 0; i < tensor.dim(); ++i) {
    if (i != channel) others.push_back(i);
  }
  const bool can_compare = tensor.is_floating_point() && tensor.element_size() > 1;
  const at::Tensor live = at::zeros({tensor.size(channel)}, tensor.options().dtype(at::kBool));
  for (const auto& [piece, first] : pieces_of(tensor)) {
    const at::Tensor nonzero =
        (can_compare ? piece : flat_reals(piece, false, has_float64).view(piece.sizes())).ne(0);
    live.narrow(0, first, piece.size(channel))
        .logical_or_(others.empty() ? nonzero : nonzero.any(others));
  }
  return live.sum();
}

}  // namespace tensortap::detail::aten
