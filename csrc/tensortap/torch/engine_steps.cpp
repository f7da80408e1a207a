// The engine's set-up, steps and saved values. engine_calls.cpp has the module calls.

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/recorder/checks.h"
#include "tensortap/store/tensorboard/live_export.h"
#include "tensortap/torch/engine.h"

namespace tensortap::detail {
namespace {

constexpr std::size_t suspicious_repeats = 1000;

std::int64_t from_environment(const char* name, std::int64_t otherwise) {
  const char* text = std::getenv(name);
  if (text == nullptr || *text == 0) return otherwise;
  std::int32_t number = 0;
  const char* end = text + std::strlen(text);
  const auto [stop, error] = std::from_chars(text, end, number);
  if (error != std::errc{} || stop != end) {
    fail(Error::Kind::argument, "the variable ", name, " must be a whole number, not ", quote(text),
         ". Correct it or unset it.");
  }
  return number < 0 ? otherwise : number;  // Launchers set -1 for a job that is not distributed.
}

RecorderSetup checked(RecorderSetup setup) {
  check(setup.options);
  const std::string folder = setup.out_dir.string();
  if (folder.empty()) fail(Error::Kind::argument, "out_dir is empty. Name a folder.");
  if (folder.find("://") != std::string::npos) {
    fail(Error::Kind::argument, "out_dir ", quote(folder),
         " is a URL. Name a local or mounted folder.");
  }
  if (!setup.rank) setup.rank = from_environment("RANK", 0);
  if (!setup.world_size) setup.world_size = from_environment("WORLD_SIZE", 1);
  setup.world_size = std::max(*setup.world_size, *setup.rank + 1);
  return setup;
}

std::optional<WriterOptions> writer_options(const RecorderSetup& setup) {
  const Options& options = setup.options;
  const bool all = options.include_workers == Workers::all;
  if (options.dry_run || (!all && *setup.rank != 0)) return std::nullopt;
  auto tensorboard_dir = options.tensorboard_dir;
  if (options.export_tensorboard && !tensorboard_dir) {
    tensorboard_dir = default_tensorboard_dir(setup.out_dir);
  }
  return WriterOptions{.log = {.folder = setup.out_dir,
                               .header = {.rank = *setup.rank,
                                          .world_size = *setup.world_size,
                                          .writers = all ? *setup.world_size : 1},
                               .overwrite = options.overwrite,
                               .resume_from_step = options.resume_from_step,
                               .max_bytes = options.max_bytes,
                               .disk = setup.disk ? setup.disk : real_disk()},
                       .tensorboard_dir = tensorboard_dir,
                       .max_queue_bytes = static_cast<std::size_t>(options.max_queue_bytes),
                       .patience = setup.patience,
                       .interrupted = setup.interrupted};
}

}  // namespace

Engine::Engine(RecorderSetup setup, const std::weak_ptr<Gate>& gate,
               const std::shared_ptr<Warnings>& warnings)
    : setup_(checked(std::move(setup))),
      gate_(gate),
      warnings_(warnings),
      selection_(setup_.options, scheme()),
      catalog_(scheme(), selection_, *warnings),
      models_(catalog_),
      journal_(writer_options(setup_), Ranks(*setup_.world_size, setup_.find_shard, *warnings),
               catalog_, warnings),
      optimizers_(selection_, catalog_, models_, journal_),
      light_(catalog_, journal_.reducer(), journal_.order(), light_sources()),
      watch_(setup_, models_, journal_, light_, *warnings),
      omissions_(selection_, catalog_, *warnings, setup_.remedy_for_unseen),
      gradients_(gate, scheme(), catalog_, models_, journal_, optimizers_, watch_, omissions_),
      clock_(journal_.first_steps()) {
  if (scheme().steps->has_modeless_steps()) set_mode_ = Mode::GLOBAL;
  if (selection_.knows_all_names()) start();
}

void Engine::start() {
  if (started_) return;
  selection_.check_names();
  journal_.start();
  started_ = true;
}

Interest Engine::interest(const Layer& layer, Phase phase) const {
  const Needs now = needs();
  const bool is_root = layer.is_root.load(std::memory_order_relaxed);
  if (is_root && phase == Phase::before) return {true, true, false};
  const bool may_give_loss = is_root || layer.is_loss.load(std::memory_order_relaxed);
  return {may_give_loss || now.calls, now.inputs,
          phase == Phase::after && (may_give_loss || now.outputs),
          now.only_light && !may_give_loss};
}

bool Engine::forward_would_end_step(bool of_first_root) {
  return scheme().steps->forward_ends_step(
      {of_first_root, clock_.open()->mode, coming_mode(), optimizers_.any_pending()});
}

void Engine::begin_step(Mode mode, bool has_inputs_on_accelerator) {
  start();
  const Step& step = clock_.begin(mode);
  selection_.begin_step(step);
  journal_.begin_step(step, clock_.starts_stretch());
  optimizers_.begin_step();
  gradients_.begin_step(step);
  watch_.begin_step(step,
                    options().watch.is_light(has_inputs_on_accelerator || models_.accelerator()));
  light_.restart();
  saw_call_ = follows_parameters_ = has_lazy_parameters_ = has_unfollowed_parameters_ = false;
  state_is_stale_ = true;
  forwards_ = 0;

  using enum TensorKind;
  const auto due = [&](TensorKind kind) {
    return journal_.is_writing() && selection_.is_due(kind);
  };
  saving_outputs_ = due(output) || due(activation_gradient);
  saving_inputs_ = due(input) || (due(activation_gradient) && selection_.may_save(input));
  saving_calls_ =
      saving_inputs_ || saving_outputs_ || due(parameter) || due(buffer) || due(gradient);
  follows_calls_ = saving_calls_ || watch_.is_full();
  const bool watching = watch_.is_armed();
  needs_ = Needs{saving_calls_ || watching, saving_inputs_ || watching, saving_outputs_ || watching,
                 watching && !follows_calls_};
  take_waiting();
}

void Engine::end_step(bool goes_on) {
  const Mode mode = clock_.open()->mode;
  backward_hooks_.clear();
  if (!is_capturing()) read_unseen_gradients();
  const bool had_backward = gradients_.end_step();
  if (!goes_on) gradients_.release_parameters();
  if (saving_calls_ && saw_call_) omissions_.end_followed_step(mode, had_backward);
  watch_.end_step(optimizers_.measured_loss_scale());
  journal_.end_step(optimizers_.measured_loss_scale());
  stack_.keep_only_roots();
  clock_.end();
  needs_ = Needs{};
}

void Engine::step() {
  if (notice_capture(models_.accelerator())) return;
  if (setup_.looks_for_replays && !graphs_.empty() && watch_.is_armed()) {
    if (!clock_.open()) begin_step(waiting_.empty() ? coming_mode() : waiting_mode_);
    for (const auto& [number, graph] : graphs_) add_results_of(graph);
    expects_gradients_ = false;
  }
  if (clock_.open()) {
    // The user has said where the iteration ends, so all that was saved in it belongs to it.
    take_waiting();
  } else if (!waiting_.empty() || scheme().steps->counts_empty_steps()) {
    begin_step(waiting_.empty() ? coming_mode() : waiting_mode_);
  } else {
    return;
  }
  if (!saw_call_ && setup_.reads_state_at_step_end) take_state_without_calls();
  end_step();
}

void Engine::wind_up() {
  if (clock_.open()) end_step();
  if (waiting_.empty()) return;
  begin_step(waiting_mode_);
  end_step();
}

void Engine::set_mode(Mode mode) {
  const auto& open = clock_.open();
  if (scheme().steps->has_modeless_steps()) {
    waiting_mode_ = mode;
  } else if (open ? open->mode != mode : waiting_mode_ != mode) {
    wind_up();
  }
  set_mode_ = mode;
}

void Engine::finish() {
  wind_up();
  watch_.finish();
  if (journal_.is_writing()) omissions_.close(!optimizers_.empty());
}

std::optional<Finding> Engine::take_alarm() {
  auto alarm = watch_.take_alarm();
  if (alarm && options().on_nonfinite == OnNonFinite::raise && !options().nonfinite_callback) {
    // The exception cuts this step short, and whoever catches it will want to read the run.
    if (clock_.open()) end_step();
    journal_.flush();
  }
  return alarm;
}

void Engine::save(TensorKind kind, const std::string& name, const at::Tensor& value,
                  std::span<const std::string> collections) {
  const bool may_lead = scheme().steps->may_lead_step(kind);
  // Where setting a mode ends no step, it still shows that the step's iteration is over.
  const bool is_between = !clock_.open() || (may_lead && scheme().steps->has_modeless_steps() &&
                                             coming_mode() != clock_.open()->mode);
  Slot& slot = catalog_.saved(kind, name, collections, !is_between);
  const bool comes_next =
      is_between || (slot.leads_step && may_lead && models_.first_root() != nullptr &&
                     forward_would_end_step(true));
  const Demand demand{.due = true, .raw = journal_.is_writing()};
  Measurement measurement = journal_.measure(slot, value, demand);
  const bool watched = slot.traits.is_loss && setup_.options.watch;
  if (!comes_next) {
    if (watched) watch_.see(slot, value, 0, -1, measurement);
    add_saved(slot, std::move(measurement));
    return watch_.check();
  }
  if (waiting_.empty()) waiting_mode_ = coming_mode();
  waiting_.push_back(
      {&slot, std::move(measurement), watched ? journal_.summarize(value) : std::nullopt});
  if (waiting_.size() % suspicious_repeats == 1 &&
      std::cmp_greater(std::ranges::count(waiting_, &slot, &Waiting::slot), suspicious_repeats)) {
    warn_of_repeats(slot);
  }
}

void Engine::offer(const std::string& name, const at::Tensor& value) {
  Slot& slot = catalog_.saved(TensorKind::saved_tensor, name, {}, true);
  if (catalog_.current(slot).route->collections.empty()) return;
  // No schedule is known for a step that has not begun.
  if (!clock_.open()) return save(TensorKind::saved_tensor, name, value, {});
  if (const Demand& demand = catalog_.demand(slot); demand.due && journal_.is_writing()) {
    add_saved(slot, journal_.measure(slot, value, demand));
  }
}

void Engine::take_waiting() {
  for (auto& [slot, measurement, summary] : std::exchange(waiting_, {})) {
    if (summary) watch_.see_summary(*slot, 0, *summary, true);
    add_saved(*slot, std::move(measurement));
  }
}

void Engine::add_saved(Slot& slot, Measurement measurement) {
  const Step& step = *clock_.open();
  journal_.add(step, catalog_.use(slot, step.global), journal_.next_order(Section::flow),
               std::move(measurement));
  if (slot.uses == suspicious_repeats + 1) warn_of_repeats(slot);
}

void Engine::warn_of_repeats(const Slot& slot) {
  warnings_->once("repeats", concat(quote(slot.base.name), " was saved over ", suspicious_repeats,
                                    " times in one step. End each iteration with step()."));
}

void Engine::on_gradient(const at::Tensor& parameter, const at::Tensor& gradient) {
  Slot* slot = models_.slot_of(parameter);
  if (slot == nullptr || !clock_.open() || !needs().calls) return;
  if (follows_calls_) gradients_.take_given(*slot, gradient);
  if (Trace* trace = light_trace()) light_.read_gradient(*trace, gradient_flags(), *slot, gradient);
  expects_gradients_ = false;
  watch_.check();
}

void Engine::on_optimizer(std::size_t optimizer, Phase phase) {
  optimizers_.mark(optimizer, phase == Phase::before);
  if (notice_capture(models_.accelerator())) {
    if (phase == Phase::after) capturing_.load()->optimizers.push_back(optimizer);
    return;
  }
  if (phase == Phase::before && setup_.reads_state_at_step_end) {
    if (!clock_.open()) begin_step(coming_mode());
    if (!saw_call_) take_state_without_calls();
  }
  if (!clock_.open()) return;
  if (phase == Phase::before) {
    gradients_.take_unseen();
    read_unseen_gradients();
    if (watch_.guards_weights()) watch_.await_verdict();
    optimizers_.before_update(optimizer);
  }
  if (phase == Phase::after) optimizers_.after_update(optimizer, *clock_.open());
}

}  // namespace tensortap::detail
