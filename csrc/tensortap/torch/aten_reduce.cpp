#include "tensortap/torch/aten_reduce.h"

#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "tensortap/stats/moments.h"
#include "tensortap/stats/quantile.h"
#include "tensortap/stats/reduce.h"
#include "tensortap/torch/aten_math.h"
#include "tensortap/torch/tensors.h"

namespace tensortap::detail::aten {
namespace {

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
void pack_neighbours(const std::function<at::Tensor(const at::Tensor&)>& at_ranks,
                     const at::Tensor& finite, double percent, Packer& out) {
  const auto share = static_cast<std::int64_t>(std::ldexp(percent / 100, 62));
  constexpr std::int64_t half = 0x80000000;  // The share is split, or the product would overflow.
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
  const auto [below, above, weight] = ranks_of(percent, finite);
  return interpolate(values.at(below - rank), values.at(above - rank), weight);
}

PassResult unpack_pass(Unpacker in, const Pass& pass, std::span<const std::int64_t> sizes) {
  Moments total;
  for (const std::int64_t size : sizes) merge_into(total, unpack_moments(in, size));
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
  const std::vector<Piece> pieces = pieces_of(tensor);
  // A small tensor is converted once. A large one's pieces are converted anew for each use.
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
    const Extent more = pack_moments(values, out);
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
  const std::vector<Piece> pieces = pieces_of(tensor);
  for (const Piece& piece : pieces) {
    const auto [fraction, exponent] =
        product_of(flat_reals(piece.tensor, reduction.absolute, has_float64).to(out.real()));
    out.add(exponent);
    out.add(fraction);
  }
  return {out.bytes(), [has_float64, count = pieces.size()](const std::byte* bytes) {
            Unpacker in{bytes, has_float64};
            std::int64_t power = 0;
            double fraction = 1;
            for (std::size_t i = 0; i < count; ++i) {
              int carried = 0;
              power += in.count();
              fraction = std::frexp(fraction * in.real(), &carried);
              power += carried;
            }
            return std::ldexp(fraction,
                              static_cast<int>(std::clamp<std::int64_t>(power, -4096, 4096)));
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
  // The norms of a few tensors go straight to their places, which saves the op that stacks them.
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
