#include "tensortap/libtorch/observe.h"

#include <torch/nn/modules/container/sequential.h>

#include <algorithm>
#include <typeinfo>

#include "tensortap/base/text.h"
#include "tensortap/libtorch/interception/anchor.h"

#ifdef __ELF__
#pragma weak tensortap_interception
#endif

namespace tensortap::detail {
namespace {

using torch::nn::Module;
using torch::nn::SequentialImpl;

Interception interception() {
#ifdef __ELF__
  if (tensortap_interception == nullptr) {
    fail(Error::Kind::argument,
         "tensortap's interception of built-in modules is not in this program. Link the CMake "
         "target tensortap::tensortap, or add `-Wl,-u,tensortap_interception "
         "-ltensortap_interception` to the link line, before tensortap's other libraries.");
  }
  static const Interception state = tensortap_interception();
  return state;
#else
  return Interception::off;
#endif
}

HookHandle install_on(const Module& module, Observer observer) {
  auto alive = [lifetime = lifetime_of(module)] { return !lifetime.expired(); };
  return install(&module, std::move(alive), std::move(observer));
}

/// Null unless the calls of its first and last child mark those of the module. A class derived
/// from Sequential may do more in its own forward.
std::shared_ptr<const Span> span_of(const Module& module) {
  if (typeid(module) != typeid(SequentialImpl)) return nullptr;
  const auto& sequential = static_cast<const SequentialImpl&>(module);
  if (sequential.is_empty()) return nullptr;
  const auto descendants = module.modules(/*include_self=*/false);
  const auto first = sequential.ptr(0);
  const auto last = sequential.ptr(sequential.size() - 1);
  if (std::ranges::count(descendants, first) != 1 || std::ranges::count(descendants, last) != 1) {
    return nullptr;
  }
  auto span =
      std::make_shared<Span>(Span{.module = &module, .first = first.get(), .last = last.get()});
  for (const auto& descendant : descendants) span->descendants.insert(descendant.get());
  span->unchanged = [lifetime = lifetime_of(module), size = sequential.size()] {
    const auto held = lifetime.lock();
    return held && static_cast<const SequentialImpl&>(*held).size() == size;
  };
  return span;
}

}  // namespace

void check_interception() {
  if (interception() == Interception::overruled) {
    fail(Error::Kind::argument,
         "tensortap cannot intercept built-in modules, because the dynamic linker finds LibTorch's "
         "definitions first. Link tensortap::tensortap into the executable itself, or put the "
         "shared library that holds it before LibTorch on the executable's link line. Do not hide "
         "its symbols with --exclude-libs or a version script. To do without interception, link "
         "tensortap::no_interception instead.");
  }
}

HookHandle observe(const Module& module, Observer observer, bool infer) {
  check_interception();
  const auto span = infer ? span_of(module) : nullptr;
  std::vector<HookHandle> handles = {install_on(module, std::move(observer))};
  if (span) {
    // Every child gets a frame, so that an exception from any of them ends the Sequential's call.
    for (const auto& child : module.children()) {
      handles.push_back(install_on(*child, {.span = child.get() == span->first ? span : nullptr}));
    }
  }
  return join(std::move(handles));
}

}  // namespace tensortap::detail
