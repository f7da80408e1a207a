"""Finds out how torch.distributed has split a model or a tensor, without any communication."""

from __future__ import annotations

import weakref
from typing import Any

import torch.distributed
from torch import nn

from tensortap._record import torch_internals
from tensortap._record.sources import ModelSource, Parallelism, Shard, StateTensor
from tensortap._record.torch_internals import ShardedParameter


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def rank_and_world_size() -> tuple[int | None, int | None]:
    """With None, the recorder reads them from the environment."""
    if is_distributed():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None, None


def has_flat_parameters(model: nn.Module) -> bool:
    wrapper = "torch.distributed.fsdp", "FullyShardedDataParallel"
    return any(torch_internals.is_instance(module, *wrapper) for module in model.modules())


def describe_split(source: ModelSource, model: nn.Module, stage: Any) -> list[ShardedParameter]:
    """Adds to `source` how the model is split. Returns the parameters that FSDP manages."""
    sharded = list(torch_internals.sharded_parameters(model))
    shards = {id(parameter.shard()) for parameter in sharded}
    splits_layers = any(parameter.is_tensor_parallel for parameter in sharded) or any(
        torch_internals.is_dtensor(one) and id(one) not in shards for one in model.parameters()
    )
    ends = () if stage is None else (not stage.is_first, not stage.is_last)
    source.parallelism = Parallelism(splits_layers, *ends)
    source.is_reducing_gradients = torch_internals.reduction_check(model)
    if sharded:
        modules, by_place = source.modules, {place: one for one in sharded for place in one.places}
        source.read_state = lambda: _state_with_shards(modules, by_place)
    return sharded


def _state_with_shards(
    modules: list[weakref.ref[nn.Module]], sharded: dict[tuple[int, str], ShardedParameter]
) -> list[StateTensor]:
    """FSDP swaps whole parameters into a module for its forward pass, but we record the shards."""
    state = []
    for index, module in enumerate(weak() for weak in modules):
        tables = () if module is None else torch_internals.own_state(module)
        for is_buffer, table in enumerate(tables):
            for key, tensor in table.items():
                if managed := sharded.get((id(module), key)):
                    tensor = managed.shard()
                if tensor is not None:
                    state.append(StateTensor(index, bool(is_buffer), key, tensor))
    return state


def find_shard(tensor: Any) -> Shard | None:
    """This rank's part of a tensor subclass, or None for a subclass that we do not know."""
    if tensor.is_nested:
        values = torch_internals.jagged_values(tensor)
        return None if values is None else Shard(values)
    # On a device, waiting would keep the communication from overlapping with the next layers.
    local, is_in_flight = torch_internals.local_part(tensor, wait=tensor.is_cpu)
    if local is tensor:
        return None
    mesh: Any = tensor.device_mesh if torch_internals.is_dtensor(tensor) else None
    if mesh is None or (coordinates := mesh.get_coordinate()) is None:
        return Shard(local, is_in_flight)
    shard = Shard(local, is_in_flight, 0, 1, mesh.size() == torch.distributed.get_world_size())
    for placement, coordinate, size in zip(tensor.placements, coordinates, mesh.shape, strict=True):
        if placement.is_partial():
            shard.is_addend |= size > 1
        elif not placement.is_replicate():
            shard.part = shard.part * size + coordinate
            shard.parts *= size
    return shard
