#include "tensortap/device/aten_reduce.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "tensortap/device/aten_math.h"
#include "tensortap/device/tensors.h"
#include "tensortap/stats/moments.h"
#include "tensortap/stats/quantile.h"
#include "tensortap/stats/reduce.h"

namespace tensortap::detail::aten {
namespace {

/// The elements taken at once, which bounds the temporaries.
constexpr std::int64_t piece_size = 1U << 23U;

/// Joins small tensors into bytes: counts as int64, and reals in the widest type of the device.
class Packer {
 public:
  explicit Packer(bool has_float64) : real_(has_float64 ? at::kDouble : at::kFloat) {}

  at::ScalarType real() const { return real_; }

  void add(const at::Tensor& numbers) {
    const at::Tensor typed = numbers.is_floating_point() ? numbers.to(real_) : numbers;
    parts_.push_back(typed.contiguous().view(-1).view(at::kByte));
  }

  at::Tensor bytes() const { return parts_.size() == 1 ? parts_[0] : at::cat(parts_); }

 private:
  at::ScalarType real_;
  std::vector<at::Tensor> parts_;
};

/// Reads what a Packer joined, in the same order.
struct Unpacker {
  template <typename T>
  T next() {
    T value;
    std::memcpy(&value, at, sizeof(T));
    at += sizeof(T);
    return value;
  }
  std::int64_t count() { return next<std::int64_t>(); }
  double real() { return has_float64 ? next<double>() : next<float>(); }

  const std::byte* at;
  bool has_float64;
};

struct Extent {
  at::Tensor finite;
  at::Tensor min;
  at::Tensor max;
};

/// The sums of a piece, scaled into range and about its mean. See Note [Shifted sums].
Extent pack_moments(const at::Tensor& piece, Packer& out) {
  const at::Tensor finite = piece.isfinite();
  const at::Tensor count = finite.sum();
  const at::Tensor min = piece.nan_to_num(HUGE_VAL, HUGE_VAL, HUGE_VAL).amin(0, /*keepdim=*/true);
  const at::Tensor max =
      piece.nan_to_num(-HUGE_VAL, -HUGE_VAL, -HUGE_VAL).amax(0, /*keepdim=*/true);
  const at::Tensor unit = power_below(min.neg().maximum(max).clamp_min(0));
  at::Tensor scaled = piece.nan_to_num(0, 0, 0).div_(unit);
  const at::Tensor l1 = scaled.abs().sum(0, /*keepdim=*/true);
  // The mean may round to outside a narrow range, which would be a poor shift.
  const at::Tensor shift = scaled.sum().div(count).minimum(max.div(unit)).maximum(min.div(unit));
  scaled.sub_(shift).masked_fill_(finite.logical_not(), 0);
  const at::Tensor shifted = scaled.sum(0, /*keepdim=*/true);
  const at::Tensor squares = scaled.square_().sum(0, /*keepdim=*/true);
  out.add(at::stack({count, piece.isnan().sum(), piece.eq(0).sum()}));
  out.add(at::cat({min, max, unit, shift, l1, shifted, squares}));
  return {count, min, max};
}

Moments unpack_moments(Unpacker& in, std::int64_t size) {
  const auto [finite, nans, zeros] = std::array{in.count(), in.count(), in.count()};
  const auto [min, max, unit, shift, l1, shifted, squares] =
      std::array{in.real(), in.real(), in.real(), in.real(), in.real(), in.real(), in.real()};
  Moments out;
  if (finite > 0) {
    const Sums<double, int> sums{min / unit, max / unit, l1,
                                 shifted,    squares,    static_cast<int>(zeros)};
    out = settle(sums, static_cast<int>(finite), shift);
    out.min = min;
    out.max = max;
    out.exponent = std::ilogb(unit);
  }
  out.nans = nans;
  out.infs = size - finite - nans;
  return out;
}

/// Without float64 the device cannot round a rank as NumPy does. It finds the rank in fixed point,
/// which is right or one too low, and sends three elements from there on for the host to pick from.
void pack_neighbours(const at::Tensor& sorted, const at::Tensor& finite, double percent,
                     Packer& out) {
  const auto share = static_cast<std::int64_t>(std::ldexp(percent / 100, 62));
  constexpr std::int64_t half = 0x80000000;  // The share is split, or the product would overflow.
  const at::Tensor last = finite.sub(1).clamp_min(0);
  const at::Tensor rank = last.mul(share % half)
                              .bitwise_right_shift(31)
                              .add(last, share / half)
                              .bitwise_right_shift(31);
  out.add(rank);
  out.add(sorted.gather(0, at::arange(3, rank.options()).add(rank).minimum(last)));
}

double unpack_quantile(Unpacker& in, std::int64_t finite, double percent) {
  const std::int64_t rank = in.count();
  const std::array values{in.real(), in.real(), in.real()};
  const auto [below, above, weight] = ranks_of(percent, finite);
  return interpolate(values.at(below - rank), values.at(above - rank), weight);
}

PassResult unpack_pass(Unpacker in, const Pass& pass, std::int64_t count) {
  Moments total;
  for (std::int64_t left = count; left > 0; left -= piece_size) {
    merge_into(total, unpack_moments(in, std::min(left, piece_size)));
  }
  PassResult out{summary_of(total)};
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

Queued<PassResult> queue_pass(const at::Tensor& tensor, const Pass& pass, bool has_float64) {
  const at::Tensor values = flat_reals(tensor, pass.absolute, has_float64);
  const std::vector<at::Tensor> pieces = values.split(piece_size);
  Packer out(has_float64);
  Extent all = pack_moments(pieces[0], out);
  for (std::size_t i = 1; i < pieces.size(); ++i) {
    const Extent more = pack_moments(pieces[i], out);
    all = {all.finite.add(more.finite), all.min.minimum(more.min), all.max.maximum(more.max)};
  }
  if (pass.histogram) {
    const at::Tensor grid = grid_of(values, all.min.to(out.real()), all.max.to(out.real()),
                                    resolution_of(dtype_of(tensor)));
    at::Tensor counts = count_bins(pieces[0], grid);
    for (std::size_t i = 1; i < pieces.size(); ++i) counts.add_(count_bins(pieces[i], grid));
    out.add(grid);
    out.add(counts);
  }
  if (!pass.percents.empty()) {
    const at::Tensor sorted = std::get<0>(values.nan_to_num(HUGE_VAL, HUGE_VAL, HUGE_VAL).sort());
    for (const double percent : pass.percents) pack_neighbours(sorted, all.finite, percent, out);
  }
  return {out.bytes(), [pass, has_float64, count = values.numel()](const std::byte* bytes) {
            return unpack_pass({bytes, has_float64}, pass, count);
          }};
}

Queued<double> queue_extra(const at::Tensor& tensor, const Reduction& reduction, bool has_float64) {
  Packer out(has_float64);
  if (reduction.op == Reduction::Op::dead_units) {
    out.add(live_channels(tensor, has_float64));
    const auto dimension = static_cast<std::int64_t>(channel_dimension(tensor.dim()));
    const auto channels = static_cast<double>(tensor.dim() == 0 ? 1 : tensor.size(dimension));
    return {out.bytes(), [channels](const std::byte* bytes) {
              return (channels - static_cast<double>(Unpacker{bytes}.count())) / channels;
            }};
  }
  const auto [fraction, exponent] =
      product_of(flat_reals(tensor, reduction.absolute, has_float64).to(out.real()));
  out.add(exponent);
  out.add(fraction);
  return {out.bytes(), [has_float64](const std::byte* bytes) {
            Unpacker in{bytes, has_float64};
            const auto power = static_cast<int>(std::clamp<std::int64_t>(in.count(), -4096, 4096));
            return std::ldexp(in.real(), power);
          }};
}

}  // namespace tensortap::detail::aten
