#include "tensortap/torch/host.h"

#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "tensortap/base/text.h"
#include "tensortap/stats/cpu/vectors.h"
#include "tensortap/torch/aten_reduce.h"
#include "tensortap/torch/tensors.h"

namespace tensortap::detail {
namespace {

using cpu::load;
using cpu::store;

template <typename T>
constexpr std::size_t lanes = 16 / sizeof(T);

/// Alternates the lanes of `a` and `b`, starting at lane `first`.
template <std::size_t first, typename V, std::size_t... lane>
V interleave(V a, V b, std::index_sequence<lane...> /*lanes*/) {
  return V{(lane % 2 == 0 ? a : b)[first + lane / 2]...};
}

/// Transposes a square whose rows are one vector each. The steps between rows are in bytes.
template <typename T>
void transpose_square(const std::byte* from, std::size_t from_step, std::byte* to,
                      std::size_t to_step) {
  using V = cpu::Vector<T, 16>;
  constexpr std::size_t side = lanes<T>;
  constexpr std::make_index_sequence<side> all;
  V rows[side];
  for (std::size_t i = 0; i < side; ++i) rows[i] = load<V>(from + i * from_step);
  for (std::size_t done = 1; done < side; done *= 2) {
    V mixed[side];
    for (std::size_t i = 0; i < side / 2; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + side / 2], all);
      mixed[2 * i + 1] = interleave<side / 2>(rows[i], rows[i + side / 2], all);
    }
    for (std::size_t i = 0; i < side; ++i) rows[i] = mixed[i];
  }
  for (std::size_t i = 0; i < side; ++i) store(to + i * to_step, 0, rows[i]);
}

/// Writes the transpose of a row-major matrix. For a channels-last image this is several times as
/// fast as ATen's strided copy.
template <typename T>
void transpose(const std::byte* from, std::byte* to, std::size_t rows, std::size_t columns) {
  constexpr std::size_t side = lanes<T>;
  // The rows are taken in bands, so that whole cache lines of the result are filled at once.
  constexpr std::size_t band = 128 / sizeof(T);
  const std::size_t whole_rows = rows / side * side;
  const std::size_t whole_columns = columns / side * side;
  for (std::size_t top = 0; top < whole_rows; top += band) {
    for (std::size_t column = 0; column < whole_columns; column += side) {
      for (std::size_t row = top; row < std::min(top + band, whole_rows); row += side) {
        transpose_square<T>(from + (row * columns + column) * sizeof(T), columns * sizeof(T),
                            to + (column * rows + row) * sizeof(T), rows * sizeof(T));
      }
    }
  }
  const auto rest = [&](std::size_t first_row, std::size_t first_column, std::size_t end_column) {
    for (std::size_t row = first_row; row < rows; ++row) {
      for (std::size_t column = first_column; column < end_column; ++column) {
        store(to, column * rows + row, load<T>(from, row * columns + column));
      }
    }
  };
  rest(whole_rows, 0, whole_columns);
  rest(0, whole_columns, columns);
}

using Buffer = std::unique_ptr<std::byte[]>;

constexpr std::size_t min_pooled_bytes = 4096;

/// Rounds up by at most an eighth, so that similar sizes can share buffers.
std::size_t capacity_for(std::size_t bytes) {
  const std::size_t step = std::bit_floor(bytes) / 8;
  return (bytes + step - 1) / step * step;
}

/// Calls copy(begin, end) for ranges of about a megabyte of whole `unit`s, on torch's threads.
template <typename Copy>
void copy_in_parallel(std::size_t size, std::size_t unit, const Copy& copy) {
  const std::size_t piece = (1'000'000 / unit + 1) * unit;
  if (size <= piece) return copy(0, size);
  on_torch_threads(static_cast<std::int64_t>((size + piece - 1) / piece),
                   [&](std::int64_t i) { copy(i * piece, std::min((i + 1) * piece, size)); });
}

}  // namespace

// Both functions only try the lock, because in a forked child it may stay locked forever.
struct BufferPool::FreeLists {
  Buffer take(std::size_t capacity) {
    const std::unique_lock lock(mutex, std::try_to_lock);
    if (!lock) return nullptr;
    if (const auto list = idle.find(capacity); list != idle.end() && !list->second.empty()) {
      Buffer buffer = std::move(list->second.back());
      list->second.pop_back();
      idle_bytes -= capacity;
      return buffer;
    }
    // Free some idle buffers, so that sizes that are no longer used do not keep the pool full.
    while (capacity <= limit && idle_bytes + capacity > limit) {
      idle_bytes -= idle.begin()->first * idle.begin()->second.size();
      idle.erase(idle.begin());
    }
    return nullptr;
  }

  void give_back(Buffer buffer, std::size_t capacity) {
    const std::unique_lock lock(mutex, std::try_to_lock);
    if (!lock || idle_bytes + capacity > limit) return;
    idle[capacity].push_back(std::move(buffer));
    idle_bytes += capacity;
  }

  std::size_t limit = 0;
  std::mutex mutex;
  std::map<std::size_t, std::vector<Buffer>> idle;
  std::size_t idle_bytes = 0;
};

BufferPool::BufferPool(std::size_t max_idle_bytes) : free_lists_(std::make_shared<FreeLists>()) {
  free_lists_->limit = max_idle_bytes;
}

std::shared_ptr<std::byte> BufferPool::take(std::size_t bytes) {
  if (bytes < min_pooled_bytes) return {new std::byte[bytes], std::default_delete<std::byte[]>()};
  const std::size_t capacity = capacity_for(bytes);
  Buffer buffer = free_lists_->take(capacity);
  if (!buffer) buffer.reset(new std::byte[capacity]);
  return {buffer.release(), [weak = std::weak_ptr(free_lists_), capacity](std::byte* data) {
            Buffer dropped(data);
            if (const auto free_lists = weak.lock())
              free_lists->give_back(std::move(dropped), capacity);
          }};
}

std::size_t BufferPool::idle_bytes() const {
  const std::scoped_lock lock(free_lists_->mutex);
  return free_lists_->idle_bytes;
}

// at::parallel_for is inline OpenMP code, so using it would link a second OpenMP runtime.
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
  aten::correct_positions(entries, request, result);
  return result;
}

Bytes raw_copy(const at::Tensor& tensor, BufferPool& pool) {
  const std::size_t size = tensor.nbytes();
  std::shared_ptr<std::byte> copy = pool.take(size);
  if (size == 0) return {std::move(copy), 0};
  const auto* data = static_cast<const std::byte*>(tensor.const_data_ptr());
  const std::size_t bytes = tensor.itemsize();
  if (tensor.is_contiguous()) {
    copy_in_parallel(size, 1, [&](std::size_t begin, std::size_t end) {
      std::memcpy(copy.get() + begin, data + begin, end - begin);
    });
  } else if (is_channels_last(tensor) && (bytes == 2 || bytes == 4)) {
    const std::size_t image = size / tensor.size(0);
    const auto channels = static_cast<std::size_t>(tensor.size(1));
    const std::size_t pixels = image / bytes / channels;
    const auto transpose_image = bytes == 2 ? transpose<std::uint16_t> : transpose<std::uint32_t>;
    copy_in_parallel(size, image, [&](std::size_t begin, std::size_t end) {
      for (std::size_t at = begin; at < end; at += image)
        transpose_image(data + at, copy.get() + at, pixels, channels);
    });
  } else {
    const Unobserved unobserved;
    at::from_blob(copy.get(), tensor.sizes(), tensor.scalar_type()).copy_(tensor);
  }
  return {std::move(copy), size};
}

}  // namespace tensortap::detail
