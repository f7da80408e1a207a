"""Forecasts what a dtype with a smaller range would do to the tensors of a run."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass

import numpy as np

from tensortap._errors import DamagedValueError, NotFoundError
from tensortap._modes import modes
from tensortap._query.table import Numbers, Query
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial

_KINDS = ("input", "output", "parameter", "gradient", "activation_gradient", "tensor")
_GRADIENTS = ("gradient", "activation_gradient")
_MOST_STEPS = 16
_MASK = -1e9
_LOWER_EDGES = 2.0 ** (np.arange(256) - 127)


@dataclass(frozen=True)
class Format:
    largest: float
    smallest: float
    """The smallest number above 0. Anything below half of it rounds to 0."""
    is_scaled: bool = False
    """Whether each tensor gets a scale, which brings its largest magnitude to `largest`."""


FORMATS = {
    "float16": Format(65504, 2**-24),
    "float8_e4m3fn": Format(448, 2**-9, is_scaled=True),
    "float8_e5m2": Format(57344, 2**-16, is_scaled=True),
}


@dataclass(frozen=True)
class TensorForecast:
    name: str
    kind: str
    largest: float
    """Its largest magnitude in the run."""
    overflows_at: int | None
    """The first step at which it would overflow, with no loss scale."""
    flushed: float | None
    """The share of its nonzero elements that would become 0. It is None without `exponents`."""
    flushed_with_loss_scale: float | None
    scale: float | None


@dataclass(frozen=True)
class Forecast:
    dtype: str
    mode: modes
    tensors: list[TensorForecast]
    """They are in execution order."""
    loss_scale: float | None
    """The largest power of two under which no gradient would overflow."""


@dataclass(frozen=True)
class _Magnitudes:
    tensor: Tensor
    steps: list[int]
    largest: Numbers
    """The largest magnitude at each step."""
    exponents: Numbers | None

    def share_below(self, limit: float) -> float | None:
        """Within the one bin that holds the limit, it takes the elements to be spread evenly."""
        if self.exponents is None:
            return None
        shares = np.clip(limit / _LOWER_EDGES - 1, 0, 1)
        return float(self.exponents @ shares / max(self.exponents.sum(), 1))


def _read(trial: Trial, tensor: Tensor, mode: modes) -> _Magnitudes | None:
    steps = tensor.steps(mode)
    if not steps or tensor.dtype(steps[0], mode) not in ("float32", "float64", "bfloat16"):
        return None
    largest = np.full(len(steps), np.nan)
    for worker in tensor.workers(steps[0], mode):
        table = (
            Query(trial._run, [tensor.name], mode, trial._run.cursor(), worker)
            .table()
            ._load(["min", "max", "abs_max"])
        )
        (low,), (high,), (own,) = (table[name] for name in ("min", "max", "abs_max"))
        # A model writes its mask with the lowest number of whichever dtype it runs in.
        is_mask = (
            (low <= _MASK) & (low < -1e3 * np.abs(high)) & (tensor.kind in ("input", "output"))
        )
        own = np.where(is_mask, np.abs(high) * (high > _MASK), np.fmax(own, np.fmax(-low, high)))
        places = np.isin(steps, table._steps)
        largest[places] = np.fmax(largest[places], own[np.isin(table._steps, steps)])
    if np.isnan(largest).all():
        return None
    counts = []
    for step in steps[:: math.ceil(len(steps) / _MOST_STEPS)]:
        for worker in tensor.workers(step, mode):
            with contextlib.suppress(NotFoundError, DamagedValueError):
                counts.append(tensor.exponents(step, mode, worker))
    return _Magnitudes(tensor, steps, largest, np.sum(counts, axis=0) if counts else None)


def _is_kept_in_float32(tensor: Tensor) -> bool:
    """Autocast computes a loss in float32."""
    is_of_loss = tensor._key == "output_loss" or (tensor.layer_class or "").endswith("Loss")
    return tensor._is_loss or (is_of_loss and tensor.kind == "activation_gradient")


def _largest_gradient(trial: Trial, seen: list[_Magnitudes]) -> float:
    """The gradient of a layer's input is usually not recorded, and may be the largest of all.

    It is a product of the output's gradient with the weights, so this takes the largest term.
    """
    largest = {one.tensor.name: float(np.nanmax(one.largest)) for one in seen}
    gradients = [one.tensor for one in seen if one.tensor.kind in _GRADIENTS]
    sizes = [largest[one.name] for one in gradients]
    for one in gradients:
        is_of_matmul = (one.layer_class or "").startswith(("Linear", "Conv"))
        if not is_of_matmul or one._key != "output_0":
            continue
        weight = f"{one.layer}.weight"
        if one.name.replace("/output_0", "/input_0") not in largest and trial.has_tensor(weight):
            # A tied weight is recorded under its other name.
            sizes.append(largest[one.name] * largest.get(trial.tensor(weight).name, 0))
    return max(sizes, default=0)


def forecast(trial: Trial, dtype: str, names: list[str], mode: modes) -> Forecast:
    tensors = (
        one
        for one in map(trial.tensor, names)
        if one.kind in _KINDS and not _is_kept_in_float32(one)
    )
    seen = list(filter(None, (_read(trial, tensor, mode) for tensor in tensors)))
    if not seen:
        raise NotFoundError(
            f"the run has no {mode.name.lower()} statistics of tensors in float32 or bfloat16."
            " Record some steps in such a dtype, with the default options."
        )
    target, loss_scale = FORMATS[dtype], None
    if not target.is_scaled and (largest := _largest_gradient(trial, seen)) > 0:
        loss_scale = 2.0 ** math.floor(math.log2(target.largest / largest))
    return Forecast(dtype, mode, [_forecast(one, target, loss_scale) for one in seen], loss_scale)


def _forecast(seen: _Magnitudes, target: Format, loss_scale: float | None) -> TensorForecast:
    largest = float(np.nanmax(seen.largest))
    scale = (target.largest / largest if largest > 0 else 1) if target.is_scaled else None
    too_large = np.flatnonzero(seen.largest > (target.largest if scale is None else np.inf))
    has_loss_scale = loss_scale is not None and seen.tensor.kind in _GRADIENTS
    limit = target.smallest / 2
    return TensorForecast(
        seen.tensor.name,
        seen.tensor.kind,
        largest,
        seen.steps[too_large[0]] if len(too_large) else None,
        seen.share_below(limit / (scale or 1)),
        seen.share_below(limit / (loss_scale or 1)) if has_loss_scale else None,
        scale,
    )
