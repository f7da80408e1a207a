#pragma once

#include <memory>
#include <string_view>

#include "tensortap/plan/naming.h"
#include "tensortap/plan/steps.h"

namespace tensortap::detail {

/// The conventions of a recording, which a face may replace. The defaults are tensortap's own.
struct Scheme {
  std::shared_ptr<const Naming> naming = std::make_shared<Naming>();
  std::shared_ptr<const StepPolicy> steps = std::make_shared<StepPolicy>();
  /// A parameter's gradient is the last backward pass's own share, and not `.grad`.
  bool gradient_is_last_share = false;
  /// Parameters are saved at each due step of EVAL and PREDICT, and not once a stretch.
  bool repeats_state = false;
};

/// For the Python face. With `auto_step`, a forward may end a step.
Scheme scheme_named(std::string_view name, bool auto_step);

}  // namespace tensortap::detail
