#include "tensortap/torch/optimizers.h"

#include <algorithm>

namespace tensortap::detail {
namespace {

// Half precision would lose a small update, or an unscaled gradient.
at::Tensor widened(const at::Tensor& tensor) {
  const bool narrow = tensor.is_floating_point() && tensor.element_size() < 4;
  return narrow ? tensor.to(at::kFloat) : tensor;
}

}  // namespace

std::size_t Optimizers::add(std::shared_ptr<OptimizerSource> source) {
  entries_.push_back({std::move(source)});
  return entries_.size() - 1;
}

void Optimizers::begin_step() {
  for (Entry& entry : entries_) {
    entry.source->take_scaler_update();
    entry.done = false;
    entry.before.clear();
  }
  scale_.reset();
  measured_scale_.reset();
  scale_is_current_ = false;
  // A closure runs the forward, and so begins our step, within the optimizer's.
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    if (entries_[i].is_stepping) before_update(i);
  }
}

bool Optimizers::any_pending() {
  for (Entry& entry : entries_) entry.done = entry.done || entry.source->take_scaler_update();
  return !std::ranges::all_of(entries_, &Entry::done);
}

bool Optimizers::any_stepping() const { return std::ranges::any_of(entries_, &Entry::is_stepping); }

// Leaves out parameters that belong to no registered model, which have no name.
std::vector<Optimizers::Item> Optimizers::list(Entry& entry) {
  models_.visit_state([](Slot&, const at::Tensor&) {});
  std::vector<Item> items;
  Slot* parameter = nullptr;
  entry.source->visit([&](std::string_view key, const at::Tensor& tensor) {
    if (key.empty()) parameter = models_.slot_of(tensor);
    if (parameter != nullptr) items.push_back({parameter, std::string(key), tensor});
  });
  return items;
}

void Optimizers::before_update(std::size_t optimizer) {
  Entry& entry = entries_.at(optimizer);
  entry.before.clear();
  if (!journal_.is_writing() || !selection_.is_due(TensorKind::update)) return;
  const bool fits = journal_.if_memory_allows([&] {
    for (const auto& [parameter, key, tensor] : list(entry)) {
      if (!key.empty() || !tensor.requires_grad()) continue;
      Slot& slot = catalog_.derived_from(*parameter, TensorKind::update, {});
      if (catalog_.demand(slot).due) entry.before.emplace_back(parameter, tensor.detach().clone());
    }
  });
  if (!fits) entry.before.clear();  // The optimizer needs that memory more.
}

void Optimizers::after_update(std::size_t optimizer, const Step& step) {
  Entry& entry = entries_.at(optimizer);
  entry.done = true;
  const bool state_is_due = journal_.is_writing() && selection_.is_due(TensorKind::optimizer_state);
  if (!state_is_due && entry.before.empty()) return;

  const auto items = list(entry);
  for (const auto& [parameter, key, tensor] : items) {
    if (key.empty() || !state_is_due) continue;
    record(step, catalog_.derived_from(*parameter, TensorKind::optimizer_state, key), tensor);
  }
  auto before = entry.before.begin();
  journal_.if_memory_allows([&] {
    for (const auto& [parameter, key, tensor] : items) {
      if (before == entry.before.end() || !key.empty() || before->first != parameter) continue;
      const at::Tensor old = std::move((before++)->second);
      record(step, catalog_.derived_from(*parameter, TensorKind::update, {}),
             widened(tensor.detach()).sub(old));
    }
  });
  entry.before.clear();
}

void Optimizers::record(const Step& step, Slot& slot, const at::Tensor& tensor) {
  const Demand& demand = catalog_.demand(slot);
  if (!demand.due) return;
  journal_.add(step, catalog_.use(slot, step.global), journal_.next_order(Section::optimizer),
               journal_.measure(slot, tensor, demand));
}

bool Optimizers::have_scaler() const {
  return std::ranges::any_of(
      entries_, [](const Entry& entry) { return entry.source->loss_scale().defined(); });
}

const at::Tensor& Optimizers::loss_scale() {
  if (std::exchange(scale_is_current_, true)) return scale_;
  for (const Entry& entry : entries_) {
    if (const at::Tensor scale = entry.source->loss_scale(); scale.defined()) {
      measured_scale_ = journal_.summarize(scale);  // Now, since the scaler changes it in place.
      return scale_ = scale;
    }
  }
  return scale_;
}

// On a device, dividing the results spares a copy of the gradient.
bool Optimizers::can_divide_results(const at::Tensor& gradient, const Demand& demand) const {
  const auto is_product = [](const Reduction& one) { return one.op == Reduction::Op::prod; };
  return !gradient.is_cpu() && !demand.raw && demand.request && measured_scale_ &&
         measured_scale_->request && std::ranges::none_of(demand.request->extras(), is_product);
}

Measurement Optimizers::measure_unscaled(Slot& slot, const at::Tensor& gradient,
                                         const Demand& demand) {
  Measurement result;
  MeasureGroup alone(journal_);
  measure_unscaled(alone, slot, gradient, demand,
                   [&](Measurement one) { result = std::move(one); });
  alone.finish();
  return result;
}

at::Tensor Optimizers::unscaled(const at::Tensor& gradient) {
  const at::Tensor& scale = loss_scale();
  if (!scale.defined() || !has_elements(journal_.ranks().local(gradient))) return gradient;
  const Unobserved unobserved;
  return widened(gradient).div(
      scale.to(gradient.device(), scale.scalar_type(), !gradient.is_cpu()));
}

}  // namespace tensortap::detail
