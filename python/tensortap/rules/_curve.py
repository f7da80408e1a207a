"""One tensor's summaries over its steps, as the rules read them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensortap._errors import NotFoundError, StorageError
from tensortap._modes import modes
from tensortap._query.tensor import Tensor
from tensortap._text import printable

Numbers = NDArray[np.float64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Curve:
    """Of one worker in one mode. `curve["std"]` is a reduction, or a column such as "step"."""

    tensor: Tensor
    mode: modes
    worker: str
    columns: dict[str, NDArray[Any]]

    def __len__(self) -> int:
        return len(self.columns["step"])

    def __getitem__(self, name: str) -> Numbers:
        return self.columns[name]

    @property
    def label(self) -> str:
        return printable(self.tensor.name)

    def step(self, row: int) -> int:
        return int(self.columns["step"][row])

    def when(self, row: int) -> str:
        return f"{self.mode.name.lower()} step {self.step(row)}"

    def shape(self, row: int) -> tuple[int, ...] | None:
        return self.tensor._known_shape(self.step(row), self.mode, self.worker)

    def where(self, kept: Flags) -> Curve:
        if kept.all():
            return self
        columns = {name: column[kept] for name, column in self.columns.items()}
        return Curve(self.tensor, self.mode, self.worker, columns)

    def sound(self, needs: tuple[str, ...]) -> Curve:
        """The steps that have these reductions, and that no NaN or overflow has spoilt."""
        kept = self["numel"] != 0
        for name in needs:
            kept &= np.isfinite(self[name])
        if "isnan" in self.columns:
            kept &= ~(self["isnan"] > 0)
        # An Inf in an input or output may be a mask.
        if "isinf" in self.columns and self.tensor.kind not in ("input", "output"):
            kept &= ~(self["isinf"] > 0)
        return self.where(kept)

    def share_since(self, row: int) -> float:
        """The part of the saved span that lies after this row."""
        span = self.step(-1) - self.step(0)
        return (self.step(-1) - self.step(row)) / span if span else 1.0


def curves_of(tensor: Tensor, mode: modes | None = None) -> Iterator[Curve]:
    """One for each worker. GLOBAL stands for the modeless steps."""
    read = tensor._columns(mode, None)
    columns: dict[str, NDArray[Any]] = {
        **read["reductions"],
        "step": read["step"],
        "global_step": read["global_step"],
        "numel": np.where(read["numel"] < 0, np.nan, read["numel"]),
        "loss_scale": read["loss_scale"],
    }
    if "abs_max" not in columns and "min" in columns and "max" in columns:
        columns["abs_max"] = np.maximum(-columns["min"], columns["max"])
    start = 0
    for worker, rows in groupby(read["worker"]):
        end = start + len(list(rows))
        own = {name: column[start:end] for name, column in columns.items()}
        own_mode = mode or modes(int(read["mode"][start]))
        kept = read["mode"][start:end] == own_mode.value
        if curve := Curve(tensor, own_mode, worker, own).where(kept):
            yield curve
        start = end


def onset(bad: Flags, patience: int) -> int | None:
    """The row since which `bad` has held, if that is `patience` rows, or half of all."""
    good = np.flatnonzero(~bad)
    start = int(good[-1]) + 1 if len(good) else 0
    return start if len(bad) - start >= max(1, min(patience, len(bad) / 2)) else None


def mean_magnitude(curve: Curve) -> Numbers:
    """Of the elements that are not zero, since an embedding's gradient is mostly zeros."""
    if "zeros" not in curve.columns or "l1" not in curve.columns:
        return curve["abs_mean"]
    return curve["l1"] / np.maximum(curve["numel"] - curve["zeros"], 1)


def numbers_at(
    tensor: Tensor, step: int, mode: modes, worker: str | None = None
) -> dict[str, float]:
    """Its reductions at one step. Empty if it was not saved then, or the record is damaged."""
    try:
        return tensor.reduction_values(step, mode, worker)
    except (NotFoundError, StorageError):
        return {}


def mean_magnitude_at(tensor: Tensor, curve: Curve) -> float | None:
    """That of another tensor at the curve's last step, if it was saved then."""
    place = curve.step(-1), curve.mode, curve.worker
    numbers = numbers_at(tensor, *place)
    if "l1" not in numbers or (shape := tensor._known_shape(*place)) is None:
        return numbers.get("abs_mean")
    return numbers["l1"] / max(math.prod(shape) - numbers.get("zeros", 0), 1)
