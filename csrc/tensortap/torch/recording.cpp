#include "tensortap/torch/recording.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <array>
#include <utility>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

// Each of these reads the parameters of all models, which for many would take quadratic time.
constexpr int most_reads_for_other_roots = 16;

std::optional<c10::Device> accelerator_of(std::span<const KeyedTensor> tensors) {
  for (const auto& [key, tensor] : tensors) {
    if (is_on_accelerator(tensor)) return tensor.device();
  }
  return std::nullopt;
}

}  // namespace

Recording::Recording(Setup setup, const Frontend& frontend,
                     const std::weak_ptr<BackwardListener>& listener,
                     const std::weak_ptr<OpListener>& op_listener,
                     const std::shared_ptr<Warnings>& warnings)
    : setup_(checked(std::move(setup))),
      reads_state_at_step_end_(frontend.reads_state_at_step_end),
      looks_for_replays_(frontend.looks_for_replays),
      listener_(listener),
      warnings_(*warnings),
      program_(std::make_shared<Program>(Program{
          .find_shard = frontend.find_shard, .find_backward_loss = frontend.find_backward_loss})),
      selection_(setup_.options, setup_.save_policy, !setup_.names_what_to_save),
      catalog_(setup_.naming, selection_, warnings_),
      run_(writer_options(setup_), *setup_.world_size, catalog_, warnings,
           [this] { observer_.reducer().commit(); }),
      incidents_(setup_, run_, warnings_),
      vitals_(setup_, selection_, catalog_, run_, incidents_),
      watch_(setup_, run_, vitals_, incidents_, warnings_),
      steps_(setup_.step_policy, run_.first_steps(), *this),
      omissions_(selection_, catalog_, warnings_, setup_.advice_for_unseen_modules),
      observer_(catalog_, run_, watch_, warnings_),
      gradients_(catalog_, observer_, omissions_, listener, frontend.saved_gradient),
      calls_(catalog_, selection_, watch_, observer_, gradients_),
      model_(catalog_, selection_.policy(), observer_, gradients_),
      optimizers_(catalog_, model_, observer_),
      light_(catalog_, model_, observer_, listener),
      long_step_(setup_, steps_, model_, calls_, observer_, warnings_),
      kept_calls_(snapshot_limit(setup_), observer_, listener),
      snapshots_(setup_, catalog_, run_, observer_, model_, kept_calls_),
      ops_(catalog_, selection_, calls_, observer_, warnings_,
           frontend.runs_torch_ops ? op_listener : std::weak_ptr<OpListener>()),
      loop_faults_(steps_, model_, observer_, run_),
      rounded_updates_(observer_) {
  // All ranks must decide by the same gradients, even by those of parameters that some did not use.
  if (has_action(setup_.options, Action::skip) && run_.has_other_ranks())
    gradients_.read_all_after_backward();
  if (!setup_.guessed_rank_from.empty() && *setup_.rank != 0 &&
      setup_.options.include_workers != Workers::all) {
    warnings_.once("guessed rank",
                   concat(setup_.guessed_rank_from, " makes this process rank ", *setup_.rank,
                          ", and only rank 0 records. If it is a job of its own, set RANK=0."));
  }
  if (!frontend.starts_late) start_if_ready();
}

void Recording::start_if_ready() {
  if (selection_.knows_all_names()) start();
}

// The user may add collections up to the first step. No earlier run is overwritten before this.
void Recording::start() {
  if (started_) return;
  selection_.check_names();
  run_.start();
  started_ = true;
}

std::vector<Layer*> Recording::add_model(const ModelSpec& spec,
                                         std::span<const Catalog::StateKey> state) {
  auto layers = catalog_.add_model(spec.name, spec.layers, state);
  Layer* root = layers.front();
  root->parallelism = spec.parallelism;
  if (spec.parallelism.splits_layers) run_.expect_shared_activations();

  Program program = *program_;
  const auto earlier = std::ranges::find_if(
      program.models, [&](const Program::Model& model) { return model.layers.front() == root; });
  (earlier != program.models.end() ? *earlier : program.models.emplace_back()) = {spec.source,
                                                                                  layers};
  if (program.first_root == nullptr && !root->is_loss && spec.may_end_steps) {
    program.first_root = root;
    steps_.expect_forwards();
  }
  program_ = std::make_shared<Program>(std::move(program));
  return layers;
}

void Recording::claim_names() {
  if (program_->models.size() <= most_reads_for_other_roots) need_state(/*with_buffers=*/true);
}

void Recording::release_model(const Layer& root) {
  gradients_.release_model(root);
  if (&root == program_->first_root) light_.remove_parameter_hook();
}

std::size_t Recording::add_optimizer(const std::shared_ptr<OptimizerSource>& source,
                                     std::optional<std::size_t> in_place_of) {
  Program program = *program_;
  program.has_scaler |= source->has_scaler();
  (in_place_of ? program.optimizers.at(*in_place_of) : program.optimizers.emplace_back()) = source;
  program_ = std::make_shared<Program>(std::move(program));
  if (!in_place_of) return steps_.add_optimizer();
  std::erase(unmarked_updates_, *in_place_of);
  steps_.replace_optimizer(*in_place_of);
  return *in_place_of;
}

bool Recording::needs_every_before() const {
  return selection_.may_save(TensorKind::input) || selection_.may_save(TensorKind::buffer);
}

bool Recording::needs_every_call() const {
  using enum TensorKind;
  return setup_.options.watch || selection_.may_save(input) || selection_.may_save(output) ||
         selection_.may_save(activation_gradient) || needs_ops();
}

// Reading the program

void Recording::use(ProgramView& view) {
  view_ = &view;
  observer_.use(view);
  if (view.has(ProgramView::training)) steps_.set_training(view.is_training);
  if (view.has(ProgramView::scalers)) observer_.set_loss_scale(view.loss_scale);
  for (const auto& [optimizer, was_given] : std::exchange(view.scaler_updates, {})) {
    steps_.on_scaler_update(optimizer, was_given);
  }
  model_.update(view);
}

bool Recording::need(unsigned parts) { return view_->ask(parts, program_); }

bool Recording::need(const CallTensors& tensors) {
  for (const auto& [key, tensor] : tensors.inputs) view_->ask(tensor, program_);
  for (const auto& [key, tensor] : tensors.outputs) view_->ask(tensor, program_);
  return !view_->is_incomplete();
}

bool Recording::need_state(bool with_buffers) {
  with_buffers = with_buffers || selection_.may_save(TensorKind::buffer);
  return need(ProgramView::parameters | (with_buffers ? ProgramView::buffers : 0));
}

bool Recording::need_optimizer(std::size_t optimizer) {
  if (std::exchange(view_->about_optimizer, optimizer) != optimizer) {
    view_->forget(ProgramView::optimizer);
  }
  need(ProgramView::optimizer);
  return need_state() && !view_->is_incomplete();
}

bool Recording::need_to_begin_step() {
  return need(ProgramView::scalers | (steps_.has_set_mode() ? 0 : ProgramView::training));
}

bool Recording::need_to_end_step() {
  if (has_unread_gradients()) need_state();
  return need_to_begin_step() && !view_->is_incomplete();
}

bool Recording::need_loss_scale() {
  return !observer_.needs_loss_scale() || need(ProgramView::scalers);
}

void Recording::catch_up() {
  if (state_read_ != StateRead::none) {
    if (!need_state()) return;
    model_.observe(std::exchange(state_read_, StateRead::none) == StateRead::at_end_of_call,
                   /*may_postpone=*/program_->optimizers.size() == 1);
  }
  if (std::exchange(releases_parameters_, false)) gradients_.release_parameters();
  if (light_.needs_parameter_hook()) {
    if (!need_state()) return;
    light_.add_parameter_hook();
  }
  for (; !optimizers_to_copy_.empty(); optimizers_to_copy_.pop_back()) {
    if (!need_optimizer(optimizers_to_copy_.back())) return;
    optimizers_.before_update(optimizers_to_copy_.back(), view_->optimizer_state);
  }
  if (has_marked_gradients_ && !mark_used_gradients()) return;
  if (long_step_.needs_weights()) {
    if (!need_state()) return;
    long_step_.read_weights();
  }
  if (loop_faults_.take_new_finding()) write_open_step_if(true);
  if (!handle_incidents()) return;
  needs_direct_calls_.store(steps_.needs_direct_calls() || kept_calls_.needs_direct_calls(),
                            std::memory_order_relaxed);
}

// Steps

void Recording::on_step_begin(const Step& step, bool mode_changed) {
  start();
  selection_.begin_step(step);
  run_.begin_step(step, mode_changed);
  const bool on_accelerator =
      std::exchange(has_inputs_on_accelerator_, false) || model_.accelerator();
  watch_.begin_step(step, setup_.options.watch.is_light(on_accelerator));
  observer_.begin_step(step);
  calls_.begin_step(run_.is_writing());
  ops_.begin_step(run_.is_writing());
  model_.begin_step(
      calls_.saves_model(),
      mode_changed ? step.global : std::max(steps_.first_step_of_mode(), first_step_after_update_));
  light_.restart();
  long_step_.begin_step();
  if (snapshots_.is_on()) kept_calls_.begin_step(step);
  last_step_ = step;
  skips_update_ = false;
  calls_of_other_roots_ = 0;
  saw_call_ = false;

  const bool watches = watch_.is_on();
  needs_ = {calls_.saves_model() || watches, calls_.saves_inputs() || watches,
            calls_.saves_outputs() || watches, watches && !calls_.follows_all()};
  // A closure runs the forward pass, and so begins our step, within the optimizer's `step`.
  for (std::size_t i = 0; i < program_->optimizers.size(); ++i) {
    if (steps_.is_stepping(i) && selection_.is_due(TensorKind::update))
      optimizers_to_copy_.push_back(i);
  }
}

void Recording::on_step_end(const Step& step) {
  if (!is_capturing() && has_unread_gradients() && view_->has(ProgramView::parameters)) {
    read_gradients_lightly();
  }
  watch_.check();
  // A device's alarm often arrives here, and then `catch_up` can read the buffers for it.
  if (watch_.needs_diagnosis() && !model_.accelerator()) diagnose_harm();
  watch_.set_loss_scale(observer_.loss_scale());
  watch_.end_step();
  run_.end_step(observer_.loss_scale());
  if (trains(step.mode)) incidents_.release_log(step.number);
  if (saw_backward_ && !steps_.has_optimizers() && has_action(setup_.options, Action::skip)) {
    warnings_.once("skip without optimizer",
                   "the hook can skip no update, since it has no optimizer. Register the "
                   "optimizer, or in C++ call step_optimizer.");
  }
  // A NaN may have stopped the step before its backward pass.
  if (calls_.saves_model() && saw_call_ && (saw_backward_ || !watch_.has_found_harm()))
    omissions_.after_saved_step(step.mode, saw_backward_);

  gradients_.end_step();
  calls_.end_step();
  ops_.end_step();
  rounded_updates_.end_step();
  kept_calls_.end_step();
  optimizers_.end_step();
  light_.remove_parameter_hook();
  backward_passes_.clear();
  saw_backward_ = false;
  state_read_ = StateRead::none;
  optimizers_to_copy_.clear();
  unmarked_updates_.clear();
  has_marked_gradients_ = false;
  releases_parameters_ = true;
  needs_ = needs_everything;
}

void Recording::set_mode(Mode mode) {
  if (need_to_end_step()) steps_.set_mode(mode);
}

void Recording::step() {
  if (reads_state_at_step_end_ && !(steps_.open() && saw_call_)) need_state();
  if (!need_to_end_step() || notice_capture(model_.accelerator())) return;
  if (!steps_.prepare_explicit_end()) return;
  if (looks_for_replays_ && !graphs_.empty() && watch_.is_on()) {
    for (const auto& [number, graph] : graphs_) add_results_of(graph);
    light_.set_expects_gradients(false);
  }
  observer_.add_kept_values();
  if (reads_state_at_step_end_) observe_state_without_calls();
  steps_.end();
}

void Recording::advance_to(std::int64_t number) {
  const bool is_open = steps_.open() && steps_.open()->mode == Mode::TRAIN;
  if (is_open) step();
  if (view_->is_incomplete() || !need_to_end_step()) return;
  const std::int64_t first = steps_.next(Mode::TRAIN).number;
  if (first >= number) return;
  steps_.end();
  while (steps_.next(Mode::TRAIN).number < number) {
    steps_.ensure_open(Mode::TRAIN);
    steps_.end();
  }
  selection_.skip(first, number);
}

void Recording::end_evaluation() {
  if (steps_.open() && !trains(steps_.open()->mode)) step();
}

void Recording::begin_iteration() {
  if (!need_to_end_step()) return;
  steps_.expect_iterations();
  steps_.on_forward(/*of_first_root=*/true, steps_.coming_mode());
  saw_call_ = true;
  if (calls_.follows_all()) state_read_ = StateRead::during_call;
  light_.set_expects_gradients(watch_.is_light());
}

bool Recording::finish() {
  start();
  if (!need_to_end_step()) return false;
  steps_.finish_pending_steps();
  gradients_.release_parameters();
  observer_.reducer().commit();
  for (watch_.wait_with_patience(); watch_.needs_diagnosis(); watch_.wait_with_patience()) {
    if (!need_state(/*with_buffers=*/true)) return false;
    diagnose_harm();
  }
  if (!announce_incidents()) return false;
  watch_.finish(/*writes_last_step=*/!setup_.names_what_to_save && !setup_.options.save_interval);
  loop_faults_.finish();
  incidents_.release_last_log();
  if (run_.is_writing()) omissions_.close(steps_.has_optimizers());
  return true;
}

// Module calls

CallNeeds Recording::needs_of(const Layer& layer, Phase phase) const {
  const bool is_root = layer.is_root.load(std::memory_order_relaxed);
  if (is_root && phase == Phase::before) return {.call = true, .inputs = true};
  const bool may_give_loss = is_root || layer.is_loss.load(std::memory_order_relaxed);
  const CallNeeds all = needs_direct_calls() ? needs_everything : needs_of_layers();
  return {may_give_loss || all.call, all.inputs,
          phase == Phase::after && (may_give_loss || all.outputs),
          all.is_shallow && !may_give_loss};
}

bool Recording::need_for_call(const Layer& layer, Phase phase, const CallTensors& tensors) {
  const bool enters_root = layer.is_root && phase == Phase::before;
  const auto direct = as_direct_call(layer, phase);
  if ((enters_root && !layer.is_loss) || (direct && steps_.may_end_step(*direct))) {
    need_to_end_step();
  } else if (!steps_.open()) {
    need_to_begin_step();
  }
  if (enters_root && calls_.is_running(&layer)) {
    view_->about_root = &layer;
    need(ProgramView::reentry);
  }
  // The light watch reads tensors only in roots, in loss modules, and when a forward pass ends.
  const bool may_begin_step = !steps_.open() || (direct && steps_.may_end_step(*direct));
  const bool may_be_light = watch_.is_light() || is_capturing() || may_begin_step;
  const bool ends_forward = phase == Phase::after && may_be_light && light_.is_outermost(layer);
  if (ends_forward && !layer.is_loss && watch_.is_on() && accelerator_of(tensors.outputs) &&
      calls_of_other_roots_ <= most_reads_for_other_roots) {
    need_state();
  }
  if (!needs_of_layers().is_shallow || layer.is_root || layer.is_loss || ends_forward ||
      may_begin_step) {
    need(tensors);
  }
  return !view_->is_incomplete();
}

std::optional<DirectCall> Recording::as_direct_call(const Layer& layer, Phase phase) const {
  const bool is_entry =
      layer.is_root || layer.has_children ? phase == Phase::before : phase != Phase::aborted;
  if (!is_entry || layer.is_loss || &layer == program_->first_root || calls_.is_within_model()) {
    return std::nullopt;
  }
  return DirectCall{&layer, phase == Phase::before,
                    !layer.is_root && layer.root == program_->first_root,
                    c10::GradMode::is_enabled()};
}

void Recording::on_call(Layer& layer, Phase phase, const CallTensors& tensors) {
  if (current_backward() >= 0) return on_recomputed_call(layer, tensors);
  if (!need_for_call(layer, phase, tensors)) return;

  const bool enters_root = layer.is_root && phase == Phase::before;
  if (layer.is_root ? enters_root : is_capturing() && !light_.is_within_call()) {
    const auto device = accelerator_of(tensors.inputs);
    if (notice_capture(device ? device : model_.accelerator()) && &layer == program_->first_root) {
      capturing_.load()->forward = steps_.coming_mode();
    }
  }
  if (is_capturing()) {
    layer.last_step = std::max<std::int64_t>(layer.last_step, 0);  // It has been called.
    return watch_call_lightly(layer, phase, tensors);
  }

  ops_.before_report(layer, tensors);
  if (phase == Phase::aborted) {
    calls_.on_call(layer, phase, tensors);
    ops_.after_report(layer, phase, tensors);
    kept_calls_.on_call(layer, phase, tensors, /*is_within_call=*/true);
    return light_.abandon_call(layer);
  }
  const bool may_give_loss = layer.is_root || layer.is_loss;
  const bool was_open = steps_.open().has_value();
  if (const auto direct = as_direct_call(layer, phase)) {
    if (!was_open || steps_.may_end_step(*direct)) {
      has_inputs_on_accelerator_ = accelerator_of(tensors.inputs).has_value();
    }
    if (!layer.is_root || was_open) steps_.on_direct_call(*direct);
  }
  const bool only_light = was_open && needs_of_layers().is_shallow;
  if (enters_root || !steps_.open()) begin_forward(layer, enters_root, tensors);
  if (watch_.is_on() && (enters_root || !saw_call_)) note_batch_size(layer, tensors);
  if (setup_.options.snapshot) kept_calls_.on_call(layer, phase, tensors, calls_.is_running());
  saw_call_ = true;
  if (!only_light || may_give_loss) calls_.on_call(layer, phase, tensors);
  ops_.after_report(layer, phase, tensors);
  const bool at_end = phase == Phase::after && !calls_.is_running();
  if (at_end) gradients_.release_activations();
  if (at_end && calls_.saves_model() && model_.has_subclasses() && !watch_.is_on()) {
    gradients_.await_backward(tensors.outputs, {AwaitedGradient::Of::light_watch});
  }
  const bool has_graph = at_end && !layer.is_loss && c10::GradMode::is_enabled();
  if (has_graph && watch_.is_on() && !model_.has_subclasses() &&
      loop_faults_.wants_backward_start(*layer.root)) {
    gradients_.await_backward(tensors.outputs,
                              {.of = AwaitedGradient::Of::backward_start, .root = layer.root});
  }
  long_step_.count(/*is_backward=*/false);
  if (calls_.follows_all() && model_.needs_observing(at_end)) {
    state_read_ = at_end ? StateRead::at_end_of_call : StateRead::during_call;
  }
  if (watch_.is_light()) watch_call_lightly(layer, phase, tensors);
  if (may_give_loss && phase == Phase::after) watch_.check();
}

// A checkpoint is repeating the call during the backward pass.
void Recording::on_recomputed_call(const Layer& layer, const CallTensors& tensors) {
  const bool is_shallow = needs_of_layers().is_shallow;
  if (is_shallow ? !layer.is_root : !need(tensors)) return;
  await_backward_end();
  if (is_shallow) return;
  // If a reentrant checkpoint holds the whole model, this is its first call with gradients.
  if (steps_.open() && calls_.follows_all() && model_.awaits_gradients()) {
    state_read_ = StateRead::at_end_of_call;
  }
  for (const auto& input : tensors.inputs) {
    gradients_.follow_recomputed(layer, TensorKind::input, input);
  }
  for (const auto& output : tensors.outputs) {
    gradients_.follow_recomputed(layer, TensorKind::output, output);
  }
}

// It runs for the first call of a step, and for each call of a root.
void Recording::begin_forward(Layer& layer, bool enters_root, const CallTensors& tensors) {
  const bool is_nested = enters_root && calls_.is_running(&layer) && view_->is_reentered;
  if (enters_root && !is_nested) calls_.abandon(layer);
  has_inputs_on_accelerator_ = accelerator_of(tensors.inputs).has_value();
  if (!enters_root || is_nested || layer.is_loss) return steps_.ensure_open(steps_.coming_mode());

  const bool is_first = &layer == program_->first_root;
  steps_.on_forward(is_first, steps_.coming_mode());
  calls_of_other_roots_ = is_first ? 0 : calls_of_other_roots_ + 1;
  if (calls_of_other_roots_ <= most_reads_for_other_roots) model_.set_stale(true);
}

void Recording::watch_call_lightly(Layer& layer, Phase phase, const CallTensors& tensors) {
  if (!layer.is_loss && !is_capturing() && !light_.is_within_call()) watch_.make_room();
  Trace* trace = phase == Phase::aborted ? nullptr : light_trace();
  const bool was_read = trace != nullptr && observer_.if_memory_allows([&] {
    phase == Phase::before ? light_.begin_call(layer, tensors)
                           : light_.end_call(layer, tensors, *trace, steps_.open());
  });
  if (!was_read) light_.abandon_call(layer);
  observer_.forget_saved_summaries();
}

void Recording::observe_state_without_calls() {
  if (saw_call_ || !needs_of_layers().call || !model_.is_stale()) return;
  if (trains(steps_.open()->mode)) read_gradients_lightly();
  if (calls_.follows_all()) model_.observe_with_gradients();
  model_.set_stale(false);
}

void Recording::on_gathered(const at::Tensor& parameter, const at::Tensor& whole) {
  TensorEntry* entry = steps_.open() ? model_.entry_of(parameter) : nullptr;
  if (entry != nullptr) gradients_.follow_gathered(*entry, whole);
}

// The watch

Trace* Recording::light_trace() {
  if (CapturedGraph* graph = capturing_) return watch_.is_on() ? &graph->trace : nullptr;
  return steps_.open() && watch_.is_light() ? watch_.trace_with_room() : nullptr;
}

Event Recording::gradient_flags() {
  // The scale of a captured graph is read when that is replayed.
  return {.scaled = is_capturing() ? observer_.has_scaler() : observer_.gradients_are_scaled()};
}

// Whether the light watch has seen a forward pass, but not the end of its backward pass.
bool Recording::has_unread_gradients() const {
  return light_.expects_gradients() && steps_.open() && trains(steps_.open()->mode) &&
         (!observer_.has_scaler() || gradients_.awaits_reduction());
}

void Recording::read_gradients_lightly() {
  light_.set_expects_gradients(false);
  Trace* trace = light_trace();
  if (trace == nullptr) return;
  Event flags = gradient_flags();
  flags.reduced = run_.has_other_ranks();
  observer_.if_memory_allows([&] { light_.read_gradients(*trace, flags); });
}

// Values that the user saves

void Recording::save(TensorKind kind, const std::string& name, const at::Tensor& value,
                     std::span<const std::string> collections) {
  view_->ask(value, program_);
  if (!need_to_begin_step() || view_->is_incomplete()) return;
  TensorEntry& entry = catalog_.saved(kind, name, collections);
  const SaveSpec spec{.due = true, .raw = run_.is_writing()};
  if (steps_.on_saved_value(entry.name(), kind)) {
    // The job may not live to begin the next step, and the alarm needs one.
    if (!observer_.keep_for_next_step(entry, spec, value) || steps_.open()) return;
    steps_.begin_early();
    return watch_.check();
  }
  observer_.observe({.entry = &entry,
                     .order = observer_.next_order(Section::flow),
                     .save = &spec,
                     .watch = entry.is_loss()},
                    value);
  watch_.check();
}

void Recording::observe(const std::string& name, const at::Tensor& value) {
  if (current_backward() >= 0 && c10::GradMode::is_enabled()) return;  // A checkpoint repeats it.
  view_->ask(value, program_);
  if (!need_to_begin_step() || view_->is_incomplete() || !run_.is_writing()) return;
  constexpr TensorKind kind = TensorKind::saved_tensor;
  TensorEntry& entry = catalog_.saved(kind, name, std::array<std::string, 1>{"default"});
  if (!steps_.on_saved_value(entry.name(), kind)) {
    observer_.observe({&entry, observer_.next_order(Section::flow), observer_.spec_if_due(entry)},
                      value);
  } else if (const SaveSpec& spec = catalog_.spec_at(entry, steps_.next(steps_.coming_mode()));
             spec.due) {
    observer_.keep_for_next_step(entry, spec, value);
  }
}

void Recording::save_if_selected(const std::string& name, const at::Tensor& value) {
  TensorEntry& entry = catalog_.saved(TensorKind::saved_tensor, name, {});
  if (!catalog_.is_selected(entry) || !view_->ask(value, program_)) return;
  // Whether a step is due is not known before it has begun.
  if (!steps_.open()) return save(TensorKind::saved_tensor, name, value, {});
  observer_.observe({&entry, observer_.next_order(Section::flow), observer_.spec_if_due(entry)},
                    value);
}

}  // namespace tensortap::detail
