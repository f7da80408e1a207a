"""Tensors that are too large, too flat or all zero."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensortap._finding import Finding
from tensortap._query.tensor import Tensor
from tensortap.rules._base import CurveRule
from tensortap.rules._curve import Curve, onset
from tensortap.rules._survey import Survey, is_bias, is_loss


@dataclass(frozen=True, kw_only=True)
class ExplodingTensor(CurveRule):
    """The largest value passes `threshold` after growing `growth` times, or passes `limit`."""

    threshold: float = 1e4
    growth: float = 1e3
    limit: float = 1e8

    _needs = ("max", "abs_max")
    _collection = "gradients"

    def _wants(self, tensor: Tensor, survey: Survey) -> bool:
        kinds = ("output", "parameter", "gradient", "activation_gradient")
        return tensor.kind in kinds or is_loss(tensor)

    def _inspect(self, curve: Curve, survey: Survey) -> Finding | None:
        # A huge negative output may be a mask; an exploding one is huge on both sides.
        may_be_masked = curve.tensor.kind in ("input", "output") and not is_loss(curve.tensor)
        size = curve["max" if may_be_masked else "abs_max"]
        first = int(np.argmax(size > 0))
        grown = (size > self.threshold) & (size > self.growth * size[first])
        # A loss is in the units of its targets, squared, so its size alone says nothing.
        bad = grown if is_loss(curve.tensor) else grown | (size > self.limit)
        if not bad.any():
            return None
        row = int(np.argmax(bad))
        evidence = f"its largest value was {size[row]:.3g}"
        if row > first:
            evidence += f", up from {size[first]:.3g} at step {curve.step(first)}"
        if size.max() > size[row]:
            evidence += f", and reached {size.max():.3g} at step {curve.step(int(size.argmax()))}"
        advice = (
            "Lower the learning rate, warm it up, or clip the gradients."
            if row > first
            else "Normalise the inputs and the targets, or start with smaller weights."
        )
        return self._report(
            curve, row, f"{curve.label} exploded at {curve.when(row)}: {evidence}. {advice}"
        )


@dataclass(frozen=True, kw_only=True)
class TensorVariance(CurveRule):
    """The output of a layer with parameters has a variance outside these bounds."""

    min_threshold: float = 1e-10
    max_threshold: float = 1e6
    patience: int = 3

    _needs = ("std",)
    _collection = "outputs"

    def _wants(self, tensor: Tensor, survey: Survey) -> bool:
        layers = survey.layers_with_parameters
        is_learned = not layers or tensor.layer in layers
        return tensor.kind == "output" and is_learned and not is_loss(tensor)

    def _inspect(self, curve: Curve, survey: Survey) -> Finding | None:
        variance = curve["std"] ** 2
        high, low = variance > self.max_threshold, variance < self.min_threshold
        if "min" in curve.columns and "max" in curve.columns:
            high &= curve["min"] > -100 * np.maximum(curve["max"], 1)  # Else it holds a mask.
            low &= (curve["min"] != 0) | (curve["max"] != 0)  # Else it is all_zero's.
        if (start := onset(high, self.patience)) is not None:
            verdict, bound = "too wide", f"above {self.max_threshold:g}"
            advice = "Normalise its inputs, or start with smaller weights."
        elif (start := onset(low, self.patience)) is not None:
            verdict, bound = "nearly constant", f"below {self.min_threshold:g}"
            advice = "Check that its inputs vary, and that its weights are not tiny."
        else:
            return None
        return self._report(
            curve,
            start,
            f"{curve.label} has been {verdict} since {curve.when(start)}: its variance is"
            f" {variance[-1]:.3g}, {bound}. {advice}",
        )


@dataclass(frozen=True, kw_only=True)
class AllZero(CurveRule):
    """At least `threshold` of a tensor's elements are zero."""

    threshold: float = 1.0
    patience: int = 3

    _shares = ("threshold",)
    _needs = ("zeros",)
    _collection = "outputs"

    def _wants(self, tensor: Tensor, survey: Survey) -> bool:
        if tensor.kind in ("parameter", "gradient"):
            return not is_bias(tensor)
        if tensor.kind == "input":
            return tensor._key == "input_0"  # Later ones are often masks and initial states.
        return tensor.kind in ("output", "tensor") and not is_loss(tensor)

    def _inspect(self, curve: Curve, survey: Survey) -> Finding | None:
        share = curve["zeros"] / curve["numel"]
        start = onset(share >= self.threshold, self.patience)
        # One step says nothing: many layers start at zero on purpose.
        if start is None or len(curve) < 2:
            return None
        tensor = curve.tensor
        is_float = "float" in tensor.dtype(curve.step(-1), curve.mode, curve.worker)
        if self.regex is None and tensor.kind in ("input", "output") and not is_float:
            return None
        advice = {
            "gradient": "Look for a dead layer, or a product with zero, before or after it.",
            "parameter": "Check how it is initialised, and that the optimizer holds it.",
            "output": "Check the layer's inputs, and any mask or scale that it applies.",
        }.get(tensor.kind, "Check the code that loads or makes it.")
        return self._report(
            curve,
            start,
            f"{curve.label} has been zero since {curve.when(start)}: {curve['zeros'][-1]:.0f} of"
            f" its {curve['numel'][-1]:.0f} values are 0. {advice}",
        )
