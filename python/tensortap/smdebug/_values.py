"""Converts the strings and numbers that a script saves to arrays, and strings back."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A run holds only numbers, so strings are saved as rows of UTF-8 bytes, padded with zeros.
# Membership in this collection marks them as text.
TEXT_COLLECTION = "smdebug text"


def is_text(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return np.issubdtype(value.dtype, np.str_)
    if isinstance(value, list | tuple):
        return bool(value) and is_text(value[0])
    return isinstance(value, str)


def from_text(value: object) -> NDArray[np.uint8]:
    encoded = np.char.encode(np.array(value, dtype=str, ndmin=1), "utf-8")
    return encoded.reshape(*encoded.shape, 1).view(np.uint8)


def to_text(rows: NDArray[Any]) -> NDArray[np.str_]:
    return np.char.decode(rows.view(f"S{rows.shape[-1]}")[..., 0], "utf-8")


def with_dimension(value: object) -> object:
    """smdebug gives a plain number the shape (1,), and leaves a 0-d tensor as it is."""
    return np.array([value]) if isinstance(value, numbers.Number | np.generic) else value
