"""Pairs each tensor of one run with its counterpart in another, and compares the two."""

from __future__ import annotations

import contextlib
import math
import os
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensortap import _arguments as check
from tensortap._errors import NotFoundError
from tensortap._modes import modes
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial

_KINDS_OF_A_CALL = ("input", "output", "activation_gradient")
# Rounding can turn a tiny value into a zero, and a product has no useful error bound.
_NOT_COMPARED = ("numel", "zeros", "dead_units", "prod")
_ELEMENTS_AT_ONCE = 1 << 20
_PROBES = 128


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


@dataclass(frozen=True)
class Rows:
    """The steps at which both tensors of a pair were saved, in the order of the first run."""

    mode: NDArray[np.int64]
    step: NDArray[np.int64]
    global_step: NDArray[np.int64]
    a: dict[str, NDArray[np.float64]]
    """The first tensor's reductions and its "numel". `b` holds the same of the second."""
    b: dict[str, NDArray[np.float64]]

    def place(self, row: int) -> tuple[modes, int]:
        return modes(int(self.mode[row])), int(self.step[row])


def as_trial(name: str, run: Trial | check.PathLike) -> Trial:
    if not isinstance(run, Trial | str | os.PathLike):
        check.refuse(name, "a Trial or the path of a run", run)
    return run if isinstance(run, Trial) else Trial(run)


def pair_tensors(a: Trial, b: Trial) -> Pairing:
    """Match tensors by layer, call, kind and key. For the rest, ignore the key, then the root."""
    tensors = [a.tensor(name) for name in a.tensor_names()]
    left, right = tensors, [b.tensor(name) for name in b.tensor_names()]
    partners: dict[Tensor, Tensor] = {}
    for role in (_exact_role, _role_without_key, _role_without_root):
        sides: dict[Hashable, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for side, unmatched in enumerate((left, right)):
            for tensor in unmatched:
                sides[role(tensor)][side].append(tensor)
        for ours, theirs in sides.values():
            if len(ours) == len(theirs) or role is _exact_role:
                partners.update(zip(ours, theirs, strict=False))
        taken = set(partners.values())
        left = [tensor for tensor in left if tensor not in partners]
        right = [tensor for tensor in right if tensor not in taken]

    workers = [(name, name) for name in a.workers() if name in b.workers()]
    workers = workers or [(a.workers()[0], b.workers()[0])]
    pairs = [Pair(t, partners[t], *names) for names in workers for t in tensors if t in partners]
    return Pairing(pairs, left, right)


def _exact_role(tensor: Tensor) -> Hashable:
    if tensor.layer is None:
        return tensor.name
    return tensor.layer, tensor.call, tensor.kind, tensor._key


def _role_without_key(tensor: Tensor) -> Hashable:
    """Ignore the output's key, since a rewritten model may return a tuple in place of a dict."""
    if tensor.kind not in _KINDS_OF_A_CALL:
        return _exact_role(tensor)
    return tensor.layer, tensor.call, tensor.kind, tensor._key.partition("_")[0]


def _role_without_root(tensor: Tensor) -> Hashable:
    """Ignore the root's name. It is the name of the model's class, which may have changed."""
    if tensor.layer is None or tensor.layer != tensor.layer_class:
        return _exact_role(tensor)
    key = tensor._key.partition("_")[0] if tensor.kind in _KINDS_OF_A_CALL else tensor._key
    return None, tensor.call, tensor.kind, key, tensor._is_loss


def shared_rows(pair: Pair) -> Rows:
    a = pair.a._columns(modes.GLOBAL, pair.worker_a)
    b = pair.b._columns(modes.GLOBAL, pair.worker_b)
    keys_a, keys_b = (side["step"] * len(modes) + side["mode"] for side in (a, b))
    _, in_a, in_b = np.intersect1d(keys_a, keys_b, return_indices=True)
    order = np.argsort(in_a)
    in_a, in_b = in_a[order], in_b[order]
    numbers = (
        {"numel": side["numel"][kept].astype(np.float64)}
        | {name: column[kept] for name, column in side["reductions"].items()}
        for side, kept in ((a, in_a), (b, in_b))
    )
    return Rows(a["mode"][in_a], a["step"][in_a], a["global_step"][in_a], *numbers)


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float

    def exceeded(self, a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, NDArray[np.bool_]]:
        """For each shared reduction, flag the gaps that are too large for tensors that are close.

        For example, a mean near zero is judged by the size of the elements, not by its own size.
        """
        count = np.maximum(b["numel"], 1)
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


def first_difference(
    pair: Pair, rows: Rows, tolerance: Tolerance, last_global_step: float = math.inf
) -> tuple[int, str] | None:
    """Return the first row at which the two tensors differ, and a description of how."""
    wanted = np.flatnonzero(rows.global_step <= last_global_step)
    if not len(wanted):
        return None
    # Comparing step by step is slow, so skip the steps whose reductions agree. Raw values can
    # differ while their reductions agree, so skip nothing if a sample of the steps has raw values.
    probes = wanted[np.linspace(0, len(wanted) - 1, min(len(wanted), _PROBES)).astype(int)]
    if "value" in rows.a or not any(_has_raw(pair, rows, row) for row in probes):
        suspect = rows.a["numel"] != rows.b["numel"]
        suspect[0] = True
        with np.errstate(all="ignore"):
            for differs in tolerance.exceeded(rows.a, rows.b).values():
                suspect |= differs
        if "value" in rows.a:
            suspect |= np.abs(rows.a["value"]) >= 2**53  # float64 rounds larger integers.
            suspect |= (rows.a["numel"] > 1) | (rows.a["value"] != rows.b.get("value", np.nan))
        wanted = wanted[suspect[wanted]]
    for row in wanted.tolist():
        if evidence := compare(pair, *rows.place(row), tolerance):
            return row, evidence
    return None


def _has_raw(pair: Pair, rows: Rows, row: int) -> bool:
    mode, step = rows.place(row)
    return pair.a._is_raw(step, mode, pair.worker_a) or pair.b._is_raw(step, mode, pair.worker_b)
