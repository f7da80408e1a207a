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

  const bool only_finite = summary.nans + summary.infs == 0;
  out.counts =
      count_digits(elements, last_bin + 1, [&](const Reading<T>& in, std::uint8_t* digits) {
        if (only_finite) {
          in.loops.bins(in.data, in.size, scale, first, digits);
          return in.size;
        }
        Block<T> finite;
        const std::size_t size = in.loops.keep(in.data, in.size, magnitude_bits<T>, 0,
                                               infinity_bits<T> - 1, finite.data);
        loops_for<T>().bins(finite.data, size, scale, first, digits);
        return size;
      });
  out.counts[bin_of(T{0}, scale, first)] += elements.view.implicit_zeros;
  return out;
}

template Binned bin(const Elements<float>&, const Summary&);
template Binned bin(const Elements<double>&, const Summary&);

}  // namespace tensortap::detail::cpu
