#include "tensortap/recorder/scheme.h"

#include "tensortap/base/text.h"
#include "tensortap/recorder/smdebug.h"

namespace tensortap::detail {
namespace {

/// Keras changes the mode some callbacks ahead of the batch. What those save must wait for it.
class BatchSteps : public AutomaticSteps {
 public:
  bool has_modeless_steps() const override { return true; }
};

}  // namespace

Scheme scheme_named(std::string_view name, bool auto_step) {
  if (name == "smdebug") return smdebug_scheme();
  if (name == "keras") return {.steps = std::make_shared<BatchSteps>()};
  if (name != "tensortap") fail(Error::Kind::internal, "there is no scheme ", name, ".");
  Scheme scheme;
  if (auto_step) scheme.steps = std::make_shared<AutomaticSteps>();
  return scheme;
}

}  // namespace tensortap::detail
