"""Gradients that are too small to learn from."""

from __future__ import annotations

from dataclasses import dataclass

from tensortap._finding import Finding
from tensortap._query.tensor import Tensor
from tensortap.rules._base import CurveRule
from tensortap.rules._curve import Curve, mean_magnitude, mean_magnitude_at, onset
from tensortap.rules._survey import Survey, is_bias


@dataclass(frozen=True, kw_only=True)
class VanishingGradient(CurveRule):
    """A weight's gradient has a mean magnitude below `threshold`.

    All gradients shrink as a model converges. So one that was larger at first must also be below
    `ratio` of the last layer's.
    """

    threshold: float = 1e-7
    ratio: float = 1e-4
    patience: int = 3

    _needs = ("l1", "zeros")
    _collection = "gradients"

    def _wants(self, tensor: Tensor, survey: Survey) -> bool:
        # A bias before a normalisation or a softmax has no gradient but rounding error.
        return tensor.kind == "gradient" and not is_bias(tensor)

    def _prepare(self, curve: Curve) -> Curve | None:
        whole = super()._prepare(curve)
        return (
            curve.sound(("abs_mean",)) if whole is None and "abs_mean" in curve.columns else whole
        )

    def _inspect(self, curve: Curve, survey: Survey) -> Finding | None:
        size = mean_magnitude(curve)
        start = onset(size < self.threshold, self.patience)
        if start is None or not size[start:].any():  # Exact zeros are all_zero's.
            return None
        last = _last_layers_gradient(curve, survey)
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


def _last_layers_gradient(curve: Curve, survey: Survey) -> float:
    """Its mean magnitude at the curve's last step. The backward pass produces it first."""
    gradients = (t for t in survey.tensors if t.kind == "gradient" and not is_bias(t))
    for gradient in gradients:
        if (size := mean_magnitude_at(gradient, curve)) is not None:
            return size
    return 0.0
