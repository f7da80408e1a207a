#pragma once

#include "tensortap/recorder/scheme.h"

namespace tensortap::detail {

/// smdebug's names and steps, as docs/smdebug.md gives them. A model's name, if it has one, is
/// `<class>:<attribute>` of the wrapper that holds it.
Scheme smdebug_scheme();

}  // namespace tensortap::detail
