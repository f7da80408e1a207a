#pragma once

// The few numbers that say how a step of training went.

#include <cstdint>
#include <optional>
#include <vector>

#include "tensortap/recorder/trace.h"

namespace tensortap::detail {

/// One of a step's losses.
struct StepLoss {
  /// That of the first micro-batch. It is null for the tensors on which `backward` was called.
  const TensorEntry* entry = nullptr;
  std::vector<double> values;  ///< One for each micro-batch.

  /// The mean of the values, or their sum if `backward` was called on them.
  double whole() const;
};

struct Vitals {
  /// The l2 norm of the gradients that the update uses, before clipping and without a loss scale.
  std::optional<double> gradient_norm;
  std::int64_t gradient_count = 0;
  /// Whether DDP has given all ranks the same gradients, and so the same norm.
  bool is_shared = false;
  /// The loss that is optimized if its name shows which that is, and otherwise all but those of a
  /// validation. The one without an entry comes last, if it was read.
  std::vector<StepLoss> losses;
};

/// Takes the vitals from a trace whose summaries have all arrived. It also marks the gradients that
/// later ones have replaced.
Vitals take_vitals(Trace& trace);

/// Returns a number in the form in which it is saved: as a raw float64 scalar.
Measurement as_scalar(double number);

}  // namespace tensortap::detail
