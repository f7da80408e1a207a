"""Rules for losses that do not fall, or fall only on the training data."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensortap._arguments import Regex
from tensortap._finding import Finding
from tensortap._modes import modes
from tensortap._query.curve import Curve, curves_by_worker
from tensortap._query.trial import Trial
from tensortap.rules._base import BuiltInRule, MissingDataError, onset

_STANDARD_ERRORS = 3
# Only its name tells whether a saved scalar is a training or a validation loss.
_VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation|eval|test|dev)(?![a-z])", re.IGNORECASE)
_TRAINING = re.compile(r"(?<![a-z])(train|training)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class LossNotDecreasing(BuiltInRule):
    """Finds a training loss that has not fallen below its start by more than its noise.

    A plateau after a fall is no fault. Without `regex`, it is enough that one of the losses falls.

    Args:
        num_steps: Check a loss only once it spans this many steps.
        min_drop: The fraction of its starting value by which the loss must fall.
        regex: Treat the tensors that match this pattern as the losses.

    Example:
        >>> findings = trial.check(tt.rules.LossNotDecreasing(num_steps=500))
    """

    num_steps: int = 50
    min_drop: float = 0.01
    regex: Regex | None = None

    _fractions = ("min_drop",)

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
        # Estimate the noise from the differences of neighbours, so that a trend is not noise.
        noise = float(np.diff(loss[-max(quarter, 4) :]).std()) / math.sqrt(2)
        # Average over starts of several lengths. Short ones show a quick fall, and long ones show
        # a slow fall under noise.
        for length in {min(4**power, quarter) for power in range(12)}:
            early = float(loss[:length].mean())
            if early - loss[0] > _STANDARD_ERRORS * noise:
                continue  # Recovering from a spike does not count as falling.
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
    """Finds a validation loss that stays well above the training loss.

    Args:
        ratio_threshold: The gap must exceed this fraction of the training loss.
        min_gap: The gap must also exceed this fraction of the run's first loss.
        patience: How many of the last validations must show the gap.
        regex: Treat the tensors that match this pattern as the losses.

    Example:
        >>> findings = trial.check(tt.rules.Overfit(ratio_threshold=0.2))
    """

    ratio_threshold: float = 0.5
    min_gap: float = 0.25
    patience: int = 2
    regex: Regex | None = None

    def check(self, trial: Trial) -> Iterator[Finding]:
        for curve, first_loss in evaluations(trial, self.name, self.regex):
            training, validation = curve["training"], curve["validation"]
            allowed = np.maximum(self.ratio_threshold * np.abs(training), self.min_gap * first_loss)
            start = onset(validation - training > allowed, self.patience)
            # A model that has not learned the training data has not overfitted it.
            if start is not None and training[-1] < first_loss:
                yield self._report(
                    curve,
                    start,
                    f"the model has been overfitting since {curve.when(start)}: {curve.label} is"
                    f" now {validation[-1]:.3g} in validation, against {training[-1]:.3g} in"
                    " training. Use more data or augmentation, add dropout or weight decay, or"
                    " shrink the model.",
                )


@dataclass(frozen=True, kw_only=True)
class Overtraining(BuiltInRule):
    """Finds a validation loss that has risen from its best, while the training loss has not.

    Args:
        delta: The rise must exceed this fraction of the best validation loss.
        min_rise: The rise must also exceed this fraction of the run's first loss.
        patience: How many of the last validations must show the rise.
        regex: Treat the tensors that match this pattern as the losses.

    Example:
        >>> findings = trial.check(tt.rules.Overtraining(patience=5))
    """

    delta: float = 0.1
    min_rise: float = 0.05
    patience: int = 3
    regex: Regex | None = None

    def check(self, trial: Trial) -> Iterator[Finding]:
        for curve, first_loss in evaluations(trial, self.name, self.regex):
            training, validation = curve["training"], curve["validation"]
            best = int(validation.argmin())
            lowest, later = validation[best], validation[best + 1 :]
            allowed = max(self.delta * abs(lowest), self.min_rise * first_loss)
            if (
                len(later) >= self.patience
                and later[-self.patience :].min() - lowest > allowed
                and training[-1] <= training[best]
            ):
                yield self._report(
                    curve,
                    best,
                    f"training past {curve.when(best)} has made the model worse: {curve.label} rose"
                    f" in validation from {lowest:.3g} to {later[-1]:.3g} at step {curve.step(-1)},"
                    f" while the training loss went from {training[best]:.3g} to"
                    f" {training[-1]:.3g}. Stop early, and keep the checkpoint of that step.",
                )


def _losses(trial: Trial, mode: modes, regex: Regex | None) -> list[Curve]:
    names = trial.tensor_names(mode=mode, regex=regex, collection=None if regex else "losses")
    if not regex and "loss" in trial.tensor_names(mode=trial._training_mode(), regex="^loss$"):
        # That is the loss that is optimized. A model's own may be scaled, or be only a part of it.
        names = [name for name in names if not name.endswith("/output_loss")] or names
    firsts = (next(curves_by_worker(trial.tensor(name), mode), None) for name in names)
    usable = (curve.usable("mean") for curve in firsts if curve and "mean" in curve.columns)
    return [curve for curve in usable if curve]


def _is_named(curve: Curve, word: re.Pattern[str]) -> bool:
    return curve.tensor.kind == "scalar" and word.search(curve.tensor.name) is not None


def _stem(curve: Curve) -> str:
    """Return the part of the name that "train/loss", "val_loss" and "loss" have in common."""
    return re.sub(r"[\W_]", "", _TRAINING.sub("", _VALIDATION.sub("", curve.tensor.name)))


def training_losses(trial: Trial, rule: str, regex: Regex | None) -> list[Curve]:
    curves = _losses(trial, trial._training_mode(), regex)
    curves = [curve for curve in curves if not _is_named(curve, _VALIDATION)]
    if not curves:
        raise MissingDataError(
            f"{rule} needs a training loss{' that matches its regex' if regex else ''}. Call"
            ' hook.save_scalar("loss", loss) at each step, or hook.register_loss(criterion).'
        )
    return curves


def evaluations(trial: Trial, rule: str, regex: Regex | None) -> Iterator[tuple[Curve, float]]:
    """Yield each validation loss as `_align` returns it, and the first training loss."""
    training = training_losses(trial, rule, regex)
    mode = training[0].mode
    validation = [c for c in _losses(trial, modes.EVAL, regex) if not _is_named(c, _TRAINING)]
    validation += [c for c in _losses(trial, mode, regex) if _is_named(c, _VALIDATION)]
    pairs = [
        (max(partners, key=len), held_out)
        for held_out in validation
        if (partners := [curve for curve in training if _stem(curve) == _stem(held_out)])
    ]
    if not pairs and len(training) == len(validation) == 1:
        pairs = [(training[0], validation[0])]
    if not pairs:
        raise MissingDataError(
            f"{rule} needs a validation loss. Save the loss under the same name while the model is"
            ' in eval(), or call hook.save_scalar("val_loss", loss).'
        )
    for trained, held_out in pairs:
        if aligned := _align(trained, held_out):
            yield aligned, abs(trained["mean"][0])


def _align(training: Curve, validation: Curve) -> Curve:
    """Return a curve with one row for each round of validation.

    "step" is the last training step before the round, "validation" is the round's mean loss, and
    "training" is the training loss at that time.
    """
    seen = np.searchsorted(training["global_step"], validation["global_step"], side="right")
    ends = np.unique(seen[seen > 0])
    means = np.bincount(seen, validation["mean"])[ends] / np.bincount(seen)[ends]
    # Average the later half of the steps since the previous validation. During those, the model was
    # close to the one that is validated.
    starts = (np.concatenate([[0], ends])[:-1] + ends) // 2
    recent = np.array([training["mean"][a:b].mean() for a, b in zip(starts, ends, strict=True)])
    columns = {"step": training["step"][ends - 1], "validation": means, "training": recent}
    return Curve(validation.tensor, training.mode, validation.worker, columns)
