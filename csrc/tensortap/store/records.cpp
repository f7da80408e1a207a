#include "tensortap/store/records.h"

#include <chrono>
#include <utility>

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
  return sizeof(Value) + (binned ? histogram_bytes : 0) +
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

class PendingRepeat final : public Pending {
 public:
  PendingRepeat(std::shared_ptr<const Pending> once, std::int64_t times)
      : once_(std::move(once)), times_(times) {}

  std::shared_ptr<const Transfer> awaited() const override { return once_->awaited(); }
  void finish(Measurement& measurement) const override {
    once_->finish(measurement);
    repeat(measurement.result, times_);
  }

 private:
  std::shared_ptr<const Pending> once_;
  std::int64_t times_;
};

}  // namespace

void repeat(Measurement& measurement, std::int64_t times) {
  if (!measurement.pending) return repeat(measurement.result, times);
  measurement.pending = std::make_shared<PendingRepeat>(std::move(measurement.pending), times);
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
