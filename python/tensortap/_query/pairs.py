"""Pairs each tensor of one run with its counterpart in another, and compares the two."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensortap import _arguments as check
from tensortap._errors import NotFoundError
from tensortap._modes import modes
from tensortap._query.matching import Names, match
from tensortap._query.parts import in_background, read_ahead
from tensortap._query.table import Flags, Query, Table, groups_by_schedule
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial

# Rounding can turn a tiny value into a zero, and a product has no useful error bound.
_NOT_COMPARED = ("numel", "zeros", "dead_units", "prod", "kurtosis", "argmax")
_ELEMENTS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Pair:
    a: Tensor
    b: Tensor
    worker_a: str
    worker_b: str


@dataclass(frozen=True)
class Pairing:
    pairs: list[Pair]
    only_in_a: list[Tensor]
    only_in_b: list[Tensor]


def as_trial(name: str, run: Trial | check.PathLike) -> Trial:
    if not isinstance(run, Trial | str | os.PathLike):
        check.refuse(name, "a Trial or the path of a run", run)
    return run if isinstance(run, Trial) else Trial(run)


def pair_tensors(a: Trial, b: Trial, names: Names = None) -> Pairing:
    tensors, others = ([one.tensor(name) for name in one.tensor_names()] for one in (a, b))
    partners = match(tensors, others, a, b, names)
    taken = set(partners.values())
    left = [tensor for tensor in tensors if tensor not in partners]
    right = [tensor for tensor in others if tensor not in taken]

    of_a, of_b = a.workers(), b.workers()
    workers = [(name, name) for name in of_a if name in of_b] or [(of_a[0], of_b[0])]
    pairs = [Pair(t, partners[t], *both) for both in workers for t in tensors if t in partners]
    # Whether a run has these depends on its options, its release and on compiling, not on training.
    return Pairing(pairs, *([t for t in side if not _is_optional(t)] for side in (left, right)))


def _is_optional(tensor: Tensor) -> bool:
    collections = tensor._collections
    is_vital = tensor.kind == "scalar" and "scalars" not in collections and "vitals" in collections
    return is_vital or "model_inputs" in collections or tensor.kind in ("attention", "activation")


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float

    def exceeded(self, a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, NDArray[np.bool_]]:
        """For each shared reduction, flag the gaps that are too large for tensors that are close.

        For example, a mean near zero is judged by the size of the elements, not by its own size.
        """
        count = np.fmax(b["numel"], 1)
        typical = np.nan_to_num(b["l2"] / np.sqrt(count) if "l2" in b else b.get("std", 0.0))
        exceeded = {}
        for name in (name for name in a if name in b):
            plain = name.removeprefix("abs_")
            if plain in _NOT_COMPARED:
                continue
            x, y = np.asarray(a[name], np.float64), np.asarray(b[name], np.float64)
            # Bring the reduction to the scale of one element.
            if plain in ("sum", "l1"):
                x, y = x / count, y / count
            elif plain == "l2":
                x, y = x / np.sqrt(count), y / np.sqrt(count)
            elif plain == "variance":
                x, y = np.sqrt(x), np.sqrt(y)
            cancels = plain in ("mean", "sum", "std", "variance")
            allowed = self.atol + self.rtol * np.maximum(np.abs(y), typical if cancels else 0)
            if plain in ("isnan", "isinf"):
                allowed = np.zeros_like(y)
            close = (np.abs(x - y) <= allowed) & np.isfinite(y)
            exceeded[name] = ~(close | (x == y) | (np.isnan(x) & np.isnan(y)))
        return exceeded


def compare(pair: Pair, mode: modes, step: int, tolerance: Tolerance) -> str | None:
    """Describe how the two tensors differ at this step, or return None if they agree."""
    sides = ((pair.a, pair.worker_a), (pair.b, pair.worker_b))
    saved = [tensor._describe(step, mode, worker) for tensor, worker in sides]
    shape_a, shape_b = saved[0].shape, saved[1].shape
    # The shape of a single number does not matter, and smdebug may have saved no shape.
    is_single = math.prod(shape_a or ()) == math.prod(shape_b or ()) == 1
    if None not in (shape_a, shape_b) and shape_a != shape_b and not is_single:
        return f"its shape is {shape_a} against {shape_b}"
    with np.errstate(all="ignore"):
        if saved[0].is_raw and saved[1].is_raw:
            raw_a, raw_b = (tensor.value(step, mode, worker) for tensor, worker in sides)
            return _compare_raw(raw_a, raw_b, tolerance)
        a, b = (tensor.reduction_values(step, mode, worker) for tensor, worker in sides)
        # If only one side has the raw value, compute from it the reductions that the other saved.
        for (tensor, worker), about, own, other in zip(sides, saved, (a, b), (b, a), strict=True):
            for name in other.keys() - own.keys() if about.is_raw else ():
                with contextlib.suppress(NotFoundError):
                    own[name] = tensor.reduction_value(step, name, mode, worker)
        exceeded = tolerance.exceeded(a, b | {"numel": math.prod(shape_b or shape_a or ())})
    names = sorted(
        (n for n, differs in exceeded.items() if differs), key=lambda n: n not in ("isnan", "isinf")
    )
    shown = [f"{name} is {a[name]:.7g} against {b[name]:.7g}" for name in names[:3]]
    return f"its {'; '.join(shown)}" if shown else None


def _compare_raw(a: NDArray[Any], b: NDArray[Any], tolerance: Tolerance) -> str | None:
    if "U" in (a.dtype.kind, b.dtype.kind):
        return None if np.array_equal(a, b) else "its text differs"
    shape, a, b = a.shape, a.reshape(-1), b.reshape(-1)
    is_exact = a.dtype.kind in "biu" and b.dtype.kind in "biu"
    wide = np.result_type(a.dtype, b.dtype, np.float64)
    count, worst, worst_gap = 0, 0, -1.0
    for start in range(0, a.size, _ELEMENTS_AT_ONCE):
        x, y = a[start : start + _ELEMENTS_AT_ONCE], b[start : start + _ELEMENTS_AT_ONCE]
        if np.array_equal(x, y):
            continue
        differs = x != y
        x, y = x.astype(wide), y.astype(wide)
        if not is_exact:
            differs = ~np.isclose(x, y, tolerance.rtol, tolerance.atol, equal_nan=True)
        gaps = np.where(differs, np.nan_to_num(np.abs(x - y), nan=np.inf), -1.0)
        count += int(differs.sum())
        if gaps.max() > worst_gap:
            worst, worst_gap = start + int(gaps.argmax()), float(gaps.max())
    if count == 0:
        return None
    ours, theirs = (f"{side[worst].item():{'' if is_exact else '.7g'}}" for side in (a, b))
    if a.size == 1:
        return f"it is {ours} against {theirs}"
    index = [int(i) for i in np.unravel_index(worst, shape)]
    return f"{count:,} of its {a.size:,} values differ, most at {index}: {ours} against {theirs}"


@dataclass(frozen=True)
class SharedSteps:
    """Some pairs, at some of the steps of one mode that both runs saved."""

    pairs: list[Pair]
    mode: modes
    a: Table
    b: Table
    reductions: list[str]
    share_of_work: float

    @cached_property
    def both(self) -> Flags:
        """Where both tensors of a pair were saved."""
        return (self.a["_is_raw"] >= 0) & (self.b["_is_raw"] >= 0)

    def suspects(self, tolerance: Tolerance) -> Flags:
        """Flag the values that may differ. Only `compare` can tell, but it is slow."""
        a, b = self.a, self.b
        suspect = np.abs(a["_shape_id"] - b["_shape_id"]) > 0
        # Comparing the bits is quick, and takes two NaNs for equal.
        unequal = [
            name
            for name in self.reductions
            if not np.array_equal(a[name].view(np.int64), b[name].view(np.int64))
        ]
        if unequal:
            scale = [name for name in ("numel", "l2", "std") if name in b._arrays]
            ours, theirs = {n: a[n] for n in unequal}, {n: b[n] for n in (*unequal, *scale)}
            with np.errstate(all="ignore"):
                for name, differs in tolerance.exceeded(ours, theirs).items():
                    suspect |= differs & (a._saved[name] & b._saved[name])[:, None]
        # Raw values can differ while their reductions agree.
        if (is_raw := (a["_is_raw"] > 0) | (b["_is_raw"] > 0)).any():
            suspect |= is_raw & ~self._has_equal_elements()
        return suspect & self.both

    def _has_equal_elements(self) -> Flags:
        value = self.a._load(["value"])["value"]
        equal: Flags = (value == self.b._load(["value"])["value"]) & (
            np.abs(value) < 2**53
        )  # Larger integers round.
        for row in np.flatnonzero(equal.any(axis=1)).tolist():
            pair, step = self.pairs[row], int(self.a._steps[equal[row].argmax()])
            if "complex" in pair.a.dtype(step, self.mode, pair.worker_a):
                equal[row] = False  # The table has only its magnitude.
        return equal


def shared_steps(
    a: Trial, b: Trial, pairs: list[Pair], is_needed: Callable[[Table], Flags] | None = None
) -> Iterator[SharedSteps]:
    """Read the pairs in parts. `is_needed` is asked which steps of each part to read."""
    saved_modes = [mode for mode in a._saved_modes() if mode in b._saved_modes()]

    def parts() -> Iterator[SharedSteps]:
        for (worker_a, worker_b), some in groupby(pairs, lambda p: (p.worker_a, p.worker_b)):
            by_name = {pair.a.name: pair for pair in some}
            for mode in saved_modes:
                ours = a._query(list(by_name), mode, worker=worker_a, is_exact_mode=True)
                theirs = b._query([], mode, worker=worker_b, is_exact_mode=True)
                for names in groups_by_schedule(ours.of(ours.present())):
                    group = [by_name[name] for name in names]
                    share = len(group) / len(pairs) / len(saved_modes)
                    other = theirs.of([pair.b.name for pair in group])
                    yield from _parts_of(group, ours.of(names), other, share, is_needed)

    def read(part: SharedSteps) -> None:
        columns = ["_is_raw", "_shape_id", "numel", *part.reductions]
        with in_background(part.b._load, columns):
            part.a._load(columns)

    return read_ahead(read, parts())


def _parts_of(
    pairs: list[Pair], a: Query, b: Query, share: float, is_needed: Callable[[Table], Flags] | None
) -> Iterator[SharedSteps]:
    theirs = b.reader.possible_columns()
    reductions = [
        name
        for name in a.reader.possible_columns()
        if name in theirs and name.removeprefix("abs_") not in _NOT_COMPARED
    ]
    table = a.table()
    table = table._at(np.isin(table._steps, b.table()._steps))
    for whole in table._by_steps():
        part = whole._at(is_needed(whole)) if is_needed else whole
        if len(part._steps):
            other = Table(b, part._steps, part._segments)
            done = share * len(part._steps) / len(table._steps)
            yield SharedSteps(pairs, a.mode, part, other, reductions, done)
