#pragma once

// Pieces of the reductions as ATen ops. None reads a value on the host, and no shape depends on
// one.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <vector>

#include "tensortap/stats/grid.h"

namespace tensortap::detail::aten {

/// A view of consecutive elements of a tensor, in row-major order. It keeps all dimensions.
struct Piece {
  at::Tensor tensor;
  std::int64_t first_channel = 0;
};

/// Ops that need temporaries take a large tensor in pieces, so that none is as large as the tensor.
std::vector<Piece> pieces_of(const at::Tensor& tensor);

/// float32, or float64 where the tensor needs it and the device has it.
at::ScalarType reals_for(const at::Tensor& tensor, bool has_float64);

/// The elements, or their magnitudes, in row-major order and in that type.
at::Tensor flat_reals(const at::Tensor& tensor, bool absolute, bool has_float64);

/// The `sample_position`s among `count` elements.
at::Tensor sample_positions(std::int64_t count, c10::Device device);

/// `choose_grid`, computed in the type of `min` and `max`. Returns {width, first}.
at::Tensor grid_of(const at::Tensor& sample, const at::Tensor& min, const at::Tensor& max,
                   Resolution resolution);

/// The counts of the finite `values` in the bins of `grid`.
at::Tensor count_bins(const at::Tensor& values, const at::Tensor& grid);

/// The largest power of two up to |x|, but at least the smallest normal number.
at::Tensor power_below(const at::Tensor& x);

/// The product of the finite `values`, as a fraction and the power of two to scale it by.
std::pair<at::Tensor, at::Tensor> product_of(const at::Tensor& values);

/// The finite elements of these `ranks`, found digit by digit, since sorting would copy the tensor.
at::Tensor select_ranks(std::span<const Piece> pieces, const at::Tensor& ranks, bool absolute,
                        bool has_float64);

/// How many channels are not all zero.
at::Tensor live_channels(const at::Tensor& tensor, bool has_float64);

}  // namespace tensortap::detail::aten
