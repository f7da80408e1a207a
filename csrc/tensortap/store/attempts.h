#pragma once

// Note [Attempts on other numbers of ranks]
// A job may be resumed on more or fewer ranks. A rank that takes no part writes nothing, so its own
// files cannot say that their last steps were abandoned. Rank 0 takes part in every attempt, so its
// headers say that for all ranks. An attempt is recognized by its number of writers and by the step
// that it resumed from. Attempt numbers differ between ranks, and the hosts' clocks may too.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>

#include "tensortap/store/records.h"

namespace tensortap::detail {

/// Returns those of rank 0's attempts that came after the one in which another rank wrote `header`,
/// or nothing if rank 0 has no such attempt.
inline std::optional<std::span<const Header>> attempts_after(const Header& header,
                                                             std::span<const Header> of_rank_0) {
  for (std::size_t i = of_rank_0.size(); i-- > 0;) {
    const Header& one = of_rank_0[i];
    if (one.writers == header.writers && one.resumed_from == header.resumed_from) {
      return of_rank_0.subspan(i + 1);
    }
  }
  return std::nullopt;
}

/// Returns the first TRAIN step that a later attempt has replaced, if there is one. It is -1 if the
/// whole run was overwritten by one with fewer ranks.
inline std::optional<std::int64_t> first_abandoned_step(const Header& header,
                                                        std::span<const Header> of_rank_0) {
  const auto later = attempts_after(header, of_rank_0);
  if (!later) {
    const bool was_overwritten = !of_rank_0.empty() && header.rank >= of_rank_0.front().writers &&
                                 header.writers <= of_rank_0.front().overwritten_writers;
    return was_overwritten ? std::optional<std::int64_t>(-1) : std::nullopt;
  }
  std::optional<std::int64_t> first;
  for (const Header& one : *later) {
    if (one.resumed_from) first = std::min(*one.resumed_from, first.value_or(*one.resumed_from));
  }
  return first;
}

}  // namespace tensortap::detail
