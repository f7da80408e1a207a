#include "tensortap/torch/loop_faults.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/store/answers.h"

namespace tensortap::detail {
namespace {

/// These bound the cost in a loop that gives no answer.
constexpr std::int64_t most_forwards = 4096;
constexpr std::int64_t most_examined_passes = 256;
constexpr std::int64_t most_passes_in_eval_mode = 32;
/// Accumulation may take any number of passes, but it does not clear the gradients between them.
constexpr std::int64_t passes_without_update = 16;

// A matrix changes in any update, and the first one gets its gradient last in a backward pass.
const NamedTensor* choose_parameter(const ModelState& model, const Layer& root) {
  const NamedTensor* chosen = nullptr;
  int best = 0;
  for (const NamedTensor& one : model.tensors()) {
    const at::Tensor& tensor = *one.tensor;
    if (one.entry->layer()->root != &root || !tensor.requires_grad() || !tensor.is_leaf() ||
        !has_elements(tensor))
      continue;
    const int score = 1 + (tensor.dim() > 1 ? 1 : 0) + (has_gradient(tensor) ? 2 : 0);
    if (score > best) chosen = &one;
    best = std::max(best, score);
  }
  return chosen;
}

bool differ(const Summary& a, const Summary& b) { return a.sum != b.sum || a.l2 != b.l2; }

bool depends_on_mode(const Layer& layer) {
  return layer.class_name.find("Dropout") != std::string::npos ||
         layer.class_name.find("BatchNorm") != std::string::npos;
}

}  // namespace

// A program that sets the mode itself may train in eval mode on purpose.
bool LoopFaults::is_in_eval_mode() const {
  return !steps_.has_set_mode() && !trains(steps_.open()->mode) && !trains(steps_.coming_mode());
}

// Without a registered optimizer, only the weights show that the model is being trained.
bool LoopFaults::follows_weights(const Model& model) const {
  return is_in_eval_mode() && !steps_.has_optimizers() &&
         model.passes_in_eval_mode < most_passes_in_eval_mode;
}

bool LoopFaults::wants_backward_start(const Layer& root) {
  Model& model = models_[&root];
  const bool may_not_clear =
      model.clearings == 0 && model.uncleared_updates.count < updates_to_be_sure;
  const bool is_undecided =
      (may_not_clear || steps_.awaits_first_update()) && model.passes.count < most_examined_passes;
  return (is_undecided || follows_weights(model)) && ++model.forwards <= most_forwards;
}

void LoopFaults::on_backward_start(const Layer& root, int pass) {
  Model& model = models_[&root];
  if (std::exchange(model.pass, pass) == pass) return;
  const bool is_first = model.passes.add(*steps_.open()) == 1;
  const bool in_eval_mode = follows_weights(model);
  model.passes_in_eval_mode += in_eval_mode ? 1 : 0;
  const NamedTensor* chosen = choose_parameter(model_, root);
  const bool has_old_gradient =
      chosen != nullptr && has_gradient(*chosen->tensor) && has_elements(chosen->tensor->grad());
  if (!has_old_gradient && !is_first) note_clearing(model);
  if (chosen == nullptr || !(has_old_gradient || in_eval_mode)) return;
  observer_.if_memory_allows([&] {
    const auto read = [&](const at::Tensor& tensor) {
      Event event;
      event.take(observer_.reducer().measure(tensor, unowned(plain_request()), false));
      return event;
    };
    model.waiting.push_back(
        {*steps_.open(), chosen->entry, read(*chosen->tensor),
         has_old_gradient ? std::optional(read(chosen->tensor->grad())) : std::nullopt,
         in_eval_mode ? std::optional(steps_.first_step_of_mode()) : std::nullopt});
    observer_.reducer().commit();
  });
  compare(model);
}

void LoopFaults::compare(Model& model) {
  for (; !model.waiting.empty(); model.waiting.pop_front()) {
    Sample& now = model.waiting.front();
    if (!now.weight.settle() || (now.gradient && !now.gradient->settle())) return;
    const auto last = std::exchange(model.last, now);
    if (!now.weight.was_read() || !now.weight.is_finite()) continue;
    const bool is_zero = now.gradient && now.gradient->is_finite() && now.gradient->summary.l2 == 0;
    if (is_zero) note_clearing(model);
    if (!last || last->parameter != now.parameter ||
        !differ(last->weight.summary, now.weight.summary))
      continue;
    if (now.evaluation && now.evaluation == last->evaluation &&
        model.updates_in_eval_mode.add(last->step) == updates_to_be_sure) {
      report_eval_mode(model.updates_in_eval_mode.first, "the model");
    }
    if (model.clearings == 0 && model.uncleared_updates.add(last->step) == updates_to_be_sure) {
      const Step& first = model.uncleared_updates.first;
      report("gradients_not_cleared", first,
             concat("the gradients have not been cleared since ", describe(first),
                    ": after each of ", updates_to_be_sure + 1,
                    " updates, the next backward pass added to the old gradient of ",
                    printable(now.parameter->name()),
                    ". So each update uses the sum of all earlier gradients. Call "
                    "optimizer.zero_grad() in each iteration."));
    }
  }
}

void LoopFaults::note_clearing(Model& model) {
  if (++model.clearings == passes_without_update) report_no_update(model);
}

void LoopFaults::on_update(const Program& program, const ProgramView& view) {
  if (++updates_ == updates_to_be_sure && trains(steps_.open()->mode)) check_flags(program, view);
  if (is_in_eval_mode() && updates_in_eval_mode_.add(*steps_.open()) == updates_to_be_sure) {
    report_eval_mode(updates_in_eval_mode_.first, "the model");
  }
}

// A pretrained model is loaded in eval mode, and stays so within a new module that is in training
// mode. A frozen part or a few norms in eval mode are usual.
void LoopFaults::check_flags(const Program& program, const ProgramView& view) {
  std::unordered_set<const Layer*> in_eval_mode;
  for (std::size_t m = 0; m < view.training_flags.size(); ++m) {
    const auto& flags = view.training_flags[m];
    for (std::size_t i = 1; i < std::min(flags.size(), program.models[m].layers.size()); ++i) {
      if (flags[0] && !flags[i]) in_eval_mode.insert(program.models[m].layers[i]);
    }
  }
  std::int64_t all = 0;
  std::int64_t affected = 0;
  const Layer* outermost = nullptr;
  for (const auto& [key, tensor] : view.optimizer_state) {
    const TensorEntry* parameter =
        key.empty() && has_gradient(tensor) ? model_.entry_of(tensor) : nullptr;
    if (parameter == nullptr) continue;
    ++all;
    if (!in_eval_mode.contains(parameter->layer())) continue;
    if (++affected > 1) continue;
    for (outermost = parameter->layer(); in_eval_mode.contains(outermost->parent);)
      outermost = outermost->parent;
  }
  const auto matters = [](const Layer* layer) { return depends_on_mode(*layer); };
  if (4 * affected > 3 * all && std::ranges::any_of(in_eval_mode, matters))
    report_eval_mode(*steps_.open(), printable(outermost->name));
}

void LoopFaults::finish() {
  for (auto& [root, model] : models_) {
    compare(model);
    if (model.passes.count >= passes_without_update) report_no_update(model);
  }
}

void LoopFaults::report_no_update(const Model& model) {
  if (!steps_.awaits_first_update()) return;
  report("optimizer_never_stepped", model.passes.first,
         concat("no registered optimizer has stepped in the ", model.passes.count,
                " backward passes since ", describe(model.passes.first),
                ". Call optimizer.step() after backward(). If you accumulate gradients, check the "
                "condition under which it runs."));
}

void LoopFaults::report_eval_mode(const Step& step, const std::string& which) {
  report(
      "training_in_eval_mode", step,
      concat(
          which, " is being trained in eval mode, as of ", describe(step),
          ". So dropout is off, and BatchNorm does not update its statistics. Call model.train() "
          "after each validation, and after loading a pretrained model."));
}

void LoopFaults::report(const std::string& rule, const Step& step, const std::string& message) {
  if (!run_.is_writing() || !reported_.insert(rule).second) return;
  run_.add({{.rule = rule, .step = step.number, .mode = step.mode, .message = message},
            step.global,
            wall_time()});
  has_new_finding_ = true;
}

}  // namespace tensortap::detail
