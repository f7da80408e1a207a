#include "tensortap/torch/host.h"

#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <cstring>

#include "tensortap/base/text.h"
#include "tensortap/torch/tensors.h"
#include "tensortap/torch/transpose.h"

namespace tensortap::detail {
namespace {

/// Calls copy(begin, end) for ranges of about a megabyte of whole `unit`s, on torch's threads.
template <typename Copy>
void in_pieces(std::size_t size, std::size_t unit, const Copy& copy) {
  const std::size_t piece = (1'000'000 / unit + 1) * unit;
  if (size <= piece) return copy(0, size);
  on_torch_threads(static_cast<std::int64_t>((size + piece - 1) / piece),
                   [&](std::int64_t i) { copy(i * piece, std::min((i + 1) * piece, size)); });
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

}  // namespace

// at::parallel_for is inline OpenMP, which would need a runtime of our own beside torch's.
void on_torch_threads(std::int64_t count, const std::function<void(std::int64_t)>& task) {
  auto run = [&task](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) task(i);
  };
  if (count < 2 || at::get_num_threads() == 1) return run(0, count);
  const auto forward = [](std::int64_t begin, std::int64_t end, void* context) {
    (*static_cast<decltype(run)*>(context))(begin, end);
  };
  if (torch_parallel_for(0, count, 1, forward, &run) != AOTI_TORCH_SUCCESS) {
    fail(Error::Kind::internal, "A reduction failed on torch's thread pool.");
  }
}

View view_of(const at::Tensor& tensor) {
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef strides = tensor.strides();
  return {tensor.const_data_ptr(),
          dtype_of(tensor.scalar_type()),
          {sizes.data(), sizes.size()},
          {strides.data(), strides.size()}};
}

Result reduce_sparse(const at::Tensor& tensor, const Request& request) {
  const at::Tensor entries = tensor.is_sparse() ? tensor.coalesce() : tensor;
  const at::Tensor values = plain_form(tensor.is_sparse() ? entries._values() : entries.values());
  View view = view_of(values);
  view.implicit_zeros = tensor.numel() - values.numel();
  Result result = reduce(view, request, on_torch_threads);
  // The values alone do not say which channel each belongs to.
  for (std::size_t i = 0; i < result.extras.size(); ++i) {
    if (request.extras()[i].op == Reduction::Op::dead_units && result.summary.finite > 0) {
      result.extras[i] = sparse_dead_units(entries);
    }
  }
  return result;
}

Bytes snapshot(const at::Tensor& tensor, BufferPool& pool) {
  const std::size_t size = tensor.nbytes();
  std::shared_ptr<std::byte> copy = pool.take(size);
  if (size == 0) return {std::move(copy), 0};
  const auto* data = static_cast<const std::byte*>(tensor.const_data_ptr());
  const std::size_t bytes = tensor.itemsize();
  if (tensor.is_contiguous()) {
    in_pieces(size, 1, [&](std::size_t begin, std::size_t end) {
      std::memcpy(copy.get() + begin, data + begin, end - begin);
    });
  } else if (is_channels_last(tensor) && (bytes == 2 || bytes == 4)) {
    const std::size_t image = size / tensor.size(0);
    const auto channels = static_cast<std::size_t>(tensor.size(1));
    const std::size_t pixels = image / bytes / channels;
    in_pieces(size, image, [&](std::size_t begin, std::size_t end) {
      for (std::size_t at = begin; at < end; at += image)
        transpose(data + at, copy.get() + at, pixels, channels, bytes);
    });
  } else {
    const Unobserved unobserved;
    at::from_blob(copy.get(), tensor.sizes(), tensor.scalar_type()).copy_(tensor);
  }
  return {std::move(copy), size};
}

}  // namespace tensortap::detail
