#include "tensortap/plan/scheme.h"

#include "tensortap/text.h"

namespace tensortap::detail {

Scheme scheme_named(std::string_view name, bool auto_step) {
  if (name != "tensortap") fail(Error::Kind::internal, "there is no scheme ", name, ".");
  Scheme scheme;
  if (auto_step) scheme.steps = std::make_shared<AutomaticSteps>();
  return scheme;
}

}  // namespace tensortap::detail
