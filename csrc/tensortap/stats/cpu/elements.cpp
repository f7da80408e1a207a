#include "tensortap/stats/cpu/elements.h"

#include <array>
#include <cstdlib>
#include <cstring>
#include <type_traits>
#include <utility>

#include "tensortap/stats/grid.h"

namespace tensortap::detail::cpu {
namespace {

/// `count` elements, `step` bytes apart.
struct Run {
  const char* data;
  std::int64_t step;
  std::size_t count;
};

template <typename Stored, typename T, typename Convert>
void convert_run(const Run& run, T* __restrict out, Convert convert) {
  if (run.step == sizeof(Stored)) {
    for (std::size_t i = 0; i < run.count; ++i) out[i] = convert(load<Stored>(run.data, i));
    return;
  }
  for (std::size_t i = 0; i < run.count; ++i) {
    out[i] = convert(load<Stored>(run.data + static_cast<std::int64_t>(i) * run.step, 0));
  }
}

template <typename Stored, typename T>
void cast_run(const Run& run, T* out) {
  if (std::is_same_v<Stored, T> && run.step == sizeof(T)) {
    std::memcpy(out, run.data, run.count * sizeof(T));
    return;
  }
  convert_run<Stored>(run, out, [](Stored x) { return static_cast<T>(x); });
}

template <typename Stored>
void widen_run(const Run& run, DType dtype, float* out) {
  if (run.step == sizeof(Stored)) return widen_to_float(run.data, dtype, run.count, out);
  std::array<Stored, block_size> packed;
  cast_run<Stored>(run, packed.data());
  widen_to_float(packed.data(), dtype, run.count, out);
}

void convert(const Run& run, DType dtype, float* out) {
  switch (dtype) {
    case DType::float32:
      return cast_run<float>(run, out);
    case DType::int8:
      return cast_run<std::int8_t>(run, out);
    case DType::int16:
      return cast_run<std::int16_t>(run, out);
    case DType::uint8:
      return cast_run<std::uint8_t>(run, out);
    case DType::uint16:
      return cast_run<std::uint16_t>(run, out);
    case DType::boolean:
      return convert_run<std::uint8_t>(run, out,
                                       [](std::uint8_t x) { return x != 0 ? 1.0F : 0.0F; });
    case DType::float16:
    case DType::bfloat16:
      return widen_run<std::uint16_t>(run, dtype, out);
    default:
      return widen_run<std::uint8_t>(run, dtype, out);
  }
}

/// This avoids the slower `hypot`, because the square of a float cannot overflow a double.
double magnitude(std::array<float, 2> parts) {
  const double real = parts[0];
  const double imaginary = parts[1];
  const double root = std::sqrt(real * real + imaginary * imaginary);
  return std::isnan(root) ? std::hypot(real, imaginary) : root;
}

void convert(const Run& run, DType dtype, double* out) {
  switch (dtype) {
    case DType::int32:
      return cast_run<std::int32_t>(run, out);
    case DType::int64:
      return cast_run<std::int64_t>(run, out);
    case DType::uint32:
      return cast_run<std::uint32_t>(run, out);
    case DType::uint64:
      return cast_run<std::uint64_t>(run, out);
    case DType::complex32:
      return convert_run<std::uint32_t>(run, out, [](std::uint32_t halves) {
        std::array<float, 2> parts{};
        widen_to_float(&halves, DType::float16, 2, parts.data());
        return magnitude(parts);
      });
    case DType::complex64:
      return convert_run<std::array<float, 2>>(run, out, magnitude);
    case DType::complex128:
      return convert_run<std::array<double, 2>>(
          run, out, [](std::array<double, 2> parts) { return std::hypot(parts[0], parts[1]); });
    default:
      return cast_run<double>(run, out);
  }
}

template <typename T>
constexpr DType native_dtype = std::is_same_v<T, float> ? DType::float32 : DType::float64;

/// Converts `size` elements of a view that is not dense, starting at element `begin`.
template <typename T>
void gather(const View& view, const std::vector<Axis>& axes, std::int64_t begin, std::size_t size,
            T* out) {
  const auto bytes = static_cast<std::int64_t>(size_of(view.dtype));
  const Axis inner = axes[0];
  const Axis outer = axes.size() > 1 ? axes[1] : Axis{1, 0};
  const std::int64_t end = begin + static_cast<std::int64_t>(size);
  for (std::int64_t at = begin; at < end;) {
    std::int64_t column = at % inner.size;
    std::int64_t row_offset = offset_of(axes, at - column);
    for (std::int64_t row = at / inner.size % outer.size; row < outer.size && at < end; ++row) {
      const std::int64_t length = std::min(inner.size - column, end - at);
      const char* first =
          static_cast<const char*>(view.data) + (row_offset + column * inner.stride) * bytes;
      convert({first, inner.stride * bytes, static_cast<std::size_t>(length)}, view.dtype,
              out + (at - begin));
      at += length;
      column = 0;
      row_offset += outer.stride;
    }
  }
}

/// Drops the axes of size 1, and joins neighbours that are contiguous with each other.
std::vector<Axis> joined(std::vector<Axis> axes) {
  std::erase_if(axes, [](const Axis& axis) { return axis.size == 1; });
  if (axes.empty()) return {{1, 1}};
  std::size_t last = 0;
  for (std::size_t i = 1; i < axes.size(); ++i) {
    if (axes[i].stride == axes[last].stride * axes[last].size) {
      axes[last].size *= axes[i].size;
    } else {
      axes[++last] = axes[i];
    }
  }
  axes.resize(last + 1);
  return axes;
}

}  // namespace

std::vector<Axis> axes_of(const View& view) {
  std::vector<Axis> axes;
  axes.reserve(view.sizes.size());
  std::int64_t row_major = 1;
  for (std::size_t i = view.sizes.size(); i-- > 0;) {
    axes.push_back({view.sizes[i], view.strides.empty() ? row_major : view.strides[i]});
    row_major *= view.sizes[i];
  }
  return axes;
}

std::vector<Axis> in_memory_order(std::vector<Axis> axes) {
  // The cast sorts an expanded axis, whose stride is 0, last. That keeps contiguous runs whole.
  const auto order = [](const Axis& axis) {
    return static_cast<std::uint64_t>(std::abs(axis.stride) - 1);
  };
  std::sort(axes.begin(), axes.end(), [&](Axis a, Axis b) { return order(a) < order(b); });
  return joined(std::move(axes));
}

std::int64_t offset_of(const std::vector<Axis>& axes, std::int64_t index) {
  std::int64_t offset = 0;
  for (std::size_t i = 0; i < axes.size() && index != 0; ++i) {
    offset += index % axes[i].size * axes[i].stride;
    index /= axes[i].size;
  }
  return offset;
}

Layout::Layout(const View& view, bool keeps_order) {
  bool row_major = true;
  for (std::size_t i = view.sizes.size(); i-- > 0;) {
    row_major &= view.strides.empty() || view.sizes[i] == 1 || view.strides[i] == count_;
    count_ *= view.sizes[i];
  }
  if (row_major || count_ == 0) return;
  logical_ = axes_of(view);
  axes_ = keeps_order ? joined(logical_) : in_memory_order(logical_);
  if (axes_.size() == 1 && axes_[0].stride == 1) axes_.clear();
}

bool fits_float(DType dtype) { return dtype == DType::float32 || size_of(dtype) <= 2; }

template <typename T>
LoadedBlock<T> Elements<T>::read(std::int64_t begin, std::size_t size, T* buffer) const {
  if constexpr (std::is_same_v<T, float>) {
    const bool half = view.dtype == DType::float16 || view.dtype == DType::bfloat16;
    if (half && layout.dense() && !absolute && size % half_multiple == 0) {
      const Loops<T>& loops = view.dtype == DType::float16 ? kernels().float16 : kernels().bfloat16;
      if (loops.sums != nullptr)
        return {static_cast<const char*>(view.data) + 2 * begin, size, loops};
    }
  }
  return {read_reals(begin, size, buffer), size, loops_for<T>()};
}

template <typename T>
const void* Elements<T>::read_reals(std::int64_t begin, std::size_t size, T* buffer) const {
  const auto* data = static_cast<const char*>(view.data);
  if (!layout.dense()) {
    gather(view, layout.axes(), begin, size, buffer);
  } else if (view.dtype == native_dtype<T> && !absolute) {
    return data + begin * sizeof(T);
  } else {
    const auto bytes = static_cast<std::int64_t>(size_of(view.dtype));
    convert({data + begin * bytes, bytes, size}, view.dtype, buffer);
  }
  if (absolute) {
    for (std::size_t i = 0; i < size; ++i) buffer[i] = std::abs(buffer[i]);
  }
  return buffer;
}

template <typename T>
void Elements<T>::sample(double* out) const {
  std::array<T, sample_size> values{};
  const auto bytes = static_cast<std::int64_t>(size_of(view.dtype));
  for (int i = 0; i < sample_size && layout.count() > 0; ++i) {
    const std::int64_t offset = layout.row_major_offset(sample_position(i, layout.count()));
    const char* at = static_cast<const char*>(view.data) + offset * bytes;
    if (view.dtype == native_dtype<T>) {
      values[i] = load<T>(at, 0);
    } else {
      convert({at, bytes, 1}, view.dtype, &values[i]);
    }
  }
  for (int i = 0; i < sample_size; ++i) out[i] = absolute ? std::abs(values[i]) : values[i];
}

template struct Elements<float>;
template struct Elements<double>;

}  // namespace tensortap::detail::cpu
