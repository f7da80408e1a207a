#pragma once

#include <cstddef>
#include <map>
#include <utility>

#include "tensortap/recorder/incidents.h"
#include "tensortap/recorder/vitals.h"

namespace tensortap::detail {

/// Takes the vitals to the run's collection "vitals", and to the user's logger.
class VitalsSink {
 public:
  VitalsSink(const Setup& setup, const Selection& selection, Catalog& catalog, RunSink& run,
             Incidents& incidents)
      : setup_(setup), selection_(selection), catalog_(catalog), run_(run), incidents_(incidents) {}

  bool saves(const Step& step) const { return run_.is_writing() && selection_.saves_vitals(step); }
  /// Saves a learning rate in the open step, in place of any earlier one of that parameter group.
  void add_learning_rate(std::size_t optimizer, std::size_t group, Measurement rate);
  /// Saves the share of some weights in half precision that the open step's update has not changed.
  void add_unchanged_share(Measurement share);
  /// Saves the gradient norm of a step that has ended, and logs its vitals.
  void add(Trace& trace, const Vitals& vitals);
  /// Gives the logger a step's vitals, unless it has had them.
  void log(Trace& trace, const Vitals& vitals);

 private:
  const Setup& setup_;
  const Selection& selection_;
  Catalog& catalog_;
  RunSink& run_;
  Incidents& incidents_;
  TensorEntry* gradient_norm_ = nullptr;
  std::map<std::pair<std::size_t, std::size_t>, TensorEntry*> learning_rates_;
};

}  // namespace tensortap::detail
