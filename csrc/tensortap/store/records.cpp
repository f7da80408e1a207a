#include "tensortap/store/records.h"

#include <chrono>
#include <utility>

namespace tensortap::detail {

double wall_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::size_t bytes_held(const Measurement& measurement) {
  constexpr std::size_t histogram_bytes = 1024;
  const auto* request = measurement.request.get();
  const bool binned =
      request != nullptr && (request->needs_histogram() || request->needs_abs_histogram());
  return sizeof(Value) + (binned ? histogram_bytes : 0) +
         (measurement.raw ? measurement.raw->size : 0);
}

void settle(Measurement& measurement) {
  if (const auto pending = std::exchange(measurement.pending, nullptr)) {
    pending->finish(measurement);
  }
}

}  // namespace tensortap::detail
