#include "tensortap/store/source.h"

namespace tensortap::detail {

std::vector<std::string> StoredValue::reduction_names() const {
  std::vector<std::string> names;
  if (!request) return names;
  for (const auto& reduction : request->reductions()) names.push_back(reduction.name);
  return names;
}

std::optional<Number> StoredValue::saved_number(const Request& wanted) const {
  const auto answer = stored_answer(*this, wanted);
  if (!answer) return std::nullopt;
  return numbers_of(*answer, wanted).front().second;
}

NamedNumbers StoredValue::row_numbers() const {
  if (request || !raw) return numbers_of(*this);
  return numbers_of(computed_answer(*this, plain_request()), plain_request());
}

std::string StoredValue::describe_contents() const {
  std::string names;
  for (const auto& name : reduction_names()) names += (names.empty() ? "" : ", ") + name;
  return names.empty() ? "only its shape" : names;
}

}  // namespace tensortap::detail
