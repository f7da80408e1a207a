"""Finds each parameter's part in the flat buffers into which FSDP1 and DeepSpeed's ZeRO shard.

The modules hold no usable parameter then, or one that never has a `.grad`. So the recorder is given
a FlatShard in its place, which it reads as it does a DTensor. This module uses private names of
DeepSpeed, whose public functions gather the shards. Check it against each new release.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tensortap._record import torch_internals
from tensortap._record.sources import Shard

# The ZeRO optimizers whose gradients are complete, which they are only when `step` begins.
stepping: weakref.WeakSet[Any] = weakref.WeakSet()


class FlatShard(torch_internals.TensorWithoutElements):
    """Has the shape of a whole tensor, and finds this rank's elements of it."""

    read_shard: Callable[[], Shard | None]  # Holding the elements would keep them alive.

    @classmethod
    def of(cls, read: Callable[[], Shard | None], shape: torch.Size, like: Tensor) -> FlatShard:
        made = cls(shape, like)
        made.read_shard = read
        return made


class _Parts(NamedTuple):
    """This rank's parts of a parameter and of its gradient."""

    weight: Shard | None = None
    gradient: Shard | None = None
    is_trained: bool = False


@dataclass
class FlatParameter:
    """It keeps neither the parameter nor its modules alive."""

    places: list[tuple[int, str]]  # The id of each module that has it, and its key there.
    shape: torch.Size
    read: Callable[[], _Parts]
    _stand_in: FlatShard | None = None

    def shard(self) -> Tensor | None:
        read = self.read
        weight, gradient, is_trained = read()
        if weight is None:
            return None
        if self._stand_in is None or self._stand_in.device != weight.local.device:
            self._stand_in = FlatShard.of(lambda: read().weight, self.shape, weight.local)
        stand_in = self._stand_in.requires_grad_(is_trained)
        stand_in.grad = (
            FlatShard.of(lambda: read().gradient, self.shape, stand_in) if gradient else None
        )
        return stand_in


def _part(local: Tensor, group: Any, first_index: int = 0) -> Shard:
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    return Shard(local, False, rank, ranks, True, first_index=first_index)


def fsdp_parameters(model: nn.Module) -> Iterator[FlatParameter]:
    for one in torch_internals.flattened_parameters(model):
        yield FlatParameter(one.places, one.shape, functools.partial(_read_fsdp, one))


def _read_fsdp(parameter: torch_internals.FlattenedParameter) -> _Parts:
    weight, gradient, is_trained, group, first = parameter.read()
    shards = [
        None if local is None else _whole(local) if group is None else _part(local, group, first)
        for local in (weight, gradient)
    ]
    return _Parts(shards[0], shards[1], is_trained)


def _whole(local: Tensor) -> Shard:
    return Shard(local, False, 0, 1, True)


def is_zero_optimizer(value: object) -> bool:
    return torch_internals.is_instance(
        value, "deepspeed.runtime.zero.stage_1_and_2", "DeepSpeedZeroOptimizer"
    ) or torch_internals.is_instance(
        value, "deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3"
    )


def zero_optimizer_of(model: nn.Module) -> Any:
    """The hook may have been given the model within the engine, which is then calling it."""
    for module in (model, *torch_internals.calling_modules()):
        is_engine = torch_internals.is_instance(module, "deepspeed", "DeepSpeedEngine")
        if is_engine and is_zero_optimizer(optimizer := vars(module).get("optimizer")):
            return optimizer
    return None


def zero_parameters(model: nn.Module, optimizer: Any) -> Iterator[FlatParameter]:
    found: dict[int, FlatParameter] = {}
    for module in model.modules():
        for key, parameter in torch_internals.own_state(module)[0].items():
            if not hasattr(parameter, "ds_tensor") and not hasattr(parameter, "_hp_mapping"):
                continue
            read = functools.partial(_read_zero, weakref.ref(optimizer), weakref.ref(module), key)
            shape = getattr(parameter, "ds_shape", parameter.shape)
            one = found.setdefault(id(parameter), FlatParameter([], shape, read))
            one.places.append((id(module), key))
    return iter(found.values())


def _read_zero(
    weak_optimizer: weakref.ref[Any], weak_module: weakref.ref[nn.Module], key: str
) -> _Parts:
    optimizer, module = weak_optimizer(), weak_module()
    # Indexing ZeRO's own dictionary would gather the parameter.
    parameter = None if module is None else dict.get(torch_internals.own_state(module)[0], key)
    if optimizer is None or parameter is None:
        return _Parts()
    has_gradient = parameter.requires_grad and optimizer in stepping
    if not hasattr(parameter, "ds_tensor"):  # Stages 1 and 2 shard the gradients alone.
        mapping, gradient = parameter._hp_mapping, None
        if has_gradient and mapping is None:
            gradient = _part(parameter.new_empty(0), parameter._dp_group)
        elif has_gradient:
            local = mapping.get_lp_grad_fragment(parameter._index_in_param_group)
            first = mapping.lp_fragment_address.start
            gradient = None if local is None else _part(local, parameter._dp_group, first)
        return _Parts(_whole(parameter.detach()), gradient, parameter.requires_grad)

    group, size = parameter.ds_process_group, parameter.ds_tensor.ds_numel
    # Any elements after these are padding.
    first = dist.get_rank(group) * size
    count = min(max(parameter.ds_numel - first, 0), size)
    if parameter.ds_tensor.numel() < count:  # It has been swapped out to a disk.
        return _Parts()
    gradient = None
    if has_gradient and not optimizer.swap_optimizer:
        local, _index = optimizer._get_fp32_grad_state_partition(parameter, False)
        gradient = _part(local[:count], group, first)
    return _Parts(
        _part(parameter.ds_tensor[:count], group, first), gradient, parameter.requires_grad
    )


class ZeroScaler:
    """Shows the recorder a ZeRO optimizer's loss scale in the way that a GradScaler does."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.ref(optimizer)

    @property
    def _scale(self) -> Tensor | None:
        optimizer = self._optimizer()
        if optimizer is None or optimizer.dtype != torch.float16:
            return None
        return torch.tensor(float(optimizer.loss_scale), device="cpu")
