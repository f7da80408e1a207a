#pragma once

// Reductions written as ATen ops, which run on any device.
//
// Note [No waiting for the device]
// The functions for devices only queue work. They never read a value on the host, as `item()` does,
// and no shape depends on a value, as that of `nonzero()` does. Either would make training wait for
// the device. Instead, a function packs its numbers into a byte tensor, and returns a second
// function that finishes the calculation once those bytes have reached the host.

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

/// Work that has been queued: a uint8 tensor on the device, and the function that reads a host copy
/// of it.
template <typename T>
struct Queued {
  at::Tensor bytes;
  std::function<T(const std::byte*)> read;
};

/// Queues one pass. Here and in `queue_custom`, `tensor` must be strided and not empty, and
/// `has_float64` tells whether its device can compute in float64.
Queued<PassResult> queue_pass(const at::Tensor& tensor, const Pass& pass, bool has_float64);

/// Queues a reduction whose `op` is `custom`. Its value is meaningless if no element is finite.
Queued<double> queue_custom(const at::Tensor& tensor, const Reduction& reduction, bool has_float64);

/// The tensor must have at most `max_channels`.
Queued<std::vector<double>> queue_channel_rms(const at::Tensor& tensor, bool has_float64);

/// The tensor must be contiguous, and the `length` of its indices must not be 0.
at::Tensor sketch(const at::Tensor& tensor, const Indices& indices, bool has_float64);

/// `result` is that of the stored elements of a sparse CPU tensor. This corrects the reductions
/// that depend on where those elements lie.
void correct_positions(const at::Tensor& sparse, const Request& request, Result& result);

/// Computes abs_max, and optionally l2, of tensors that share a device and a dtype, with one op for
/// each norm. A tensor's abs_max is finite if and only if all its elements are.
class Norms {
 public:
  /// `tensors` must outlive this object.
  Norms(std::span<const at::Tensor> tensors, bool with_l2);

  /// The size of the result.
  std::size_t bytes() const;
  /// Either of these two queues the work. `stack_into` writes to a uint8 tensor of size `bytes()`.
  at::Tensor stacked() const;
  void stack_into(const at::Tensor& bytes) const;
  /// Returns the function that reads one tensor's norms on the host. Its Summary tells whether
  /// there is a NaN or an Inf, but not how many.
  std::function<Summary(const std::byte*)> reader(std::size_t index) const;

 private:
  std::vector<at::Tensor> all() const;

  std::span<const at::Tensor> tensors_;
  bool with_l2_;
  at::ScalarType real_;
  at::ScalarType computed_in_;
};

// The rest of this file holds helpers for writing such reductions.

/// A view of consecutive elements of a tensor, in row-major order. It keeps all dimensions.
struct Piece {
  at::Tensor tensor;
  std::int64_t first_channel = 0;
};

/// Splits a large tensor, so that no temporary of an op on a piece is as large as the tensor.
std::vector<Piece> pieces_of(const at::Tensor& tensor);

/// Flattens the tensor in row-major order, as float32, or as float64 if its dtype needs that and
/// the device has it. Complex elements become their magnitudes.
at::Tensor flat_reals(const at::Tensor& tensor, bool absolute, bool has_float64);

/// Returns the largest power of two that is at most |x|, but at least the smallest normal number.
at::Tensor power_below(const at::Tensor& x);

inline bool is_float32(const at::Tensor& x) { return x.scalar_type() == at::kFloat; }

inline at::Tensor bits_of(const at::Tensor& x) {
  return x.view(is_float32(x) ? at::kInt : at::kLong);
}

/// Joins small tensors into one byte tensor. Counts must be int64, and real numbers are converted
/// to the widest type that the device has.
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
