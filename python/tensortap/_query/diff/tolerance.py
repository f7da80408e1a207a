"""Whether a tensor is the same in two runs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensortap._errors import NotFoundError
from tensortap._modes import modes
from tensortap._query.diff.pairing import Pair, Rows

# Rounding can turn a tiny value into a zero, and a product has no useful bound.
_NOT_COMPARED = ("numel", "zeros", "dead_units", "prod")
_ELEMENTS_AT_ONCE = 1 << 20
_PROBES = 128


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float

    def parted(self, a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, NDArray[np.bool_]]:
        """For each shared reduction, where it differs by more than the elements' tolerance allows.

        So a mean near zero is judged by the size of the elements, not by its own.
        """
        count = np.maximum(b["numel"], 1)
        typical = np.nan_to_num(b["l2"] / np.sqrt(count) if "l2" in b else b.get("std", 0.0))
        parted = {}
        for name in (name for name in a if name in b):
            plain = name.removeprefix("abs_")
            if plain in _NOT_COMPARED:
                continue
            x, y = np.asarray(a[name], np.float64), np.asarray(b[name], np.float64)
            # On the scale of one element.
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
            parted[name] = ~(close | (x == y) | (np.isnan(x) & np.isnan(y)))
        return parted


def compare(pair: Pair, mode: modes, step: int, tolerance: Tolerance) -> str | None:
    """How the two differ at this step, or None."""
    sides = ((pair.a, pair.worker_a), (pair.b, pair.worker_b))
    shape_a, shape_b = (tensor._known_shape(step, mode, worker) for tensor, worker in sides)
    # One number may be saved with any shape, and smdebug saves reductions with none.
    if (
        shape_a is not None
        and shape_b is not None
        and shape_a != shape_b
        and not math.prod(shape_a) == math.prod(shape_b) == 1
    ):
        return f"its shape is {shape_a} against {shape_b}"
    with np.errstate(all="ignore"):
        if all(tensor._is_raw(step, mode, worker) for tensor, worker in sides):
            raw_a, raw_b = (tensor.value(step, mode, worker) for tensor, worker in sides)
            return _compare_raw(raw_a, raw_b, tolerance)
        a, b = (tensor.reduction_values(step, mode, worker) for tensor, worker in sides)
        for (tensor, worker), own, other in zip(sides, (a, b), (b, a), strict=True):
            for name in other.keys() - own.keys() if tensor._is_raw(step, mode, worker) else ():
                with contextlib.suppress(NotFoundError):
                    own[name] = tensor.reduction_value(step, name, mode, worker)
        parted = tolerance.parted(a, b | {"numel": math.prod(shape_b or shape_a or ())})
    names = sorted((n for n, differs in parted.items() if differs), key=lambda n: n[:2] != "is")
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


def first_difference(
    pair: Pair, rows: Rows, tolerance: Tolerance, last_global_step: float = math.inf
) -> tuple[int, str] | None:
    """The first row at which the pair differs, and how."""
    wanted = np.flatnonzero(rows.global_step <= last_global_step)
    if not len(wanted):
        return None
    # The summaries screen all steps at once. Shapes and raw values are read step by step, so the
    # screen is trusted only where a spread of steps has no raw value.
    probes = wanted[np.linspace(0, len(wanted) - 1, min(len(wanted), _PROBES)).astype(int)]
    if "value" in rows.a or not any(_has_raw(pair, rows, row) for row in probes):
        suspect = rows.a["numel"] != rows.b["numel"]
        suspect[0] = True
        with np.errstate(all="ignore"):
            for differs in tolerance.parted(rows.a, rows.b).values():
                suspect |= differs
        if "value" in rows.a:
            suspect |= np.abs(rows.a["value"]) >= 2**53  # The column has rounded such an integer.
            suspect |= (rows.a["numel"] > 1) | (rows.a["value"] != rows.b.get("value", np.nan))
        wanted = wanted[suspect[wanted]]
    for row in wanted.tolist():
        mode, step, _ = rows.place(row)
        if evidence := compare(pair, mode, step, tolerance):
            return row, evidence
    return None


def _has_raw(pair: Pair, rows: Rows, row: int) -> bool:
    mode, step, _ = rows.place(row)
    return pair.a._is_raw(step, mode, pair.worker_a) or pair.b._is_raw(step, mode, pair.worker_b)
