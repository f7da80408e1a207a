// The ATen functions of the custom reductions. See Note [Adding a reduction], and
// Note [No waiting for the device] for the ops that they may use.

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <string_view>

#include "tensortap/base/text.h"
#include "tensortap/torch/aten_reduce.h"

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

double sparse_dead_units(const at::Tensor& tensor) {
  const at::Tensor entries = (tensor.is_sparse() ? tensor : tensor.to_sparse()).coalesce();
  if (entries._values().numel() == 0) return 1;
  const at::Tensor nonzero = entries._values().ne(0);
  if (tensor.dim() == 0) return nonzero.any().item<bool>() ? 0 : 1;

  const auto dimension = static_cast<std::int64_t>(channel_dimension(tensor.dim()));
  const std::int64_t channels = tensor.size(dimension);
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

struct Functions {
  std::string_view name;  ///< The name of the reduction's row in stats/reductions.cpp.
  Queued<double> (*queue)(const at::Tensor& tensor, bool absolute, bool has_float64);
  double (*by_position)(const at::Tensor& sparse) = nullptr;  ///< See `reduce_by_position`.
};

constexpr Functions all_functions[] = {
    {"prod", queue_product},
    {"dead_units", queue_dead_units, sparse_dead_units},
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

std::optional<double> reduce_by_position(const at::Tensor& sparse, const Reduction& reduction) {
  const auto function = functions_of(reduction).by_position;
  return function != nullptr ? std::optional(function(sparse)) : std::nullopt;
}

}  // namespace tensortap::detail::aten
