#pragma once

#include <memory>
#include <string_view>

#include "tensortap/base/collections.h"
#include "tensortap/recorder/naming.h"
#include "tensortap/recorder/steps.h"

namespace tensortap::detail {

/// The conventions of a recording, which a face may replace. The defaults are tensortap's own.
struct Scheme {
  std::shared_ptr<const Naming> naming = std::make_shared<Naming>();
  std::shared_ptr<const StepPolicy> steps = std::make_shared<StepPolicy>();
  /// A parameter's gradient is the last backward pass's own share, and not `.grad`.
  bool gradient_is_last_share = false;
  /// Parameters are saved at each due step of EVAL and PREDICT, and not once a stretch.
  bool repeats_state = false;
  /// A step saves only the parameters of the root that was called in it.
  bool state_of_called_root = false;
  /// A layer's inputs, and its outputs, are numbered on through containers and calls.
  bool index_runs_on = false;
  /// Tensors of different layers may have one name. In one step, the later is then a repeat.
  bool shares_names = false;
  /// No collection is built in: tensors join by their names alone, and so do losses.
  bool collections_by_name = false;
  /// Whether a warning names what was selected and never came.
  bool names_omissions = true;
  /// The kinds that can join a collection.
  Kinds kinds = ~Kinds{0};
};

/// For the Python face: "tensortap", "smdebug" or "keras". With `auto_step`, a forward may end a
/// step.
Scheme scheme_named(std::string_view name, bool auto_step);

}  // namespace tensortap::detail
