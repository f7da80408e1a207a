"""Activation layers that no longer pass a gradient."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tensortap._errors import NotFoundError, StorageError
from tensortap._finding import Finding
from tensortap._query.tensor import Tensor
from tensortap.rules._base import CurveRule
from tensortap.rules._curve import Curve, numbers_at, onset
from tensortap.rules._survey import Survey, is_loss

# With fewer values of a unit than this, it can be zero in all of them by chance.
_FEWEST_SAMPLES = 8


@dataclass(frozen=True, kw_only=True)
class DeadRelu(CurveRule):
    """At least `threshold` of a ReLU's units are zero for the whole batch."""

    threshold: float = 0.8
    patience: int = 3

    _shares = ("threshold",)
    _needs = ("dead_units",)
    _collection = "outputs"

    def _wants(self, tensor: Tensor, survey: Survey) -> bool:
        ends = ("relu", "relu6", "gelu", "geluactivation", "hardswish", "threshold")
        return tensor.kind == "output" and (tensor.layer_class or "").lower().endswith(ends)

    def _prepare(self, curve: Curve) -> Curve | None:
        if "dead_units" not in curve.columns:
            curve = _with_dead_units(curve)
        return super()._prepare(curve)

    def _inspect(self, curve: Curve, survey: Survey) -> Finding | None:
        dead = curve["dead_units"]
        if dead[-1] < self.threshold:
            return None
        shape = curve.shape(-1) or (1,)
        units = shape[1 if len(shape) in (4, 5) else -1]
        is_telling = math.prod(shape) >= _FEWEST_SAMPLES * units
        start = onset(dead >= (self.threshold if is_telling else 1), self.patience)
        if start is None:
            return None
        return self._report(
            curve,
            start,
            f"{curve.label} has been dead since {curve.when(start)}: {round(dead[-1] * units)} of"
            f" its {units} units ({dead[-1]:.0%}) are zero for the whole batch, and pass no"
            " gradient. Lower the learning rate, check the bias of the layer before it, or use"
            " LeakyReLU.",
        )


def _with_dead_units(curve: Curve) -> Curve:
    """Computes the reduction, where the raw values were saved in its place."""
    try:
        dead = [
            curve.tensor.reduction_value(step, "dead_units", curve.mode, curve.worker)
            for step in curve["step"].tolist()
        ]
    except (NotFoundError, StorageError):
        return curve
    columns = {**curve.columns, "dead_units": np.array(dead)}
    return Curve(curve.tensor, curve.mode, curve.worker, columns)


@dataclass(frozen=True, kw_only=True)
class SaturatedActivation(CurveRule):
    """A Tanh's or Sigmoid's mean slope is below `threshold` of its steepest."""

    threshold: float = 0.1
    patience: int = 3

    _shares = ("threshold",)
    _needs = ("mean", "l2")
    _collection = "outputs"

    def _wants(self, tensor: Tensor, survey: Survey) -> bool:
        return tensor.kind == "output" and tensor.layer_class in ("Tanh", "Sigmoid")

    def _inspect(self, curve: Curve, survey: Survey) -> Finding | None:
        # Both slopes are quadratic in the output y, so two moments give their exact mean:
        # 1 - y^2 for tanh, and y - y^2, at most 1/4, for the sigmoid.
        square = curve["l2"] ** 2 / curve["numel"]
        is_sigmoid = "sigmoid" in (curve.tensor.layer_class or "").lower()
        slope = 4 * (curve["mean"] - square) if is_sigmoid else 1 - square
        start = onset(slope < self.threshold, self.patience)
        # A classifier that has become sure of itself saturates its last layer.
        if start is None or (start > 0 and _is_prediction(curve, survey)):
            return None
        return self._report(
            curve,
            start,
            f"{curve.label} has been saturated since {curve.when(start)}: its values sit at the"
            f" limits, where the mean slope is {max(slope[-1], 0):.1%} of the steepest. Normalise"
            " its inputs, start with smaller weights, or lower the learning rate.",
        )


def _is_prediction(curve: Curve, survey: Survey) -> bool:
    """No layer with parameters runs after it, or the model returns these very values."""
    outputs = [tensor for tensor in survey.of_kind("output") if not is_loss(tensor)]
    if curve.tensor not in outputs:
        return False
    later = outputs[outputs.index(curve.tensor) + 1 :]
    with_parameters = survey.layers_with_parameters
    if not later or (with_parameters and all(t.layer not in with_parameters for t in later)):
        return True
    last = numbers_at(later[-1], curve.step(-1), curve.mode, curve.worker)
    return math.isclose(last.get("l2", math.nan), curve["l2"][-1], rel_tol=1e-6)
