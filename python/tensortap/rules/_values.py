"""Rules for tensors that are not finite, too large, nearly constant or all zero."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensortap._finding import Finding
from tensortap._query.nonfinite import Masks
from tensortap._query.table import Flags, Numbers
from tensortap._query.tensor import Tensor
from tensortap._text import printable
from tensortap.rules._base import Inventory, is_bias, reductions_at
from tensortap.rules._history import History, Window
from tensortap.rules._labels import LABELS, PREDICTIONS
from tensortap.rules._pretrained import is_pretrained
from tensortap.rules._scan import TableRule


@dataclass(frozen=True, kw_only=True)
class Nonfinite(TableRule):
    """Reports the watch's findings, or else the first saved step with a NaN or Inf.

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

    def _update(self, history: History, window: Window, inventory: Inventory) -> None:
        if window.nonfinite.any():
            bad = _harmful(window.nonfinite, history.flags(_is_gradient), window["loss_scale"])
            history.add_first("bad", window, bad & window.has(*self._needs)[:, None])

    def _suspects(self, history: History) -> Flags:
        return history.numbers["bad"] >= 0

    def _inspect(self, history: History, row: int, inventory: Inventory) -> Finding | None:
        # `_conclude` writes the message, once it knows which tensor came first.
        return self._report(history.subject(row), int(history.numbers["bad"][row]), "")

    def _known_result(self, inventory: Inventory) -> list[Finding] | None:
        incidents = inventory.trial.incidents() if self.regex is None else []
        return [one for one in incidents if one.rule == "nonfinite"] or None

    def _conclude(self, findings: list[Finding], inventory: Inventory) -> list[Finding]:
        """Report the first tensor, of any kind, that became non-finite at the earliest step."""
        trial = inventory.trial
        first = min(findings, key=lambda finding: trial.global_step(finding.mode, finding.step))
        step, mode, worker = first.step, first.mode, first.worker
        for name in trial.tensor_names(step=step, mode=mode, regex=self.regex):
            tensor = trial.tensor(name)
            counts = reductions_at(tensor, step, mode, worker)
            nans, infs = counts.get("isnan", 0), counts.get("isinf", 0)
            if nans or name == first.tensor or (infs and _began_with(tensor, first, inventory)):
                message = (
                    f"{printable(name)} holds {nans:.0f} NaN and {infs:.0f} Inf at"
                    f" {mode.name.lower()} step {step}, the first saved step with any. They may"
                    " have been made earlier. The watch would name the layer that makes them, but"
                    " it was off or raised no alarm."
                )
                return [self.finding(tensor, step, message, mode=mode, worker=worker)]
        return []


def _is_gradient(tensor: Tensor) -> bool:
    return tensor.kind in ("gradient", "activation_gradient")


def _harmful(nonfinite: Flags, is_gradient: Flags | bool, loss_scale: Numbers) -> Flags:
    """Leave out the steps that GradScaler skips as an overflow."""
    return nonfinite & ~(is_gradient & (loss_scale > 1))


def _began_with(tensor: Tensor, finding: Finding, inventory: Inventory) -> bool:
    """Return whether the tensor's first harmful NaN or Inf is at the step of the finding."""
    table = inventory.query([tensor.name], finding.mode, finding.worker).table()
    nonfinite = Masks().nonfinite(table._load(["loss_scale"]), [tensor])
    (bad,) = _harmful(nonfinite, _is_gradient(tensor), table["loss_scale"])
    return finding.step in table._steps[bad][:1]


@dataclass(frozen=True, kw_only=True)
class ExplodingTensor(TableRule):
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

    def _prepare(self, window: Window) -> bool:
        if window.lacks(window["abs_max"]):
            derived = np.maximum(-window["min"], window["max"])
            window["abs_max"] = np.where(np.isnan(window["abs_max"]), derived, window["abs_max"])
            return bool((window.has("min", "max") | window.has(*self._needs)).any())
        return super()._prepare(window)

    def _update(self, history: History, window: Window, inventory: Inventory) -> None:
        numbers, largest = history.numbers, window["abs_max"]
        may_be_large = (largest > min(self.threshold, self.limit)).any()
        if not may_be_large and (numbers["first"] >= 0).all() and not self._suspects(history).any():
            return
        usable = window.usable(*self._needs)
        # A mask may use a huge negative number, but an exploding output is huge on both sides.
        may_be_masked = history.flags(lambda t: t.kind in ("input", "output") and not t._is_loss)
        size = np.where(may_be_masked, window["max"], largest)
        history.add_first("first", window, usable & (size > 0), size=size, at_first=largest)
        grown = (size > self.threshold) & (size > self.growth * numbers["size"][:, None])
        # A loss is in the units of its targets, squared, so its size alone says nothing.
        huge = (size > self.limit) & ~history.flags(lambda tensor: tensor._is_loss)
        history.add_first("bad", window, usable & (grown | huge), at_bad=largest)

        rows = np.flatnonzero(self._suspects(history))
        since = usable[rows] & (window.steps >= numbers["bad"][rows, None])
        later = np.where(since, largest[rows], -np.inf)
        higher = ~(later.max(axis=1) <= numbers["at_peak"][rows]) & since.any(axis=1)
        numbers["at_peak"][rows[higher]] = later[higher].max(axis=1)
        numbers["peak"][rows[higher]] = window.steps[later[higher].argmax(axis=1)]

    def _suspects(self, history: History) -> Flags:
        return history.numbers["bad"] >= 0

    def _inspect(self, history: History, row: int, inventory: Inventory) -> Finding | None:
        subject, numbers = history.subject(row), history.numbers
        first, step, peak = (int(numbers[name][row]) for name in ("first", "bad", "peak"))
        evidence = f"its largest magnitude was {numbers['at_bad'][row]:.3g}"
        if step > first:
            evidence += f", up from {numbers['at_first'][row]:.3g} at step {first}"
        if peak > step:
            evidence += f", and reached {numbers['at_peak'][row]:.3g} at step {peak}"
        advice = (
            "Lower the learning rate, warm it up, or clip the gradients."
            if step > first
            else "Normalise the inputs and the targets, or start with smaller weights."
        )
        return self._report(
            subject, step, f"{subject.label} exploded at {subject.when(step)}: {evidence}. {advice}"
        )


@dataclass(frozen=True, kw_only=True)
class TensorVariance(TableRule):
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

    def _update(self, history: History, window: Window, inventory: Inventory) -> None:
        variance, usable = window["std"] ** 2, window.usable("std")
        high, low = variance > self.max_threshold, variance < self.min_threshold
        if high.any():  # Skip masks such as -1e9.
            high &= ~(window["min"] <= -100 * np.maximum(window["max"], 1))
        if low.any():  # all_zero reports exact zeros.
            low &= (window["min"] != 0) | (window["max"] != 0)
        history.add(window, usable, variance=variance)
        history.add_first("first", window, usable, first_variance=variance)
        history.add_streak("high", window, usable, high)
        history.add_streak("low", window, usable, low)

    def _suspects(self, history: History) -> Flags:
        return history.has_lasted("high", self.patience) | history.has_lasted("low", self.patience)

    def _inspect(self, history: History, row: int, inventory: Inventory) -> Finding | None:
        first, latest = (history.numbers[name][row] for name in ("first_variance", "variance"))
        if is_pretrained(inventory) and first / 1e4 <= latest <= first * 1e4:
            return None
        if history.has_lasted("high", self.patience)[row]:
            start, verdict, bound = (
                history.since("high", row),
                "too wide",
                f"above {self.max_threshold:g}",
            )
            advice = "Normalise its inputs, or start with smaller weights."
        else:
            start, verdict = history.since("low", row), "nearly constant"
            bound = f"below {self.min_threshold:g}"
            advice = "Check that its inputs vary, and that its weights are not tiny."
        subject = history.subject(row)
        return self._report(
            subject,
            start,
            f"{subject.label} has been {verdict} since {subject.when(start)}: its variance is"
            f" {history.numbers['variance'][row]:.3g}, {bound}. {advice}",
        )


@dataclass(frozen=True, kw_only=True)
class AllZero(TableRule):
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

    def _update(self, history: History, window: Window, inventory: Inventory) -> None:
        zeros, numel, usable = window["zeros"], window["numel"], window.usable("zeros")
        history.add(window, usable, zeros=zeros, numel=numel)
        history.add_streak("zero", window, usable, zeros / numel >= self.threshold)

    def _suspects(self, history: History) -> Flags:
        # One step is not enough, because many layers start at zero on purpose.
        return history.has_lasted("zero", self.patience) & (history.count > 1)

    def _inspect(self, history: History, row: int, inventory: Inventory) -> Finding | None:
        subject, start = history.subject(row), history.since("zero", row)
        tensor = subject.tensor
        is_float = "float" in tensor.dtype(
            int(history.last_step[row]), subject.mode, subject.worker
        )
        if self.regex is None and _may_be_zero(
            tensor, is_float, history.was_once_good("zero", row), inventory
        ):
            return None
        advice = {
            "gradient": "Look for a dead layer, or a product with zero, before or after it.",
            "parameter": "Check how it is initialised, and that the optimizer holds it.",
            "output": "Check the layer's inputs, and any mask or scale that it applies.",
        }.get(tensor.kind, "Check the code that loads or makes it.")
        zeros, numel = history.numbers["zeros"][row], history.numbers["numel"][row]
        return self._report(
            subject,
            start,
            f"{subject.label} has been zero since {subject.when(start)}: {zeros:.0f} of"
            f" its {numel:.0f} values are 0. {advice}",
        )


def _may_be_zero(tensor: Tensor, is_float: bool, was_nonzero: bool, inventory: Inventory) -> bool:
    if not is_float:
        # A few batches in a row may hold only class 0, but not all of them.
        is_class = any(tensor in inventory.named(one) for one in (LABELS, PREDICTIONS))
        return tensor.kind in ("input", "output") or (is_class and was_nonzero)
    if tensor.kind == "parameter" and "gradient" in inventory.kinds:
        # One that is not trained is zero on purpose, such as a mask token that the task never uses.
        return inventory.counterpart(tensor, "gradient") is None
    if tensor.kind != "output" or was_nonzero:
        return False
    # A further output is often a mask or a bias that the layer hands on, as in T5.
    place = tensor.layer, tensor.call
    return tensor is not next(t for t in inventory.of_kind("output") if (t.layer, t.call) == place)
