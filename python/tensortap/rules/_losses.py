"""Losses that do not fall, or fall only on the training data."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensortap._arguments import Regex
from tensortap._finding import Finding
from tensortap._query.trial import Trial
from tensortap.rules._base import BuiltInRule
from tensortap.rules._curve import Curve, onset
from tensortap.rules._evaluations import evaluations, training_losses

_STANDARD_ERRORS = 3


@dataclass(frozen=True, kw_only=True)
class LossNotDecreasing(BuiltInRule):
    """After `num_steps`, the loss is not below its start by `min_drop`, and by more than its noise.

    A plateau after a fall is convergence. One of several losses may rise, so all must fail to fall.
    """

    num_steps: int = 50
    min_drop: float = 0.01
    regex: Regex | None = None

    _shares = ("min_drop",)

    def check(self, trial: Trial) -> list[Finding]:
        losses = [
            curve
            for curve in training_losses(trial, self.name, self.regex)
            if len(curve) >= min(self.num_steps, 8)
            and curve.step(-1) - curve.step(0) + 1 >= max(self.num_steps, 2)
        ]
        stuck = [curve for curve in losses if not self._has_fallen(curve)]
        if len(stuck) < len(losses) and self.regex is None:
            return []
        return [self._describe(curve) for curve in stuck]

    def _has_fallen(self, curve: Curve) -> bool:
        loss = curve["mean"]
        quarter = max(len(loss) // 4, 1)
        late = loss[-quarter:]
        # From neighbours' differences, so that a trend does not count as noise.
        noise = float(np.diff(loss[-max(quarter, 4) :]).std()) / math.sqrt(2)
        # A short start shows a quick fall, and a long one a slow fall under noise.
        for length in {min(4**power, quarter) for power in range(12)}:
            early = float(loss[:length].mean())
            if early - loss[0] > _STANDARD_ERRORS * noise:
                continue  # To come back from a spike is not to fall.
            error = noise * math.sqrt(1 / length + 1 / quarter)
            if early - late.mean() > max(self.min_drop * abs(early), _STANDARD_ERRORS * error):
                return True
        return False

    def _describe(self, curve: Curve) -> Finding:
        quarter = max(len(curve) // 4, 1)
        loss = curve["mean"]
        late, peak = loss[-quarter:].mean(), int(loss.argmax())
        has_spiked = loss[peak] > 3 * max(abs(loss[0]), abs(late))
        spike = f", rose to {loss[peak]:.4g} at step {curve.step(peak)}" if has_spiked else ""
        return self._report(
            curve,
            0,
            f"{curve.label} has not fallen since {curve.when(0)}: it began at {loss[0]:.4g}{spike},"
            f" and averaged {late:.4g} over steps {curve.step(-quarter)} to"
            f" {curve.step(-1)}. Check the learning rate, that optimizer.step() is called, and that"
            " the labels belong to the inputs.",
        )


@dataclass(frozen=True, kw_only=True)
class Overfit(BuiltInRule):
    """The validation loss lies above the training loss at the last `patience` validations.

    The gap must pass `ratio_threshold` of the training loss, and `min_gap` of the run's first loss.
    """

    ratio_threshold: float = 0.5
    min_gap: float = 0.25
    patience: int = 2
    regex: Regex | None = None

    def check(self, trial: Trial) -> Iterator[Finding]:
        for run in evaluations(trial, self.name, self.regex):
            allowed = np.maximum(
                self.ratio_threshold * np.abs(run.training), self.min_gap * run.first_loss
            )
            start = onset(run.validation - run.training > allowed, self.patience)
            # A model that has not learned the training data has not overfitted it.
            if start is not None and run.training[-1] < run.first_loss:
                yield self.finding(
                    run.curve.tensor,
                    run.steps[start],
                    f"the model has been overfitting since {run.when(start)}:"
                    f" {run.curve.label} is now {run.validation[-1]:.3g} in validation, against"
                    f" {run.training[-1]:.3g} in training. Use more data or augmentation, add"
                    " dropout or weight decay, or shrink the model.",
                    mode=run.mode,
                    worker=run.curve.worker,
                )


@dataclass(frozen=True, kw_only=True)
class Overtraining(BuiltInRule):
    """The last `patience` validation losses lie above the best, while the training loss does not.

    The rise must pass `delta` of the best loss, and `min_rise` of the run's first loss.
    """

    delta: float = 0.1
    min_rise: float = 0.05
    patience: int = 3
    regex: Regex | None = None

    def check(self, trial: Trial) -> Iterator[Finding]:
        for run in evaluations(trial, self.name, self.regex):
            best = int(run.validation.argmin())
            lowest, later = run.validation[best], run.validation[best + 1 :]
            allowed = max(self.delta * abs(lowest), self.min_rise * run.first_loss)
            if (
                len(later) >= self.patience
                and later[-self.patience :].min() - lowest > allowed
                and run.training[-1] <= run.training[best]
            ):
                yield self.finding(
                    run.curve.tensor,
                    run.steps[best],
                    f"training past {run.when(best)} has made the model worse:"
                    f" {run.curve.label} rose in validation from {lowest:.3g} to {later[-1]:.3g} at"
                    f" step {run.steps[-1]}, while the training loss went from"
                    f" {run.training[best]:.3g} to {run.training[-1]:.3g}. Stop early, and keep the"
                    " checkpoint of that step.",
                    mode=run.mode,
                    worker=run.curve.worker,
                )
