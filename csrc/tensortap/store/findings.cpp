#include "tensortap/store/findings.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

namespace tensortap::detail {
namespace {

/// A fault reaches the other ranks within this many steps.
constexpr std::int64_t steps_to_spread = 4;

// A spike is stored at once, and again when the steps after it have shown what kind it is.
std::vector<FindingRecord> without_replaced(std::vector<FindingRecord> records) {
  std::set<std::tuple<std::string, Mode, std::int64_t>> spikes;
  std::ranges::reverse(records);
  std::erase_if(records, [&](const FindingRecord& record) {
    const Finding& one = record.finding;
    return one.rule == "spike" && !spikes.emplace(one.worker, one.mode, one.step).second;
  });
  std::ranges::reverse(records);
  return records;
}

bool repeats(const Finding& later, const Finding& first) {
  if (later.rule != first.rule || later.worker == first.worker) return false;
  if (later.rule == "manual") return later.step == first.step && later.message == first.message;
  return later.step - first.step <= steps_to_spread;
}

// Global steps cannot be compared across ranks, because one rank may run evaluation alone.
bool came_earlier(const FindingRecord& a, const FindingRecord& b) {
  return a.finding.worker == b.finding.worker ? a.global_step < b.global_step
                                              : a.wall_time < b.wall_time;
}

}  // namespace

std::vector<Finding> one_for_each_incident(std::vector<FindingRecord> records) {
  records = without_replaced(std::move(records));
  std::ranges::stable_sort(records, {}, [](const FindingRecord& record) {
    return std::tie(record.finding.step, record.precedence, record.wall_time);
  });
  std::map<Mode, std::vector<FindingRecord>> by_mode;
  for (FindingRecord& record : records) {
    auto& kept = by_mode[record.finding.mode];
    const auto is_its = [&](const auto& first) { return repeats(record.finding, first.finding); };
    if (std::ranges::none_of(kept, is_its)) kept.push_back(std::move(record));
  }

  std::vector<FindingRecord> ordered;
  for (const auto& [mode, kept] : by_mode) {
    auto place = ordered.begin();
    for (const FindingRecord& record : kept) {
      while (place != ordered.end() && !came_earlier(record, *place)) ++place;
      place = ordered.insert(place, record) + 1;
    }
  }
  std::vector<Finding> findings;
  findings.reserve(ordered.size());
  for (FindingRecord& record : ordered) findings.push_back(std::move(record.finding));
  return findings;
}

}  // namespace tensortap::detail
