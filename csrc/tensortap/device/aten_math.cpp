#include "tensortap/device/aten_math.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <vector>

#include "tensortap/device/tensors.h"
#include "tensortap/stats/cpu/elements.h"
#include "tensortap/stats/cuda/kernels.h"

namespace tensortap::detail::aten {
namespace {

constexpr double infinity = HUGE_VAL;

bool is_single(const at::Tensor& x) { return x.scalar_type() == at::kFloat; }

at::Tensor bits_of(const at::Tensor& x) { return x.view(is_single(x) ? at::kInt : at::kLong); }

/// The `sample_position`s.
at::Tensor sample_positions(const at::Tensor& values) {
  const at::Tensor fractions = at::arange(1, sample_size + 1, values.options().dtype(at::kLong))
                                   .mul(golden_step)
                                   .bitwise_and(golden_unit - 1);
  const std::int64_t count = values.numel();
  return fractions.mul(count % golden_unit)
      .div(golden_unit, "trunc")
      .add(fractions, count / golden_unit);
}

/// The range that the grid should cover.
std::pair<at::Tensor, at::Tensor> bulk_of(const at::Tensor& values, const at::Tensor& min,
                                          const at::Tensor& max) {
  const at::Tensor sample = values.index_select(0, sample_positions(values)).to(min.scalar_type());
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

at::Tensor flat_reals(const at::Tensor& tensor, bool absolute, bool has_float64) {
  const bool single = !has_float64 || cpu::fits_float(dtype_of(tensor));
  const at::ScalarType type = single ? at::kFloat : at::kDouble;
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

at::Tensor grid_of(const at::Tensor& values, const at::Tensor& min, const at::Tensor& max,
                   Resolution resolution) {
  if (is_single(values))
    resolution = {std::min(resolution.digits, 23), std::max(resolution.least_exponent, -126)};
  const auto [low, high] = bulk_of(values, min, max);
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
  const at::TensorOptions ints = values.options().dtype(at::kInt);
  return at::zeros({grid_bins + 1}, ints)
      .scatter_add_(0, bins.to(at::kLong), at::ones({1}, ints).expand(values.sizes()))
      .slice(0, 0, grid_bins)
      .to(at::kLong);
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

at::Tensor live_channels(const at::Tensor& tensor, bool has_float64) {
  const DType dtype = dtype_of(tensor);
  const at::Tensor values =
      cuda::supports(dtype) ? tensor : flat_reals(tensor, false, has_float64).view(tensor.sizes());
  const at::Tensor nonzero = values.ne(0);
  if (tensor.dim() < 2) return nonzero.sum();
  std::vector<std::int64_t> others;
  for (std::int64_t i = 0; i < tensor.dim(); ++i) {
    if (i != static_cast<std::int64_t>(channel_dimension(tensor.dim()))) others.push_back(i);
  }
  return nonzero.any(others).sum();
}

}  // namespace tensortap::detail::aten
