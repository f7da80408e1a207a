#include "tensortap/stats/cuda/output.h"

#include <cstring>

#include "tensortap/stats/cuda/kernels.h"
#include "tensortap/stats/quantile.h"

namespace tensortap::detail::cuda {
namespace {

template <typename T>
T read(const std::byte* at) {
  T value;
  std::memcpy(&value, at, sizeof(T));
  return value;
}

}  // namespace

bool supports(DType dtype) {
  return dtype == DType::float32 || dtype == DType::bfloat16 || dtype == DType::float16 ||
         dtype == DType::float64;
}

std::size_t output_bytes(const Pass& pass) {
  return quantile_offset(pass.histogram, pass.percents.size());
}

PassResult read_output(const std::byte* output, const Pass& pass) {
  PassResult out{summary_of(read<Moments>(output))};
  if (out.summary.finite == 0) return out;
  if (pass.histogram) {
    const auto bins = read<Bins>(output + bins_offset);
    out.histogram = histogram_of(bins.grid, bins.counts, out.summary.min, out.summary.max);
  }
  for (std::size_t i = 0; i < pass.percents.size(); ++i) {
    const auto [values] = read<Neighbours>(output + quantile_offset(pass.histogram, i));
    const double weight = ranks_of(pass.percents[i], out.summary.finite).weight;
    out.quantiles.push_back(interpolate(values[0], values[1], weight));
  }
  return out;
}

}  // namespace tensortap::detail::cuda
