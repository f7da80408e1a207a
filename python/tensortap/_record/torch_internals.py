"""Every use of a private name of torch. Check this module against each new release of torch.

Importing it does not import Dynamo or torch.distributed's submodules, which takes seconds.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch._library.effects import EffectType
from torch.nn.modules.loss import _Loss
from torch.utils._python_dispatch import TorchDispatchMode

if TYPE_CHECKING:
    from typing_extensions import Self

Function = TypeVar("Function", bound=Callable[..., object])
_OPTIMIZER_GLOBALS = vars(sys.modules["torch.optim.optimizer"])


def is_instance(value: object, module: str, name: str) -> bool:
    """Like isinstance, without an import: a class whose module is not loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


# Modules and tensors

# The attribute under which each kind of wrapper holds the module that it wraps.
WRAPPED_MODULE = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "DeepSpeedEngine": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}


def is_scripted(module: nn.Module) -> bool:
    return is_instance(module, "torch.jit._script", "RecursiveScriptModule")


def script_within(context: Callable[[], AbstractContextManager[object]]) -> None:
    """Have `torch.jit.script` and `torch.jit.trace` compile each module within this context."""
    scripting: Any = sys.modules.get("torch.jit._recursive")
    if scripting is None:
        return
    plain = scripting.create_script_module

    def create_script_module(*args: Any, **kwargs: Any) -> Any:
        with context():
            return plain(*args, **kwargs)

    scripting.create_script_module = create_script_module


def is_loss_module(module: nn.Module) -> bool:
    return isinstance(module, _Loss)


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike `named_children`, this lists a child under each of its names."""
    return module._modules


def own_state(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The module's own parameters and buffers. Unlike `named_parameters`, this keeps tied ones."""
    return module._parameters, module._buffers


def hook_tables(module: nn.Module, *, before: bool) -> list[dict[int, Any]]:
    """The dictionaries in which a module keeps a forward hook that takes keyword arguments."""
    if before:
        return [module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs]
    return [module._forward_hooks, module._forward_hooks_with_kwargs]


def all_hook_tables(module: nn.Module) -> list[dict[Any, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks, module._backward_hooks]


def is_initialized(module: nn.Module) -> bool:
    return "_modules" in vars(module)


class _CallNotice:
    def __init__(self, notice: Callable[[nn.Module], None]) -> None:
        self._notice = notice

    def __get__(self, module: nn.Module | None, _kind: object) -> None:
        if module is not None and not torch.compiler.is_dynamo_compiling():
            self._notice(module)


def notice_module_calls(notice: Callable[[nn.Module], None] | None) -> None:
    """Have `notice` called before each call of any module, or with None, no longer.

    A global forward pre-hook would come too late to add hooks for that very call, and
    `torch.compile` would keep a patched `__call__` for ever. But `__call__` first reads this
    attribute, which is None for all modules but those on which `compile()` was called.
    """
    nn.Module._compiled_call_impl = notice and _CallNotice(notice)  # type: ignore[assignment]


def is_shallow_copy(module: nn.Module, original: nn.Module) -> bool:
    return module._parameters is original._parameters


def is_called_by_ddp() -> bool:
    return nn.parallel.DistributedDataParallel._active_ddp_module is not None


def running_calls(module: nn.Module | None) -> int:
    """How many calls of the module this thread is in.

    Hooks do not run on KeyboardInterrupt, so only the stack shows whether a call has ended.
    """
    return sum(caller is module for caller in calling_modules())


def calling_modules() -> list[object]:
    return [one.f_locals.get("self") for one in stack() if one.f_code.co_name == "_call_impl"]


def version_of(tensor: Tensor) -> int:
    """How often the tensor was changed in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


def base_of(view: Tensor) -> Any:
    """The tensor that `view` is a view of, or None."""
    return view._base


def is_dtensor(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def local_part(tensor: Any, *, wait: bool = True) -> tuple[Tensor, bool]:
    """The ordinary tensor within a DTensor, or within the result of a collective.

    The second result says whether the collective may still be writing it, which needs `wait=False`.
    """
    if is_dtensor(tensor):
        tensor = tensor._local_tensor
    if is_instance(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        return (tensor.trigger_wait(), False) if wait else (tensor.elem, not tensor.completed)
    return tensor, False


class TensorWithoutElements(Tensor):
    """It has this shape, the dtype and the device of `like`, and supports no op."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: torch.Size, like: Tensor) -> Self:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


def jagged_values(tensor: Any) -> Tensor | None:
    """The elements of a jagged nested tensor, or None if it has holes between them."""
    is_dense = getattr(tensor, "_lengths", True) is None and tensor._values.is_contiguous()
    return tensor._values if is_dense else None


# Backward passes

_RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__


def loss_of_running_backward() -> Tensor | None:
    """The scalar on which `backward` was called. Autograd keeps only its node, so ask the stack.

    A device's part of the pass runs on another thread, while the caller waits.
    """
    callers = [frame for frame in stack() if frame.f_code is _RUN_BACKWARD] or [
        frame for frame in sys._current_frames().values() if frame.f_code is _RUN_BACKWARD
    ]
    if len(callers) != 1 or not callers[0].f_locals["kwargs"].get("accumulate_grad"):
        return None
    loss, *others = callers[0].f_locals["t_outputs"]
    return loss if not others and type(loss) is Tensor and loss.numel() == 1 else None


def is_within_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


# Single ops, for a replay


class DispatchMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Calls `run_op` in place of each ATen op."""

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run_op(op, args, kwargs or {})

    def run_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an op changes in place."""
    return [
        args[i] if i < len(args) else kwargs.get(argument.name)
        for i, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def running_node() -> tuple[int, str] | None:
    """The number and the name of the autograd node whose backward function is running."""
    node: Any = torch._C._current_autograd_node()
    return None if node is None else (node._sequence_nr(), node.name())


def latest_node_number() -> int:
    """Autograd numbers its nodes as it makes them, which is just before their op runs."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


# Optimizers


def takes_step_hooks(optimizer: object) -> bool:
    """Only the constructor of Optimizer sets up its hooks, and a wrapper may not have run that."""
    step = getattr(type(optimizer), "step", None)
    return "_optimizer_step_pre_hooks" in vars(optimizer) and hasattr(step, "hooked")


def enable_step_hooks(optimizer: Any) -> None:
    """Does what torch does for an optimizer that was unpickled, which ran no constructor either."""
    for table in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
        vars(optimizer).setdefault(table, OrderedDict())
    optimizer._patch_step_function()


def running_steps() -> list[object]:
    """The optimizers whose `step` this thread is in, the innermost first."""
    return [
        frame.f_locals.get("self")
        for frame in stack()
        if frame.f_code.co_name == "wrapper" and frame.f_globals is _OPTIMIZER_GLOBALS
    ]


# Loss scalers


def notice_new_scalers(notice: Callable[[torch.amp.GradScaler], None]) -> None:
    """Have `notice` called when a GradScaler, or any subclass, scales its first loss."""
    plain = torch.amp.GradScaler._lazy_init_scale_growth_tracker

    def start(scaler: torch.amp.GradScaler, *args: Any) -> None:
        plain(scaler, *args)
        if not torch.compiler.is_dynamo_compiling():
            notice(scaler)

    run_outside_graphs(start)
    torch.amp.GradScaler._lazy_init_scale_growth_tracker = start  # type: ignore[method-assign,assignment]


def stepping_scaler() -> torch.amp.GradScaler | None:
    """The scaler whose `step` this thread is in."""
    owners = (one.f_locals.get("self") for one in stack() if one.f_code.co_name == "step")
    scalers = (one for one in owners if isinstance(one, torch.amp.GradScaler))
    return next((one for one in scalers if one.is_enabled()), None)


def unscaled(loss: Tensor, scalers: list[torch.amp.GradScaler]) -> Tensor:
    """The loss as it was before one of the scalers multiplied it; in doubt, before the last one."""
    scales = [one._scale for one in scalers if one._scale is not None]
    factor = getattr(loss.grad_fn, "_saved_other", None) if len(scales) > 1 else None
    if isinstance(factor, Tensor):
        scales.sort(key=lambda scale: scale.data_ptr() == factor.data_ptr())
    loss = loss.detach()
    return loss / scales[-1].to(loss.device, non_blocking=True) if scales else loss


# FSDP and pipeline parallelism


def default_store() -> Any:
    """The key-value store through which the ranks have found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


@dataclass
class ShardedParameter:
    """A parameter that `fully_shard` manages. It keeps neither that nor its modules alive."""

    places: list[tuple[int, str]]  # The id of each module that has it, and its key there.
    is_tensor_parallel: bool
    _manager: weakref.ref[Any]

    def shard(self) -> Tensor | None:
        """This rank's part. During a forward pass, the module holds the whole in its place."""
        return getattr(self._manager(), "sharded_param", None)

    def whole(self) -> Tensor | None:
        return getattr(self._manager(), "_unsharded_param", None)


def _fsdp_states(model: Any) -> list[Any]:
    return [
        module._get_fsdp_state()
        for module in model.modules()
        if is_instance(module, "torch.distributed.fsdp", "FSDPModule")
    ]


def sharded_parameters(model: nn.Module) -> Iterator[ShardedParameter]:
    for state in _fsdp_states(model):
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
            for manager in group.fsdp_params if group else ():
                info = manager._module_info
                owners = map(id, [info.module, *info.shared_modules])
                places = list(zip(owners, [info.param_name, *info.shared_param_names], strict=True))
                yield ShardedParameter(places, manager.is_dtensor, weakref.ref(manager))


@dataclass
class FlattenedParameter:
    """A parameter within a flat parameter of FSDP1. It keeps neither that nor its modules alive."""

    places: list[tuple[int, str]]
    shape: torch.Size
    _handle: weakref.ref[Any]
    _index: int

    def read(self) -> tuple[Tensor | None, Tensor | None, bool, Any, int]:
        """This rank's part, that of the gradient, whether it is trained, the group of ranks, and
        where the part begins."""
        if (handle := self._handle()) is None:
            return None, None, False, None, 0
        flat = handle.flat_param
        info = flat._shard_param_infos[self._index]
        start = info.offset_in_shard or 0
        part = slice(start, start + (info.numel_in_shard or 0))
        weights = getattr(flat, "_local_shard", flat).detach()
        gradients = getattr(flat, "_cpu_grad", getattr(flat, "_saved_grad_shard", flat.grad))
        is_trained = (flat._params[self._index] if flat._params else flat).requires_grad
        # Under no_sync(), the gradient is this rank's own, and not yet a shard.
        has_gradient = is_trained and gradients is not None and gradients.shape == weights.shape
        group = handle.process_group if handle.uses_sharded_strategy else None
        first = info.intra_param_start_idx or 0
        return weights[part], gradients[part] if has_gradient else None, is_trained, group, first


def flattened_parameters(model: nn.Module) -> Iterator[FlattenedParameter]:
    # The hook may have been given the model within the outermost wrapper, which is calling it.
    modules: list[Any] = [*calling_modules(), *model.modules()]
    wrapper = "torch.distributed.fsdp", "FullyShardedDataParallel"
    handles = (one._handle for one in modules if is_instance(one, *wrapper))
    for handle in {id(handle): handle for handle in handles if handle}.values():
        flat = handle.flat_param
        for index, (info, shape) in enumerate(zip(flat._param_infos, flat._shapes, strict=True)):
            places = [(id(info.module), info.param_name)] + [
                (id(tied.module), tied.param_name)
                for tied in flat._shared_param_infos
                if tied.prim_module is info.module and tied.prim_param_name == info.param_name
            ]
            yield FlattenedParameter(places, shape, weakref.ref(handle), index)


def reduction_check(model: nn.Module) -> Callable[[], bool] | None:
    """A function that says whether FSDP is still reducing the gradients of the last backward pass.

    It is after `set_is_last_backward(False)`. The result is None for a model without FSDP.
    """
    states = [weakref.ref(state) for state in _fsdp_states(model)]
    if not states:
        return None
    return lambda: any(not one._state_ctx.is_last_backward for weak in states if (one := weak()))


def calling_pipeline_stage() -> tuple[Any, bool]:
    """The pipeline stage that is calling its module, or None. Only the stack links the two.

    The second result says whether the stage is only finding out shapes, from made-up inputs.
    """
    module = "torch.distributed.pipelining.stage"
    for frame in stack() if module in sys.modules else ():
        if frame.f_globals.get("__name__") == module and "self" in frame.f_locals:
            return frame.f_locals["self"], frame.f_code.co_name != "forward_maybe_with_nosync"
    return None, False


# Dynamo's settings

# For the id of each open recorder, the setting `skip_nnmodule_hook_guards` from before the first.
_guarding: dict[int, bool] = {}
# Dynamo's limit on the graphs of one function, as we last set it.
_doubled_limit: int | None = None


def guard_on_hooks(recorder: object) -> None:
    """By default, a module with hooks would share the graph of another of its class without."""
    if "torch._dynamo" not in sys.modules:  # Any optimizer imports it.
        return
    config = torch._dynamo.config
    _guarding[id(recorder)] = next(iter(_guarding.values()), config.skip_nnmodule_hook_guards)
    if config.skip_nnmodule_hook_guards and torch._dynamo.convert_frame.output_codes.seen:
        torch._dynamo.reset_code_caches()
    _skip_hook_guards(False)


def stop_guarding(recorder: object) -> None:
    setting = _guarding.pop(id(recorder), None)
    if setting is not None and not _guarding:
        _skip_hook_guards(setting)


def _skip_hook_guards(skips: bool) -> None:
    """Since torch 2.12, an assignment holds only in this thread. Other threads get the default."""
    config: Any = torch._dynamo.config
    config.skip_nnmodule_hook_guards = config._config["skip_nnmodule_hook_guards"].default = skips


def has_compiled() -> bool:
    """Whether Dynamo has compiled anything in this process."""
    return "torch._dynamo" in sys.modules and bool(torch._dynamo.convert_frame.output_codes.seen)


def uncompiled(function: Any) -> Any:
    """The function that `torch.compile` was given, or any other function itself."""
    while hasattr(function, "_torchdynamo_orig_callable"):
        function = function._torchdynamo_orig_callable
    return function


def allow_twice_the_graphs() -> None:
    """Each of the user's graphs becomes two, which must not take the job over Dynamo's limit."""
    global _doubled_limit
    config = torch._dynamo.config
    if config.recompile_limit != _doubled_limit:
        config.recompile_limit = _doubled_limit = 2 * config.recompile_limit


@functools.cache
def _callback_handler() -> Any:
    """An import statement at each step would cost as much as several hooks."""
    from torch._dynamo.callback import callback_handler

    return callback_handler


def call_before_compiling(callback: Callable[[Any], None]) -> None:
    """Call this again at each step, since torch.compiler.reset() drops the callback."""
    if callback not in _callback_handler().start_callbacks:
        _callback_handler().register_start_callback(callback)


def run_outside_graphs(function: Callable[..., object]) -> None:
    """Dynamo may still trace the function as part of its caller, but not as a graph of its own."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


run_outside_graphs(_CallNotice.__get__)


def constant_when_traced(function: Function) -> Function:
    """Like torch.compiler.assume_constant_result: Dynamo calls it instead of tracing it."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# The graph that is being compiled. Call these from a function that is `constant_when_traced`.


def traced_graph() -> Any:
    """Dynamo's record of the graph, on which we may set attributes of our own."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


def traced_local(name: str) -> Any:
    """A local variable of the traced caller. As an argument, Dynamo would guard on it."""
    variable = traced_graph().current_tx.symbolic_locals[name]
    return variable.value if variable.is_realized() else variable.peek_value()


def graph_allows_effects() -> bool:
    """Ops with effects break export, torch.cond, vmap and the like, but not a checkpoint."""
    from torch._higher_order_ops.wrap import tag_activation_checkpoint

    if torch.compiler.is_exporting() or torch._C._functorch.peek_interpreter_stack() is not None:
        return False
    tracer = traced_graph().current_tracer
    while tracer.parent is not None and tracer.source_target is tag_activation_checkpoint:
        tracer = tracer.parent
    return tracer.parent is None


def queue_after_graph(name: str, is_root: bool) -> bool:
    """Has Dynamo make a call after the graph, by the list with which it moves a `print` there.

    The traced caller's variable `name` holds (run, report, inputs, outputs), where the last two are
    tuples of (key, tensor). Dynamo then calls `run` once, with a tuple (report, grad_enabled,
    inputs, outputs) for each call that was queued. A tensor that stays within the graph is given as
    None. The result says whether the call could be queued.
    """
    from torch._dynamo.variables import ConstantVariable, TupleVariable

    graph = traced_graph()
    if graph.current_tracer.parent is not None:  # No tensor can leave a checkpoint's subgraph.
        return False
    run, report, inputs, outputs = graph.current_tx.symbolic_locals[name].items
    # torch.compile(model) returns the model's outputs anyway. A compiled function may not, and then
    # making them outputs of the graph would cost time and memory.
    frame = graph.root_tx.f_code
    returns_all = is_root and frame.co_filename == torch._dynamo.external_utils.__file__

    def available(pairs: Any) -> Any:
        kept: list[Any] = []
        for key, tensor in (pair.items for pair in pairs.items):
            is_number = tensor.as_proxy().node.meta["example_value"].dim() == 0
            if returns_all or is_number or tensor.source is not None:
                kept.append(TupleVariable([key, tensor]))
            elif tensor.dtype.is_floating_point:
                kept.append(TupleVariable([key, ConstantVariable.create(None)]))
        return TupleVariable(kept)

    grad_enabled = ConstantVariable.create(torch.is_grad_enabled())
    # With one call for each report, an earlier one could remove the hooks that lead to a later one.
    calls = vars(graph).setdefault("_tensortap_calls", [])
    if not calls:
        graph.root_tx.debug_locals.append((run, calls))
    calls.append(TupleVariable([report, grad_enabled, available(inputs), available(outputs)]))
    return True


# Custom ops


def keep_in_order(library: Any, op: str) -> None:
    """Declares that the op has an effect, so that the compiler neither drops nor reorders it."""
    library._register_effectful_op(op, EffectType.ORDERED)


def disable_cuda_graphs(reason: str) -> None:
    """If Inductor is compiling a graph, this has it use no CUDA graphs for that one."""
    inductor = sys.modules.get("torch._inductor.virtualized")
    if inductor and hasattr(inductor.V.graph, "disable_cudagraphs_reason"):
        inductor.V.graph.disable_cudagraphs_reason = reason
