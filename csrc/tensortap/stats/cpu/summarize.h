#pragma once

#include "tensortap/stats/cpu/elements.h"
#include "tensortap/stats/summary.h"

namespace tensortap::detail::cpu {

/// The statistics pass. It counts the view's implicit zeros too.
template <typename T>
Summary summarize(const Elements<T>& elements);

/// The product of the finite elements. It overflows only if the whole product does.
template <typename T>
double product(const Elements<T>& elements);

}  // namespace tensortap::detail::cpu
