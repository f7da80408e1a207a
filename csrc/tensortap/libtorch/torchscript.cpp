// Note [TorchScript]
// A TorchScript method runs from a cached copy of its graph, in which all callees are inlined. We
// add an operator of ours at both ends of each `forward`, rebuild the cached copies, and then take
// our operators out of the original graphs again. So every handle of the module is observed, even
// if the module has already run, and `save` still writes the original graphs.

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/runtime/operator.h>

#include <algorithm>
#include <mutex>

#include "tensortap/base/text.h"
#include "tensortap/libtorch/calls.h"
#include "tensortap/libtorch/registry.h"

namespace tensortap::detail {
namespace {

namespace jit = torch::jit;

/// Registers an operator whose arguments are the module, and then its inputs or its result.
c10::Symbol define_operator(const char* name, jit::OperationCreator creator) {
  // Conservative aliasing tells the optimiser to neither move nor drop the call.
  jit::registerOperator(
      jit::Operator(concat(name, "(...) -> ()"), creator, c10::AliasAnalysisKind::CONSERVATIVE));
  return c10::Symbol::fromQualString(name);
}

jit::Operation make_enter(const jit::Node* node) {
  return [count = node->inputs().size()](jit::Stack& stack) {
    const auto values = jit::last(stack, count);
    enter_unscoped_call(&values[0].toObjectRef(), LazyTensors(values.slice(1)));
    jit::drop(stack, count);
  };
}

jit::Operation make_leave(const jit::Node* /*node*/) {
  return [](jit::Stack& stack) {
    const auto values = jit::last(stack, 2);
    leave_unscoped_call(&values[0].toObjectRef(), LazyTensors(values[1]));
    jit::drop(stack, 2);
  };
}

/// Tracing names a module's second call `forward1`, and scripting an overload `forward__0`.
bool is_forward(std::string_view name) {
  constexpr std::string_view stem = "forward";
  return name.starts_with(stem) &&
         name.find_first_not_of("_0123456789", stem.size()) == std::string_view::npos;
}

std::vector<jit::GraphFunction*> methods_under(const jit::Module& root) {
  std::vector<jit::GraphFunction*> methods;
  std::unordered_set<const c10::ClassType*> types;
  for (const auto& module : root.modules()) {
    if (!types.insert(module.type().get()).second) continue;
    for (auto* method : module.type()->methods()) {
      if (auto* function = jit::tryToGraphFunction(*method)) methods.push_back(function);
    }
  }
  return methods;
}

/// Rebuilds all four executors of each method: autocast may be on or off, on the CPU and on CUDA.
void rebuild_executors(const std::vector<jit::GraphFunction*>& methods) {
  const auto set_autocast = [](bool cpu, bool cuda) {
    at::autocast::set_autocast_enabled(at::kCPU, cpu);
    at::autocast::set_autocast_enabled(at::kCUDA, cuda);
  };
  const auto restore = c10::make_scope_exit(
      [&, cpu = at::autocast::is_autocast_enabled(at::kCPU),
       cuda = at::autocast::is_autocast_enabled(at::kCUDA)] { set_autocast(cpu, cuda); });

  for (auto* method : methods) method->clear_optimized_graphs();
  for (int state = 0; state < 4; ++state) {
    set_autocast(state % 2 == 1, state >= 2);
    for (auto* method : methods) {
      try {
        method->get_executor() = jit::GraphExecutor(method->optimized_graph(), method->name());
      } catch (const std::exception&) {
        // If autocast cannot handle the method, the user gets this error on running it that way.
        if (state == 0) throw;
      }
    }
  }
}

}  // namespace

bool has_forward(const jit::Module& module) {
  return std::ranges::any_of(module.type()->methods(),
                             [](const auto* method) { return is_forward(method->name()); });
}

void instrument(const jit::Module& root) {
  if (!root.hasattr("training")) {
    fail(Error::Kind::argument,
         "this TorchScript module is frozen, so it has no submodules or parameters left to record. "
         "Register the module as it was before torch.jit.freeze or optimize_for_inference.");
  }
  // Modules of one class share their graphs, so two threads must not edit graphs at once.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  static const auto enter = define_operator("tensortap_script::enter", make_enter);
  static const auto leave = define_operator("tensortap_script::leave", make_leave);

  std::vector<jit::Node*> added;
  const auto restore = c10::make_scope_exit([&] {
    for (auto* node : added) node->destroy();
  });
  const auto methods = methods_under(root);
  for (auto* method : methods) {
    if (!is_forward(method->name())) continue;
    method->ensure_defined();
    jit::Graph& graph = *method->graph();
    added.push_back(graph.prependNode(graph.create(enter, graph.inputs(), 0)));
    added.push_back(
        graph.appendNode(graph.create(leave, {graph.inputs()[0], graph.outputs()[0]}, 0)));
  }
  rebuild_executors(methods);
}

HookHandle observe(const jit::Module& module, CallObserver observer) {
  const auto object = module._ivalue();
  auto unscoped = std::make_shared<UnscopedModule>(UnscopedModule{.module = object.get()});
  for (const auto& descendant : module.modules()) {
    unscoped->descendants.insert(descendant._ivalue().get());
  }
  unscoped->descendants.erase(object.get());
  observer.unscoped = std::move(unscoped);
  auto alive = [weak = c10::weak_intrusive_ptr<c10::ivalue::Object>(object)] {
    return !weak.expired();
  };
  return install(object.get(), std::move(alive), std::move(observer));
}

}  // namespace tensortap::detail
