#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace tensortap::detail {

/// Says what the tensors of a snapshot are. It is stored beside them as JSON, with these fields, so
/// add fields but never rename one. docs/format.md describes them.
struct Manifest {
  struct Tensor {
    std::string key;
    std::string name;  ///< Its name in the run.
    bool requires_grad = false;
  };

  /// A call that the training loop has made itself, of a model or of one of its layers.
  struct Call {
    std::string model;
    std::string path;
    bool is_loss = false;
    bool has_graph = false;
    bool has_all_inputs = true;
    std::string autocast;   ///< The dtype, or empty.
    std::string arguments;  ///< JSON from the frontend. Without it, the keys say where inputs go.
    std::vector<Tensor> inputs;
    std::vector<Tensor> output_gradients;
    std::vector<Tensor> random_states;  ///< Their keys are types of device.
  };

  struct Module {
    std::string path;
    std::string name;  ///< Its name in the run.
    std::string class_name;
    bool training = true;
  };

  /// A parameter or a buffer. Tied ones have the same name.
  struct State {
    std::string path;
    std::string key;
    std::string name;
    std::vector<std::int64_t> shape;
    bool requires_grad = false;
    bool is_saved = false;
  };

  struct Model {
    std::string name;
    std::vector<Module> modules;
    std::vector<State> state;
  };

  std::vector<Model> models;
  std::vector<Call> calls;
  /// Whether one of several optimizers had stepped before the weights were saved.
  bool is_partly_updated = false;
  std::map<std::string, double> numbers;  ///< See Incident.
};

std::string as_json(const Manifest& manifest);

}  // namespace tensortap::detail
