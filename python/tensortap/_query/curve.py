"""A tensor's reductions over its steps, as the rules and the report read them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensortap._modes import modes
from tensortap._query.tensor import Tensor
from tensortap._text import printable

Numbers = NDArray[np.floating[Any]]
Flags = NDArray[np.bool_]

_STEP_COLUMNS = ("step", "global_step", "numel", "loss_scale")
_MAGNITUDES = {"min", "max", "mean", "std", "l1", "l2", "abs_max", "abs_mean"}


@dataclass(frozen=True)
class Curve:
    """The saved steps of one tensor, for one worker and one mode. Each step is a row.

    `curve[name]` is a reduction, or one of "step", "global_step", "numel" and "loss_scale". A
    number that was not saved at a step is NaN.
    """

    tensor: Tensor
    mode: modes
    worker: str
    columns: dict[str, NDArray[Any]]

    def __len__(self) -> int:
        return len(self.columns["step"])

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.columns[name]

    @property
    def label(self) -> str:
        return printable(self.tensor.name)

    @property
    def reductions(self) -> dict[str, Numbers]:
        return {name: column for name, column in self.columns.items() if name not in _STEP_COLUMNS}

    def step(self, row: int) -> int:
        return int(self["step"][row])

    def when(self, row: int) -> str:
        return f"{self.mode.name.lower()} step {self.step(row)}"

    def shape(self, row: int) -> tuple[int, ...] | None:
        return self.tensor._describe(self.step(row), self.mode, self.worker).shape

    def or_zero(self, name: str) -> Numbers:
        """Return a reduction, with 0 at the steps that did not save it."""
        column: Numbers = self.columns.get(name, np.zeros(len(self)))
        return np.nan_to_num(column)

    def with_column(self, name: str, column: NDArray[Any]) -> Curve:
        return replace(self, columns={**self.columns, name: column})

    def where(self, kept: Flags) -> Curve:
        if kept.all():
            return self
        return replace(self, columns={name: column[kept] for name, column in self.columns.items()})

    def usable(self, *needs: str) -> Curve:
        """Keep the steps that have these reductions, and no NaN or overflow to distort them."""
        kept = (self["numel"] != 0) & ~self.nonfinite
        for name in needs:
            kept &= np.isfinite(self[name])
        return self.where(kept)

    @cached_property
    def nonfinite(self) -> Flags:
        """The steps at which the tensor holds a NaN, or an Inf that is not part of a mask."""
        nans, infs = (self.columns.get(name) for name in ("isnan", "isinf"))
        bad = np.full(len(self), False) if nans is None else nans > 0
        # Steps with a NaN are left out, so that a later NaN does not turn a mask into a fault.
        if infs is not None and (infs > 0).any() and not self.where(~bad)._may_hold_mask():
            bad |= infs > 0
        if "value" in self.columns and (nans is None or infs is None):
            bad |= (self["numel"] == 1) & ~np.isfinite(self["value"])
        return bad

    def _may_hold_mask(self) -> bool:
        """Ask the C++ `holds_mask`. Whatever the run did not save is assumed to fit a mask."""
        infs = self.or_zero("isinf")
        finite = np.nan_to_num(self["numel"] - infs, nan=1)
        # Without `zeros`, all finite elements may be zero, unless another reduction disproves it.
        zeros = self.columns.get("zeros", np.full(len(self), np.nan))
        has_nonzero = sum(self.or_zero(name) != 0 for name in _MAGNITUDES & self.columns.keys())
        zeros = np.where(np.isnan(zeros), np.where(has_nonzero, 0, finite), zeros)
        # A single step cannot show whether its Inf recurs, so assume that it does.
        copies = 2 if len(self) == 1 else 1
        counts = [column.astype(np.int64).tolist() * copies for column in (infs, finite, zeros)]
        return self.tensor._reader.holds_mask(self.tensor._is_loss, *counts)


def curves_by_worker(
    tensor: Tensor, mode: modes | None = None, only: str | None = None
) -> Iterator[Curve]:
    """Yield the curve of each worker, or `only` of that one, in one mode.

    Here GLOBAL means the steps that ran without a mode.
    """
    workers, row_modes, columns = _read(tensor, mode, only)
    start = 0
    for worker, rows in groupby(workers):
        end = start + len(list(rows))
        own = {name: column[start:end] for name, column in columns.items()}
        own_mode = mode or modes(int(row_modes[start]))
        kept = row_modes[start:end] == own_mode.value
        if curve := Curve(tensor, own_mode, worker, own).where(kept):
            yield curve
        start = end


def curves_by_mode(tensor: Tensor, worker: str) -> Iterator[Curve]:
    """Yield one worker's curve in each mode."""
    _, row_modes, columns = _read(tensor, modes.GLOBAL, worker)
    for number in np.unique(row_modes):
        yield Curve(tensor, modes(number), worker, columns).where(row_modes == number)


def _read(
    tensor: Tensor, mode: modes | None, worker: str | None
) -> tuple[list[str], NDArray[np.int64], dict[str, NDArray[Any]]]:
    """Return each row's worker, each row's mode, and the columns of a Curve."""
    read = tensor._columns(mode, worker)
    columns: dict[str, NDArray[Any]] = {
        **read["reductions"],
        "step": read["step"],
        "global_step": read["global_step"],
        "numel": np.where(read["numel"] < 0, np.nan, read["numel"]),
        "loss_scale": read["loss_scale"],
    }
    return read["worker"], read["mode"], columns
