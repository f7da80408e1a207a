#include "tensortap/store/records.h"

#include <chrono>
#include <utility>

#include "tensortap/stats/reduce.h"

namespace tensortap::detail {

std::optional<std::uint64_t> checked_size(std::span<const std::int64_t> shape) {
  if (shape.size() > max_dimensions) return std::nullopt;
  std::uint64_t product = 1;
  bool is_empty = false;
  for (const std::int64_t length : shape) {
    is_empty |= length == 0;
    if (length == 0) continue;
    if (length < 0 || static_cast<std::uint64_t>(length) > max_count / product) return std::nullopt;
    product *= static_cast<std::uint64_t>(length);
  }
  return is_empty ? 0 : product;
}

double wall_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::size_t bytes_held(const Measurement& measurement) {
  constexpr std::size_t histogram_bytes = 1024;
  const auto* request = measurement.request.get();
  const bool binned =
      request != nullptr && (request->needs_histogram() || request->needs_abs_histogram());
  const std::int64_t numbers =
      request == nullptr ? 0
                         : (request->needs_exponents() ? exponent_bins : 0) +
                               (request->needs_sketch() ? sketch_size : 0) +
                               (request->needs_channel_rms()
                                    ? std::min(channels_of(measurement.shape), max_channels)
                                    : 0);
  return sizeof(Value) + (binned ? histogram_bytes : 0) + numbers * sizeof(double) +
         (measurement.raw ? measurement.raw->size : 0);
}

void settle(Measurement& measurement) {
  if (const auto pending = std::exchange(measurement.pending, nullptr)) {
    pending->finish(measurement);
  }
}

namespace {

/// Divides a pending measurement once both it and its divisor have arrived.
class PendingDivision final : public Pending {
 public:
  PendingDivision(std::shared_ptr<const Pending> dividend, DType dtype, Measurement divisor)
      : dividend_(std::move(dividend)), dtype_(dtype), divisor_(std::move(divisor)) {}

  std::shared_ptr<const Transfer> awaited() const override {
    if (auto transfer = dividend_->awaited()) return transfer;
    return divisor_.pending ? divisor_.pending->awaited() : nullptr;
  }

  void finish(Measurement& measurement) const override {
    Measurement divisor = divisor_;
    settle(divisor);
    const DType recorded = std::exchange(measurement.dtype, dtype_);
    dividend_->finish(measurement);
    measurement.dtype = recorded;
    divide(measurement.result, *measurement.request, divisor.result.summary.max);
  }

 private:
  std::shared_ptr<const Pending> dividend_;
  DType dtype_;  // The dtype in which the dividend was read.
  Measurement divisor_;
};

using Sizes = std::vector<std::int64_t>;

void expand(Measurement& measurement, const Sizes& once, const Sizes& whole) {
  if (!measurement.request) return;
  std::int64_t times = 1;
  for (std::size_t i = 0; i < whole.size(); ++i) times *= once[i] == 1 ? whole[i] : 1;
  repeat(measurement.result, times);
  move_positions(measurement.result, *measurement.request, once, whole);
}

class PendingExpansion final : public Pending {
 public:
  PendingExpansion(std::shared_ptr<const Pending> pending, Sizes once, Sizes whole)
      : pending_(std::move(pending)), once_(std::move(once)), whole_(std::move(whole)) {}

  std::shared_ptr<const Transfer> awaited() const override { return pending_->awaited(); }
  void finish(Measurement& measurement) const override {
    pending_->finish(measurement);
    expand(measurement, once_, whole_);
  }

 private:
  std::shared_ptr<const Pending> pending_;
  Sizes once_;
  Sizes whole_;
};

}  // namespace

void expand(Measurement& measurement, const Sizes& once) {
  if (!measurement.pending) return expand(measurement, once, measurement.shape);
  measurement.pending =
      std::make_shared<PendingExpansion>(std::move(measurement.pending), once, measurement.shape);
}

Measurement divided(Measurement measurement, Measurement divisor) {
  if (!measurement.pending) return measurement;  // The tensor is empty, or was not read.
  measurement.pending = std::make_shared<PendingDivision>(std::move(measurement.pending),
                                                          measurement.dtype, std::move(divisor));
  // Dividing the tensor itself gives at least float32, so record the same dtype here.
  if (size_of(measurement.dtype) < 4) measurement.dtype = DType::float32;
  return measurement;
}

}  // namespace tensortap::detail
