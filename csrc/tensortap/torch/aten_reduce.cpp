#include "tensortap/torch/aten_reduce.h"

#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "tensortap/stats/cpu/elements.h"
#include "tensortap/stats/grid.h"
#include "tensortap/torch/tensors.h"

namespace tensortap::detail::aten {
namespace {

constexpr double infinity = HUGE_VAL;

void split(const Piece& piece, std::int64_t limit, std::vector<Piece>& into) {
  const at::Tensor& tensor = piece.tensor;
  if (tensor.numel() <= limit) return into.push_back(piece);
  std::int64_t dimension = 0;
  while (tensor.size(dimension) == 1) ++dimension;
  const std::int64_t size = tensor.size(dimension);
  const std::int64_t length = std::max<std::int64_t>(limit / (tensor.numel() / size), 1);
  const bool is_channel = std::cmp_equal(dimension, channel_dimension(tensor.dim()));
  for (std::int64_t start = 0; start < size; start += length) {
    split({tensor.narrow(dimension, start, std::min(length, size - start)),
           piece.first_channel + (is_channel ? start : 0)},
          limit, into);
  }
}

/// Turns the bits of floats into integers that sort as the floats do. It is its own inverse.
at::Tensor flip_negatives(const at::Tensor& bits) {
  const bool single = bits.scalar_type() == at::kInt;
  const std::int64_t magnitude = single ? INT32_MAX : INT64_MAX;
  return bits.bitwise_right_shift(single ? 31 : 63).bitwise_and_(magnitude).bitwise_xor_(bits);
}

/// Counts how often each number below `size` occurs among the int64 `indices`.
at::Tensor count_each(const at::Tensor& indices, std::int64_t size) {
  const at::TensorOptions ints = indices.options().dtype(at::kInt);
  return at::zeros({size}, ints)
      .scatter_add_(0, indices, at::ones({1}, ints).expand(indices.sizes()))
      .to(at::kLong);
}

/// Returns the range that the grid should cover. See Note [The histogram grid].
std::pair<at::Tensor, at::Tensor> bulk_of(const at::Tensor& sample, const at::Tensor& min,
                                          const at::Tensor& max) {
  const at::Tensor usable = sample.isfinite().logical_and(sample.ne(0));
  const at::Tensor count = usable.sum(0, /*keepdim=*/true);
  const at::Tensor sorted = std::get<0>(sample.masked_fill(usable.logical_not(), infinity).sort());
  const at::Tensor trimmed = count.bitwise_right_shift(4).clamp(1, max_trimmed);
  const at::Tensor lowest = sorted.gather(0, trimmed);
  const at::Tensor highest = sorted.gather(0, count.sub(1).sub(trimmed).clamp_min(0));
  const at::Tensor margin = highest.sub(lowest).mul(bulk_margin);
  const at::Tensor has_bulk = count.ge(min_usable_samples).logical_and(highest.gt(lowest));
  return {lowest.sub(margin).maximum(min).where(has_bulk, min),
          highest.add(margin).minimum(max).where(has_bulk, max)};
}

/// Clears all but the exponent bits. This is exact, which log2 and exp2 are not.
at::Tensor without_fraction(const at::Tensor& x) {
  const std::int64_t exponent_bits = is_float32(x) ? 0x7f800000 : 0x7ff0000000000000;
  return bits_of(x).bitwise_and(exponent_bits).view(x.scalar_type());
}

/// The ATen form of `sample_position`, for all samples at once.
at::Tensor sample_positions(std::int64_t count, c10::Device device) {
  const at::Tensor fractions = at::arange(1, sample_size + 1, at::device(device).dtype(at::kLong))
                                   .mul(golden_step)
                                   .bitwise_and(golden_unit - 1);
  return fractions.mul(count % golden_unit)
      .div(golden_unit, "trunc")
      .add(fractions, count / golden_unit);
}

/// Returns float64 if the tensor needs it and the device has it, and otherwise float32.
at::ScalarType reals_for(const at::Tensor& tensor, bool has_float64) {
  return !has_float64 || cpu::fits_float(dtype_of(tensor)) ? at::kFloat : at::kDouble;
}

/// The ATen form of `choose_grid`, computed in the type of `min` and `max`. Returns {width, first}.
at::Tensor grid_of(const at::Tensor& sample, const at::Tensor& min, const at::Tensor& max,
                   Resolution resolution) {
  if (is_float32(sample))
    resolution = {std::min(resolution.digits, 23), std::max(resolution.min_exponent, -126)};
  const auto [low, high] = bulk_of(sample.to(min.scalar_type()), min, max);
  const at::Tensor to_cover =
      without_fraction(high.div(bulk_widths).sub(low.div(bulk_widths))).mul(2);
  const at::Tensor to_resolve =
      without_fraction(low.neg().maximum(high)).mul(std::ldexp(1.0, 1 - resolution.digits));
  const at::Tensor width =
      to_cover.maximum(to_resolve).clamp_min(std::ldexp(1.0, resolution.min_exponent));
  const auto bin = [&](const at::Tensor& x) { return x.div(width).floor(); };
  const at::Tensor centred = bin(low).add(bin(high)).sub(grid_bins - 2).div(2).floor();
  const at::Tensor first = centred.minimum(bin(max).sub(grid_bins - 1)).maximum(bin(min));
  return at::stack({width, first}).view(-1);
}

/// Counts the finite `values` in each bin of `grid`.
at::Tensor count_bins(const at::Tensor& values, const at::Tensor& grid) {
  const at::Tensor own = grid.to(values.scalar_type());
  at::Tensor bins = values.div(own[0]);
  bins.masked_fill_(bins.eq(0).logical_and_(values.lt(0)), -1);  // The quotient underflowed.
  bins.floor_().sub_(own[1]).clamp_(0, grid_bins - 1);
  // If no element is finite, the grid is NaN. This keeps every index in range in that case too.
  bins.masked_fill_(values.isfinite().logical_not_(), grid_bins);
  return count_each(bins.to(at::kLong), grid_bins + 1).slice(0, 0, grid_bins);
}

/// Finds the finite elements of these `ranks` digit by digit, since sorting would copy the tensor.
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

/// The ATen form of `exponent_bin`, for the `finite` elements that are not zero.
at::Tensor count_exponents(const at::Tensor& values, const at::Tensor& finite) {
  const bool single = is_float32(values);
  at::Tensor bins =
      bits_of(values).bitwise_right_shift(single ? 23 : 52).bitwise_and_(single ? 255 : 2047);
  if (!single) bins.sub_(1023 - 127).clamp_(0, exponent_bins - 1);
  bins.masked_fill_(values.ne(0).logical_and_(finite).logical_not_(), exponent_bins);
  return count_each(bins.to(at::kLong), exponent_bins + 1).slice(0, 0, exponent_bins);
}

struct Extent {
  at::Tensor finite;
  at::Tensor min;
  at::Tensor max;
};

/// Packs the sums of a piece, scaled into range and shifted by its mean. See Note [Shifted sums].
Extent pack_moments(const at::Tensor& piece, bool with_outliers, Packer& out) {
  const at::Tensor finite = piece.isfinite();
  const at::Tensor count = finite.sum();
  const at::Tensor min = piece.nan_to_num(infinity, infinity, infinity).amin(0, /*keepdim=*/true);
  const at::Tensor max =
      piece.nan_to_num(-infinity, -infinity, -infinity).amax(0, /*keepdim=*/true);
  const at::Tensor unit = power_below(min.neg().maximum(max).clamp_min(0));
  at::Tensor scaled = piece.nan_to_num(0, 0, 0).div_(unit);
  const at::Tensor l1 = scaled.abs().sum(0, /*keepdim=*/true);
  // The rounded mean may fall outside a narrow range of values, and would then be a poor shift.
  const at::Tensor shift = scaled.sum().div(count).minimum(max.div(unit)).maximum(min.div(unit));
  scaled.sub_(shift).masked_fill_(finite.logical_not(), 0);
  const at::Tensor shifted = scaled.sum(0, /*keepdim=*/true);
  const at::Tensor cubes = with_outliers ? scaled.pow(3).sum(0, /*keepdim=*/true) : at::Tensor();
  const at::Tensor squares = scaled.square_().sum(0, /*keepdim=*/true);
  out.add(at::stack({count, piece.isnan().sum(), piece.eq(0).sum()}));
  out.add(at::cat({min, max, unit, shift, l1, shifted, squares}));
  if (with_outliers) {
    out.add(at::cat({shifted, squares, cubes, scaled.square_().sum(0, /*keepdim=*/true)}));
    scaled.reset();
    out.add(piece.abs().nan_to_num_(-1, -1, -1).argmax());
    out.add(count_exponents(piece, finite));
  }
  return {count, min, max};
}

/// Adds the outliers of the next piece to those of the `offset` elements before it.
void unpack_outliers(Unpacker& in, const Summary& before, const Summary& own, std::int64_t offset,
                     Outliers& into) {
  const Powers<double> sums{{in.real(), in.real(), in.real(), in.real()}};
  into.moments = merge(before, into.moments, own, higher_moments_of(own, sums));
  const std::int64_t position = in.count();
  if (std::max(-own.min, own.max) > std::max(-before.min, before.max))
    into.abs_argmax = offset + position;
  into.exponents.resize(exponent_bins);
  for (std::int64_t& count : into.exponents) count += in.count();
}

Moments unpack_moments(Unpacker& in, std::int64_t size) {
  const auto [finite, nans, zeros] = std::array{in.count(), in.count(), in.count()};
  const auto [min, max, unit, shift, l1, shifted, squares] =
      std::array{in.real(), in.real(), in.real(), in.real(), in.real(), in.real(), in.real()};
  Moments out;
  if (finite > 0) {
    const Sums<double, int> sums{min / unit, max / unit, l1,
                                 shifted,    squares,    static_cast<int>(zeros)};
    out = to_moments(sums, static_cast<int>(finite), shift);
    out.min = min;
    out.max = max;
    out.exponent = std::ilogb(unit);
  }
  out.nans = nans;
  out.infs = size - finite - nans;
  return out;
}

/// Without float64, the device cannot round a rank as NumPy does. So it computes the rank in fixed
/// point, which is exact or one too low, and sends three elements from there on. The host picks
/// two.
void pack_neighbours(const std::function<at::Tensor(const at::Tensor&)>& at_ranks,
                     const at::Tensor& finite, double percent, Packer& out) {
  const auto share = static_cast<std::int64_t>(std::ldexp(percent / 100, 62));
  // `share` is split in two, so that the product cannot overflow.
  constexpr std::int64_t half = 0x80000000;
  const at::Tensor last = finite.sub(1).clamp_min(0);
  const at::Tensor rank = last.mul(share % half)
                              .bitwise_right_shift(31)
                              .add(last, share / half)
                              .bitwise_right_shift(31);
  out.add(rank);
  out.add(at_ranks(at::arange(3, rank.options()).add(rank).minimum(last)));
}

double unpack_quantile(Unpacker& in, std::int64_t finite, double percent) {
  const std::int64_t rank = in.count();
  const std::array values{in.real(), in.real(), in.real()};
  const auto [below, above, weight] = quantile_position(percent, finite);
  return interpolate(values.at(below - rank), values.at(above - rank), weight);
}

PassResult unpack_pass(Unpacker in, const Pass& pass, std::span<const std::int64_t> sizes) {
  Moments total;
  PassResult out;
  for (std::int64_t offset = 0; const std::int64_t size : sizes) {
    const Moments own = unpack_moments(in, size);
    if (pass.outliers)
      unpack_outliers(in, summary_of(total), summary_of(own), offset, out.outliers);
    merge_into(total, own);
    offset += size;
  }
  out.summary = summary_of(total);
  if (total.finite == 0) return out;
  if (pass.histogram) {
    const Grid grid{in.real(), in.real()};
    const auto counts = in.next<std::array<std::int64_t, grid_bins>>();
    out.histogram = histogram_of(grid, counts, total.min, total.max);
  }
  for (const double percent : pass.percents)
    out.quantiles.push_back(unpack_quantile(in, total.finite, percent));
  return out;
}

}  // namespace

std::vector<Piece> pieces_of(const at::Tensor& tensor) {
  std::vector<Piece> pieces;
  split({tensor}, std::clamp<std::int64_t>(tensor.numel() / 8, 1U << 19U, 1U << 23U), pieces);
  return pieces;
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
  return without_fraction(x).clamp_min(is_float32(x) ? 0x1p-126 : 0x1p-1022);
}

Queued<PassResult> queue_pass(const at::Tensor& tensor, const Pass& pass, bool has_float64) {
  const std::vector<Piece> pieces = pieces_of(tensor);
  // A small tensor is converted once. The pieces of a large one are converted again for each use.
  const bool is_whole = pieces.size() == 1;
  const at::Tensor whole = is_whole ? flat_reals(tensor, pass.absolute, has_float64) : at::Tensor();
  const auto values_of = [&](const Piece& piece) {
    return is_whole ? whole : flat_reals(piece.tensor, pass.absolute, has_float64);
  };

  Packer out(has_float64);
  Extent all;
  std::vector<std::int64_t> sizes;
  at::Tensor sample;
  at::Tensor positions =
      pass.histogram ? sample_positions(tensor.numel(), tensor.device()) : at::Tensor();
  for (const Piece& piece : pieces) {
    const at::Tensor values = values_of(piece);
    const Extent more = pack_moments(values, pass.outliers, out);
    const bool is_first = sizes.empty();
    all = is_first ? more
                   : Extent{all.finite.add(more.finite), all.min.minimum(more.min),
                            all.max.maximum(more.max)};
    if (pass.histogram) {
      if (!is_first) positions = positions.sub(sizes.back());
      const at::Tensor taken = values.index_select(0, positions.clamp(0, values.numel() - 1));
      sample = is_first ? taken : taken.where(positions.ge(0), sample);
    }
    sizes.push_back(values.numel());
  }

  if (pass.histogram) {
    const at::Tensor grid = grid_of(sample, all.min.to(out.real()), all.max.to(out.real()),
                                    resolution_of(dtype_of(tensor)));
    at::Tensor counts = count_bins(values_of(pieces[0]), grid);
    for (const Piece& piece : std::span(pieces).subspan(1)) {
      counts.add_(count_bins(values_of(piece), grid));
    }
    out.add(grid);
    out.add(counts);
  }
  const at::Tensor sorted = is_whole && !pass.percents.empty()
                                ? std::get<0>(whole.nan_to_num(HUGE_VAL, HUGE_VAL, HUGE_VAL).sort())
                                : at::Tensor();
  const auto at_ranks = [&](const at::Tensor& ranks) {
    return is_whole ? sorted.gather(0, ranks)
                    : select_ranks(pieces, ranks, pass.absolute, has_float64);
  };
  for (const double percent : pass.percents) pack_neighbours(at_ranks, all.finite, percent, out);
  return {out.bytes(), [pass, has_float64, sizes](const std::byte* bytes) {
            return unpack_pass({bytes, has_float64}, pass, sizes);
          }};
}

Norms::Norms(std::span<const at::Tensor> tensors, bool with_l2)
    : tensors_(tensors), with_l2_(with_l2) {
  const at::ScalarType type = tensors[0].scalar_type();
  // Torch refuses a norm in a narrower type, and a device that holds float64 can compute in it.
  real_ = c10::toRealValueType(type) == at::kDouble ? at::kDouble : at::kFloat;
  computed_in_ = c10::isComplexType(type) ? c10::toComplexType(real_) : real_;
}

std::vector<at::Tensor> Norms::all() const {
  const at::TensorList tensors(tensors_.data(), tensors_.size());
  std::vector<at::Tensor> norms = at::_foreach_norm(tensors, HUGE_VAL, computed_in_);
  if (!with_l2_) return norms;
  for (at::Tensor& l2 : at::_foreach_norm(tensors, 2, computed_in_)) norms.push_back(std::move(l2));
  return norms;
}

std::size_t Norms::bytes() const {
  return tensors_.size() * (with_l2_ ? 2 : 1) * c10::elementSize(real_);
}

at::Tensor Norms::stacked() const { return at::stack(all()); }

void Norms::stack_into(const at::Tensor& bytes) const {
  at::Tensor out = bytes.view(real_);
  // The norms of a few tensors are written in place, which saves the op that stacks them.
  constexpr std::size_t few = 4;
  if (tensors_.size() > few) {
    at::stack_out(out, all());
    return;
  }
  const std::int64_t count = std::ssize(tensors_);
  for (std::int64_t i = 0; i < out.numel(); ++i) {
    at::Tensor place = out[i];
    at::linalg_vector_norm_out(place, tensors_[i % count], i < count ? HUGE_VAL : 2, std::nullopt,
                               false, computed_in_);
  }
}

std::function<Summary(const std::byte*)> Norms::reader(std::size_t index) const {
  return [index, count = tensors_[index].numel(), size = c10::elementSize(real_),
          l2_at = with_l2_ ? tensors_.size() + index : index](const std::byte* bytes) {
    const auto number = [&](std::size_t at) {
      return Unpacker{bytes + at * size, size == 8}.real();
    };
    const double largest = number(index);
    if (std::isnan(largest)) return Summary{.nans = 1};
    if (std::isinf(largest)) return Summary{.infs = 1};
    return Summary{.finite = count, .min = -largest, .max = largest, .l2 = number(l2_at)};
  };
}

}  // namespace tensortap::detail::aten
