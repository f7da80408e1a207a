#include "tensortap/stats/cpu/binning.h"

namespace tensortap::detail::cpu {

template <typename T>
Binned bin(const Elements<T>& elements, const Summary& summary) {
  std::array<double, sample_size> sample;
  elements.sample(sample.data());
  const Grid grid =
      choose_grid(sample.data(), summary.min, summary.max, resolution_of(elements.view.dtype));
  const auto scale = static_cast<T>(1 / grid.width);
  const auto first = static_cast<T>(grid.first);
  const int last_bin = bin_of(static_cast<T>(summary.max), scale, first);
  Binned out{grid};
  if (summary.min == summary.max) {
    out.counts[last_bin] = summary.finite;
    return out;
  }

  const RealKernels<T>& kernel = real_kernels<T>();
  const bool only_finite = summary.nans + summary.infs == 0;
  out.counts = count_digits(
      elements, last_bin + 1, [&](const void* data, std::size_t size, std::uint8_t* digits) {
        Block<T> finite;
        if (!only_finite) {
          size = kernel.keep(data, size, magnitude_bits<T>, 0, infinity_bits<T> - 1, finite.data);
          data = finite.data;
        }
        kernel.bins(data, size, scale, first, digits);
        return size;
      });
  out.counts[bin_of(T{0}, scale, first)] += elements.view.implicit_zeros;
  return out;
}

template Binned bin(const Elements<float>&, const Summary&);
template Binned bin(const Elements<double>&, const Summary&);

}  // namespace tensortap::detail::cpu
