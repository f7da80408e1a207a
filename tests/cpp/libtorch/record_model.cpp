// Records one training step of the model that tests/python/test_libtorch.py also defines.
//
//     record_model <tensors.pt> <out_dir> [<scripted model.pt>]
//
// tensors.pt is a dict of the model's state and the input `tokens`.

#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>
#include <torch/nn.h>

#include <fstream>
#include <iostream>
#include <iterator>

#include "tensortap/tensortap.h"

namespace {

namespace nn = torch::nn;
using torch::Tensor;

struct Join : nn::Module {
  Tensor forward(const std::vector<Tensor>& parts) {
    return tensortap::traced(*this, [&] { return torch::cat(parts, 1); }, parts);
  }
};

struct Net : nn::Module {
  Tensor forward(const Tensor& tokens) {
    const auto body = [&] {
      const Tensor x = std::get<0>(lstm(embed(tokens)));
      const Tensor y = shared(relu(shared(features->forward(x))));
      return head(norm(join->forward({x, y})));
    };
    return tensortap::traced(*this, body, tokens);
  }

  nn::Embedding embed = register_module("embed", nn::Embedding(10, 4));
  nn::LSTM lstm = register_module("lstm", nn::LSTM(4, 6));
  nn::Sequential features = register_module(
      "features", nn::Sequential(nn::Conv1d(3, 3, 1), nn::BatchNorm1d(3), nn::Tanh()));
  nn::Linear shared = register_module("shared", nn::Linear(6, 6));
  nn::ReLU relu = register_module("relu", nn::ReLU(nn::ReLUOptions(/*inplace=*/true)));
  std::shared_ptr<Join> join = register_module("join", std::make_shared<Join>());
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(std::vector<int64_t>{6}));
  nn::Linear head = register_module("head", nn::Linear(6, 2));
};

void record(const std::vector<std::string>& arguments) {
  std::ifstream file(arguments.at(0), std::ios::binary);
  const std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
  const auto tensors = torch::jit::pickle_load(bytes).toGenericDict();
  const Tensor tokens = tensors.at("tokens").toTensor();

  Net net;
  for (const auto& item : net.named_parameters()) item->set_data(tensors.at(item.key()).toTensor());

  tensortap::Hook hook(arguments.at(1), {.save_all = true, .snapshot = true});
  hook.add_collection({.name = "head",
                       .include_regex = {"head\\.weight"},
                       .reduction_config = tensortap::ReductionConfig{.save_raw_tensor = true}});
  nn::MSELoss criterion;
  hook.register_loss(criterion);
  const auto train = [&](const Tensor& output) {
    hook.report_incident("for a replay in Python");
    criterion(output, torch::ones_like(output)).backward();
    hook.save_tensor("tokens", tokens);
    hook.close();
  };
  if (arguments.size() > 2) {
    auto scripted = torch::jit::load(arguments[2]);
    hook.register_module(scripted);
    train(scripted.forward({tokens}).toTensor());
  } else {
    hook.register_module(net);
    train(net.forward(tokens));
  }
}

}  // namespace

int main(int argc, char** argv) try {
  record({argv + 1, argv + argc});
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
