"""A row for each tensor and step, as `to_dataframe`, Arrow and the exports give them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensortap._modes import modes
from tensortap._query.tensor import Tensor

LABELS = ("tensor", "layer", "call", "kind")
STEP_COLUMNS = ("mode", "step", "global_step", "worker", "numel", "wall_time")
TEXTS = ("tensor", "layer", "kind", "mode", "worker")
_INTEGERS = ("call", "step", "global_step", "numel", "isnan", "isinf", "zeros")


def is_integer(column: str) -> bool:
    return column.removeprefix("abs_") in _INTEGERS


@dataclass(frozen=True)
class Batch:
    """The rows of some tensors, sorted by tensor, worker and step."""

    tensors: list[Tensor]
    owners: NDArray[np.intp]
    """The position of each row's tensor."""
    workers: dict[int, str]
    numbers: dict[str, NDArray[np.float64]]
    saved: dict[str, NDArray[np.bool_]]
    """For each column, whether each tensor has it at any step."""

    def __len__(self) -> int:
        return len(self.owners)

    def parts(self, size: int) -> Iterator[Batch]:
        for rows in (slice(start, start + size) for start in range(0, len(self), size)):
            numbers = {name: column[rows] for name, column in self.numbers.items()}
            yield replace(self, owners=self.owners[rows], numbers=numbers)

    def choices(self, name: str) -> tuple[list[Any], NDArray[np.intp]]:
        """Return the distinct values of one of the LABELS or TEXTS, and each row's choice."""
        if name == "mode":
            return [mode.name for mode in modes], self.numbers[name].astype(np.intp)
        if name == "worker":
            ranks = sorted(self.workers)
            return [self.workers[r] for r in ranks], np.searchsorted(ranks, self.numbers[name])
        attribute = "name" if name == "tensor" else name
        return [getattr(tensor, attribute) for tensor in self.tensors], self.owners

    def column(self, name: str) -> NDArray[Any]:
        """Return any column. "numel" is -1 where smdebug saved no shape."""
        if name in LABELS or name in TEXTS:
            values, chosen = self.choices(name)
            return np.array(values, dtype=object)[chosen]
        if name in STEP_COLUMNS and is_integer(name):
            return np.nan_to_num(self.numbers[name], nan=-1).astype(np.int64)
        return self.numbers[name]
