// Checks that hooks see every built-in module. LibTorch's symbol table gives the list of them.

#include <dlfcn.h>
#include <torch/nn/modules.h>

#include <cstdio>
#include <set>
#include <string>
#include <vector>

#include "tensortap/libtorch/module_hooks.h"

// After torch, whose logging defines CHECK too.
#undef CHECK
#include "catch.h"

namespace {

using namespace torch::nn;
using at::Tensor;
using tensortap::KeyedTensors;
using Keys = std::vector<std::string>;

std::vector<std::string> exported_from_torch_nn() {
  FILE* listing = popen(LIST_EXPORTS, "r");  // NOLINT(bugprone-command-processor)
  REQUIRE(listing != nullptr);
  std::vector<std::string> symbols;
  std::string line;
  for (int c = 0; (c = std::fgetc(listing)) != EOF;) {
    if (c != '\n') {
      line += static_cast<char>(c);
      continue;
    }
    if (line.find("5torch2nn") != std::string::npos)
      symbols.push_back(line.substr(line.rfind(' ') + 1));
    line.clear();
  }
  REQUIRE(pclose(listing) == 0);
  return symbols;
}

Keys keys_of(const KeyedTensors& tensors) {
  Keys keys;
  for (const auto& item : tensors) keys.push_back(item.key);
  return keys;
}

Tensor first_of(const Tensor& result) { return result; }
Tensor first_of(const ASMoutput& result) { return result.output; }
Tensor first_of(const utils::rnn::PackedSequence& result) { return result.data(); }
template <typename First, typename Second>
Tensor first_of(const std::tuple<First, Second>& result) {
  return first_of(std::get<0>(result));
}

/// Checks that a hook sees one call of a module, and remembers which classes were checked.
struct Checker {
  /// `run` makes one call and returns its first output. Returns the keys of the outputs.
  Keys observe(const Module& module, const Tensor& input, const std::function<Tensor()>& run) {
    INFO(module.name());
    torch::manual_seed(0);
    const Tensor plain = run();
    std::vector<KeyedTensors> seen;
    tensortap::register_forward_pre_hook(module, [&](const auto& in) { seen.push_back(in); });
    tensortap::register_forward_hook(module,
                                     [&](const auto&, const auto& out) { seen.push_back(out); });
    torch::manual_seed(0);
    const Tensor hooked = run();
    REQUIRE(seen.size() == 2);
    CHECK(seen[0].at(0).tensor.equal(input));
    CHECK(seen[1].at(0).tensor.equal(plain));
    CHECK(hooked.equal(plain));
    classes.insert(c10::demangle(typeid(module).name()));
    return keys_of(seen[1]);
  }

  template <typename Holder, typename... Rest>
  Keys operator()(Holder module, const Tensor& input, const Rest&... rest) {
    return observe(*module, input, [&] { return first_of(module->forward(input, rest...)); });
  }

  template <typename Holder>
  void with_indices(Holder module, const Tensor& input) {
    (*this)(Holder(module->options), input);
    const auto run = [&] { return first_of(module->forward_with_indices(input)); };
    CHECK(observe(*module, input, run) == Keys{"0", "1"});
  }

  template <typename Holder>
  Keys packed(Holder module, const Tensor& input) {
    const auto sequence = utils::rnn::pack_padded_sequence(input, torch::tensor({2, 2, 1, 1}));
    const auto run = [&] { return first_of(module->forward_with_packed_input(sequence)); };
    return observe(*module, sequence.data(), run);
  }

  /// Modules that take no options.
  template <typename... Holders, typename... Inputs>
  void plain(const Inputs&... inputs) {
    ((*this)(Holders(), inputs...), ...);
  }

  std::set<std::string> classes;
  // Batches of 2, with 4 channels and 0 to 3 spatial dimensions.
  Tensor x0 = torch::randn({2, 4});
  Tensor x1 = torch::randn({2, 4, 4});
  Tensor x2 = torch::randn({2, 4, 4, 4});
  Tensor x3 = torch::randn({2, 4, 4, 4, 4});
  Tensor labels = torch::tensor({0, 3});

  template <typename M1, typename M2, typename M3, typename... Options>
  void by_dimension(const Options&... options) {
    (*this)(M1(options...), x1);
    (*this)(M2(options...), x2);
    (*this)(M3(options...), x3);
  }
};

void check_elementwise(Checker& check) {
  const Tensor& x = check.x0;
  check.plain<CELU, ELU, GELU, GLU, Hardshrink, Hardtanh, LeakyReLU, LogSigmoid, Mish, PReLU, RReLU,
              ReLU, ReLU6, SELU, SiLU, Sigmoid, Softplus, Softshrink, Softsign, Tanh, Tanhshrink,
              Identity, Flatten, Dropout, AlphaDropout, FeatureAlphaDropout>(x);
  check.plain<Dropout2d, Softmax2d>(check.x2);
  check.plain<Dropout3d>(check.x3);
  check(Softmax(1), x);
  check(Softmin(1), x);
  check(LogSoftmax(1), x);
  check(Threshold(0.1, 2.0), x);
  check(Functional([](const Tensor& input) { return input.sin(); }), x);
}

void check_layers(Checker& check) {
  const Tensor& x = check.x0;
  check(Linear(4, 3), x);
  check(Bilinear(4, 4, 3), x, x);
  check(Unflatten(1, std::vector<int64_t>{2, 2}), x);
  check(Embedding(4, 3), check.labels);
  check(EmbeddingBag(4, 3), check.labels.view({1, 2}));
  check(Sequential(Linear(4, 3), Tanh()), x);
  check.by_dimension<Conv1d, Conv2d, Conv3d>(4, 3, 2);
  check.by_dimension<ConvTranspose1d, ConvTranspose2d, ConvTranspose3d>(4, 3, 2);
  check.by_dimension<BatchNorm1d, BatchNorm2d, BatchNorm3d>(4);
  check.by_dimension<InstanceNorm1d, InstanceNorm2d, InstanceNorm3d>(4);
  check(InstanceNorm1d(4), check.x1[0]);
  check(GroupNorm(2, 4), check.x1);
  check(LayerNorm(std::vector<int64_t>{4}), x);
  check(LocalResponseNorm(2), check.x2);
  check(CrossMapLRN2d(3), check.x2);
}

void check_shapes(Checker& check) {
  check.by_dimension<AvgPool1d, AvgPool2d, AvgPool3d>(2);
  check.by_dimension<AdaptiveAvgPool1d, AdaptiveAvgPool2d, AdaptiveAvgPool3d>(2);
  check.by_dimension<LPPool1d, LPPool2d, LPPool3d>(2.0, 2);
  check.with_indices(MaxPool1d(2), check.x1);
  check.with_indices(MaxPool2d(2), check.x2);
  check.with_indices(MaxPool3d(2), check.x3);
  check.with_indices(AdaptiveMaxPool1d(2), check.x1);
  check.with_indices(AdaptiveMaxPool2d(2), check.x2);
  check.with_indices(AdaptiveMaxPool3d(2), check.x3);
  check.with_indices(FractionalMaxPool2d(FractionalMaxPool2dOptions(2).output_size(2)), check.x2);
  check.with_indices(FractionalMaxPool3d(FractionalMaxPool3dOptions(2).output_size(2)), check.x3);
  const auto unpool = [&](const auto& module, const auto& pooled) {
    check(module, std::get<0>(pooled), std::get<1>(pooled));
  };
  unpool(MaxUnpool1d(2), torch::max_pool1d_with_indices(check.x1, 2));
  unpool(MaxUnpool2d(2), torch::max_pool2d_with_indices(check.x2, 2));
  unpool(MaxUnpool3d(2), torch::max_pool3d_with_indices(check.x3, 2));
  check.by_dimension<ConstantPad1d, ConstantPad2d, ConstantPad3d>(1, 0.5);
  check.by_dimension<ReflectionPad1d, ReflectionPad2d, ReflectionPad3d>(1);
  check.by_dimension<ReplicationPad1d, ReplicationPad2d, ReplicationPad3d>(1);
  check.by_dimension<ZeroPad1d, ZeroPad2d, ZeroPad3d>(1);
  check(PixelShuffle(2), check.x2);
  check(PixelUnshuffle(2), check.x2);
  check(Unfold(2), check.x2);
  check(Fold(3, 2), check.x1);
  check(Upsample(UpsampleOptions().size(std::vector<int64_t>{8})), check.x1);
}

void check_sequences(Checker& check) {
  const Tensor& x = check.x1;
  CHECK(check(RNN(4, 3), x) == Keys{"0", "1"});
  CHECK(check(GRU(4, 3), x) == Keys{"0", "1"});
  CHECK(check(LSTM(4, 3), x) == Keys{"0", "1.0", "1.1"});
  CHECK(check.packed(RNN(4, 3), x) == Keys{"0.0", "0.1", "1"});
  CHECK(check.packed(GRU(4, 3), x) == Keys{"0.0", "0.1", "1"});
  CHECK(check.packed(LSTM(4, 3), x) == Keys{"0.0", "0.1", "1.0", "1.1"});
  check(RNNCell(4, 3), check.x0);
  check(GRUCell(4, 3), check.x0);
  CHECK(check(LSTMCell(4, 3), check.x0) == Keys{"0", "1"});
  CHECK(check(MultiheadAttention(4, 2), x, x, x) == Keys{"0", "1"});
  const auto encoder = TransformerEncoderLayerOptions(4, 2).dim_feedforward(8);
  const auto decoder = TransformerDecoderLayerOptions(4, 2).dim_feedforward(8);
  check(TransformerEncoderLayer(encoder), x);
  check(TransformerDecoderLayer(decoder), x, x);
  check(TransformerEncoder(TransformerEncoderOptions(encoder, 2)), x);
  check(TransformerDecoder(TransformerDecoderOptions(decoder, 2)), x, x);
  check(Transformer(TransformerOptions(4, 2, 1, 1).dim_feedforward(8)), x, x);
}

void check_losses(Checker& check) {
  const Tensor x = check.x0.sigmoid();
  const Tensor y = torch::rand_like(x);
  check.plain<BCELoss, BCEWithLogitsLoss, HingeEmbeddingLoss, HuberLoss, L1Loss, MSELoss,
              MultiLabelSoftMarginLoss, PoissonNLLLoss, SmoothL1Loss, SoftMarginLoss,
              CosineSimilarity, PairwiseDistance>(x, y);
  check(KLDivLoss(KLDivLossOptions(torch::kSum)), x, y);
  check.plain<CrossEntropyLoss, MultiMarginLoss, NLLLoss>(x, check.labels);
  check.plain<MultiLabelMarginLoss>(x, torch::zeros_like(x, torch::kLong));
  check.plain<MarginRankingLoss, TripletMarginLoss, TripletMarginWithDistanceLoss>(x, y, -y);
  check.plain<CosineEmbeddingLoss>(x, y, torch::ones(2));
  const Tensor ones = torch::ones(4, torch::kLong);
  check.plain<CTCLoss>(check.x1.log_softmax(2), ones, 2 * ones, ones);
  check(AdaptiveLogSoftmaxWithLoss(4, 4, std::vector<int64_t>{2}), x, check.labels);
}

}  // namespace

TEST_CASE("every built-in module class is seen, and computes what it did before") {
  Checker check;
  check_elementwise(check);
  check_layers(check);
  check_shapes(check);
  check_sequences(check);
  check_losses(check);

  const std::string prefix = "typeinfo for ";
  const std::set<std::string> without_forward = {"torch::nn::ModuleListImpl"};
  int classes = 0;
  for (const auto& symbol : exported_from_torch_nn()) {
    if (!symbol.starts_with("_ZTIN5torch2nn") || !symbol.ends_with("ImplE")) continue;
    const std::string name = c10::demangle(symbol.c_str()).substr(prefix.size());
    INFO(name);
    CHECK((check.classes.contains(name) || without_forward.contains(name)));
    ++classes;
  }
  CHECK(classes > 120);
}

TEST_CASE("every forward that LibTorch exports is intercepted") {
  void* libtorch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  REQUIRE(libtorch != nullptr);
  int forwards = 0;
  for (const auto& symbol : exported_from_torch_nn()) {
    if (!symbol.starts_with("_ZN5torch2nn") && !symbol.starts_with("_ZNK5torch2nn")) continue;
    const std::string full = c10::demangle(symbol.c_str());
    const std::string name = full.substr(0, full.find('('));
    const std::string method = name.substr(name.rfind(':') + 1);
    const bool is_forward = method.starts_with("forward") && method != "forward_helper";
    if (!is_forward && method != "_check_input_dim") continue;
    // These are parts of a module's forward, not modules.
    if (name.starts_with("torch::nn::AnyModuleHolder<") ||
        name.starts_with("torch::nn::functions::"))
      continue;
    INFO(full);
    CHECK(dlsym(RTLD_DEFAULT, symbol.c_str()) != dlsym(libtorch, symbol.c_str()));
    ++forwards;
  }
  CHECK(forwards > 130);
}
