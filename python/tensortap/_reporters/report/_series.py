"""Curves, thinned and packed for the page."""

from __future__ import annotations

import base64
import json
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensortap._modes import modes
from tensortap._query.tensor import Tensor

Numbers = NDArray[np.floating[Any]]
Integers = NDArray[np.int64]
Json = dict[str, Any]


@dataclass(frozen=True)
class Series:
    """One tensor's reductions, of one worker in one mode."""

    tensor: Tensor
    mode: modes
    worker: str
    steps: Integers
    global_steps: Integers
    numel: Integers
    reductions: dict[str, NDArray[np.float64]]

    def count(self, name: str) -> Numbers:
        return np.nan_to_num(self.reductions.get(name, np.zeros(len(self.steps))))

    def nonfinite(self) -> NDArray[np.bool_]:
        """The rows with a NaN or Inf. An Inf beside finite values at every step is a mask."""
        infs = self.count("isinf")
        is_mask = len(infs) > 1 and ((infs > 0) & (infs < self.numel)).all()
        bad = (self.count("isnan") > 0) | ((infs > 0) & (not is_mask))
        if "value" in self.reductions:
            bad |= (self.numel == 1) & ~np.isfinite(self.reductions["value"])
        return bad


def series_of(tensor: Tensor, worker: str) -> list[Series]:
    """One for each mode."""
    read = tensor._columns(modes.GLOBAL, worker)
    found = []
    for number in np.unique(read["mode"]):
        rows = read["mode"] == number
        reductions = {name: column[rows] for name, column in read["reductions"].items()}
        numbers = (read["step"][rows], read["global_step"][rows], read["numel"][rows])
        found.append(Series(tensor, modes(number), worker, *numbers, reductions))
    return found


def thinned(values: Numbers, most: int) -> Integers:
    """The rows to draw: the ends, and of each stretch the lowest, the highest and a non-finite."""
    if len(values) <= most:
        return np.arange(len(values))
    length = -(-len(values) // (most // 2))
    stretches = np.pad(values, (0, -len(values) % length), "edge").reshape(-1, length)
    finite = np.isfinite(stretches)
    picks = [
        np.where(finite, stretches, np.inf).argmin(axis=1),
        np.where(finite, stretches, -np.inf).argmax(axis=1),
        finite.argmin(axis=1),
    ]
    picks[2] = np.where(finite.all(axis=1), picks[0], picks[2])
    rows = np.stack(picks) + np.arange(len(stretches)) * length
    return np.union1d(np.minimum(rows, len(values) - 1), [0, len(values) - 1])


def as_text(values: Numbers, digits: int = 6) -> str:
    """JSON has no NaN or Inf."""
    return ",".join(map(f"{{:.{digits}g}}".format, values.tolist()))


def curve(steps: Integers, values: Numbers, most: int) -> Json:
    rows = thinned(values, most)
    return {"steps": steps[rows].tolist(), "values": as_text(values[rows])}


def some_of(steps: Integers, most: int) -> list[int]:
    """The first, and then none within a `most`th of the whole span of the one before."""
    if len(steps) > most:
        stretch = (steps - steps[0]) // max(1, (steps[-1] - steps[0]) // most)
        steps = steps[np.unique(stretch, return_index=True)[1]]
    return [int(step) for step in steps]


def packed(contents: object) -> str:
    """The page unpacks a tensor only when it is shown."""
    text = json.dumps(contents, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(zlib.compress(text.encode())).decode()
