#pragma once

// tensortap for LibTorch programs; see docs/libtorch.md. Include only this header: the paths of
// the others, and all of tensortap::detail, may change in any release.

#include "tensortap/base/error.h"             // IWYU pragma: export
#include "tensortap/base/options.h"           // IWYU pragma: export
#include "tensortap/libtorch/hook.h"          // IWYU pragma: export
#include "tensortap/libtorch/module_hooks.h"  // IWYU pragma: export
#include "tensortap/libtorch/trial.h"         // IWYU pragma: export
