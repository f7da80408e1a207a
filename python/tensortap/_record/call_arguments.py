"""Describes the arguments of a module's call as JSON, for a snapshot, and builds them again.

A description holds no tensor. It refers to each by the key that `flatten` gives it.
"""

from __future__ import annotations

import array
import collections
import dataclasses
import enum
import json
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensortap._errors import NotFoundError
from tensortap._record import torch_internals
from tensortap._record.sources import is_interruption
from tensortap._record.tensors import items_of, key_for, path_below

Description = dict[str, Any]

_DEEPEST = 8
# The arguments are described at every step, so large ones must be cheap, or else left out.
_MOST_ELEMENTS = 100_000
_SHORT_LIST = 16


def describe(args: object, kwargs: object) -> str:
    """Return the JSON for a call that is about to run, with Python's and NumPy's random state."""
    try:
        described: Description = {
            "args": _describe(args, "", 0),
            "kwargs": _describe(kwargs or {}, "", 0),
        }
        described["may_be_compiled"] = torch_internals.has_compiled()
        return as_json({**described, "random_state": random_state()})
    except Exception as error:  # The user's container failed, which must not end the job.
        if is_interruption(error, error.__traceback__):
            raise
        return as_json({"args": {"unknown": "container"}, "kwargs": {"dict": []}})


def describe_traced(
    args: object, kwargs: object, inputs: Sequence[tuple[str, Tensor]]
) -> Description:
    """The same while Dynamo traces. Autocast is off while the graph runs, so it is noted here."""
    device = inputs[0][1].device.type if inputs else "cpu"
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    return {
        "args": _describe(args, "", 0),
        "kwargs": _describe(kwargs, "", 0),
        "compiled": {"autocast": _describe(autocast, "", 0)},
    }


def as_json(description: Description) -> str:
    return json.dumps(description, separators=(",", ":"), default=_plain)


def _plain(value: Any) -> object:
    return value.tobytes().hex() if isinstance(value, np.generic | np.ndarray) else str(value)


def _class_of(value: object) -> list[str]:
    return [type(value).__module__, type(value).__qualname__]


def _describe(value: Any, path: str, depth: int) -> Description:
    """Dynamo traces this too, and it cannot trace every union of types."""
    if isinstance(value, Tensor):
        return {"tensor": key_for(path)}
    if isinstance(value, enum.Enum):
        return {"enum": value.name, "class": _class_of(value)}
    if value is None or isinstance(value, (bool, int, float, str)):
        return {"value": value}
    if isinstance(value, torch.dtype):
        return {"dtype": value}
    if isinstance(value, torch.device):
        return {"device": None}
    if isinstance(value, (np.generic, np.ndarray)):
        if value.dtype.kind in "biuf" and value.size <= _MOST_ELEMENTS:
            return {"array": value, "of": value.dtype.str, "shape": value.shape}
    elif isinstance(value, (list, tuple)) and len(value) > _MOST_ELEMENTS:
        return {"unknown": f"{type(value).__name__} of {len(value)} items"}
    elif (
        type(value) is list
        and len(value) > _SHORT_LIST
        and set(map(type, value)) <= {bool, int, float, str}
    ):
        return {"plain_list": value}
    elif depth < _DEEPEST:
        is_sequence = isinstance(value, tuple | list)
        items = enumerate(value) if is_sequence else items_of(value)
        if items is not None:
            pairs = [
                (key, _describe(item, path_below(path, key), depth + 1)) for key, item in items
            ]
            if isinstance(value, Mapping):
                return {"dict": [[_describe(key, "", depth + 1), item] for key, item in pairs]}
            if not is_sequence:
                return {"dataclass": dict(pairs), "class": _class_of(value)}
            described = [item for _, item in pairs]
            if hasattr(value, "_fields"):
                return {"namedtuple": described, "fields": value._fields, "class": _class_of(value)}
            return {"list" if isinstance(value, list) else "tuple": described}
    return {"unknown": type(value).__name__}


def rebuild(described: Description, tensor: Callable[[str], Tensor], device: torch.device) -> Any:
    """Build a described value. It imports nothing, and runs no constructor that a run names."""

    def build(inner: Description) -> Any:
        return rebuild(inner, tensor, device)

    match described:
        case {"tensor": key}:
            return tensor(key)
        case {"value": value}:
            return value
        case {"dtype": name}:
            return dtype_named(name)
        case {"device": _}:
            return device
        case {"array": digits, "of": dtype, "shape": shape}:
            return np.frombuffer(bytearray.fromhex(digits), dtype).reshape(shape)[()]
        case {"plain_list": values}:
            return list(values)
        case {"list": items}:
            return list(map(build, items))
        case {"tuple": items}:
            return tuple(map(build, items))
        case {"dict": pairs}:
            return {build(key): build(item) for key, item in pairs}
        case {"namedtuple": items, "fields": fields}:
            kind = _loaded_class(described)
            if issubclass(kind, tuple) and hasattr(kind, "_fields"):
                return tuple.__new__(kind, map(build, items))
            return collections.namedtuple("Arguments", fields)(*map(build, items))
        case {"dataclass": fields}:
            kind = _loaded_class(described)
            is_known: bool = dataclasses.is_dataclass(kind)
            built = object.__new__(kind) if is_known else SimpleNamespace()
            for name, item in fields.items():
                object.__setattr__(built, name, build(item))
            return built
        case {"enum": name} if issubclass(kind := _loaded_class(described), enum.Enum):
            return kind[name]
    raise NotFoundError(
        f"the model was given a {described.get('unknown') or described['class'][1]}, which a "
        "snapshot cannot hold. Pass it tensors, numbers and text, in tuples, lists, dicts or "
        "dataclasses."
    )


def _loaded_class(described: Description) -> Any:
    module, path = described["class"]
    found: object = sys.modules.get(module)
    for name in path.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found if isinstance(found, type) else object


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name.removeprefix("torch."))
    return dtype


def random_state() -> Description:
    """Some models draw from these generators, as for LayerDrop. Hex is faster than a JSON list."""
    version, words, gaussian = random.getstate()
    state = {"python": [version, array.array("I", words).tobytes().hex(), gaussian]}
    of_numpy: Any = np.random.get_state(legacy=False)
    if of_numpy["bit_generator"] == "MT19937":
        key, position = of_numpy["state"]["key"], of_numpy["state"]["pos"]
        state["numpy"] = [key.tobytes().hex(), position, of_numpy["has_gauss"], of_numpy["gauss"]]
    return state


def set_random_state(state: Description) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(array.array("I", bytes.fromhex(words))), gaussian))
    if "numpy" in state and "numpy" in random_state():
        key, *rest = state["numpy"]
        of_numpy: Any = ("MT19937", np.frombuffer(bytes.fromhex(key), np.uint32), *rest)
        np.random.set_state(of_numpy)
