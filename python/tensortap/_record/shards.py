"""Finds this rank's part of a distributed tensor, without any communication."""

import sys
from dataclasses import dataclass
from typing import Any

import torch.distributed
from torch import Tensor

_RESULT_OF_COLLECTIVE = "torch.distributed._functional_collectives", "AsyncCollectiveTensor"


@dataclass
class Shard:
    local: Tensor
    part: int = 0
    parts: int = 0  # Not known.
    spans_all_ranks: bool = False
    is_addend: bool = False


def is_instance(value: object, module: str, name: str) -> bool:
    """Imports nothing: a class whose module is not loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dtensor(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def local_part(tensor: Any) -> Tensor:
    if is_dtensor(tensor):
        tensor = tensor._local_tensor
    if is_instance(tensor, *_RESULT_OF_COLLECTIVE):
        tensor = tensor.trigger_wait()  # As its next use would.
    return tensor  # type: ignore[no-any-return]


def is_in_flight(tensor: Any) -> bool:
    if is_dtensor(tensor):
        tensor = tensor._local_tensor
    return is_instance(tensor, *_RESULT_OF_COLLECTIVE) and not tensor.completed


def find_shard(tensor: Any) -> Shard | None:
    local = local_part(tensor)
    if local is tensor:
        return None
    if not is_dtensor(tensor) or (coordinates := tensor.device_mesh.get_coordinate()) is None:
        return Shard(local)
    mesh = tensor.device_mesh
    shard = Shard(local, 0, 1, mesh.size() == torch.distributed.get_world_size())
    for placement, coordinate, size in zip(tensor.placements, coordinates, mesh.shape, strict=True):
        if placement.is_partial():
            shard.is_addend |= size > 1
        elif not placement.is_replicate():
            shard.part = shard.part * size + coordinate
            shard.parts *= size
    return shard
