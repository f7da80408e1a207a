// The ATen functions of the custom reductions, channel_rms and sketch. See Note [Adding a
// reduction], and Note [No waiting for the device] for the ops that they may use.

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <string_view>

#include "tensortap/base/text.h"
#include "tensortap/torch/aten_reduce.h"
#include "tensortap/torch/tensors.h"

namespace tensortap::detail::aten {
namespace {

/// Returns the product of the finite `values`, as a fraction and a binary exponent.
std::pair<at::Tensor, at::Tensor> product_of(const at::Tensor& values) {
  constexpr std::int64_t group = 64;  // The product of this many fractions below 2 cannot overflow.
  const int fraction_bits = is_float32(values) ? 23 : 52;
  const int bias = is_float32(values) ? 127 : 1023;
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

Queued<double> queue_product(const at::Tensor& tensor, bool absolute, bool has_float64) {
  Packer out(has_float64);
  const std::vector<Piece> pieces = pieces_of(tensor);
  for (const Piece& piece : pieces) {
    const auto [fraction, exponent] =
        product_of(flat_reals(piece.tensor, absolute, has_float64).to(out.real()));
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

/// Counts the channels that are not all zero.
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

Queued<double> queue_dead_units(const at::Tensor& tensor, bool /*absolute*/, bool has_float64) {
  Packer out(has_float64);
  out.add(live_channels(tensor, has_float64));
  const auto dimension = static_cast<std::int64_t>(channel_dimension(tensor.dim()));
  const auto channels = static_cast<double>(tensor.dim() == 0 ? 1 : tensor.size(dimension));
  return {out.bytes(), [channels](const std::byte* bytes) {
            return (channels - static_cast<double>(Unpacker{bytes}.count())) / channels;
          }};
}

// The next three take the entries of a coalesced COO tensor.

double sparse_dead_units(const at::Tensor& entries) {
  if (entries._values().numel() == 0) return 1;
  const at::Tensor nonzero = entries._values().ne(0);
  if (entries.dim() == 0) return nonzero.any().item<bool>() ? 0 : 1;

  const auto dimension = static_cast<std::int64_t>(channel_dimension(entries.dim()));
  const std::int64_t channels = entries.size(dimension);
  at::Tensor live;
  if (dimension < entries.sparse_dim()) {
    const at::Tensor has_value = nonzero.reshape({entries._nnz(), -1}).any(1);
    live = at::zeros({channels}, at::kBool)
               .index_fill_(0, entries._indices()[dimension].masked_select(has_value), true);
  } else {
    live = nonzero.movedim(dimension - entries.sparse_dim() + 1, 0).reshape({channels, -1}).any(1);
  }
  return static_cast<double>(channels - live.sum().item<std::int64_t>()) /
         static_cast<double>(channels);
}

double sparse_abs_argmax(const at::Tensor& entries) {
  if (entries._values().numel() == 0) return 0;
  const at::Tensor sizes = flat_reals(entries._values(), true, true).nan_to_num(-1, -1, -1);
  const auto stored = sizes.argmax().item<std::int64_t>();
  if (sizes[stored].item<double>() <= 0) return 0;
  const std::int64_t per_entry = sizes.numel() / entries._nnz();
  std::int64_t position = 0;
  for (std::int64_t axis = 0; axis < entries.sparse_dim(); ++axis) {
    position = position * entries.size(axis) +
               entries._indices()[axis][stored / per_entry].item<std::int64_t>();
  }
  return static_cast<double>(position * per_entry + stored % per_entry);
}

std::vector<double> sparse_channel_rms(const at::Tensor& entries) {
  const std::int64_t channels = channels_of(sizes_of(entries));
  if (channels > max_channels) return {};
  // The first row has the squares, and the second counts the NaN and Inf.
  at::Tensor sums = at::zeros({2, channels}, at::kDouble);
  if (const at::Tensor stored = entries._values(); stored.numel() > 0) {
    const at::Tensor values = flat_reals(stored, false, true).to(at::kDouble).view(stored.sizes());
    const at::Tensor terms = at::stack(
        {values.nan_to_num(0, 0, 0).square(), values.isfinite().logical_not().to(at::kDouble)});
    const auto dimension =
        static_cast<std::int64_t>(entries.dim() == 0 ? 0 : channel_dimension(entries.dim()));
    if (dimension < entries.sparse_dim()) {
      sums.index_add_(1, entries._indices()[dimension],
                      terms.reshape({2, stored.size(0), -1}).sum(2));
    } else {
      const std::int64_t own = entries.dim() == 0 ? 1 : dimension - entries.sparse_dim() + 2;
      sums = terms.movedim(own, 1).reshape({2, channels, -1}).sum(2);
    }
  }
  const std::int64_t length = channels > 0 ? entries.numel() / channels : 0;
  const at::Tensor rms = sums[0].div(sums[1].neg().add(length)).sqrt();
  return {rms.const_data_ptr<double>(), rms.const_data_ptr<double>() + channels};
}

/// It is `hashed` of stats/sketch.h, for int64 tensors.
at::Tensor hashed(const at::Tensor& numbers) {
  constexpr std::int64_t word = 0xffffffff;
  const auto mixed = [](const at::Tensor& x, int places) {
    return x.bitwise_xor(x.bitwise_right_shift(places));
  };
  at::Tensor x = numbers.add(std::int64_t{hash_seed}).bitwise_and_(word);
  x = mixed(x, 16).mul_(std::int64_t{hash_factors[0]}).bitwise_and_(word);
  x = mixed(x, 15).mul_(std::int64_t{hash_factors[1]}).bitwise_and_(word);
  return mixed(x, 15);
}

/// `values` and their `indices` are flat. See SketchRow.
void add_to_sketch(const at::Tensor& sums, const at::Tensor& values, const at::Tensor& indices) {
  const at::Tensor column = indices.remainder(sketch_size);
  const at::Tensor of_row = hashed(indices.div(sketch_size, "floor"));
  const at::Tensor place = of_row.div(sketch_size, "floor").remainder_(sign_offsets).add_(column);
  const at::Tensor is_negative = hashed(place.bitwise_not()).bitwise_xor_(of_row).gt(0x7fffffff);
  const at::Tensor finite = values.to(sums.scalar_type()).nan_to_num(0, 0, 0);
  sums.index_add_(0, of_row.add(column).remainder_(sketch_size),
                  finite.neg().where(is_negative, finite));
}

std::vector<double> sparse_sketch(const at::Tensor& entries) {
  const at::Tensor sums = at::zeros({sketch_size}, at::kDouble);
  if (const at::Tensor stored = entries._values(); stored.numel() > 0) {
    const at::Tensor rows = at::zeros({entries._nnz(), 1}, at::kLong);
    for (std::int64_t axis = 0; axis < entries.sparse_dim(); ++axis)
      rows.mul_(entries.size(axis)).add_(entries._indices()[axis].unsqueeze(1));
    const std::int64_t per_entry = stored.numel() / entries._nnz();
    add_to_sketch(sums, flat_reals(stored, false, true),
                  rows.mul(per_entry).add(at::arange(per_entry, at::kLong)).view(-1));
  }
  return {sums.const_data_ptr<double>(), sums.const_data_ptr<double>() + sketch_size};
}

struct Functions {
  std::string_view name;  ///< The name of the reduction's row in stats/reductions.cpp.
  Queued<double> (*queue)(const at::Tensor& tensor, bool absolute, bool has_float64);
};

constexpr Functions all_functions[] = {
    {"prod", queue_product},
    {"dead_units", queue_dead_units},
};

const Functions& functions_of(const Reduction& reduction) {
  for (const Functions& functions : all_functions) {
    if (functions.name == reduction.kind->name) return functions;
  }
  fail(Error::Kind::internal, "The reduction ", quote(reduction.name),
       " has no ATen function. Add one to aten_reductions.cpp.");
}

}  // namespace

Queued<double> queue_custom(const at::Tensor& tensor, const Reduction& reduction,
                            bool has_float64) {
  return functions_of(reduction).queue(tensor, reduction.absolute, has_float64);
}

Queued<std::vector<double>> queue_channel_rms(const at::Tensor& tensor, bool has_float64) {
  const at::Tensor with_channels = tensor.dim() == 0 ? tensor.view(1) : tensor;
  const auto dimension = static_cast<std::int64_t>(channel_dimension(with_channels.dim()));
  const std::int64_t channels = with_channels.size(dimension);
  Packer out(has_float64);
  const at::Tensor squares = at::zeros({channels}, tensor.options().dtype(out.real()));
  const at::Tensor counts = at::zeros({channels}, tensor.options().dtype(at::kLong));
  for (const auto& [piece, first] : pieces_of(with_channels)) {
    const std::int64_t size = piece.size(dimension);
    const at::Tensor rows =
        flat_reals(piece.movedim(dimension, 0), false, has_float64).view({size, -1});
    squares.narrow(0, first, size).add_(rows.to(out.real()).nan_to_num(0, 0, 0).square_().sum(1));
    counts.narrow(0, first, size).add_(rows.isfinite().sum(1));
  }
  out.add(squares.div(counts).sqrt());
  return {out.bytes(), [channels, has_float64](const std::byte* bytes) {
            Unpacker in{bytes, has_float64};
            std::vector<double> rms(channels);
            for (double& one : rms) one = in.real();
            return rms;
          }};
}

at::Tensor sketch(const at::Tensor& tensor, const Indices& indices, bool has_float64) {
  constexpr std::int64_t at_once = std::int64_t{1} << 19U;
  at::Tensor sums = at::zeros({sketch_size}, tensor.options().dtype(Packer(has_float64).real()));
  for (std::int64_t begin = 0; begin < tensor.numel(); begin += at_once) {
    const std::int64_t end = std::min(begin + at_once, tensor.numel());
    const at::Tensor own = at::arange(begin, end, tensor.options().dtype(at::kLong));
    const at::Tensor skipped =
        own.div(indices.length, "floor").mul_(indices.stride - indices.length);
    add_to_sketch(sums, flat_reals(tensor.view(-1).slice(0, begin, end), false, has_float64),
                  own.add_(skipped).add_(indices.first));
  }
  return sums;
}

void correct_positions(const at::Tensor& sparse, const Request& request, Result& result) {
  at::Tensor coalesced;
  const auto entries = [&] {
    if (!coalesced.defined())
      coalesced = (sparse.is_sparse() ? sparse : sparse.to_sparse()).coalesce();
    return coalesced;
  };
  if (request.needs_channel_rms()) result.channel_rms = sparse_channel_rms(entries());
  if (request.needs_sketch()) result.sketch = sparse_sketch(entries());
  for (std::size_t i = 0; i < result.extras.size() && result.summary.finite > 0; ++i) {
    const Reduction& extra = request.extras()[i];
    if (extra.is_position()) result.extras[i] = sparse_abs_argmax(entries());
    if (extra.kind->name == "dead_units") result.extras[i] = sparse_dead_units(entries());
  }
}

}  // namespace tensortap::detail::aten
