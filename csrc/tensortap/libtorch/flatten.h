#pragma once

// Finds the tensors in a forward's arguments and result, and gives them the same keys as the Python
// frontend does.

#include <cstddef>
#include <iterator>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>

#include "tensortap/torch/keyed_tensor.h"

namespace c10 {
struct IValue;
}

namespace tensortap::detail {

// Types are recognised by their members, so that this header need not include torch::nn.
template <typename T>
concept OptionalLike = requires(const T& value) { value.has_value(), *value; };
template <typename T>
concept TupleLike = requires { std::tuple_size<T>::value; };
template <typename T>
concept Range = requires(const T& value) { std::begin(value) != std::end(value); };
template <typename T>
concept StandardMap = requires(const T& value) { value.equal_range(value.begin()->first); };
template <typename T>
concept TorchDict = requires(const T& value) { value.begin()->key(), value.begin()->value(); };
template <typename T>
concept HasTensors = requires(const T& value) { value.tensors(); };
template <typename T>
concept PackedSequenceLike = requires(const T& value) { value.data(), value.batch_sizes(); };
template <typename T>
concept SoftmaxOutputLike = requires(const T& value) { value.output.defined(), value.loss + 1; };

/// Whether `flatten` would miss a tensor inside a T.
template <typename T>
concept HidesTensors =
    std::is_class_v<T> &&
    !(std::is_same_v<T, at::Tensor> || std::is_same_v<T, c10::IValue> || OptionalLike<T> ||
      TupleLike<T> || Range<T> || HasTensors<T> || PackedSequenceLike<T> || SoftmaxOutputLike<T>);

template <typename Part>
std::string subkey(const std::string& key, const Part& part) {
  if constexpr (std::is_arithmetic_v<Part>) {
    return subkey(key, std::to_string(part));
  } else {
    return key.empty() ? std::string(part) : key + '.' + std::string(part);
  }
}

/// Appends the defined tensors in `value` to `out`. Each key is `key`, followed by the tensor's
/// position or name at each level of nesting, joined by dots. A bare tensor has the key "0".
void flatten(const c10::IValue& value, const std::string& key, KeyedTensors& out);

template <typename T>
void flatten(const T& value, const std::string& key, KeyedTensors& out);

template <typename... Items>
void flatten_each(const std::string& key, KeyedTensors& out, const Items&... items) {
  [[maybe_unused]] std::size_t position = 0;
  (flatten(items, subkey(key, position++), out), ...);
}

template <typename T>
void flatten(const T& value, const std::string& key, KeyedTensors& out) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    if (value.defined()) out.push_back({key.empty() ? "0" : key, value});
  } else if constexpr (HasTensors<T>) {
    flatten(value.tensors(), key, out);
  } else if constexpr (OptionalLike<T>) {
    if (value.has_value()) flatten(*value, key, out);
  } else if constexpr (TupleLike<T>) {
    std::apply([&](const auto&... items) { flatten_each(key, out, items...); }, value);
  } else if constexpr (PackedSequenceLike<T>) {
    flatten_each(key, out, value.data(), value.batch_sizes(), value.sorted_indices(),
                 value.unsorted_indices());
  } else if constexpr (SoftmaxOutputLike<T>) {
    flatten_each(key, out, value.output, value.loss);
  } else if constexpr (StandardMap<T>) {
    for (const auto& [name, item] : value) flatten(item, subkey(key, name), out);
  } else if constexpr (TorchDict<T>) {
    for (const auto& item : value) flatten(item.value(), subkey(key, item.key()), out);
  } else if constexpr (Range<T>) {
    using Item = std::iter_value_t<decltype(std::begin(value))>;
    if constexpr (std::is_class_v<Item>) {
      std::size_t position = 0;
      for (const Item& item : value) flatten(item, subkey(key, position++), out);
    }
  }
}

/// The tensors in a value. They are searched for at the first `get`, so a call that nobody records
/// skips the search. The value must outlive this object.
class LazyTensors {
 public:
  template <typename T>
  explicit LazyTensors(const T& value)
      : value_(&value), flatten_([](const void* erased, KeyedTensors& out) {
          flatten(*static_cast<const T*>(erased), {}, out);
        }) {}

  const KeyedTensors& get() const {
    if (flatten_ != nullptr) std::exchange(flatten_, nullptr)(value_, tensors_);
    return tensors_;
  }

 private:
  const void* value_;
  mutable void (*flatten_)(const void*, KeyedTensors&);
  mutable KeyedTensors tensors_;
};

}  // namespace tensortap::detail
