"""Parameters that move too little or too much."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensortap._finding import Finding
from tensortap._modes import is_training
from tensortap._query.tensor import Tensor
from tensortap._rule import MissingDataError
from tensortap._text import printable
from tensortap.rules._base import CurveRule
from tensortap.rules._curve import Curve, curves_of, mean_magnitude_at, onset
from tensortap.rules._survey import Survey, is_bias

# A shorter pause is gradient accumulation, or the end of a learning rate's decay.
_LEAST_SHARE_OF_RUN = 0.25
_NEGLIGIBLE_GRADIENT = 1e-7


@dataclass(frozen=True, kw_only=True)
class UnchangedTensor(CurveRule):
    """A parameter's statistics stay the same, to `rtol`, over the last quarter of the run or more.

    One that gets no gradient counts as frozen on purpose, unless `include_frozen`.
    """

    rtol: float = 0.0
    patience: int = 3
    include_frozen: bool = False

    _needs = ("mean", "l2")
    _collection = "weights"

    def _wants(self, tensor: Tensor, survey: Survey) -> bool:
        if tensor.kind != "parameter":
            return False
        can_tell = "gradient" in survey.kinds and not self.include_frozen
        return not can_tell or survey.relative(tensor, "gradient") is not None

    def _inspect(self, curve: Curve, survey: Survey) -> Finding | None:
        if not is_training(curve.mode) or len(curve) < 2:
            return None
        same = np.full(len(curve), True)
        for name in {"min", "max", "mean", "l1", "l2"} & curve.columns.keys():
            same &= np.isclose(curve[name], curve[name][-1], rtol=self.rtol, atol=0)
        start = onset(same, max(self.patience, 2))
        if start is None or curve.share_since(start) < _LEAST_SHARE_OF_RUN:
            return None
        if self.regex is not None and curve.tensor.kind != "parameter":
            evidence, advice = "", "Check the code that should change it."
        elif (size := self._gradient(curve, survey)) is None:
            if start > 0 and "gradient" in survey.kinds and not self.include_frozen:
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

    @staticmethod
    def _gradient(curve: Curve, survey: Survey) -> float | None:
        gradient = survey.relative(curve.tensor, "gradient")
        return None if gradient is None else mean_magnitude_at(gradient, curve)


@dataclass(frozen=True, kw_only=True)
class WeightUpdateRatio(CurveRule):
    """An update's norm, over its weight's, is once too large, or always too small."""

    large_threshold: float = 5.0
    small_threshold: float = 1e-8

    _needs = ("l2",)
    _collection = "updates"

    def _wants(self, tensor: Tensor, survey: Survey) -> bool:
        has_weight = survey.relative(tensor, "parameter") is not None
        return tensor.kind == "update" and has_weight and not is_bias(tensor)

    def _unjudged(self, survey: Survey, chosen: set[str]) -> list[Finding] | MissingDataError:
        if chosen or self.regex is not None:
            return super()._unjudged(survey, chosen)
        return MissingDataError(
            f'{self.name} needs the collections "updates" and "weights". Name both in'
            " include_collections, or set save_all=True, and pass the optimizer to attach."
        )

    def _inspect(self, curve: Curve, survey: Survey) -> Finding | None:
        weight = survey.relative(curve.tensor, "parameter")
        if weight is None or curve.tensor.kind != "update":
            return None
        norms = next((c for c in curves_of(weight, curve.mode) if c.worker == curve.worker), None)
        if norms is None or "l2" not in norms.columns:
            return None
        norms = norms.sound(("l2",))
        curve = curve.where(np.isin(curve["step"], norms["step"]))
        # Beside a weight that starts at zero, any update is large.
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
