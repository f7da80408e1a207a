"""Finds the tensors in a module's arguments or result, and converts the values that users save."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from tensortap._errors import ArgumentTypeError, warn
from tensortap._record.sources import is_interruption
from tensortap._record.torch_internals import constant_when_traced

_DEEPEST = 32
_DEEPEST_TRACED = 8
_LONGEST_KEY = 1000
_LONG_LIST = 256


def flatten(key: object, value: object) -> list[tuple[str, Tensor]]:
    """Lists each tensor in `value` with its path below `key`, such as "1.logits"."""
    found: list[tuple[str, Tensor]] = []
    try:
        _visit("" if key is None else str(key), value, found, [])
    except Exception as error:  # The user's container failed, which must not end the job.
        if is_interruption(error, error.__traceback__):
            raise
        warn(f"cannot look for tensors in a {type(value).__name__}: {error!r}. Use save_tensor.")
    return found


def flatten_traced(value: object, path: str = "", depth: int = 0) -> list[tuple[str, Tensor]]:
    """The same while Dynamo traces, since it can trace neither `id` nor a warning."""
    if isinstance(value, Tensor):
        return [(key_for(path), value)]
    found: list[tuple[str, Tensor]] = []
    if value is not None and depth < _DEEPEST_TRACED and (items := items_of(value)) is not None:
        for key, item in items:
            found += flatten_traced(item, path_below(path, key), depth + 1)
    return found


def key_for(path: str) -> str:
    name = (path or "0")[:_LONGEST_KEY]
    return name if name.isascii() else name.encode(errors="replace").decode()


def path_below(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _visit(path: str, value: object, found: list[tuple[str, Tensor]], parents: list[int]) -> None:
    if isinstance(value, Tensor):
        found.append((key_for(path), value))
        return
    items = items_of(value)
    if items is None or id(value) in parents:
        return
    if len(parents) == _DEEPEST:
        warn(f"tensors nested over {_DEEPEST} containers deep are not recorded. Use save_tensor.")
        return
    parents.append(id(value))
    for key, item in items:
        if item is not None:
            _visit(path_below(path, key), item, found, parents)
    parents.pop()


def items_of(value: object) -> Iterable[tuple[object, object]] | None:
    if isinstance(value, tuple | list):
        # A long list of token ids or words is not searched at every step.
        plain = len(value) > _LONG_LIST and isinstance(value[0], int | float | str)
        return None if plain else enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    names = _field_names(type(value))
    return [(name, getattr(value, name, None)) for name in names] if names else None


@constant_when_traced
def _field_names(kind: type) -> tuple[str, ...]:
    is_dataclass = dataclasses.is_dataclass(kind)
    return tuple(field.name for field in dataclasses.fields(kind)) if is_dataclass else ()


def as_tensor(name: str, value: object) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        return _convert(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise ArgumentTypeError(
            f"the value for {name!r}, a {type(value).__name__}, is no tensor ({error}). Give a "
            "tensor, an array, a number or a nested list of numbers."
        ) from error


def _convert(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
        return torch.stack([_convert(item) for item in value])
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        try:
            return from_dlpack(value)
        except (TypeError, RuntimeError, BufferError):
            if not hasattr(value, "__array__"):
                raise
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        if "float" not in array.dtype.name:  # Such as ml_dtypes' bfloat16.
            raise TypeError(f"its elements are of type {array.dtype.name}")
        array = array.astype(np.float32)
    # Torch takes no other byte order, no negative stride and no read-only array.
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W", "A"]))
