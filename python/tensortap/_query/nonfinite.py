"""Finds the NaN and Inf in a table, and tells them from masks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensortap._query.table import Flags, Table
from tensortap._query.tensor import Tensor

COLUMNS = ("_is_raw", "numel", "isnan", "isinf", "value")
"""The columns that `Masks.nonfinite` always reads."""
_MAGNITUDES = ("min", "max", "mean", "std", "l1", "l2", "abs_max", "abs_mean")

Counts = tuple[int, int, int]
"""How many elements of a value are Inf, finite and zero."""


class Masks:
    """Decides whose Inf is a mask, from all steps of one worker and mode that it has seen."""

    def __init__(self) -> None:
        # The C++ `holds_mask` asks what kinds of steps there are, so one step of each is enough.
        self._examples: dict[str, dict[int, Counts]] = {}
        self._masks: set[str] = set()
        self.no_longer_masks: set[str] = set()
        """The tensors that have turned out to hold no mask, after their Inf was taken for one."""

    def nonfinite(
        self, table: Table, tensors: Sequence[Tensor], seen: Flags | None = None
    ) -> Flags:
        """Flag each value with a NaN, or with an Inf that is no mask.

        `seen` says which tensors had steps in the tables before this one.
        """
        nans, infs = table._load(COLUMNS)["isnan"], table["isinf"]
        bad, has_inf = nans > 0, infs > 0
        rows = set(np.flatnonzero(has_inf.any(axis=1)).tolist())
        if self._masks:
            rows.update(row for row, name in enumerate(table.names) if name in self._masks)
        for row in rows:
            name = table.names[row]
            examples = self._examples.setdefault(name, {})
            if not examples and seen is not None and seen[row]:
                examples[0] = (0, 1, 0)
            # Steps with a NaN are left out, so that a later NaN does not turn a mask into a fault.
            _add_examples(examples, table, row, (table["_is_raw"][row] >= 0) & ~bad[row])
            # A single step cannot show whether its Inf recurs, so assume that it does.
            counts = [[one[i] for one in examples.values()] * 2 for i in range(3)]
            if tensors[row]._reader.holds_mask(tensors[row]._is_loss, *counts):
                self._masks.add(name)
                continue
            bad[row] |= has_inf[row]
            if name in self._masks:
                self._masks.remove(name)
                self.no_longer_masks.add(name)
        if table._saved["value"].any():
            is_single = (table["_is_raw"] == 1) & (table["numel"] == 1)
            bad |= is_single & np.isnan(nans + infs) & ~np.isfinite(table["value"])
        return bad


def _add_examples(examples: dict[int, Counts], table: Table, row: int, kept: Flags) -> None:
    """Whatever the run did not save is assumed to fit a mask."""
    infs = np.nan_to_num(table["isinf"][row, kept])
    finite = np.nan_to_num(table["numel"][row, kept] - infs, nan=1)
    zeros = table._load(["zeros"])["zeros"][row, kept]
    if np.isnan(zeros).any():
        # All finite elements may be zero, unless another reduction disproves it.
        table._load(_MAGNITUDES)
        has_nonzero = np.any([np.abs(table[name][row, kept]) > 0 for name in _MAGNITUDES], axis=0)
        zeros = np.where(np.isnan(zeros), np.where(has_nonzero, 0, finite), zeros)
    kinds = 1 * (infs > 0) + 2 * (finite > 0) + 4 * (zeros == finite)
    for at in np.sort(np.unique(kinds, return_index=True)[1]).tolist():
        examples.setdefault(int(kinds[at]), (int(infs[at]), int(finite[at]), int(zeros[at])))
