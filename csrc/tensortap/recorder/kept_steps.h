#pragma once

#include <cstdint>

#include "tensortap/recorder/run_sink.h"
#include "tensortap/recorder/trace.h"

namespace tensortap::detail {

enum class KeptTensors : std::uint8_t {
  all,
  selected,  ///< Only those in the collections that the run saves.
};

/// Gives the run the summaries that the watch has kept of a step, as far as the run lacks them.
void write_kept_step(Trace& trace, RunSink& run, KeptTensors which);

}  // namespace tensortap::detail
