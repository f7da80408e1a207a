"""A run's training losses, and its validation losses beside them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensortap import _arguments as check
from tensortap._modes import modes
from tensortap._query.trial import Trial
from tensortap._rule import MissingDataError
from tensortap.rules._curve import Curve, Numbers, curves_of

# Only the user's own word tells what a saved scalar measures.
_VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation|eval|test|dev)(?![a-z])", re.IGNORECASE)
_TRAINING = re.compile(r"(?<![a-z])(train|training)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Evaluations:
    """One row for each stretch of validation, with the mean of both losses at that time."""

    curve: Curve
    steps: list[int]
    """The last train step before each."""
    validation: Numbers
    training: Numbers
    first_loss: float
    mode: modes
    """In which `steps` are counted."""

    def when(self, row: int) -> str:
        return f"{self.mode.name.lower()} step {self.steps[row]}"


def _losses(trial: Trial, mode: modes, regex: check.Regex | None) -> list[Curve]:
    names = trial.tensor_names(mode=mode, regex=regex, collection=None if regex else "losses")
    firsts = (next(curves_of(trial.tensor(name), mode), None) for name in names)
    sound = (curve.sound(("mean",)) for curve in firsts if curve and "mean" in curve.columns)
    return [curve for curve in sound if curve]


def _is_named(curve: Curve, word: re.Pattern[str]) -> bool:
    return curve.tensor.kind == "scalar" and word.search(curve.tensor.name) is not None


def _stem(curve: Curve) -> str:
    """What train/loss, val_loss and loss share."""
    return re.sub(r"[\W_]", "", _TRAINING.sub("", _VALIDATION.sub("", curve.tensor.name)))


def training_losses(trial: Trial, rule: str, regex: check.Regex | None) -> list[Curve]:
    curves = _losses(trial, trial._training_mode(), regex)
    curves = [curve for curve in curves if not _is_named(curve, _VALIDATION)]
    if not curves:
        raise MissingDataError(
            f"{rule} needs a training loss{' that matches its regex' if regex else ''}. Call"
            ' hook.save_scalar("loss", loss) at each step, or hook.register_loss(criterion).'
        )
    return curves


def evaluations(trial: Trial, rule: str, regex: check.Regex | None) -> Iterator[Evaluations]:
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
    for pair in pairs:
        if aligned := _align(*pair):
            yield aligned


def _align(training: Curve, validation: Curve) -> Evaluations | None:
    seen = np.searchsorted(training["global_step"], validation["global_step"], side="right")
    ends = np.unique(seen[seen > 0])
    if not len(ends):
        return None
    means = np.bincount(seen, validation["mean"])[ends] / np.bincount(seen)[ends]
    # The later half of the steps since the last validation, when the model was much the same.
    starts = (np.concatenate([[0], ends[:-1]]) + ends) // 2
    recent = [training["mean"][start:end].mean() for start, end in zip(starts, ends, strict=True)]
    steps = [training.step(end - 1) for end in ends]
    first_loss = abs(training["mean"][0])
    return Evaluations(validation, steps, means, np.array(recent), first_loss, training.mode)
