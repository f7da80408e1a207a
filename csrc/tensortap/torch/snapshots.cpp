#include "tensortap/torch/snapshots.h"

#include <algorithm>
#include <set>
#include <unordered_set>
#include <utility>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

/// A snapshot is listed after all other tensors of its step.
constexpr std::uint64_t order_of_snapshot = std::uint64_t{1} << 31U;

std::string path_in(const Layer& layer, const Layer& root) {
  const ModulePath& of_root = root.paths.front();
  const auto own = std::ranges::find_if(layer.paths, [&](const ModulePath& path) {
    return path.model_name == of_root.model_name && path.root_class == of_root.root_class;
  });
  return own != layer.paths.end() ? own->path : layer.paths.front().path;
}

bool is_whole(const at::Tensor& tensor) {
  return has_elements(tensor) && tensor.layout() == at::kStrided && !tensor.is_quantized();
}

std::int64_t bytes_of(const at::Tensor& tensor) { return tensor.numel() * tensor.element_size(); }

}  // namespace

std::int64_t snapshot_limit(const Setup& setup) {
  const Options& options = setup.options;
  std::int64_t limit = options.max_snapshot_bytes;
  if (options.max_bytes) limit = std::min(limit, *options.max_bytes / 2);
  return setup.bucket ? 2 * std::min(limit / 2, options.max_queue_bytes) : limit;
}

bool Snapshots::saves(const ProgramView::StateTensor& state) const {
  if (!is_whole(state.tensor)) return false;
  if (state.kind == TensorKind::buffer || weights_ == Weights::all) return true;
  return weights_ == Weights::trained && state.tensor.requires_grad();
}

std::int64_t Snapshots::bytes_of_state(const ProgramView& view) const {
  std::unordered_set<const c10::TensorImpl*> counted;
  std::int64_t bytes = 0;
  for (const auto& state : view.state) {
    if (saves(state) && counted.insert(state.tensor.unsafeGetTensorImpl()).second)
      bytes += bytes_of(state.tensor);
  }
  return bytes;
}

std::string Snapshots::prepare(const Incident& incident, const Program& program,
                               const ProgramView& view) {
  const Options& options = setup_.options;
  const Step step = incident.step();
  if (!incident.is_stored || !run_.is_writing() || !setup_.can_take_snapshots) return {};
  if (!options.snapshot) {
    return concat("To replay such a step op by op, record with ",
                  setup_.is_python ? "snapshot=True." : ".snapshot = true.");
  }
  std::string replay = concat("To trace it, run tensortap.replay(model, run, step=", step.number,
                              ")", setup_.is_python ? "." : " in Python.");
  if (step_ == step) return replay;
  const std::string none = "It has no snapshot, since ";
  if (!is_on()) {
    return concat(none, "the run has reached max_snapshots (", options.max_snapshots,
                  "). Raise that option for more.");
  }
  const KeptStep* kept = calls_.find(step);
  if (kept == nullptr || !kept->has_current_weights) {
    return none +
           "it was found only after the weights could have been updated. Register the optimizer, "
           "and save the loss or report an incident before that steps.";
  }
  if (kept->calls.empty() && !kept->is_too_large)
    return none + "its step ran as a CUDA graph, or called no module.";

  const bool is_sharded = std::ranges::any_of(view.state, [](const auto& state) {
    return state.kind == TensorKind::parameter && has_python_dispatch(state.tensor);
  });
  // Under DDP, the rank that made the fault saves the weights. In case none knows that it did, so
  // does rank 0.
  const bool others_have_weights = incident.may_be_from_another_rank && *setup_.rank != 0 &&
                                   program.first_root != nullptr &&
                                   program.first_root->parallelism.is_replicated;
  weights_ = is_sharded || others_have_weights ? Weights::none : Weights::all;
  const std::int64_t limit = snapshot_limit(setup_);
  const std::int64_t bytes = kept->bytes + bytes_of_state(view);
  if (bytes > limit && weights_ == Weights::all) weights_ = Weights::trained;
  if (kept->is_too_large || kept->bytes + bytes_of_state(view) > limit) {
    const char* option = limit == options.max_snapshot_bytes ? "max_snapshot_bytes"
                         : options.max_bytes && limit == *options.max_bytes / 2 ? "max_bytes"
                                                                                : "max_queue_bytes";
    if (bytes <= limit) return none + "its step has too many calls.";
    return concat(none, "that would take ", kept->is_too_large ? "at least " : "", bytes,
                  " bytes, and the limit is ", limit, ". Raise ", option, ".");
  }

  ++count_;
  step_ = step;
  awaits_writing_ = true;
  manifest_ = {.is_partly_updated = kept->has_had_update, .numbers = incident.numbers};
  describe_models(program, view);
  if (is_sharded) {
    return "The model is sharded, so its snapshot has no weights. Load this step's whole weights "
           "into a model that is not sharded. " +
           replay;
  }
  return weights_ == Weights::trained
             ? "Its snapshot leaves out the frozen weights, to stay within max_snapshot_bytes. " +
                   replay
             : replay;
}

std::string Snapshots::name_of_state(const at::Tensor& tensor) const {
  return "state/" + model_.entry_of(tensor)->name();
}

void Snapshots::describe_models(const Program& program, const ProgramView& view) {
  for (std::size_t m = 0; m < std::min(program.models.size(), view.training_flags.size()); ++m) {
    const auto& layers = program.models[m].layers;
    const std::vector<bool>& flags = view.training_flags[m];
    const Layer& root = *layers.front();
    Manifest::Model& model = manifest_.models.emplace_back(Manifest::Model{root.name});
    std::unordered_set<const Layer*> members;
    for (std::size_t i = 0; i < layers.size(); ++i) {
      if (!members.insert(layers[i]).second) continue;
      model.modules.push_back({path_in(*layers[i], root), layers[i]->name, layers[i]->class_name,
                               i < flags.size() ? flags[i] : trains(step_->mode)});
    }
    std::set<std::pair<const Layer*, std::string>> listed;
    for (const auto& state : view.state) {
      if (!members.contains(state.layer) || !listed.emplace(state.layer, state.key).second)
        continue;
      model.state.push_back({path_in(*state.layer, root), state.key,
                             "snapshot/" + name_of_state(state.tensor), shape_of(state.tensor),
                             state.tensor.requires_grad(), saves(state)});
    }
  }
}

bool Snapshots::write(const ProgramView& view) {
  if (!std::exchange(awaits_writing_, false)) return false;
  std::unordered_set<const c10::TensorImpl*> written;
  for (const auto& state : view.state) {
    if (saves(state) && written.insert(state.tensor.unsafeGetTensorImpl()).second) {
      save(name_of_state(state.tensor), state.tensor);
    }
  }
  return write_calls(*calls_.find(*step_));
}

bool Snapshots::write_new_calls() {
  KeptStep* kept = step_ ? calls_.find(*step_) : nullptr;
  return kept != nullptr && !kept->is_too_large && !kept->calls.empty() &&
         kept->has_had_update == manifest_.is_partly_updated && write_calls(*kept);
}

// The manifest comes last, so that a snapshot which was cut off is never taken for a whole one.
bool Snapshots::write_calls(KeptStep& step) {
  manifest_.calls.clear();
  for (KeptCall& kept : step.calls) {
    const Layer& root = kept.layer->is_root ? *kept.layer : *kept.layer->root;
    const std::size_t number = manifest_.calls.size();
    const auto add = [&](std::string_view what, KeptTensor& one,
                         std::vector<Manifest::Tensor>& list) {
      const std::string name = concat("call_", number, "/", what);
      if (!std::exchange(one.is_written, true)) save(name, one.tensor);
      list.push_back({one.key, "snapshot/" + name, one.requires_grad});
    };
    Manifest::Call call{root.name,
                        path_in(*kept.layer, root),
                        kept.layer->is_loss,
                        kept.has_graph,
                        kept.has_all_inputs,
                        kept.autocast ? std::string(name_of(dtype_of(*kept.autocast))) : "",
                        kept.arguments.value_or("")};
    for (KeptTensor& input : kept.inputs)
      add(concat("input_", call.inputs.size()), input, call.inputs);
    for (KeptTensor& state : kept.random_states)
      add("random_state_" + state.key, state, call.random_states);
    for (const std::size_t index : kept.gradients) {
      KeptTensor& gradient = step.gradients[index];
      if (gradient.tensor.defined() &&
          (gradient.is_written || gradient.tensor._version() == gradient.version)) {
        add(concat("output_gradient_", index), gradient, call.output_gradients);
      }
    }
    manifest_.calls.push_back(std::move(call));
  }
  const auto text = std::make_shared<const std::string>(as_json(manifest_));
  run_.add_kept(
      *step_, catalog_.own(TensorKind::snapshot, "snapshot", "manifest"), order_of_snapshot,
      {.dtype = DType::uint8,
       .shape = {std::ssize(*text)},
       .raw = Bytes{{text, reinterpret_cast<const std::byte*>(text->data())}, text->size()}});
  return true;
}

void Snapshots::save(const std::string& name, const at::Tensor& tensor) {
  observer_.if_memory_allows([&] {
    run_.add_kept(*step_, catalog_.own(TensorKind::snapshot, "snapshot", name), order_of_snapshot,
                  observer_.reducer().measure(tensor, nullptr, /*raw=*/true));
  });
}

}  // namespace tensortap::detail
