#pragma once

// Pieces of the reductions as ATen ops. None reads a value on the host, and no shape depends on
// one.

#include <ATen/core/Tensor.h>

#include "tensortap/stats/grid.h"

namespace tensortap::detail::aten {

/// The elements, or their magnitudes, in row-major order as float32 or float64.
at::Tensor flat_reals(const at::Tensor& tensor, bool absolute, bool has_float64);

/// `choose_grid`, computed in the type of `min` and `max`. Returns {width, first}.
at::Tensor grid_of(const at::Tensor& values, const at::Tensor& min, const at::Tensor& max,
                   Resolution resolution);

/// The counts of the finite `values` in the bins of `grid`.
at::Tensor count_bins(const at::Tensor& values, const at::Tensor& grid);

/// The largest power of two up to |x|, but at least the smallest normal number.
at::Tensor power_below(const at::Tensor& x);

/// The product of the finite `values`, as a fraction and the power of two to scale it by.
std::pair<at::Tensor, at::Tensor> product_of(const at::Tensor& values);

/// How many channels are not all zero.
at::Tensor live_channels(const at::Tensor& tensor, bool has_float64);

}  // namespace tensortap::detail::aten
