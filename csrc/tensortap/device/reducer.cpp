#include "tensortap/device/reducer.h"

#include "tensortap/device/buffer_pool.h"
#include "tensortap/device/host.h"
#include "tensortap/text.h"

namespace tensortap::detail {

struct Reducer::State {
  BufferPool pool{std::size_t{256} << 20};
};

bool all_finite(const at::Tensor& tensor) {
  if (is_plain_cpu(tensor)) return all_finite(view_of(tensor), on_torch_threads);
  const Unobserved unobserved;
  return all_finite(view_of(plain_form(tensor).cpu()), on_torch_threads);
}

Reducer::Reducer() : state_(std::make_unique<State>()) {}

Reducer::~Reducer() = default;

Measurement Reducer::measure(const at::Tensor& tensor,
                             const std::shared_ptr<const Request>& request, bool raw) {
  Measurement out{dtype_of(tensor), shape_of(tensor), request};
  if (!request && !raw) return out;
  if (is_plain_cpu(tensor)) {
    if (request) out.result = reduce(view_of(tensor), *request, on_torch_threads);
    if (raw) out.raw = snapshot(tensor, state_->pool);
    return out;
  }
  if (!has_elements(tensor)) {
    fail(Error::Kind::argument, "This tensor's elements cannot be read. Record only its shape.");
  }
  const Unobserved unobserved;
  if (request) {
    out.result = is_sparse(tensor)
                     ? reduce_sparse(tensor.cpu(), *request)
                     : reduce(view_of(plain_form(tensor).cpu()), *request, on_torch_threads);
  }
  if (raw) out.raw = snapshot(plain_form(tensor).cpu(), state_->pool);
  return out;
}

void Reducer::commit() {}

}  // namespace tensortap::detail
