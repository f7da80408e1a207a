#include "tensortap/store/answers.h"

#include <algorithm>
#include <array>
#include <limits>

#include "tensortap/stats/reduce.h"

namespace tensortap::detail {
namespace {

std::size_t position(const std::vector<Reduction>& reductions, const Reduction& wanted) {
  return std::ranges::find(reductions, wanted) - reductions.begin();
}

}  // namespace

const Request& plain_request() {
  // It is never destroyed, because a hook may close and write while the process exits.
  static const Request* const request = new Request(ten_statistics());
  return *request;
}

const Request& norms_request(bool with_l2) {
  static const std::array<std::string, 2> names{"abs_max", "l2"};
  static const Request* const both = new Request(names);
  static const Request* const first = new Request(std::span(names).first(1));
  return with_l2 ? *both : *first;
}

std::optional<Result> stored_answer(const Measurement& measurement, const Request& request) {
  if (!measurement.request) return std::nullopt;
  const Request& stored = *measurement.request;
  for (const auto& reduction : request.reductions()) {
    if (position(stored.reductions(), reduction) == stored.reductions().size()) return std::nullopt;
  }
  Result result = measurement.result;
  result.extras.clear();
  for (const auto& extra : request.extras()) {
    result.extras.push_back(measurement.result.extras[position(stored.extras(), extra)]);
  }
  return result;
}

Result computed_answer(const Measurement& measurement, const Request& request) {
  return reduce(View{measurement.raw->data.get(), measurement.dtype, measurement.shape}, request);
}

bool is_single(const Measurement& measurement) {
  return measurement.raw && measurement.raw->size == size_of(measurement.dtype);
}

double single_value(const Measurement& measurement) {
  const Summary summary = computed_answer(measurement, {}).summary;
  if (summary.finite > 0) return summary.sum;
  if (summary.nans > 0) return std::numeric_limits<double>::quiet_NaN();
  const bool is_complex = name_of(measurement.dtype).starts_with("complex");
  const auto top_byte =
      static_cast<unsigned char>(measurement.raw->data.get()[measurement.raw->size - 1]);
  return (!is_complex && top_byte >= 0x80 ? -1 : 1) * std::numeric_limits<double>::infinity();
}

NamedNumbers numbers_of(const Result& result, const Request& request) {
  NamedNumbers numbers;
  numbers.reserve(request.reductions().size());
  for (const auto& reduction : request.reductions()) {
    if (reduction.is_extra()) {
      const double value = result.extras[position(request.extras(), reduction)];
      const bool is_integer = reduction.is_position() && value >= 0 && value < 0x1p63;
      numbers.emplace_back(reduction.name,
                           is_integer ? Number(static_cast<std::int64_t>(value)) : value);
    } else if (!reduction.is_vector()) {
      numbers.emplace_back(reduction.name, statistic(result, reduction));
    }
  }
  return numbers;
}

NamedNumbers numbers_of(const Measurement& measurement) {
  if (!measurement.request) return {};
  return numbers_of(measurement.result, *measurement.request);
}

}  // namespace tensortap::detail
