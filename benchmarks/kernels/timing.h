#pragma once

#include <algorithm>
#include <ctime>
#include <functional>
#include <vector>

namespace tensortap::benchmark {

/// Returns this thread's CPU time, which other programs disturb less than they do wall time.
inline double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

/// Returns each job's median seconds per call. The jobs alternate, so that changes in the
/// machine's speed affect them all.
inline std::vector<double> time_in_turns(const std::vector<std::function<void()>>& jobs, int calls,
                                         double (*clock)() = thread_seconds) {
  constexpr int rounds = 15;
  std::vector<std::vector<double>> times(jobs.size());
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t i = 0; i < jobs.size(); ++i) {
      jobs[i]();
      const double start = clock();
      for (int call = 0; call < calls; ++call) jobs[i]();
      times[i].push_back((clock() - start) / calls);
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& each : times) {
    std::sort(each.begin(), each.end());
    medians.push_back(each[rounds / 2]);
  }
  return medians;
}

}  // namespace tensortap::benchmark
