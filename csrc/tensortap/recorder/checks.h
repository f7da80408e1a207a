#pragma once

// Checks of the user's arguments. Each throws an argument error that names the cause and the
// remedy.

#include <string_view>

#include "tensortap/base/options.h"

namespace tensortap::detail {

/// `what` says what is being named, such as "a tensor".
void check_name(std::string_view name, std::string_view what);
void check(const ReductionConfig& config);
void check(const SaveConfig& config);
void check(const Collection& collection);
void check(const Options& options);

}  // namespace tensortap::detail
