#include "tensortap/torch/program.h"

#include <algorithm>
#include <utility>

namespace tensortap::detail {

ModelSource& Program::source_of(const Layer& root) const {
  const auto is_its = [&](const Model& model) { return model.layers.front() == &root; };
  return *std::ranges::find_if(models, is_its)->source;
}

bool ProgramView::ask(unsigned parts, const std::shared_ptr<const Program>& program) {
  if (!program->has_scaler) read_ |= scalers;
  if (program->first_root == nullptr) read_ |= training;
  if (has(parts)) return true;
  missing_ |= parts & ~read_;
  if (!program_) program_ = program;
  return false;
}

bool ProgramView::ask(const at::Tensor& tensor, const std::shared_ptr<const Program>& program) {
  if (!has_python_dispatch(tensor) || shards_.contains(tensor.unsafeGetTensorImpl())) return true;
  missing_shards_.push_back(tensor);
  if (!program_) program_ = program;
  return false;
}

void ProgramView::read_missing() {
  const unsigned parts = std::exchange(missing_, 0);
  const Program& program = *program_;
  if (parts & training) {
    is_training = !program.first_root || program.source_of(*program.first_root).is_training();
  }
  for (std::size_t i = 0; (parts & scalers) && i < program.optimizers.size(); ++i) {
    if (!loss_scale.defined()) loss_scale = program.optimizers[i]->loss_scale();
    if (const auto was_given = program.optimizers[i]->take_scaler_update()) {
      scaler_updates.emplace_back(i, *was_given);
    }
  }
  if (parts & (parameters | buffers)) read_state(parts & buffers);
  if (parts & reducing) {
    is_reducing_gradients = std::ranges::any_of(
        program.models, [](const auto& model) { return model.source->is_reducing_gradients(); });
  }
  if (parts & reentry) is_reentered = program.source_of(*about_root).is_reentered();
  if (parts & optimizer) {
    optimizer_state.clear();
    program.optimizers.at(about_optimizer)->visit([&](auto key, const at::Tensor& tensor) {
      optimizer_state.push_back({std::string(key), tensor});
    });
    for (const auto& [key, tensor] : optimizer_state) read_shard(tensor);
  }
  for (std::size_t i = about_rates.first; (parts & rates) && i < about_rates.second; ++i) {
    learning_rates.push_back(program.optimizers.at(i)->learning_rates());
  }
  if ((parts & loss) && program.find_backward_loss) backward_loss = program.find_backward_loss();
  for (std::size_t i = 0; (parts & flags) && i < program.models.size(); ++i) {
    training_flags.push_back(program.models[i].source->training_flags());
  }
  for (const at::Tensor& tensor : std::exchange(missing_shards_, {})) read_shard(tensor);
  read_ |= parts;
}

void ProgramView::read_state(bool with_buffers) {
  state.clear();
  for (const auto& [source, layers] : program_->models) {
    state.reserve(state.size() + layers.size());
    source->visit_state(
        [&](std::size_t layer, TensorKind kind, std::string_view key, const at::Tensor& tensor) {
          state.push_back({layers.at(layer), kind, std::string(key), tensor});
        },
        with_buffers);
  }
  for (const auto& [layer, kind, key, tensor] : state) {
    if (!has_python_dispatch(tensor)) continue;
    read_shard(tensor);
    if (has_gradient(tensor)) read_shard(tensor.grad());
  }
}

void ProgramView::read_shard(const at::Tensor& tensor) {
  if (!has_python_dispatch(tensor) || shards_.contains(tensor.unsafeGetTensorImpl())) return;
  auto shard = program_->find_shard ? program_->find_shard(tensor) : std::nullopt;
  if (shard && tensor.is_nested()) {
    const Unobserved unobserved;
    shard->local = shard->local.reshape(-1);  // A nested tensor is recorded as a flat one.
  }
  shards_.try_emplace(tensor.unsafeGetTensorImpl(), tensor, std::move(shard));
}

const Shard* ProgramView::shard_of(const at::Tensor& tensor) const {
  if (!has_python_dispatch(tensor)) return nullptr;
  const auto found = shards_.find(tensor.unsafeGetTensorImpl());
  return found != shards_.end() && found->second.second ? &*found->second.second : nullptr;
}

}  // namespace tensortap::detail
