"""Rules for parameters whose gradients or updates are too small or too large."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from tensortap._finding import Finding
from tensortap._modes import is_training
from tensortap._query.nonfinite import Masks
from tensortap._query.table import Flags, Numbers, Table
from tensortap._query.tensor import Tensor
from tensortap._text import printable
from tensortap.rules._base import (
    Inventory,
    MissingDataError,
    Result,
    Subject,
    is_bias,
    mean_magnitude_at,
)
from tensortap.rules._history import History, Window, last_true
from tensortap.rules._pretrained import is_pretrained
from tensortap.rules._scan import TableRule
from tensortap.rules._unchanged import NEGLIGIBLE_GRADIENT

# A parameter must stay the same for this fraction of the run. Shorter pauses are normal with
# gradient accumulation or a decayed learning rate.
_SHORTEST_PAUSE = 0.25


@dataclass(frozen=True, kw_only=True)
class UnchangedTensor(TableRule):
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
    _also_reads = ("min", "max", "l1")
    _collection = "weights"

    def _wants(self, tensor: Tensor, inventory: Inventory) -> bool:
        if tensor.kind != "parameter":
            return False
        can_tell = "gradient" in inventory.kinds and not self.include_frozen
        return not can_tell or inventory.counterpart(tensor, "gradient") is not None

    def _update(self, history: History, window: Window, inventory: Inventory) -> None:
        # The run's last step is not known yet. Numbers within rtol of it are this close together.
        rtol = 2 * self.rtol / (1 - self.rtol) if self.rtol < 1 else np.inf
        self._compare_with_last(history, window, rtol)

    def _compare_with_last(self, history: History, window: Window, rtol: float) -> None:
        usable = window.usable(*self._needs)
        columns = {name: window[name] for name in (*self._needs, *self._also_reads)}
        last = last_true(usable)
        same, goes_on = usable.copy(), np.full(len(usable), True)
        for name, column in columns.items():
            latest = column[np.arange(len(column)), last]
            same &= _is_close(column, latest[:, None], rtol)
            goes_on &= _is_close(history.numbers[name], latest, rtol)
        history.streaks["same"].length[(last >= 0) & ~goes_on] = 0
        history.add(window, usable, **columns)
        history.add_streak("same", window, usable, same)
        # An Inf in these steps belongs to a mask, which is meant to stay the same.
        history.add_first("mask", window, usable & (window["isinf"] > 0))

    def _suspects(self, history: History) -> Flags:
        pause = history.last_step - history.streaks["same"].start
        is_long = pause >= _SHORTEST_PAUSE * (history.last_step - history.first_step)
        can_tell = (
            is_training(history.mode) & (history.count > 1) & np.isnan(history.numbers["mask"])
        )
        suspects: Flags = history.has_lasted("same", max(self.patience, 2)) & is_long & can_tell
        return suspects

    def _inspect(self, history: History, row: int, inventory: Inventory) -> Finding | None:
        subject = history.subject(row)
        if self.rtol > 0:  # Now the last step is known, so compare all steps with it.
            table = inventory.query([subject.tensor.name], subject.mode, subject.worker).table()
            history, row = History([subject.tensor], subject.mode, subject.worker), 0
            window = Window.of(table, Masks().nonfinite(table, [subject.tensor]))
            self._compare_with_last(history, window, self.rtol)
            if not self._suspects(history)[row]:
                return None
        start, last = history.since("same", row), int(history.last_step[row])
        has_changed = history.was_once_good("same", row)
        gradient = inventory.counterpart(subject.tensor, "gradient")
        place = last, subject.mode, subject.worker
        size = None if gradient is None else mean_magnitude_at(gradient, *place)
        if self.regex is not None and subject.tensor.kind != "parameter":
            evidence, advice = "", "Check the code that should change it."
        elif size is None:
            if has_changed and "gradient" in inventory.kinds and not self.include_frozen:
                return None
            evidence = ", and no gradient of it was recorded"
            advice = "Check requires_grad, look for a detach(), and see that the optimizer has it."
        elif size < NEGLIGIBLE_GRADIENT:
            # It has converged, or is a bias that a normalisation or a softmax cancels.
            if has_changed or is_bias(subject.tensor):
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
            subject,
            start,
            f"{subject.label} has not changed since {subject.when(start)}: it is the same at step"
            f" {last}{evidence}. {advice}",
        )


def _is_close(numbers: Numbers, latest: Numbers, rtol: float) -> Flags:
    """A statistic that was not saved counts as the same."""
    close = numbers == latest if rtol == 0 else ~(np.abs(numbers - latest) > rtol * np.abs(latest))
    same: Flags = close | np.isnan(latest)
    return same


@dataclass(frozen=True, kw_only=True)
class WeightUpdateRatio(TableRule):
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

    def _update(self, history: History, window: Window, inventory: Inventory) -> None:
        weights = [_weight_of(tensor, inventory) for tensor in history.tensors]
        table = window.table
        query = replace(table._query, names=[w.name if w else "" for w in weights], after=None)
        norms = Table(query, table._steps, table._segments)._load(["l2", "isnan", "isinf", "numel"])
        is_distorted = (norms["isnan"] > 0) | (norms["isinf"] > 0) | (norms["numel"] == 0)
        usable = window.usable("l2") & np.isfinite(norms["l2"]) & ~is_distorted
        ratio = window["l2"] / norms["l2"]
        history.add(window, usable)
        history.add_first("first", window, usable, first_norm=norms["l2"])
        history.add_first("large", window, usable & (ratio > self.large_threshold), ratio=ratio)
        history.add_streak("small", window, usable, ratio < self.small_threshold)
        highest = history.numbers["highest"]
        np.fmax(highest, np.where(usable, ratio, -np.inf).max(axis=1), out=highest)

    def _suspects(self, history: History) -> Flags:
        # A warm-up starts with tiny updates, and a converged run ends with them.
        is_small = (history.streaks["small"].length == history.count) & (history.count > 1)
        # Any update is large compared with a weight that starts at zero.
        has_size = history.numbers["first_norm"] > 0
        suspects: Flags = ((history.numbers["large"] >= 0) | is_small) & has_size
        return suspects

    def _inspect(self, history: History, row: int, inventory: Inventory) -> Finding | None:
        subject, numbers = history.subject(row), history.numbers
        name = printable((_weight_of(subject.tensor, inventory) or subject.tensor).name)
        if numbers["large"][row] >= 0:
            step = int(numbers["large"][row])
            return self._report(
                subject,
                step,
                f"the update of {name} at {subject.when(step)} was {numbers['ratio'][row]:.3g}"
                " times as large as the weight itself; a usual ratio is near 0.001. Lower the"
                " learning rate, warm it up, or clip the gradients.",
            )
        step = int(history.first_step[row])
        return self._report(
            subject,
            step,
            f"the updates of {name} have been too small since {subject.when(step)}: at most"
            f" {numbers['highest'][row]:.3g} of the weight, where a usual ratio is near 0.001."
            " Raise the learning rate, or find out why its gradient is small.",
        )


def _weight_of(tensor: Tensor, inventory: Inventory) -> Tensor | None:
    return inventory.counterpart(tensor, "parameter") if tensor.kind == "update" else None


@dataclass(frozen=True, kw_only=True)
class VanishingGradient(TableRule):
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

    def _prepare(self, window: Window) -> bool:
        # Average over the nonzero elements only, since an embedding's gradient is mostly zeros.
        size = window["l1"] / np.maximum(window["numel"] - window["zeros"], 1)
        has_size = window.has(*self._needs)
        if window.lacks(size):
            size = np.where(np.isnan(size), window["abs_mean"], size)
            has_size = has_size | window.has("abs_mean")
        window["size"] = size
        return bool(has_size.any())

    def _update(self, history: History, window: Window, inventory: Inventory) -> None:
        size, usable = window["size"], window.usable("size")
        history.add(window, usable, size=size)
        history.add_first("first", window, usable & (size > 0), first_size=size)
        history.add_streak("small", window, usable, size < self.threshold)
        history.add_streak("zero", window, usable, size == 0)

    def _suspects(self, history: History) -> Flags:
        # all_zero reports exact zeros.
        is_not_zero = history.streaks["zero"].length < history.streaks["small"].length
        return history.has_lasted("small", self.patience) & is_not_zero

    def _inspect(self, history: History, row: int, inventory: Inventory) -> Finding | None:
        subject, start = history.subject(row), history.since("small", row)
        size = history.numbers["size"][row]
        step = int(history.last_step[row])
        last = _first_gradient(subject, step, _gradients_of_weights(inventory))
        if history.was_once_good("small", row) and not size < self.ratio * last:
            return None
        if is_pretrained(inventory) and not size < history.numbers["first_size"][row] / 1000:
            return None
        # A side branch, such as DeBERTa's positions, may get just enough for Adam to train it. The
        # gradient has not vanished if it still reaches the first layer.
        if size > self.threshold / 100 and self.regex is None:
            first = _first_gradient(subject, step, reversed(_gradients_of_weights(inventory)))
            if first > 100 * self.threshold:
                return None
        beside = f", against {last:.2g} in the last layer" if last > 10 * size else ""
        return self._report(
            subject,
            start,
            f"{subject.label} has been vanishing since {subject.when(start)}: its mean magnitude is"
            f" {size:.2g}{beside}. Add residual connections or normalisation, use ReLU or GELU"
            " in place of Sigmoid and Tanh, or start with larger weights.",
        )


def _gradients_of_weights(inventory: Inventory) -> list[Tensor]:
    """Tensors are listed in execution order, so the last layer's gradient comes first."""
    return inventory.keep(
        "gradients of weights", lambda: [t for t in inventory.of_kind("gradient") if not is_bias(t)]
    )


def _first_gradient(subject: Subject, step: int, gradients: Iterable[Tensor]) -> float:
    """Return the mean magnitude of the first one that was saved at this step."""
    for gradient in gradients:
        if (size := mean_magnitude_at(gradient, step, subject.mode, subject.worker)) is not None:
            return size
    return 0.0
