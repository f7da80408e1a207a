"""Finds out how torch.distributed has split a model or a tensor, without any communication."""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch.distributed
from torch import nn

from tensortap._record import flat_shards, torch_internals
from tensortap._record.sources import ModelSource, Parallelism, Shard, StateTensor
from tensortap._record.torch_internals import ShardedParameter

_Managed = ShardedParameter | flat_shards.FlatParameter


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def rank_and_world_size() -> tuple[int | None, int | None]:
    """With None, the recorder reads them from the environment."""
    if is_distributed():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None, None


def describe_split(
    source: ModelSource, model: nn.Module, stage: Any, zero_optimizer: Any
) -> list[ShardedParameter]:
    """Adds to `source` how the model is split. Returns the parameters that FSDP2 manages."""
    sharded = list(torch_internals.sharded_parameters(model))
    shards = {id(parameter.shard()) for parameter in sharded}
    splits_layers = any(parameter.is_tensor_parallel for parameter in sharded) or any(
        torch_internals.is_dtensor(one) and id(one) not in shards for one in model.parameters()
    )
    ends = (False, False) if stage is None else (not stage.is_first, not stage.is_last)
    is_replicated = torch_internals.is_called_by_ddp() or any(
        isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()
    )
    # Megatron marks the plain parameters that it has split between ranks.
    is_split = splits_layers or any(
        getattr(one, "tensor_model_parallel", False) for one in model.parameters()
    )
    source.parallelism = Parallelism(splits_layers, *ends, is_replicated and not is_split)
    source.is_reducing_gradients = torch_internals.reduction_check(model)

    managed: list[_Managed] = [*sharded, *flat_shards.fsdp_parameters(model)]
    if zero_optimizer is not None:
        managed += flat_shards.zero_parameters(model, zero_optimizer)
        source.is_reducing_gradients = lambda: True
    by_module: dict[int, dict[str, _Managed]] = {}
    for parameter in managed:
        for module, key in parameter.places:
            by_module.setdefault(module, {})[key] = parameter
    if managed:
        modules = source.modules
        source.read_state = lambda: _state_with_shards(modules, by_module)
    return sharded


def _state_with_shards(
    modules: list[weakref.ref[nn.Module]], by_module: dict[int, dict[str, _Managed]]
) -> list[StateTensor]:
    """FSDP swaps whole parameters into a module for its forward pass, but we record the shards."""
    state = []
    for index, module in enumerate(weak() for weak in modules):
        if module is None:
            continue
        parameters, buffers = (dict(one.items()) for one in torch_internals.own_state(module))
        parameters.pop("_flat_param", None)
        parameters |= {key: one.shard() for key, one in by_module.get(id(module), {}).items()}
        for is_buffer, table in ((False, parameters), (True, buffers)):
            state += [
                StateTensor(index, is_buffer, key, tensor)
                for key, tensor in table.items()
                if tensor is not None
            ]
    return state


def find_shard(tensor: Any) -> Shard | None:
    """This rank's part of a tensor subclass, or None for a subclass that we do not know."""
    if isinstance(tensor, flat_shards.FlatShard):
        return tensor.read_shard()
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
    # FSDP splits what tensor parallelism has split already, although it comes first in the mesh.
    splits = sorted(
        zip(tensor.placements, coordinates, mesh.shape, strict=True),
        key=lambda one: hasattr(one[0], "split_factor"),
    )
    for placement, coordinate, size in splits:
        if placement.is_partial():
            shard.is_addend |= size > 1
        elif not placement.is_replicate():
            shard.part = shard.part * size + coordinate
            shard.parts *= size
    if shard.parts > 1:
        shard.first_index = _first_index(tensor.shape, local.shape, splits)
    return shard


def _first_index(whole: torch.Size, local: torch.Size, splits: list[tuple[Any, int, int]]) -> int:
    """Cut the whole as `torch.chunk` does. Return -1 if the shard was cut in another way."""
    sizes, first = list(whole), 0
    for placement, coordinate, count in splits:
        if placement.is_partial() or placement.is_replicate():
            continue
        dim = getattr(placement, "dim", None)
        if dim is None or (getattr(placement, "split_factor", 1) > 1 and sizes[dim] == whole[dim]):
            return -1
        chunk = -(-sizes[dim] // count)
        start = min(chunk * coordinate, sizes[dim])
        sizes[dim] = min(chunk, sizes[dim] - start)
        first += start * math.prod(whole[dim % len(whole) + 1 :])
    return first if sizes == list(local) else -1
