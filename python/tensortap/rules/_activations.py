"""Rules for activation layers that no longer pass a gradient."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tensortap._errors import NotFoundError, StorageError
from tensortap._finding import Finding
from tensortap._query.curve import Curve
from tensortap._query.tensor import Tensor
from tensortap.rules._base import CurveRule, Inventory, onset, reductions_at

# If a batch has fewer values per unit than this, a unit can be zero in all of them by chance.
_FEWEST_SAMPLES = 8


@dataclass(frozen=True, kw_only=True)
class DeadRelu(CurveRule):
    """Finds a ReLU, GELU or Hardswish whose units are zero for the whole batch.

    Args:
        threshold: The fraction of the units that must be dead.
        patience: How many of the last saved steps must show the fault.
        regex: Check the tensors that match this pattern, in place of the rule's own choice.

    Example:
        >>> findings = trial.check(tt.rules.DeadRelu(threshold=0.5))
    """

    threshold: float = 0.8
    patience: int = 3

    _fractions = ("threshold",)
    _needs = ("dead_units",)
    _collection = "outputs"

    def _wants(self, tensor: Tensor, inventory: Inventory) -> bool:
        ends = ("relu", "relu6", "gelu", "geluactivation", "hardswish", "threshold")
        return tensor.kind == "output" and (tensor.layer_class or "").lower().endswith(ends)

    def _prepare(self, curve: Curve) -> Curve | None:
        if "dead_units" not in curve.columns:
            curve = _with_dead_units(curve)
        return super()._prepare(curve)

    def _inspect(self, curve: Curve, inventory: Inventory) -> Finding | None:
        dead = curve["dead_units"]
        if dead[-1] < self.threshold:
            return None
        shape = curve.shape(-1) or (1,)
        units = shape[1 if len(shape) in (4, 5) else -1]
        has_enough_samples = math.prod(shape) >= _FEWEST_SAMPLES * units
        start = onset(dead >= (self.threshold if has_enough_samples else 1), self.patience)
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
    """Compute `dead_units` from the raw values, if those were saved."""
    try:
        dead = [
            curve.tensor.reduction_value(step, "dead_units", curve.mode, curve.worker)
            for step in curve["step"].tolist()
        ]
    except (NotFoundError, StorageError):
        return curve
    return curve.with_column("dead_units", np.array(dead))


@dataclass(frozen=True, kw_only=True)
class SaturatedActivation(CurveRule):
    """Finds a Tanh or Sigmoid whose outputs sit at its limits.

    Args:
        threshold: The mean slope must be below this fraction of the function's steepest slope.
        patience: How many of the last saved steps must show the fault.
        regex: Check the tensors that match this pattern, in place of the rule's own choice.

    Example:
        >>> findings = trial.check(tt.rules.SaturatedActivation(threshold=0.05))
    """

    threshold: float = 0.1
    patience: int = 3

    _fractions = ("threshold",)
    _needs = ("mean", "l2")
    _collection = "outputs"

    def _wants(self, tensor: Tensor, inventory: Inventory) -> bool:
        return tensor.kind == "output" and tensor.layer_class in ("Tanh", "Sigmoid")

    def _inspect(self, curve: Curve, inventory: Inventory) -> Finding | None:
        # Both slopes are quadratic in the output y, so two moments give their exact mean:
        # 1 - y^2 for tanh, and y - y^2, at most 1/4, for the sigmoid.
        square = curve["l2"] ** 2 / curve["numel"]
        is_sigmoid = "sigmoid" in (curve.tensor.layer_class or "").lower()
        slope = 4 * (curve["mean"] - square) if is_sigmoid else 1 - square
        start = onset(slope < self.threshold, self.patience)
        # A classifier that has become confident saturates its last layer, which is no fault.
        if start is None or (start > 0 and _is_prediction(curve, inventory)):
            return None
        return self._report(
            curve,
            start,
            f"{curve.label} has been saturated since {curve.when(start)}: its values sit at the"
            f" limits, where the mean slope is {max(slope[-1], 0):.1%} of the steepest. Normalise"
            " its inputs, start with smaller weights, or lower the learning rate.",
        )


def _is_prediction(curve: Curve, inventory: Inventory) -> bool:
    """Return whether no layer with parameters runs later, or the model returns these values."""
    outputs = [tensor for tensor in inventory.of_kind("output") if not tensor._is_loss]
    if curve.tensor not in outputs:
        return False
    later = outputs[outputs.index(curve.tensor) + 1 :]
    with_parameters = inventory.layers_with_parameters
    if not later or (with_parameters and all(t.layer not in with_parameters for t in later)):
        return True
    last = reductions_at(later[-1], curve.step(-1), curve.mode, curve.worker)
    return math.isclose(last.get("l2", math.nan), curve["l2"][-1], rel_tol=1e-6)
