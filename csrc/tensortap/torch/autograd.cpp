#include "tensortap/torch/autograd.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>
#include <c10/util/SmallVector.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <mutex>
#include <utility>
#include <vector>

namespace tensortap::detail {
namespace {

namespace ag = torch::autograd;
using CompiledArgs = torch::dynamo::autograd::CompiledNodeArgs;

class OutputHook final : public ag::FunctionPreHook {
 public:
  OutputHook(std::size_t output, GradientCallback callback)
      : output_(output), callback_(std::move(callback)) {}

  ag::variable_list operator()(const ag::variable_list& gradients) override {
    if (gradients[output_].defined()) callback_(gradients[output_]);
    return gradients;
  }
  // Compiled autograd then skips the hook, where it would otherwise raise.
  void compiled_args(CompiledArgs& /*args*/) const override {}

 private:
  std::size_t output_;
  GradientCallback callback_;
};

class LeafHook final : public ag::FunctionPostHook {
 public:
  ag::variable_list operator()(const ag::variable_list& outputs,
                               const ag::variable_list& gradients) override {
    if (!gradients.front().defined()) return outputs;
    // No lock is held during a callback, which takes the lock under which `add` is called.
    std::unique_lock lock(mutex_);
    const auto callbacks = callbacks_;
    lock.unlock();
    for (const auto& weak : callbacks) {
      if (const auto callback = weak.lock()) (*callback)(gradients.front());
    }
    return outputs;
  }
  void compiled_args(CompiledArgs& /*args*/) const override {}

  void add(const std::shared_ptr<GradientCallback>& callback) {
    const std::scoped_lock lock(mutex_);
    const auto is_gone = [](const auto& weak) { return weak.expired(); };
    callbacks_.erase(std::remove_if(callbacks_.begin(), callbacks_.end(), is_gone),
                     callbacks_.end());
    callbacks_.emplace_back(callback);
  }

 private:
  std::mutex mutex_;
  c10::SmallVector<std::weak_ptr<GradientCallback>, 1> callbacks_;
};

void hook_node_of(const at::TensorBase& tensor, GradientCallback callback) {
  const auto& node = tensor.grad_fn();
  node->add_tensor_pre_hook(std::make_unique<OutputHook>(tensor.output_nr(), std::move(callback)));
}

bool can_follow_base(const at::Tensor& view) {
  if (!view.is_view() || view.is_nested() || view.layout() != at::kStrided) return false;
  const auto& base = view._base();
  return !base.is_leaf() && !base.is_nested() && base.layout() == at::kStrided &&
         base.dtype() == view.dtype() && base.is_non_overlapping_and_dense();
}

}  // namespace

// An in-place op on a view cuts the view's node out of the graph, and the gradient arrives only at
// the node that its base had. So both are hooked, and the version tells which one counts.
void on_gradient(const at::Tensor& tensor, GradientCallback callback) {
  if (!can_follow_base(tensor)) return hook_node_of(tensor, std::move(callback));

  struct View {
    GradientCallback callback;
    c10::VariableVersion counter;
    std::uint32_t version;
    at::DimVector base_strides, sizes, strides;
    std::int64_t offset;
    bool changed() const { return counter.current_version() != version; }
  };
  const auto& base = tensor._base();
  const auto& counter = ag::impl::version_counter(tensor);
  const auto view = std::make_shared<const View>(
      View{std::move(callback), counter, counter.current_version(), at::DimVector(base.strides()),
           at::DimVector(tensor.sizes()), at::DimVector(tensor.strides()),
           tensor.storage_offset() - base.storage_offset()});
  hook_node_of(tensor, [view](const at::Tensor& gradient) {
    if (!view->changed()) view->callback(gradient);
  });
  hook_node_of(base, [view](const at::Tensor& gradient) {
    if (!view->changed() || gradient.layout() != at::kStrided) return;
    const c10::NoGradGuard no_grad;
    const at::Tensor as_base =
        gradient.strides() == at::IntArrayRef(view->base_strides)
            ? gradient
            : gradient.new_empty_strided(gradient.sizes(), view->base_strides).copy_(gradient);
    view->callback(
        as_base.as_strided(view->sizes, view->strides, as_base.storage_offset() + view->offset));
  });
}

struct LeafHooks::State {
  // A leaf holds its node weakly. Unless we hold the node, the forward pass would make a new one.
  std::vector<std::pair<ag::Edge, std::shared_ptr<GradientCallback>>> held;
  std::size_t first_unreleased = 0;
};

LeafHooks::LeafHooks() : state_(std::make_unique<State>()) {}

LeafHooks::~LeafHooks() = default;

void LeafHooks::add(const at::Tensor& leaf, GradientCallback callback) {
  ag::Edge edge(ag::impl::grad_accumulator(leaf), 0);
  LeafHook* hook = nullptr;
  for (const auto& existing : edge.function->post_hooks()) {
    if (auto* ours = dynamic_cast<LeafHook*>(existing.get())) hook = ours;
  }
  if (hook == nullptr) {
    auto created = std::make_unique<LeafHook>();
    hook = created.get();
    edge.function->add_post_hook(std::move(created));
  }
  auto shared = std::make_shared<GradientCallback>(std::move(callback));
  hook->add(shared);
  state_->held.emplace_back(std::move(edge), std::move(shared));
}

void LeafHooks::release(std::size_t place) { state_->held[place].first = {}; }

void LeafHooks::release_all() {
  for (auto& place = state_->first_unreleased; place < state_->held.size(); ++place) release(place);
}

void LeafHooks::release_those_in_graphs() {
  auto& [held, first] = *state_;
  for (std::size_t place = first; place < held.size(); ++place) {
    if (held[place].first.function.use_count() > 1) release(place);
    if (place == first && !held[place].first.function) ++first;
  }
}

bool LeafHooks::is_current(std::size_t place, const at::Tensor& leaf) const {
  // On a device, a node remembers the stream on which it was made.
  if (!leaf.is_cpu() || leaf.is_nested()) return false;
  const auto& node = state_->held[place].first.function;
  // `swap_tensors` leaves a pre-hook that raises on any node which outlives it.
  return node && ag::impl::try_get_grad_accumulator(leaf) == node && node->pre_hooks().empty() &&
         node->input_metadata(0).is_same_shape(leaf);
}

bool LeafHooks::empty() const { return state_->held.empty(); }

void LeafHooks::clear(std::size_t kept) {
  state_->held.resize(std::min(kept, state_->held.size()));
  state_->first_unreleased = std::min(kept, state_->first_unreleased);
}

bool is_in_a_graph(const at::Tensor& leaf) {
  return leaf.requires_grad() && leaf.is_leaf() && ag::impl::try_get_grad_accumulator(leaf);
}

int current_backward() { return ag::get_current_graph_task_id(); }

bool packs_saved_tensors() { return at::SavedTensorDefaultHooks::get_hooks().has_value(); }

bool within_node() { return static_cast<bool>(ag::get_current_node()); }

std::uint64_t next_node_number() { return at::sequence_number::peek(); }

std::uint64_t running_node_number() {
  const auto node = ag::get_current_node();
  return node ? node->sequence_nr() : 0;
}

void at_backward_end(std::function<void()> callback) {
  auto& engine = ag::Engine::get_default_engine();
  engine.queue_callback([&engine, last = std::move(callback)] { engine.queue_callback(last); });
}

}  // namespace tensortap::detail
