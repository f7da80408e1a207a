"""Finds out how torch.distributed has split a model."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from tensortap._record.shards import is_dtensor, is_instance

_PIPELINING = "torch.distributed.pipelining.stage"


class Parallelism(NamedTuple):
    splits_layers: bool = False
    receives_inputs: bool = False
    sends_outputs: bool = False


class PipelineCall(NamedTuple):
    stage: Any
    is_trial: bool  # The stage only finds out shapes, from made-up inputs.


class ShardedModule:
    """Shows the core a module's shards, though FSDP swaps whole parameters in for the forward."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        self.managers: dict[str, weakref.ref[Any]] = {}

    @property
    def training(self) -> bool:
        return getattr(self._module(), "training", True)

    @property
    def _buffers(self) -> dict[str, Tensor]:
        return getattr(self._module(), "_buffers", {})

    @property
    def _parameters(self) -> dict[str, Tensor]:
        shards = {key: one.sharded_param for key, weak in self.managers.items() if (one := weak())}
        return {**getattr(self._module(), "_parameters", {}), **shards}

    def gathered(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each shard with the whole parameter that has stood for it."""
        for weak in self.managers.values():
            manager: Any = weak()
            if (whole := getattr(manager, "_unsharded_param", None)) is not None:
                yield manager.sharded_param, whole


def sharded_modules(model: nn.Module) -> dict[int, ShardedModule]:
    """Those with parameters that `fully_shard` manages, by the module's id."""
    found: dict[int, ShardedModule] = {}
    for manager in _managers(model):
        info = manager._module_info
        owners = [info.module, *info.shared_modules]
        for owner, key in zip(owners, [info.param_name, *info.shared_param_names], strict=True):
            found.setdefault(id(owner), ShardedModule(owner)).managers[key] = weakref.ref(manager)
    return found


def parallelism_of(model: nn.Module, call: PipelineCall | None) -> Parallelism:
    managers = list(_managers(model))
    shards = {id(manager.sharded_param) for manager in managers}
    splits_layers = any(manager.is_dtensor for manager in managers) or any(
        is_dtensor(parameter) and id(parameter) not in shards for parameter in model.parameters()
    )
    if call is None:
        return Parallelism(splits_layers)
    return Parallelism(splits_layers, not call.stage.is_first, not call.stage.is_last)


def is_reducing_gradients(model: Any) -> Callable[[], bool] | None:
    """After `set_is_last_backward(False)`, a backward pass ends before its reduce-scatters do."""
    states = [
        weakref.ref(module._get_fsdp_state())
        for module in model.modules()
        if is_instance(module, "torch.distributed.fsdp", "FSDPModule")
    ]
    if not states:
        return None
    return lambda: any(not one._state_ctx.is_last_backward for weak in states if (one := weak()))


def has_flat_parameters(model: nn.Module) -> bool:
    wrapper = "torch.distributed.fsdp", "FullyShardedDataParallel"
    return any(is_instance(module, *wrapper) for module in model.modules())


def pipeline_call() -> PipelineCall | None:
    """The stage that is calling its module. Only the stack links the two."""
    frame: FrameType | None = sys._getframe() if _PIPELINING in sys.modules else None
    while frame is not None:
        if frame.f_globals.get("__name__") == _PIPELINING and "self" in frame.f_locals:
            is_trial = frame.f_code.co_name != "forward_maybe_with_nosync"
            return PipelineCall(frame.f_locals["self"], is_trial)
        frame = frame.f_back
    return None


def _managers(model: Any) -> Iterator[Any]:
    for module in model.modules():
        if is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
            state = module._get_fsdp_state()
            for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
                yield from group.fsdp_params if group else ()
