"""Turns what a user saves into a tensor."""

from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from tensortap._errors import ArgumentTypeError


def as_tensor(name: str, value: object) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    try:
        return _convert(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise ArgumentTypeError(
            f"the value for {name!r}, a {type(value).__name__}, is no tensor ({error}). Give a "
            "tensor, an array, a number or a nested list of numbers."
        ) from error


def _convert(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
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
