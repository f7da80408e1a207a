"""Measures how far each tensor of one run is from its counterpart in another, at one step."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensortap._errors import DamagedValueError, NotFoundError, warn
from tensortap._modes import modes
from tensortap._query.tensor import Description, Tensor
from tensortap._query.trial import Trial

_COLUMNS = ("numel", "isnan", "isinf", "l1", "l2", "mean", "std", "min", "max", "abs_max")
_ELEMENTS_AT_ONCE = 1 << 20
# Models mask with -10,000, or with the lowest number of whichever dtype they run in.
_HIGHEST_MASK = -9000

Numbers = dict[str, float]


@dataclass(frozen=True)
class Distance:
    a: Tensor
    b: Tensor
    dtypes: tuple[str, str]
    source: str | None = None
    """It is "raw", "sketch" or "summary", or None if the two cannot be compared."""
    gap: float = math.nan
    """The l2 norm of the difference."""
    norms: tuple[float, float] = (math.nan, math.nan)
    count: float = 1
    cosine: float | None = None
    mismatch: str | None = None
    """A difference that no rounding explains, such as another shape."""
    is_mask: bool = False

    @property
    def error(self) -> float:
        return self.gap and self.gap / (self.norms[0] or self.norms[1] or self.gap)


@dataclass(frozen=True)
class _Value:
    tensor: Tensor
    step: int
    mode: modes
    worker: str | None
    numbers: Numbers

    @cached_property
    def about(self) -> Description:
        return self.tensor._describe(self.step, self.mode, self.worker)

    def raw(self) -> NDArray[Any] | None:
        """With several workers, it is that of the first, if that has the whole tensor."""
        if not self.about.is_raw:
            return None
        worker = None if self.worker == "all" else self.worker
        value = self.tensor.value(self.step, self.mode, worker)
        return value if value.size == self.numbers["numel"] else None

    def sketch(self) -> NDArray[np.float64] | None:
        sketch = self.tensor._sketch(self.step, self.mode, self.worker)
        return sketch if len(sketch) and np.isfinite(sketch).all() else None


def _values(
    trial: Trial, tensors: list[Tensor], step: int, mode: modes, worker: str | None
) -> list[_Value | None]:
    names = [one.name for one in tensors]
    query = trial._query(names, mode, worker=worker, is_exact_mode=True, computes_from_raw=True)
    table = query.table(step, step)
    if not len(table._steps):
        return [None] * len(tensors)
    table._load(["_step", *_COLUMNS])
    rows = np.hstack([table[name] for name in _COLUMNS]).tolist()
    return [
        _Value(one, step, mode, worker, dict(zip(_COLUMNS, row, strict=True))) if saved else None
        for one, row, saved in zip(tensors, rows, table["_step"][:, 0] >= 0, strict=True)
    ]


def distances(
    a: Trial, b: Trial, pairs: list[tuple[Tensor, Tensor]], step: int, mode: modes
) -> Iterator[Distance]:
    """Yield one for each pair that both runs saved. Of several workers, it is the largest."""
    ours, theirs = a.workers(), b.workers()
    workers: list[tuple[str, str]] = [(one, one) for one in ours]
    if ours != theirs or len(ours) == 1:
        workers = [(ours[0], theirs[0])]
    if max(len(ours), len(theirs)) > 1:
        workers.insert(0, ("all", "all"))
    left, right = ([pair[side] for pair in pairs] for side in (0, 1))
    by_worker = [
        zip(_values(a, left, step, mode, x), _values(b, right, step, mode, y), strict=True)
        for x, y in workers
    ]
    for candidates in zip(*by_worker, strict=True):
        try:
            with np.errstate(all="ignore"):
                found = [_distance(x, y) for x, y in candidates if x and y]
        except (DamagedValueError, NotFoundError) as error:
            warn(str(error))
            continue
        if found:
            yield found[0] if len(workers) == 1 else _best(found[0], found[1:])


def _best(whole: Distance, of_workers: list[Distance]) -> Distance:
    """A worker's own values are of use where the workers' do not make up one tensor."""
    exact = ("raw", "sketch")
    usable = [one for one in of_workers if one.source]
    is_better = all(one.source in exact for one in usable) and whole.source not in exact
    if usable and (is_better or whole.source is None):
        return max(usable, key=lambda one: (one.mismatch is not None, one.error))
    # Runs with other numbers of ranks may have other batches.
    return whole if whole.source else Distance(whole.a, whole.b, whole.dtypes)


def _distance(a: _Value, b: _Value) -> Distance:
    x, y = a.numbers, b.numbers
    known: dict[str, Any] = {"a": a.tensor, "b": b.tensor, "count": max(x["numel"], 1)}
    known["dtypes"] = a.about.dtype, b.about.dtype
    if x["numel"] != y["numel"] and min(x["numel"], y["numel"]) >= 0:
        return Distance(**known, mismatch=f"its shape is {a.about.shape} against {b.about.shape}")
    known["is_mask"] = all(_is_masked(one.tensor, one.numbers) for one in (a, b))
    bad = [one["isnan"] + one["isinf"] for one in (x, y)]
    if abs(bad[0] - bad[1]) > 0 and not known["is_mask"]:
        known["mismatch"] = f"it has {bad[0]:,.0f} NaN or Inf against {bad[1]:,.0f}"
    if _have_one_order(a.about.shape, b.about.shape):
        for source, read in (("raw", _Value.raw), ("sketch", _Value.sketch)):
            ours = read(a)
            if ours is not None and (theirs := read(b)) is not None:
                if "U" in (ours.dtype.kind, theirs.dtype.kind):
                    return Distance(**known)
                return Distance(**known, source=source, **_between(ours.ravel(), theirs.ravel()))
    gap, norms = _least_gap(x, y), (_norm(x), _norm(y))
    if math.isnan(gap + sum(norms)):
        return Distance(**known)
    return Distance(**known, source="summary", gap=gap, norms=norms)


def _is_masked(tensor: Tensor, numbers: Numbers) -> bool:
    low, high = numbers["min"], numbers["max"]
    has_huge = low <= _HIGHEST_MASK and low < -100 * high
    is_additive = numbers["isinf"] > 0 and not numbers["abs_max"] > 0
    return tensor.kind != "parameter" and not tensor._is_loss and (has_huge or is_additive)


def _have_one_order(a: tuple[int, ...] | None, b: tuple[int, ...] | None) -> bool:
    """Whether one shape only joins neighbouring dimensions of the other, as no transpose does."""
    ours, theirs = (set(np.cumprod([1, *(shape or ())]).tolist()) for shape in (a, b))
    return ours <= theirs or theirs <= ours


def _between(a: NDArray[Any], b: NDArray[Any]) -> dict[str, Any]:
    """NaN and Inf count as 0, as they do in a sketch."""
    wide, sums = np.result_type(a.dtype, b.dtype, np.float64), np.zeros(4)
    for start in range(0, a.size, _ELEMENTS_AT_ONCE):
        x, y = (
            np.nan_to_num(one[start : start + _ELEMENTS_AT_ONCE].astype(wide), posinf=0, neginf=0)
            for one in (a, b)
        )
        sums += [np.vdot(p, q).real for p, q in ((x - y, x - y), (x, x), (y, y), (x, y))]
    gap, ours, theirs = np.sqrt(sums[:3]).tolist()
    cosine = float(np.clip(sums[3] / ours / theirs, -1, 1)) if ours and theirs else None
    return {"gap": gap, "norms": (ours, theirs), "cosine": cosine}


def _norm(numbers: Numbers) -> float:
    count = max(numbers["numel"], 1)
    spread = numbers["std"] * math.sqrt(count - 1)
    least = [numbers["l2"], math.hypot(numbers["mean"] * math.sqrt(count), spread)]
    least += [numbers["l1"] / math.sqrt(count), numbers["abs_max"], abs(numbers["max"])]
    return next((one for one in least if not math.isnan(one)), math.nan)


def _least_gap(a: Numbers, b: Numbers) -> float:
    """Return the smallest distance that two tensors with these statistics can have."""
    count = max(a["numel"], 1)
    factors = {"mean": count, "std": count - 1, "l1": 1 / count, "l2": 1}
    factors |= dict.fromkeys(("min", "max", "abs_max"), 1)
    bounds = [abs(a[name] - b[name]) * math.sqrt(factor) for name, factor in factors.items()]
    return float(np.fmax.reduce(bounds))
