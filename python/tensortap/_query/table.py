"""Reads the reductions of many tensors at many steps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensortap import _arguments as check
from tensortap import _store
from tensortap._errors import ArgumentError, NotFoundError, StorageError
from tensortap._modes import modes
from tensortap._query.rows import LABELS, STEP_COLUMNS, Batch
from tensortap._query.tensor import Tensor
from tensortap._text import abridged

Numbers = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

LAST_STEP = 2**63 - 1
# The commands work on parts of this many values, whatever the size of the run.
VALUES_AT_ONCE = 1 << 18
TENSORS_AT_ONCE = 256
_MOST_BYTES_READ_EARLY = 128 << 20
_STEPS_IN_A_SAMPLE = 128
_READ_AS = {"mode": "_mode", "step": "_step", "worker": "_rank"}


_RECORD_IT = "Add it to the ReductionConfig, or record with save_raw_tensor."
_ADVICE = {
    "value": "Only raw values of one element have it. Read larger ones with Tensor.value.",
    "loss_scale": "Only a run with a GradScaler has it.",
}


@dataclass(frozen=True)
class Query:
    """Chooses the values of a table. csrc/tensortap/store/table_reader.h describes the fields."""

    run: _store.Run
    names: Sequence[str]
    mode: modes
    until: _store.Cursor
    worker: str | None = None
    is_exact_mode: bool = False
    is_any_worker: bool = False
    after: _store.Cursor | None = None
    computes_from_raw: bool = False
    """Compute any reduction that was not saved from the raw value, if there is one."""

    @cached_property
    def reader(self) -> _store.Table:
        flags, cursors = (self.is_exact_mode, self.is_any_worker), (self.after, self.until)
        return _store.Table(self.run, self.names, self.mode.value, self.worker, *flags, *cursors)

    def of(self, names: Sequence[str]) -> Query:
        return replace(self, names=names)

    def present(self) -> list[str]:
        """Return the names that have a step in the mode."""
        return [name for name, has in zip(self.names, self.reader.present(), strict=True) if has]

    def table(self, first: int = 0, last: int = LAST_STEP) -> Table:
        """Find the saved steps from `first` to `last`. No number is read yet."""
        return Table(self, *self.reader.steps(first, last))


class Table:
    """The reductions of many tensors at many steps. Get it from `Trial.table`.

    `table["l2"]` is a float64 array with a row for each of `names` and a column for each of
    `steps`. It is NaN where nothing was saved. Besides the reductions, there are "numel",
    "global_step", "wall_time", "loss_scale", and "value" for raw values of one element.

    DuckDB, Polars, pandas and pyarrow take a table as an Arrow stream, with a row for each tensor
    and step.

    Example:
        >>> table = trial.table(collection="weights")
        >>> table.names, table.steps, table["l2"].shape
        (['fc.weight'], [0, 1, 2], (1, 3))
        >>> "l2" in table.reductions
        True
    """

    names: list[str]
    """The tensors, in execution order."""

    def __init__(self, query: Query, steps: Integers, segments: Integers) -> None:
        self.names = list(query.names)
        self._query, self._steps, self._segments = query, steps, segments
        self._arrays: dict[str, Numbers] = {}
        self._saved: dict[str, Flags] = {}
        """For each array, whether each tensor has that number at any step."""

    @cached_property
    def steps(self) -> list[int]:
        """The steps at which any of the tensors was saved, in ascending order."""
        return list(self._steps.tolist())

    @cached_property
    def reductions(self) -> list[str]:
        """The reductions that were asked for, or else all that any of the tensors has."""
        return self._query.reader.saved_columns(self._steps)

    def __repr__(self) -> str:
        return f"<tensortap.Table of {len(self.names):,} tensors by {len(self._steps):,} steps>"

    def __contains__(self, reduction: object) -> bool:
        return reduction in self.reductions

    def __iter__(self) -> Iterator[str]:
        return iter(self.reductions)

    def __getitem__(self, reduction: str) -> Numbers:
        if check.text("a table's key", reduction) not in self._arrays:
            self._require([reduction])
        return self._arrays[reduction]

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        from tensortap._query import arrow

        self._check_is_current()
        columns = list(dict.fromkeys(["loss_scale", *self.reductions]))
        schema = arrow.schema_of(list(dict.fromkeys([*LABELS, *STEP_COLUMNS, *columns])))
        return arrow.stream_of(self._batches(columns), schema).__arrow_c_stream__(requested_schema)

    def _batches(self, columns: list[str]) -> Iterator[Batch]:
        """Go through the run in parts, so that any run fits into memory."""
        for names in groups_by_schedule(self._query) if len(self._steps) else ():
            group = self._query.of(names).table(int(self._steps[0]), int(self._steps[-1]))
            for part in group._at(np.isin(group._steps, self._steps))._by_steps():
                self._check_is_current()
                yield batch_of([part], columns)

    def _load(self, columns: Iterable[str]) -> Table:
        """Read those of the columns that are not in memory yet, in one pass."""
        if missing := [name for name in dict.fromkeys(columns) if name not in self._arrays]:
            arrays, saved = self._query.reader.read(
                self._steps, missing, self._query.computes_from_raw
            )
            self._saved.update(zip(missing, saved.T, strict=True))
            self._arrays.update(zip(missing, arrays, strict=True))
        return self

    def _require(self, columns: Sequence[str]) -> None:
        """Like `_load`, but a column of nothing but NaN would pass for an answer, so raise."""
        self._check_is_current()
        try:
            self._load(columns)
        except ArgumentError:
            if (name := columns[0]) not in self.names:
                raise
            raise ArgumentError(
                f"{name!r} is a tensor, but a table's keys are reductions. Its row is"
                f' table["mean"][table.names.index({name!r})].'
            ) from None
        for name in columns if self.names and len(self._steps) else ():
            if not self._saved[name].any():
                del self._arrays[name]
                saved = self._query.reader.saved_columns(self._steps)
                advice = _ADVICE.get(name, _RECORD_IT)
                raise NotFoundError(
                    f"none of these tensors has {name!r}; the run has"
                    f" {abridged(saved, 20) or 'only their shapes'}. {advice}"
                )

    def _check_is_current(self) -> None:
        if not self._query.run.cursor().extends(self._query.until):
            raise StorageError(
                "the run was resumed or overwritten after this table was made. Call table() again."
            )

    def _at(self, kept: Flags | slice) -> Table:
        return Table(self._query, self._steps[kept], self._segments[kept])

    def _by_steps(self) -> Iterator[Table]:
        """Cut the table into parts that fit into memory. Where it can, it cuts between segments."""
        most = max(VALUES_AT_ONCE // max(len(self.names), 1), 1)
        ends = [0, *(np.flatnonzero(np.diff(self._segments)) + 1).tolist(), len(self._steps)]
        start = 0
        for first, end in pairwise(ends):
            if end - start > most and first > start:
                yield self._at(slice(start, first))
                start = first
            while end - start > most:
                yield self._at(slice(start, start + most))
                start += most
        if start < len(self._steps):
            yield self._at(slice(start, None))


def make_table(query: Query, steps: Any, reductions: Sequence[str] | None) -> Table:
    """Implement `Trial.table`."""
    for name in reductions or ():
        _store.check_column(name)
    table = query.table() if steps is None else _at_steps(query, steps)
    if reductions is not None:
        table.reductions = list(dict.fromkeys(reductions))
    # A small table is read now, so that it outlives the run's files. A large one reads a reduction
    # when that is first used, so that it need not fit into memory as a whole.
    size = 8 * len(table.names) * len(table._steps)
    if size <= _MOST_BYTES_READ_EARLY and size * len(table.reductions) <= _MOST_BYTES_READ_EARLY:
        table._require(table.reductions) if reductions else table._load(table.reductions)
    return table


def _at_steps(query: Query, steps: Any) -> Table:
    wanted: range | set[int]
    if isinstance(steps, range):  # It may be too long to list.
        wanted, ends = steps, [*steps[:1], *steps[-1:]]
    elif isinstance(steps, slice):
        check.refuse("steps", "a range or a list of steps", steps)
    else:
        ends = list(wanted := set(check.integers("steps", steps)))
        if min(ends, default=0) < 0:
            raise ArgumentError("steps cannot be negative. The last one is trial.steps()[-1].")
    first, last = (max(min(pick(ends, default=-1), LAST_STEP), -1) for pick in (min, max))
    table = query.table(first, last)
    return table._at(np.array([step in wanted for step in table.steps], dtype=bool))


def saved_often(query: Query) -> Flags:
    """Return whether each tensor was saved at most of the last saved steps, as a loss usually is.

    In one table with such tensors, those that are saved rarely would be mostly NaN.
    """
    # Tensors of the same collections share a schedule, unless the user saves them.
    examples: dict[object, str] = {}
    stands_for = []
    for name in query.names:
        _, kind, *_, collections = _store.Tensor(query.run, name).info()
        key = name if kind in ("tensor", "scalar") else (kind, *collections)
        stands_for.append(examples.setdefault(key, name))
    names = list(examples.values())
    count = min(max(VALUES_AT_ONCE // max(len(names), 1), 8), _STEPS_IN_A_SAMPLE)
    steps = np.array(query.run.steps(query.mode.value)[-count:], dtype=np.int64)
    (is_raw,), _ = replace(query, names=names, after=None).reader.read(steps, ["_is_raw"], False)
    often = dict(zip(names, 4 * np.count_nonzero(is_raw >= 0, axis=1) > len(steps), strict=True))
    return np.array([often[name] for name in stands_for], dtype=bool)


def groups_by_schedule(query: Query) -> Iterator[list[str]]:
    """Cut the names into groups that are quick to read with `Table._by_steps`."""
    often = saved_often(query) if len(query.names) > 1 else [True] * len(query.names)
    for wanted in (True, False):
        names = [name for name, flag in zip(query.names, often, strict=True) if flag == wanted]
        yield from batched(names, TENSORS_AT_ONCE)


def batched(names: list[str], size: int) -> Iterator[list[str]]:
    return (names[start : start + size] for start in range(0, len(names), size))


def batch_of(tables: Sequence[Table], columns: Sequence[str]) -> Batch:
    """Read tables of the same tensors, one for each worker. `columns` follow the STEP_COLUMNS."""
    sources = {name: _READ_AS.get(name, name) for name in (*STEP_COLUMNS, *columns)}
    places = [np.nonzero(t._load(sources.values())["_step"] >= 0) for t in tables]
    owners = np.concatenate([rows for rows, _ in places])
    order = np.argsort(owners, kind="stable") if len(tables) > 1 else slice(None)
    numbers = {
        name: np.concatenate([t[source][at] for t, at in zip(tables, places, strict=True)])[order]
        for name, source in sources.items()
    }
    saved = {
        name: np.any([t._saved[source] for t in tables], 0) for name, source in sources.items()
    }
    run = tables[0]._query.run
    tensors = [Tensor(run, name) for name in tables[0].names]
    return Batch(tensors, owners[order], {-1: "all", **run.ranks()}, numbers, saved)
