#include "tensortap/torch/recorder.h"

#include <algorithm>
#include <array>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/recorder/checks.h"
#include "tensortap/torch/gate.h"

namespace tensortap::detail {
namespace {

constexpr auto argument = Error::Kind::argument;

void save(Gate& gate, TensorKind kind, const std::string& name, const at::Tensor& value,
          std::span<const std::string> collections) {
  check_name(name, "a saved value");
  if (!value.defined())
    fail(argument, "the tensor for ", quote(name), " is undefined. Give a value.");
  if (kind == TensorKind::saved_scalar && (value.is_nested() || value.sym_numel() != 1)) {
    fail(argument, "save_scalar takes one element, and ", quote(name), " has ", value.sym_numel(),
         ". Reduce it first, or use save_tensor.");
  }
  for (const auto& collection : collections) check_name(collection, "a collection");
  gate.command([&](Engine& engine) { engine.save(kind, name, value, collections); });
}

}  // namespace

Recorder::Recorder(RecorderSetup setup) : gate_(Gate::open(std::move(setup))) {}

Recorder::~Recorder() {
  try {
    gate_->close();
  } catch (...) {  // NOLINT(bugprone-empty-catch): a fault was given as a warning.
  }
}

std::vector<Layer*> Recorder::register_model(const ModelSpec& model) {
  return gate_->request([&](Engine& engine) {
    if (model.parallelism.splits_layers) engine.journal().ranks().expect_shared_activations();
    return engine.models().add(model);
  });
}

std::size_t Recorder::register_optimizer(std::shared_ptr<OptimizerSource> source) {
  return gate_->request([&](Engine& engine) { return engine.optimizers().add(std::move(source)); });
}

Interest Recorder::interest(const Layer& layer, Phase phase) const {
  return gate_->is_active() ? gate_->unlocked().interest(layer, phase) : Interest{};
}

bool Recorder::is_idle() const { return !gate_->is_active() || gate_->unlocked().is_idle(); }

bool Recorder::only_watches_lightly() const {
  return gate_->is_active() && gate_->unlocked().only_watches_lightly();
}

bool Recorder::needs_every_before() {
  return gate_->request([](Engine& engine) {
    // A module may change its input, or its buffers, in place.
    return engine.selection().may_save(TensorKind::input) ||
           engine.selection().may_save(TensorKind::buffer);
  });
}

bool Recorder::needs_every_call() {
  return gate_->request([](Engine& engine) {
    using enum TensorKind;
    const auto may_save = [&](TensorKind kind) { return engine.selection().may_save(kind); };
    return engine.options().watch ||
           std::ranges::any_of(std::array{input, output, activation_gradient}, may_save);
  });
}

void Recorder::on_call(Layer& layer, Phase phase, std::span<const KeyedTensor> inputs,
                       std::span<const KeyedTensor> outputs, bool in_graph) {
  gate_->observe(
      [&](Engine& engine) { engine.on_call(layer, phase, {inputs, outputs, in_graph}); });
}

GraphNeeds Recorder::graph_needs(bool training) {
  GraphNeeds needs;
  gate_->observe([&](Engine& engine) { needs = engine.graph_needs(training); });
  return needs;
}

bool Recorder::is_capturing() const { return gate_->unlocked().is_capturing(); }

std::optional<std::uint64_t> Recorder::end_capture() {
  std::optional<std::uint64_t> graph;
  gate_->observe([&](Engine& engine) { graph = engine.end_capture(); });
  return graph;
}

void Recorder::on_replay(std::uint64_t graph) {
  gate_->observe([&](Engine& engine) { engine.on_replay(graph); });
}

void Recorder::on_optimizer(std::size_t optimizer, Phase phase) {
  gate_->observe([&](Engine& engine) { engine.on_optimizer(optimizer, phase); });
}

void Recorder::on_gathered(const at::Tensor& parameter, const at::Tensor& whole) {
  gate_->observe([&](Engine& engine) {
    if (Slot* slot = engine.models().slot_of(parameter)) {
      engine.gradients().follow_gathered(*slot, whole);
    }
  });
}

void Recorder::on_gradient(const at::Tensor& parameter, const at::Tensor& gradient) {
  gate_->observe([&](Engine& engine) { engine.on_gradient(parameter, gradient); });
}

void Recorder::set_mode(Mode mode) {
  if (mode == Mode::GLOBAL && !gate_->unlocked().scheme().steps->has_modeless_steps()) {
    fail(argument, "GLOBAL is only for reading. Set the mode to TRAIN, EVAL or PREDICT.");
  }
  gate_->command([&](Engine& engine) { engine.set_mode(mode); });
}

void Recorder::step() {
  gate_->command([](Engine& engine) { engine.step(); });
}

void Recorder::end_evaluation() {
  gate_->command([](Engine& engine) {
    if (const auto& open = engine.open_step(); open && !trains(open->mode)) engine.step();
  });
}

void Recorder::save_tensor(const std::string& name, const at::Tensor& value,
                           std::span<const std::string> collections) {
  if (collections.empty()) {
    fail(argument, "the list of collections for ", quote(name),
         " is empty. Name one, such as 'default'.");
  }
  save(*gate_, TensorKind::saved_tensor, name, value, collections);
}

void Recorder::save_scalar(const std::string& name, const at::Tensor& value) {
  save(*gate_, TensorKind::saved_scalar, name, value, {});
}

void Recorder::offer(const std::string& name, const at::Tensor& value) {
  check_name(name, "a saved value");
  gate_->command([&](Engine& engine) { engine.offer(name, value); });
}

Collection Recorder::get_collection(const std::string& name) {
  return gate_->request([&](Engine& engine) { return engine.selection().get(name); });
}

void Recorder::set_collection(const Collection& collection, bool enable) {
  gate_->request([&](Engine& engine) { engine.selection().set(collection, enable); });
}

bool Recorder::flush() { return gate_->flush(); }

void Recorder::close() { gate_->close(); }

bool Recorder::has_news() const { return gate_->has_news(); }

std::vector<std::string> Recorder::take_warnings() {
  return gate_->in_child() ? std::vector<std::string>{} : gate_->warnings().take();
}

std::optional<Finding> Recorder::take_alarm() { return gate_->take_alarm(); }

}  // namespace tensortap::detail
