"""Rules for the labels, the predictions and the tokens that the user has saved."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tensortap._arguments import Regex
from tensortap._errors import DamagedValueError, NotFoundError
from tensortap._finding import Finding
from tensortap._modes import modes
from tensortap._query.table import Integers
from tensortap._query.tensor import Tensor
from tensortap._text import printable
from tensortap.rules._base import BuiltInRule, Inventory, MissingDataError, NoSubject

T = TypeVar("T")

LABELS = r"(?i)^(?!.*pred)(.*[^a-z])?(labels?|targets?|y)([^a-z].*)?$"
PREDICTIONS = r"(?i)(?<![a-z])(preds?|predictions?|predicted|logits|probs|probabilities)(?![a-z])"
_TOKENS = r"(?i)(?<![a-z])(input_ids|tokens|token_ids|attention_mask|inputs?|x)(?![a-z])"
_MOST_STEPS = 256
_FEWEST_SAMPLES = 100


def _saved(regex: Regex | None, usual: str, inventory: Inventory) -> list[Tensor]:
    found = inventory.named(usual if regex is None else regex)
    if regex is not None and not found:
        raise MissingDataError(f"no tensor matches {regex!r}. `tensortap ls` lists the names.")
    return [one for one in found if regex is not None or one.kind == "tensor"]


def _read(
    tensor: Tensor, mode: modes, convert: Callable[[NDArray[Any]], T | None], inventory: Inventory
) -> dict[int, T]:
    """Convert the raw values of evenly spaced steps. While a run is followed, each is read once."""
    known: dict[int, T | None] = inventory.keep((tensor.name, mode, convert), dict)
    steps = inventory.steps_of(tensor.name, mode)
    chosen = steps[:: 1 << (len(steps) // _MOST_STEPS).bit_length()]
    for step in (one for one in chosen if one not in known):
        known[step] = None
        with contextlib.suppress(NotFoundError, DamagedValueError):
            known[step] = convert(tensor.value(step, mode))
    return {step: value for step in chosen if (value := known[step]) is not None}


def _as_classes(labels: NDArray[Any]) -> Integers | None:
    """Return each sample's class. The labels of tokens or of pixels are uneven by nature."""
    if labels.ndim == 2 and labels.shape[1] > 1:
        is_one_hot = np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()
        return labels.argmax(axis=1).astype(np.int64) if is_one_hot else None
    is_class = labels.dtype.kind in "biu" or np.isin(labels, (0, 1)).all()
    return labels.ravel().astype(np.int64) if labels.ndim <= 2 and is_class else None


def _as_predicted(scores: NDArray[Any]) -> NDArray[Any] | None:
    """Return classes, or else each sample's one score."""
    if scores.ndim == 2 and scores.shape[1] > 1:
        return np.asarray(scores.argmax(axis=1))
    return scores.ravel() if scores.ndim <= 2 and scores.dtype.kind != "c" else None


def _at_most(count: int) -> float:
    """Return how large the expected count may be, if chance has given this one."""
    return count + 2 * math.sqrt(count) + 3


@dataclass(frozen=True, kw_only=True)
class ClassImbalance(BuiltInRule):
    """Finds saved labels in which one class is much more frequent than another.

    Args:
        threshold: The most frequent class must outnumber the rarest by this factor.
        regex: The labels. By default, they have the word "labels", "targets" or "y" in their name.

    Example:
        >>> findings = trial.check(tt.rules.ClassImbalance(threshold=5))
    """

    threshold: float = 10.0
    regex: Regex | None = None

    def _check(self, inventory: Inventory) -> list[Finding]:
        mode = inventory.training_mode
        findings: list[Finding] = NoSubject(
            'save each sample\'s class with save_tensor("labels", y)'
        )
        for tensor in _saved(self.regex, LABELS, inventory):
            batches = _read(tensor, mode, _as_classes, inventory)
            counts = Counter(
                label for one in batches.values() for label in one.tolist() if label >= 0
            )
            if (total := counts.total()) < _FEWEST_SAMPLES:
                continue
            findings, ranked = list(findings), counts.most_common()
            (common, most), (rare, fewest) = ranked[0], ranked[-1]
            if len(ranked) > 1 and most <= self.threshold * _at_most(fewest):
                continue
            rest = f"class {rare} only {fewest:,}" if len(ranked) > 1 else "no other class has any"
            message = (
                f"the classes in {printable(tensor.name)} are imbalanced: of {total:,} samples,"
                f" class {common} has {most:,}, and {rest}. Shuffle the data, weight the loss or"
                " sample the rare classes more often, and do not judge by accuracy alone."
            )
            findings.append(self.finding(tensor, min(batches), message, mode=mode))
        return findings


@dataclass(frozen=True, kw_only=True)
class Confusion(BuiltInRule):
    """Finds a class that the model still takes for another in the last quarter of the run.

    Args:
        threshold: More than this fraction of the class's samples must go to that one other class.
        num_steps: Check a run only once it has trained for this many steps.
        labels_regex: The labels, as for `ClassImbalance`.
        predictions_regex: The predicted classes or their scores. By default, they have a word such
            as "predictions" or "logits" in their name.

    Example:
        >>> findings = trial.check(tt.rules.Confusion(threshold=0.1))
    """

    threshold: float = 0.5
    num_steps: int = 50
    labels_regex: Regex | None = None
    predictions_regex: Regex | None = None

    _fractions = ("threshold",)

    def _check(self, inventory: Inventory) -> list[Finding]:
        labels = _saved(self.labels_regex, LABELS, inventory)
        predictions = _saved(self.predictions_regex, PREDICTIONS, inventory)
        if 0 < inventory.trial._run.step_count(inventory.training_mode.value) < self.num_steps:
            return NoSubject(f"it needs {self.num_steps} steps of training")
        for mode in (modes.EVAL, inventory.training_mode):
            for truth, guess in ((one, other) for one in labels for other in predictions):
                true = _read(truth, mode, _as_classes, inventory)
                predicted = _read(guess, mode, _as_predicted, inventory)
                steps = [s for s in true if s in predicted and len(true[s]) == len(predicted[s])]
                if steps := steps[len(steps) * 3 // 4 :]:
                    pairs = (
                        np.concatenate([one[step] for step in steps]) for one in (true, predicted)
                    )
                    message = self._describe(*pairs)
                    when = f"from {mode.name.lower()} step {steps[0]} to {steps[-1]}"
                    return (
                        [self.finding(guess, steps[0], f"{when}, {message}", mode=mode)]
                        if message
                        else []
                    )
        return NoSubject('save "labels" and "predictions" with save_tensor')

    def _describe(self, true: Integers, predicted: NDArray[Any]) -> str | None:
        if predicted.dtype.kind == "f":  # Probabilities or logits of two classes.
            if true.max(initial=0) > 1:
                return None
            predicted = predicted > (0.5 if ((predicted >= 0) & (predicted <= 1)).all() else 0)
        sizes = Counter(true.tolist())
        pairs = Counter(zip(true.tolist(), predicted.astype(np.int64).tolist(), strict=True))
        for (right, wrong), count in pairs.most_common():
            # One over the root of the count is at least twice the standard error of a share.
            share = count / sizes[right]
            if (
                right != wrong
                and right >= 0
                and count >= 10
                and share - sizes[right] ** -0.5 > self.threshold
            ):
                return (
                    f"the model took class {right} for class {wrong} in {count:,} of its"
                    f" {sizes[right]:,} samples ({share:.0%}). Check that the two are labelled"
                    f" consistently, and that class {right} has enough samples."
                )
        return None


def _count_padding(tokens: NDArray[Any]) -> Counter[int | None] | None:
    """Count all tokens under None, and under each value those in runs at the ends of the rows."""
    if tokens.ndim != 2 or not tokens.size or tokens.dtype.kind not in "biu":
        return None
    counts: Counter[int | None] = Counter({None: tokens.size})
    for side, rows in enumerate((tokens, tokens[:, ::-1])):
        lengths = np.logical_and.accumulate(rows == rows[:, :1], axis=1).sum(axis=1)
        for value, length in zip(rows[:, 0].tolist(), lengths.tolist(), strict=True):
            if length > 1 and (side == 0 or length < tokens.shape[1]):
                counts[int(value)] += length
    return counts


@dataclass(frozen=True, kw_only=True)
class PaddingRatio(BuiltInRule):
    """Finds saved batches of tokens that are mostly padding.

    Padding is the zeros of an attention mask, or else the token that most often fills a row's end.

    Args:
        threshold: More than this fraction of the tokens must be padding.
        regex: The tokens. By default, they have a name such as "input_ids" or "attention_mask".

    Example:
        >>> findings = trial.check(tt.rules.PaddingRatio(threshold=0.3))
    """

    threshold: float = 0.5
    regex: Regex | None = None

    _fractions = ("threshold",)

    def _check(self, inventory: Inventory) -> list[Finding]:
        mode = inventory.training_mode
        findings: list[Finding] = NoSubject('save "input_ids" or "attention_mask" with save_tensor')
        for tensor in _saved(self.regex, _TOKENS, inventory):
            if not (batches := _read(tensor, mode, _count_padding, inventory)):
                continue
            counts = sum(batches.values(), Counter[int | None]())
            total, findings = counts.pop(None), []
            padding = (
                counts[0] if "mask" in tensor.name.lower() else max(counts.values(), default=0)
            )
            if padding > self.threshold * total:
                message = (
                    f"{padding / total:.0%} of {printable(tensor.name)} is padding, on which the"
                    " model spends that share of its time. Pad each batch only to its longest"
                    " sample, group samples by length, or pack them."
                )
                return [self.finding(tensor, min(batches), message, mode=mode)]
        return findings
