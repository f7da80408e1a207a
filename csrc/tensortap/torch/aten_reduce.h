#pragma once

// Reductions by ATen ops, for any device.

#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "tensortap/stats/cpu/vectors.h"
#include "tensortap/stats/reduce.h"

namespace tensortap::detail::aten {

/// Work that has been queued: its outcome as a uint8 tensor, and how to read that on the host.
template <typename T>
struct Queued {
  at::Tensor bytes;
  std::function<T(const std::byte*)> read;
};

/// `tensor` is strided and not empty, here and below.
Queued<PassResult> queue_pass(const at::Tensor& tensor, const Pass& pass, bool has_float64);

/// Queues a reduction whose `op` is `custom`. Its value is meaningless if no element is finite.
Queued<double> queue_custom(const at::Tensor& tensor, const Reduction& reduction, bool has_float64);

/// Computes a custom reduction of a sparse CPU tensor, if it depends on where the elements are.
/// Returns nothing for any other, because its CPU function is right on the stored values alone.
std::optional<double> reduce_by_position(const at::Tensor& sparse, const Reduction& reduction);

/// Takes abs_max, and perhaps l2, of tensors of one device and dtype, with one op for each. The
/// first is finite exactly if all elements are.
class Norms {
 public:
  /// `tensors` must outlive it.
  Norms(std::span<const at::Tensor> tensors, bool with_l2);

  std::size_t bytes() const;
  /// Each of these two queues the work. The second writes to a uint8 tensor of `bytes()`.
  at::Tensor stacked() const;
  void stack_into(const at::Tensor& bytes) const;
  /// Reads one tensor's numbers on the host. Of NaN and Inf, it tells only that there is one.
  std::function<Summary(const std::byte*)> reader(std::size_t index) const;

 private:
  std::vector<at::Tensor> all() const;

  std::span<const at::Tensor> tensors_;
  bool with_l2_;
  at::ScalarType real_;
  at::ScalarType computed_in_;
};

// The rest of this file is for writing such reductions.

/// A view of consecutive elements of a tensor, in row-major order. It keeps all dimensions.
struct Piece {
  at::Tensor tensor;
  std::int64_t first_channel = 0;
};

/// Ops that need temporaries take a large tensor in pieces, so that none is as large as the tensor.
std::vector<Piece> pieces_of(const at::Tensor& tensor);

/// The elements, or their magnitudes, in row-major order and in that type.
at::Tensor flat_reals(const at::Tensor& tensor, bool absolute, bool has_float64);

/// The largest power of two up to |x|, but at least the smallest normal number.
at::Tensor power_below(const at::Tensor& x);

inline bool is_single(const at::Tensor& x) { return x.scalar_type() == at::kFloat; }

inline at::Tensor bits_of(const at::Tensor& x) {
  return x.view(is_single(x) ? at::kInt : at::kLong);
}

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
    return cpu::load<T>(std::exchange(at, at + sizeof(T)));
  }
  std::int64_t count() { return next<std::int64_t>(); }
  double real() { return has_float64 ? next<double>() : next<float>(); }

  const std::byte* at;
  bool has_float64;
};

}  // namespace tensortap::detail::aten
