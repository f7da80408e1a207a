#include "tensortap/bindings/compiled_calls.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

#include <string>
#include <utility>
#include <vector>

#include "tensortap/torch/stand_in.h"

namespace tensortap::detail {
namespace {

/// Graphs carry only tensors, so an object of ours travels as the owner of a tensor's memory.
template <typename Content>
struct Parcel {
  alignas(64) std::int64_t element = 0;
  Content content;

  static void destroy(void* parcel) { delete static_cast<Parcel*>(parcel); }

  static at::Tensor pack(Content content) {
    auto* parcel = new Parcel{0, std::move(content)};
    c10::Storage storage({}, sizeof element, {&parcel->element, parcel, destroy, at::kCPU});
    at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
        caffe2::TypeMeta::Make<std::int64_t>());
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous({1});
    return tensor;
  }

  /// Null if the tensor was copied on its way.
  static Content* unpack(const at::Tensor& tensor) {
    auto* parcel = tensor.storage().data_ptr().cast_context<Parcel>(destroy);
    return parcel != nullptr ? &parcel->content : nullptr;
  }
};

struct Site {
  std::weak_ptr<Session> session;  // A graph may keep its inputs for ever.
  Layer* layer;
};

/// The stand-ins of one call's distinct tensors.
using Ticket = Parcel<std::vector<StandIn>>;

/// What `facts` says of each tensor.
struct Facts {
  std::int64_t awaits_gradient;
  std::int64_t earlier_ticket;  // -1 if the graph has not reported it before.
  std::int64_t earlier_place;
  std::int64_t changes;
};

StandIn stand_in_for(const at::Tensor& value, const Facts& facts, at::TensorList tickets) {
  const auto* earlier =
      facts.earlier_ticket < 0 ? nullptr : Ticket::unpack(tickets[facts.earlier_ticket]);
  StandIn stand_in = earlier != nullptr && facts.earlier_place < std::ssize(*earlier)
                         ? StandIn((*earlier)[facts.earlier_place], value, facts.changes)
                         : StandIn(value);
  if (facts.awaits_gradient != 0) stand_in.await_gradient();
  return stand_in;
}

/// `keys` and `places` name the inputs and then the outputs, as indices of `tensors`.
at::Tensor report(const at::Tensor& handle, bool after, bool grad_enabled, at::TensorList tensors,
                  at::IntArrayRef facts, at::TensorList tickets,
                  const std::vector<std::string>& keys, at::IntArrayRef places,
                  std::int64_t input_count) {
  const Site* site = Parcel<Site>::unpack(handle);
  const auto session = site != nullptr ? site->session.lock() : nullptr;
  if (!session) return Ticket::pack({});

  const Phase phase = after ? Phase::after : Phase::before;
  const Interest interest = session->interest(*site->layer, phase);
  std::vector<StandIn> stand_ins;
  if (interest.call) {
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const auto own = facts.slice(4 * i, 4);
      stand_ins.push_back(stand_in_for(tensors[i], {own[0], own[1], own[2], own[3]}, tickets));
    }
    KeyedTensors inputs;
    KeyedTensors outputs;
    for (std::int64_t i = 0; i < std::ssize(keys); ++i) {
      const bool is_input = i < input_count;
      if (!(is_input ? interest.inputs : interest.outputs)) continue;
      (is_input ? inputs : outputs).push_back({keys[i], stand_ins.at(places.at(i)).tensor()});
    }
    const c10::AutoGradMode as_traced(grad_enabled);
    Session::without_gil([&] {
      session->recorder->on_call(*site->layer, phase, inputs, outputs, /*in_graph=*/true);
    });
    for (StandIn& stand_in : stand_ins) stand_in.release();
  }
  if (session->recorder->has_news()) {
    const py::gil_scoped_acquire gil;
    session->deliver();
  }
  return Ticket::pack(std::move(stand_ins));
}

void report_gradient(const at::Tensor& ticket, std::int64_t place, const at::Tensor& gradient) {
  const auto* stand_ins = Ticket::unpack(ticket);
  if (stand_ins == nullptr || place >= std::ssize(*stand_ins)) return;
  Session::without_gil([&] { (*stand_ins)[place].pass_gradient(gradient); });
}

}  // namespace

at::Tensor make_layer_handle(const std::shared_ptr<Session>& session, Layer& layer) {
  const c10::InferenceMode ordinary(false);
  return Parcel<Site>::pack({session, &layer});
}

// NOLINTNEXTLINE(bugprone-*,performance-*)
TORCH_LIBRARY_FRAGMENT(tensortap, library) {
  // A CUDA graph would replay the kernels without the op that decides on them.
  const std::vector tags{at::Tag::cudagraph_unsafe};
  library.def(
      "report(Tensor handle, bool after, bool grad_enabled, Tensor[] tensors, int[] facts, "
      "Tensor[] tickets, str[] keys, int[] places, int input_count) -> Tensor",
      tags);
  library.def("report_gradient(Tensor ticket, int place, Tensor gradient) -> ()", tags);
  library.impl("report", c10::DispatchKey::CompositeExplicitAutograd, report);
  library.impl("report_gradient", c10::DispatchKey::CompositeExplicitAutograd, report_gradient);
  for (const char* name : {"report", "report_gradient"}) {
    library.impl(name, c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
  }
}

}  // namespace tensortap::detail
