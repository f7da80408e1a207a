#include "tensortap/recorder/vitals_sink.h"

#include <cmath>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

/// Some programs make an optimizer for each parameter.
constexpr std::size_t most_learning_rates = 64;
/// The vitals are listed after all other tensors of a step.
constexpr std::uint64_t first_order = std::uint64_t{1} << 30U;

}  // namespace

void VitalsSink::add_learning_rate(std::size_t optimizer, std::size_t group, Measurement rate) {
  auto known = learning_rates_.find({optimizer, group});
  if (known == learning_rates_.end()) {
    if (learning_rates_.size() == most_learning_rates) return;
    const std::string name = concat("lr", optimizer > 0 ? concat("/optimizer_", optimizer) : "",
                                    group > 0 ? concat("/group_", group) : "");
    TensorEntry& entry = catalog_.own(TensorKind::saved_scalar, "vitals", name);
    if (run_.has_other_ranks()) Catalog::place(entry, Placement{.parts = 0});
    known = learning_rates_.emplace(std::pair(optimizer, group), &entry).first;
  }
  run_.add_latest(*known->second, first_order + known->second->number(), std::move(rate));
}

void VitalsSink::add_unchanged_share(Measurement share) {
  TensorEntry& entry = catalog_.own(TensorKind::saved_scalar, "vitals", "unchanged_weights");
  run_.add_latest(entry, first_order + entry.number(), std::move(share));
}

void VitalsSink::add(Trace& trace, const Vitals& vitals) {
  log(trace, vitals);
  if (!vitals.gradient_norm || !saves(trace.step)) return;
  if (gradient_norm_ == nullptr) {
    gradient_norm_ = &catalog_.own(TensorKind::saved_scalar, "vitals", "grad_norm");
  }
  // Without a placement each rank counts, so the l2 of all workers is the norm of all shards.
  Catalog::place(*gradient_norm_,
                 vitals.is_shared ? std::optional(Placement{.parts = 1}) : std::nullopt);
  run_.add_kept(trace.step, *gradient_norm_, first_order, as_scalar(*vitals.gradient_norm));
}

void VitalsSink::log(Trace& trace, const Vitals& vitals) {
  if (!setup_.has_logger || std::exchange(trace.is_logged, true)) return;
  Metrics metrics;
  if (vitals.gradient_norm) {
    const bool is_whole = vitals.is_shared || !run_.has_other_ranks();
    metrics[is_whole ? "vitals/grad_norm" : "vitals/grad_norm_of_this_rank"] =
        *vitals.gradient_norm;
  }
  const auto& losses = vitals.losses;
  if (!losses.empty() && (losses.size() == 1 || losses.back().entry == nullptr)) {
    metrics["vitals/loss"] = losses.back().whole();
  }
  if (!trace.learning_rates.empty() && !std::isnan(trace.learning_rates.front().first)) {
    metrics["vitals/lr"] = trace.learning_rates.front().first;
  }
  if (!metrics.empty()) incidents_.log(trace.step.number, metrics);
}

}  // namespace tensortap::detail
