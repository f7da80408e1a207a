#include "tensortap/libtorch/flatten.h"

#include <ATen/core/ivalue.h>

#include "tensortap/base/text.h"

namespace tensortap::detail {

void flatten(const c10::IValue& value, const std::string& key, KeyedTensors& out) {
  if (value.isTensor()) {
    flatten(value.toTensor(), key, out);
  } else if (value.isTuple()) {
    flatten(value.toTupleRef().elements().asArrayRef(), key, out);
  } else if (value.isList()) {
    flatten(value.toListRef(), key, out);
  } else if (value.isGenericDict()) {
    for (const auto& item : value.toGenericDict()) {
      flatten(item.value(), subkey(key, concat(item.key())), out);
    }
  }
}

}  // namespace tensortap::detail
