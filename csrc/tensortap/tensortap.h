#pragma once

// tensortap for LibTorch programs; see docs/libtorch.md. Include only this header: the paths of
// the others, and all of tensortap::detail, may change in any release.

#include "tensortap/api/hook.h"        // IWYU pragma: export
#include "tensortap/api/trial.h"       // IWYU pragma: export
#include "tensortap/error.h"           // IWYU pragma: export
#include "tensortap/modules/hooks.h"   // IWYU pragma: export
#include "tensortap/modules/traced.h"  // IWYU pragma: export
#include "tensortap/options.h"         // IWYU pragma: export
