"""Rules for parameters whose gradients or updates are too small or too large."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensortap._finding import Finding
from tensortap._modes import is_training
from tensortap._query.curve import Curve, curves_by_worker
from tensortap._query.tensor import Tensor
from tensortap._text import printable
from tensortap.rules._base import (
    CurveRule,
    Inventory,
    MissingDataError,
    Result,
    is_bias,
    mean_magnitude,
    mean_magnitude_at,
    onset,
)

# A parameter must stay the same for this fraction of the run. Shorter pauses are normal with
# gradient accumulation or a decayed learning rate.
_SHORTEST_PAUSE = 0.25
_NEGLIGIBLE_GRADIENT = 1e-7


@dataclass(frozen=True, kw_only=True)
class UnchangedTensor(CurveRule):
    """Finds a parameter whose statistics stay the same for at least the last quarter of the run.

    Args:
        rtol: The relative change up to which a statistic counts as the same.
        patience: How many of the last saved steps must show the fault.
        include_frozen: Also report parameters that get no gradient.
        regex: Check the tensors that match this pattern, in place of the rule's own choice.

    Example:
        >>> findings = trial.check(tt.rules.UnchangedTensor(include_frozen=True))
    """

    rtol: float = 0.0
    patience: int = 3
    include_frozen: bool = False

    _needs = ("mean", "l2")
    _collection = "weights"

    def _wants(self, tensor: Tensor, inventory: Inventory) -> bool:
        if tensor.kind != "parameter":
            return False
        can_tell = "gradient" in inventory.kinds and not self.include_frozen
        return not can_tell or inventory.counterpart(tensor, "gradient") is not None

    def _inspect(self, curve: Curve, inventory: Inventory) -> Finding | None:
        # An Inf in these steps belongs to a mask, which is meant to stay the same.
        if not is_training(curve.mode) or len(curve) < 2 or curve.or_zero("isinf").any():
            return None
        same = np.full(len(curve), True)
        for name in {"min", "max", "mean", "l1", "l2"} & curve.columns.keys():
            same &= np.isclose(curve[name], curve[name][-1], rtol=self.rtol, atol=0)
        start = onset(same, max(self.patience, 2))
        span = curve.step(-1) - curve.step(0)
        if start is None or curve.step(-1) - curve.step(start) < _SHORTEST_PAUSE * span:
            return None
        gradient = inventory.counterpart(curve.tensor, "gradient")
        if self.regex is not None and curve.tensor.kind != "parameter":
            evidence, advice = "", "Check the code that should change it."
        elif gradient is None or (size := mean_magnitude_at(gradient, curve)) is None:
            if start > 0 and "gradient" in inventory.kinds and not self.include_frozen:
                return None
            evidence = ", and no gradient of it was recorded"
            advice = "Check requires_grad, look for a detach(), and see that the optimizer has it."
        elif size < _NEGLIGIBLE_GRADIENT:
            # It has converged, or is a bias that a normalisation or a softmax cancels.
            if start > 0 or is_bias(curve.tensor):
                return None
            evidence = f", and its gradient has a mean magnitude of only {size:.2g}"
            advice = "Find the layer at which the gradient is lost."
        else:
            evidence = f", though its gradient has a mean magnitude of {size:.2g}"
            advice = (
                "Check that the optimizer holds it, that optimizer.step() is called, and that the"
                " learning rate is not too small for its dtype."
            )
        return self._report(
            curve,
            start,
            f"{curve.label} has not changed since {curve.when(start)}: it is the same at step"
            f" {curve.step(-1)}{evidence}. {advice}",
        )


@dataclass(frozen=True, kw_only=True)
class WeightUpdateRatio(CurveRule):
    """Finds updates whose norm is too large or too small compared with the weight's norm.

    Args:
        large_threshold: A ratio above this at any step is a fault.
        small_threshold: A ratio below this at every step is a fault.
        regex: Check the tensors that match this pattern, in place of the rule's own choice.

    Example:
        >>> findings = trial.check(tt.rules.WeightUpdateRatio(large_threshold=1))
    """

    large_threshold: float = 5.0
    small_threshold: float = 1e-8

    _needs = ("l2",)
    _collection = "updates"

    def _wants(self, tensor: Tensor, inventory: Inventory) -> bool:
        has_weight = inventory.counterpart(tensor, "parameter") is not None
        return tensor.kind == "update" and has_weight and not is_bias(tensor)

    def _without_data(self, inventory: Inventory, chosen: set[str]) -> Result:
        if chosen or self.regex is not None:
            return super()._without_data(inventory, chosen)
        return MissingDataError(
            f'{self.name} needs the collections "updates" and "weights". Name both in'
            " include_collections, or set save_all=True, and pass the optimizer to attach."
        )

    def _inspect(self, curve: Curve, inventory: Inventory) -> Finding | None:
        weight = inventory.counterpart(curve.tensor, "parameter")
        if weight is None or curve.tensor.kind != "update":
            return None
        norms = next(curves_by_worker(weight, curve.mode, curve.worker), None)
        if norms is None or "l2" not in norms.columns:
            return None
        norms = norms.usable("l2")
        curve = curve.where(np.isin(curve["step"], norms["step"]))
        # Any update is large compared with a weight that starts at zero.
        if not curve or norms["l2"][0] == 0:
            return None
        ratio = curve["l2"] / norms["l2"][np.isin(norms["step"], curve["step"])]
        name = printable(weight.name)
        if (large := ratio > self.large_threshold).any():
            row = int(np.argmax(large))
            return self._report(
                curve,
                row,
                f"the update of {name} at {curve.when(row)} was {ratio[row]:.3g} times as large as"
                " the weight itself; a usual ratio is near 0.001. Lower the learning rate, warm it"
                " up, or clip the gradients.",
            )
        # A warm-up starts with tiny updates, and a converged run ends with them.
        if len(curve) < 2 or not (ratio < self.small_threshold).all():
            return None
        return self._report(
            curve,
            0,
            f"the updates of {name} have been too small since {curve.when(0)}: at most"
            f" {ratio.max():.3g} of the weight, where a usual ratio is near 0.001. Raise the"
            " learning rate, or find out why its gradient is small.",
        )


@dataclass(frozen=True, kw_only=True)
class VanishingGradient(CurveRule):
    """Finds a weight whose gradient is too small to learn from.

    Args:
        threshold: The gradient's mean magnitude must be below this.
        ratio: All gradients shrink as a model converges. So a gradient that started above
            `threshold` must also be below this fraction of the last layer's gradient.
        patience: How many of the last saved steps must show the fault.
        regex: Check the tensors that match this pattern, in place of the rule's own choice.

    Example:
        >>> findings = trial.check(tt.rules.VanishingGradient(threshold=1e-6))
    """

    threshold: float = 1e-7
    ratio: float = 1e-4
    patience: int = 3

    _needs = ("l1", "zeros")
    _collection = "gradients"

    def _wants(self, tensor: Tensor, inventory: Inventory) -> bool:
        # A bias before a normalisation or a softmax has only rounding error as its gradient.
        return tensor.kind == "gradient" and not is_bias(tensor)

    def _prepare(self, curve: Curve) -> Curve | None:
        whole = super()._prepare(curve)
        return curve.usable("abs_mean") if whole is None and "abs_mean" in curve.columns else whole

    def _inspect(self, curve: Curve, inventory: Inventory) -> Finding | None:
        size = mean_magnitude(curve)
        start = onset(size < self.threshold, self.patience)
        if start is None or not size[start:].any():  # all_zero reports exact zeros.
            return None
        last = _last_layers_gradient(curve, inventory)
        if start > 0 and not size[-1] < self.ratio * last:
            return None
        beside = f", against {last:.2g} in the last layer" if last > 10 * size[-1] else ""
        return self._report(
            curve,
            start,
            f"{curve.label} has been vanishing since {curve.when(start)}: its mean magnitude is"
            f" {size[-1]:.2g}{beside}. Add residual connections or normalisation, use ReLU or GELU"
            " in place of Sigmoid and Tanh, or start with larger weights.",
        )


def _last_layers_gradient(curve: Curve, inventory: Inventory) -> float:
    """Return the mean magnitude of the last layer's gradient, at the curve's last step."""
    # Tensors are listed in execution order, and the backward pass begins with the last layer.
    gradients = (t for t in inventory.tensors if t.kind == "gradient" and not is_bias(t))
    for gradient in gradients:
        if (size := mean_magnitude_at(gradient, curve)) is not None:
            return size
    return 0.0
