#pragma once

#include <algorithm>
#include <ctime>
#include <functional>
#include <vector>

namespace tensortap::benchmark {

/// This thread's CPU time, which other programs on the machine disturb least.
inline double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

/// The median seconds of one call of each job. The jobs take turns, so that drift cancels.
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
