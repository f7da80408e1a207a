#include "tensortap/recorder/manifest.h"

#include <nlohmann/json.hpp>

namespace tensortap::detail {

// NOLINTBEGIN(misc-use-internal-linkage): the library finds these by their namespace.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest::Tensor, key, name, requires_grad)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest::Call, model, path, is_loss, has_graph, has_all_inputs,
                                   autocast, arguments, inputs, output_gradients, random_states)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest::Module, path, name, class_name, training)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest::State, path, key, name, shape, requires_grad, is_saved)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest::Model, name, modules, state)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest, models, calls, is_partly_updated, numbers)
// NOLINTEND(misc-use-internal-linkage)

std::string as_json(const Manifest& manifest) {
  return nlohmann::json(manifest).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace tensortap::detail
