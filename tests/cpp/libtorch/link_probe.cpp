#include <torch/nn/modules/linear.h>

#include <iostream>

#include "tensortap/libtorch/module_hooks.h"

[[gnu::visibility("default")]] void probe() try {
  torch::nn::Linear fc(2, 2);
  int calls = 0;
  tensortap::register_forward_pre_hook(fc, [&](const auto& /*inputs*/) { ++calls; });
  fc(torch::ones(2));
  std::cout << "direct " << std::exchange(calls, 0);
  tensortap::call(fc, torch::ones(2));
  std::cout << ", wrapped " << calls << '\n';
} catch (const tensortap::Error& error) {
  std::cout << error.what() << '\n';
}
