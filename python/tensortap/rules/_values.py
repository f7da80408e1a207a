"""Rules for tensors that are not finite, too large, nearly constant or all zero."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensortap._finding import Finding
from tensortap._query.curve import Curve, Flags, curves_by_worker
from tensortap._query.tensor import Tensor
from tensortap._text import printable
from tensortap.rules._base import CurveRule, Inventory, Result, is_bias, onset, reductions_at


@dataclass(frozen=True, kw_only=True)
class Nonfinite(CurveRule):
    """Reports the watch's finding. Without one, it finds the first saved step with a NaN or Inf.

    It checks losses, parameters and gradients. Masks and steps that GradScaler skips are no fault.

    Args:
        regex: Check the tensors that match this pattern, in place of the rule's own choice.

    Example:
        >>> findings = trial.check(tt.rules.Nonfinite())
    """

    _needs = ("isnan", "isinf")
    _collection = "gradients"

    def _wants(self, tensor: Tensor, inventory: Inventory) -> bool:
        return tensor.kind in ("parameter", "gradient") or tensor._is_loss

    def _prepare(self, curve: Curve) -> Curve | None:
        return curve if all(name in curve.columns for name in self._needs) else None

    def _inspect(self, curve: Curve, inventory: Inventory) -> Finding | None:
        bad = _harmful(curve)
        # `_conclude` writes the message, once it knows which tensor came first.
        return self._report(curve, int(bad.argmax()), "") if bad.any() else None

    def _watched(self, inventory: Inventory) -> Finding | None:
        return inventory.trial.first_nonfinite() if self.regex is None else None

    def _choose(self, inventory: Inventory) -> set[str]:
        """If the watch has a finding, read no curve. `_without_data` then returns that finding."""
        return set() if self._watched(inventory) else super()._choose(inventory)

    def _without_data(self, inventory: Inventory, chosen: set[str]) -> Result:
        watched = self._watched(inventory)
        return [watched] if watched else super()._without_data(inventory, chosen)

    def _conclude(self, findings: list[Finding], inventory: Inventory) -> list[Finding]:
        """Report the first tensor, of any kind, that became non-finite at the earliest step."""
        if not findings:
            return []
        trial = inventory.trial
        first = min(findings, key=lambda finding: trial.global_step(finding.mode, finding.step))
        step, mode, worker = first.step, first.mode, first.worker
        for name in trial.tensor_names(step=step, mode=mode, regex=self.regex):
            tensor = trial.tensor(name)
            counts = reductions_at(tensor, step, mode, worker)
            nans, infs = counts.get("isnan", 0), counts.get("isinf", 0)
            if nans or name == first.tensor or (infs and _began_with(tensor, first)):
                message = (
                    f"{printable(name)} holds {nans:.0f} NaN and {infs:.0f} Inf at"
                    f" {mode.name.lower()} step {step}, the first saved step with any. They may"
                    " have been made earlier. The watch would name the layer that makes them, but"
                    " it was off or raised no alarm."
                )
                return [self.finding(tensor, step, message, mode=mode, worker=worker)]
        return []


def _harmful(curve: Curve) -> Flags:
    """Return the steps with a NaN or Inf, except those that GradScaler skips as an overflow."""
    if curve.tensor.kind in ("gradient", "activation_gradient"):
        return curve.nonfinite & ~(curve["loss_scale"] > 1)
    return curve.nonfinite


def _began_with(tensor: Tensor, finding: Finding) -> bool:
    """Return whether the tensor's first harmful NaN or Inf is at the step of the finding."""
    curves = curves_by_worker(tensor, finding.mode, finding.worker)
    return any(finding.step in curve["step"][_harmful(curve)][:1] for curve in curves)


@dataclass(frozen=True, kw_only=True)
class ExplodingTensor(CurveRule):
    """Finds an output, parameter, gradient or loss whose largest magnitude has become huge.

    Args:
        threshold: A magnitude above this is a fault, if it has also grown by `growth`.
        growth: The factor by which the magnitude must exceed its first nonzero value.
        limit: A magnitude above this is a fault even without growth, except in a loss.
        regex: Check the tensors that match this pattern, in place of the rule's own choice.

    Example:
        >>> findings = trial.check(tt.rules.ExplodingTensor(threshold=100, growth=10))
    """

    threshold: float = 1e4
    growth: float = 1e3
    limit: float = 1e8

    _needs = ("max", "abs_max")
    _collection = "gradients"

    def _wants(self, tensor: Tensor, inventory: Inventory) -> bool:
        kinds = ("output", "parameter", "gradient", "activation_gradient")
        return tensor.kind in kinds or tensor._is_loss

    def _prepare(self, curve: Curve) -> Curve | None:
        if "abs_max" not in curve.columns and {"min", "max"} <= curve.columns.keys():
            curve = curve.with_column("abs_max", np.maximum(-curve["min"], curve["max"]))
        return super()._prepare(curve)

    def _inspect(self, curve: Curve, inventory: Inventory) -> Finding | None:
        # A mask may use a huge negative number, but an exploding output is huge on both sides.
        may_be_masked = curve.tensor.kind in ("input", "output") and not curve.tensor._is_loss
        size = curve["max" if may_be_masked else "abs_max"]
        largest = curve["abs_max"]
        first = int(np.argmax(size > 0))
        grown = (size > self.threshold) & (size > self.growth * size[first])
        # A loss is in the units of its targets, squared, so its size alone says nothing.
        bad = grown if curve.tensor._is_loss else grown | (size > self.limit)
        if not bad.any():
            return None
        row = int(np.argmax(bad))
        evidence = f"its largest magnitude was {largest[row]:.3g}"
        if row > first:
            evidence += f", up from {largest[first]:.3g} at step {curve.step(first)}"
        if (peak := row + int(largest[row:].argmax())) > row:
            evidence += f", and reached {largest[peak]:.3g} at step {curve.step(peak)}"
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
    """Finds a layer with parameters whose output has a very small or a very large variance.

    Args:
        min_threshold, max_threshold: The bounds within which the variance must lie.
        patience: How many of the last saved steps must show the fault.
        regex: Check the tensors that match this pattern, in place of the rule's own choice.

    Example:
        >>> findings = trial.check(tt.rules.TensorVariance(max_threshold=1e4))
    """

    min_threshold: float = 1e-10
    max_threshold: float = 1e6
    patience: int = 3

    _needs = ("std",)
    _collection = "outputs"

    def _wants(self, tensor: Tensor, inventory: Inventory) -> bool:
        layers = inventory.layers_with_parameters
        is_learned = not layers or tensor.layer in layers
        return tensor.kind == "output" and is_learned and not tensor._is_loss

    def _inspect(self, curve: Curve, inventory: Inventory) -> Finding | None:
        variance = curve["std"] ** 2
        high, low = variance > self.max_threshold, variance < self.min_threshold
        if "min" in curve.columns and "max" in curve.columns:
            high &= curve["min"] > -100 * np.maximum(curve["max"], 1)  # Skip masks such as -1e9.
            low &= (curve["min"] != 0) | (curve["max"] != 0)  # all_zero reports exact zeros.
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
    """Finds an output, first input, weight, weight's gradient or saved tensor that stays zero.

    Args:
        threshold: The fraction of the elements that must be zero.
        patience: How many of the last saved steps must show the fault.
        regex: Check the tensors that match this pattern, in place of the rule's own choice.

    Example:
        >>> findings = trial.check(tt.rules.AllZero(threshold=0.99))
    """

    threshold: float = 1.0
    patience: int = 3

    _fractions = ("threshold",)
    _needs = ("zeros",)
    _collection = "outputs"

    def _wants(self, tensor: Tensor, inventory: Inventory) -> bool:
        if tensor.kind in ("parameter", "gradient"):
            return not is_bias(tensor)
        if tensor.kind == "input":
            return tensor._key == "input_0"  # Later inputs are often masks or initial states.
        return tensor.kind in ("output", "tensor") and not tensor._is_loss

    def _inspect(self, curve: Curve, inventory: Inventory) -> Finding | None:
        share = curve["zeros"] / curve["numel"]
        start = onset(share >= self.threshold, self.patience)
        # One step is not enough, because many layers start at zero on purpose.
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
