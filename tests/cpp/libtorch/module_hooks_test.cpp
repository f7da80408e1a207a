#include "tensortap/libtorch/module_hooks.h"

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/instancenorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/transformerlayer.h>
#include <torch/serialize.h>

#include <map>
#include <optional>
#include <sstream>
#include <thread>

#include "tensortap/libtorch/observe.h"

// After torch, whose logging defines CHECK too.
#undef CHECK
#include "catch.h"

namespace {

using namespace torch::nn;
using at::Tensor;
using tensortap::KeyedTensor;
using tensortap::KeyedTensors;

/// Writes calls as "fc( fc) ", and an abandoned one as "fc( fc! ".
struct Log {
  tensortap::HookHandle follow(const Module& module, const std::string& name) {
    return tensortap::detail::observe(
        module, {.enter = [this, name](const auto&) { text += name + "( "; },
                 .leave = [this, name](const auto&, const auto&) { text += name + ") "; },
                 .abandon = [this, name] { text += name + "! "; }});
  }
  std::string take() { return std::exchange(text, {}); }

  std::string text;
};

std::string keys_of(const KeyedTensors& tensors) {
  std::string keys;
  for (const auto& item : tensors) keys += item.key + ' ';
  return keys;
}

struct Traced : Module {
  Tensor forward(Tensor x) {
    return tensortap::traced(*this, [&] { return x = fc(x); }, x);
  }
  Linear fc = register_module("fc", Linear(2, 2));
};

struct Untraced : Module {
  Tensor forward(const Tensor& x) { return fc(x.view(2)) + x; }
  Linear fc = register_module("fc", Linear(2, 2));
};

struct Doubled : LinearImpl {
  using LinearImpl::LinearImpl;
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): forward is never virtual.
  Tensor forward(const Tensor& x) {
    return tensortap::traced(*this, [&] { return 2 * LinearImpl::forward(x); }, x);
  }
};

struct Recursive : Module {
  int forward(int depth) {
    return tensortap::traced(*this,
                             [&] { return depth > 0 ? tensortap::call(*this, depth - 1) : 0; });
  }
};

struct Logits {
  auto tensors() const { return std::map<std::string, Tensor>{{"logits", logits}}; }
  Tensor logits;
};

/// The gradients that a hook on `module` gets while `run` runs.
KeyedTensors gradients_during(const Module& module, const std::function<void()>& run) {
  KeyedTensors seen;
  auto handle =
      tensortap::register_gradient_hook(module, [&](const KeyedTensor& g) { seen.push_back(g); });
  run();
  handle.remove();
  return seen;
}

}  // namespace

TEST_CASE("hooks see a call however it is made, until they are removed") {
  Linear fc(2, 2);
  const Tensor x = torch::ones(2);
  Log log;
  auto handle = log.follow(*fc, "fc");
  fc(x);
  fc->forward(x);
  AnyModule(fc).forward(x);
  tensortap::call(fc, x);
  tensortap::call(fc.ptr(), x);
  CHECK(log.take() == "fc( fc) fc( fc) fc( fc) fc( fc) fc( fc) ");
  handle.remove();
  handle.remove();
  fc(x);
  CHECK(log.take().empty());
}

TEST_CASE("calls inside LibTorch are seen") {
  TransformerEncoderLayer layer(TransformerEncoderLayerOptions(4, 2).dim_feedforward(8));
  Log log;
  log.follow(*layer, "layer");
  log.follow(*layer->self_attn, "attn");
  log.follow(*layer->linear1, "fc");
  log.follow(*layer->norm2, "norm");
  layer(torch::ones({3, 1, 4}));
  CHECK(log.take() == "layer( attn( attn) fc( fc) norm( norm) layer) ");
}

TEST_CASE("a pre-hook sees the input before an in-place module changes it") {
  ReLU relu(ReLUOptions(true));
  Tensor seen;
  tensortap::register_forward_pre_hook(relu, [&](const auto& in) { seen = in[0].tensor.clone(); });
  relu(torch::tensor({1.23, -4.56}));
  CHECK(seen.equal(torch::tensor({1.23, -4.56})));
}

TEST_CASE("a forward hook gets the input, even if the forward assigns to its parameter") {
  Traced net;
  KeyedTensors inputs;
  tensortap::register_forward_hook(net, [&](const auto& in, const auto&) { inputs = in; });
  const Tensor x = torch::ones(2);
  net.forward(x);
  CHECK(inputs.at(0).tensor.is_same(x));
}

TEST_CASE("tensors are keyed as in Python") {
  const Module module;
  std::string keys;
  tensortap::register_forward_hook(
      module, [&](const auto& in, const auto& out) { keys = keys_of(in) + "-> " + keys_of(out); });
  const Tensor x = torch::ones(1);
  const auto keys_for = [&](const auto& result, const auto&... inputs) {
    tensortap::traced(module, [&] { return result; }, inputs...);
    return keys;
  };
  CHECK(keys_for(x, x, 3, Tensor(), "text", std::optional(x), std::optional<Tensor>()) ==
        "0 4 -> 0 ");
  CHECK(keys_for(std::tuple(x, std::pair(x, x)), std::vector{x, x}) == "0.0 0.1 -> 0 1.0 1.1 ");
  CHECK(keys_for(Logits{x}, std::map<int, Logits>{{7, {x}}}) == "0.7.logits -> logits ");
  torch::OrderedDict<std::string, Tensor> ordered{{"b", x}, {"a", x}};
  c10::Dict<std::string, Tensor> dict;
  dict.insert("mask", x);
  CHECK(keys_for(ordered, dict, c10::List<Tensor>({x})) == "0.mask 1.0 -> b a ");
  CHECK(keys_for(c10::IValue(std::tuple(1, dict)), c10::IValue(std::vector{x})) ==
        "0.0 -> 1.mask ");
  tensortap::traced(module, [] {}, x);
  CHECK(keys == "0 -> ");
}

TEST_CASE("tensors are not looked for unless a hook asks") {
  struct Counted {
    Tensor tensors() const { return torch::ones(++*count); }
    int* count;
  };
  const Module module;
  int count = 0;
  Log log;
  log.follow(module, "m");
  tensortap::traced(module, [&] { return Counted{&count}; }, Counted{&count});
  CHECK(log.take() == "m( m) ");
  CHECK(count == 0);
}

TEST_CASE("a call that is seen in several ways counts once, and recursion counts every time") {
  Log log;
  const Tensor x = torch::ones(2);
  Doubled doubled(2, 2);
  log.follow(doubled, "m");
  Tensor output;
  tensortap::register_forward_hook(doubled,
                                   [&](const auto&, const auto& out) { output = out[0].tensor; });
  CHECK(tensortap::call(doubled, x).is_same(output));
  CHECK(doubled.forward(x).is_same(output));
  CHECK(log.take() == "m( m) m( m) ");

  Recursive recursive;
  log.follow(recursive, "r");
  tensortap::call(recursive, 1);
  CHECK(log.take() == "r( r( r) r) ");
}

TEST_CASE("an exception leaves no call open") {
  Log log;
  Traced net;
  log.follow(net, "net");
  log.follow(*net.fc, "fc");
  CHECK_THROWS(net.forward(torch::ones(3)));
  CHECK(log.take() == "net( fc( fc! net! ");

  auto handle = tensortap::register_forward_hook(
      net.fc, [](const auto&, const auto&) { throw std::runtime_error("mine"); });
  CHECK_THROWS_WITH(net.forward(torch::ones(2)), "mine");
  CHECK(log.take() == "net( fc( fc) net! ");

  handle.remove();
  tensortap::call(net, torch::ones(2));
  CHECK(log.take() == "net( fc( fc) net) ");
}

TEST_CASE("a norm that throws does not claim the next norm operator") {
  Log log;
  BatchNorm1d norm(2);
  log.follow(*norm, "norm");
  const Tensor one_row = torch::ones({1, 2});
  CHECK_THROWS_WITH(norm(one_row), mentions("more than 1 value"));
  torch::batch_norm(one_row, {}, {}, torch::zeros(2), torch::ones(2), false, 0.1, 1e-5, false);
  CHECK(log.take().empty());
  CHECK_THROWS(norm(torch::ones({2, 3})));
  norm(torch::ones({2, 2}));
  CHECK(log.take() == "norm( norm! norm( norm) ");
}

TEST_CASE("a Sequential's call is told from those of its children") {
  Log log;
  const Tensor x = torch::ones(2);
  Linear first(2, 2);
  Tanh last;
  Sequential net(first, Untraced(), last);
  log.follow(*net, "net");
  log.follow(*first, "a");
  log.follow(*last, "b");
  const std::string whole = "net( a( a) b( b) net) ";

  SECTION("called, or wrapped") {
    net->forward(x);
    tensortap::call(net, x);
    CHECK(log.take() == whole + whole);
  }
  SECTION("a built-in child throws") {
    CHECK_THROWS(net->forward(torch::ones(3)));
    CHECK(log.take() == "net( a( a! net! ");
  }
  SECTION("a user-defined child throws") {
    CHECK_THROWS(net->forward(torch::ones({3, 2})));
    net->forward(x);
    CHECK(log.take() == "net( a( a) net! " + whole);
  }
  SECTION("the last child is called alone") {
    last(x);
    CHECK(log.take() == "b( b) ");
  }
  SECTION("it grows after it was hooked") {
    net->push_back(ReLU());
    net->forward(x);
    CHECK(log.take() == "a( a) b( b) ");
  }
  SECTION("its last child is also called earlier") {
    Sequential shared(Linear(2, 2), last, last);
    log.follow(*shared, "shared");
    shared->forward(x);
    CHECK(log.take() == "b( b) b( b) ");
  }
}

TEST_CASE("a hook may remove itself and call other modules") {
  Sequential net(Linear(2, 2), Tanh());
  Linear other(2, 2);
  Log log;
  log.follow(*net, "net");
  log.follow(*other, "other");
  tensortap::HookHandle handle;
  handle = tensortap::register_forward_pre_hook(net[0], [&](const auto& in) {
    handle.remove();
    other(in[0].tensor);
  });
  net->forward(torch::ones(2));
  net->forward(torch::ones(2));
  CHECK(log.take() == "net( other( other) net) net( net) ");
}

TEST_CASE("a gradient hook gets the gradient of each call's output") {
  const Tensor weights = torch::randn({2, 3, 4});
  const Tensor x = torch::randn({2, 3, 4}, torch::requires_grad());
  Linear fc(4, 4);

  SECTION("of a module that is called twice") {
    const auto seen = gradients_during(*fc, [&] { (fc(fc(x)) * weights).sum().backward(); });
    REQUIRE(keys_of(seen) == "0 0 ");
    CHECK(seen[0].tensor.equal(weights));
    CHECK(seen[1].tensor.allclose(weights.matmul(fc->weight), 1e-5, 1e-6));
  }
  SECTION("of a view that is then changed in place") {
    const auto seen = gradients_during(*fc, [&] { (fc(x).relu_() * weights).sum().backward(); });
    REQUIRE(seen.size() == 1);
    CHECK(seen[0].tensor.equal(weights * (fc(x) > 0)));
  }
  SECTION("of an unbatched InstanceNorm") {
    InstanceNorm2d norm(2);
    const auto seen = gradients_during(*norm, [&] { (norm(x) * weights).sum().backward(); });
    REQUIRE(seen.size() == 1);
    CHECK(seen[0].tensor.equal(weights));
  }
  SECTION("of a leaf, only when it went through the module") {
    Identity identity;
    const auto seen = gradients_during(*identity, [&] {
      for (int step = 0; step < 2; ++step) (identity(x) * weights).sum().backward();
      x.sum().backward();
    });
    REQUIRE(seen.size() == 2);
    CHECK(seen[1].tensor.equal(weights));
  }
  SECTION("but not after its removal") {
    int calls = 0;
    auto handle = tensortap::register_gradient_hook(fc, [&](const auto&) { ++calls; });
    const Tensor loss = fc(x).sum();
    handle.remove();
    loss.backward();
    CHECK(calls == 0);
  }
}

TEST_CASE("a hooked model can be cloned, converted, saved and indexed") {
  Sequential net(Linear(2, 2), BatchNorm1d(2));
  std::ostringstream plain;
  torch::save(net, plain);
  Log log;
  log.follow(*net, "net");
  log.follow(net->at<LinearImpl>(0), "fc");
  log.follow(*net[1], "norm");
  std::stringstream hooked;
  torch::save(net, hooked);
  CHECK(hooked.str().size() == plain.str().size());
  torch::load(net, hooked);

  const Tensor x = torch::randn({3, 2});
  const Tensor from_clone = net->clone()->as<Sequential>()->forward(x);
  CHECK(log.take().empty());
  net->to(torch::kDouble);
  CHECK(net->forward(x.to(torch::kDouble)).to(torch::kFloat).allclose(from_clone, 1e-3, 1e-3));
  CHECK(log.take() == "net( fc( fc) norm( norm) net) ");
}

TEST_CASE("a new module at a dead one's address has no hooks") {
  Log log;
  std::optional<LinearImpl> slot(std::in_place, 2, 2);
  auto handle = log.follow(*slot, "old");
  const auto lifetime = tensortap::detail::lifetime_of(*slot);
  CHECK_THROWS_AS(slot->shared_from_this(), std::bad_weak_ptr);
  slot->forward(torch::ones(2));
  CHECK(log.take() == "old( old) ");

  slot.emplace(2, 2);
  CHECK(lifetime.expired());
  slot->forward(torch::ones(2));
  CHECK(log.take().empty());

  log.follow(*slot, "new");
  handle.remove();
  slot->forward(torch::ones(2));
  CHECK(log.take() == "new( new) ");
}

TEST_CASE("threads hook, call and unhook their own models") {
  std::array<int, 2> calls = {};
  const auto work = [](int& count) {
    for (int round = 0; round < 200; ++round) {
      Sequential net(Linear(2, 2), BatchNorm1d(2));
      auto handle =
          tensortap::register_forward_hook(net, [&](const auto&, const auto&) { ++count; });
      net->forward(torch::ones({2, 2}));
      if (round % 2 == 0) handle.remove();
      net->forward(torch::ones({2, 2}));
    }
  };
  std::thread other(work, std::ref(calls[0]));
  work(calls[1]);
  other.join();
  CHECK(calls == std::array{300, 300});
}

TEST_CASE("an empty holder or hook is refused") {
  const auto ignore = [](const auto&) {};
  CHECK_THROWS_WITH(tensortap::register_forward_pre_hook(Linear(nullptr), ignore),
                    mentions("empty"));
  CHECK_THROWS_WITH(tensortap::call(std::shared_ptr<Traced>(), Tensor()), mentions("empty"));
  CHECK_THROWS_WITH(tensortap::register_forward_hook(ReLU(), nullptr), mentions("callable"));
}
