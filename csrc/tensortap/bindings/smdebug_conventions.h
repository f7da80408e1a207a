#pragma once

#include "tensortap/recorder/setup.h"

namespace tensortap::detail {

/// Makes a recording follow smdebug's names, steps and collections, as docs/smdebug.md gives them.
/// A model within a wrapper such as DDP must be registered under the name `<class>:<attribute>` of
/// that wrapper, because smdebug's names include both.
void use_smdebug_conventions(Setup& setup);

}  // namespace tensortap::detail
