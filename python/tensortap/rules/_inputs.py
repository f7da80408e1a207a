"""The rule for a model's input that is far from a mean of 0 and a deviation of 1."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from tensortap._finding import Finding
from tensortap._query.table import Flags
from tensortap._query.tensor import Tensor
from tensortap.rules._base import Inventory, NoSubject, Result, Subject, reductions_at
from tensortap.rules._history import History, Window
from tensortap.rules._scan import TableRule

_NO_FEATURES = re.compile("mask|label|target|time|pos|len|_ids|past|cache", re.IGNORECASE)


def _root_mean_square(tensor: Tensor, step: int, subject: Subject) -> float:
    numbers = reductions_at(tensor, step, subject.mode, subject.worker)
    return math.hypot(numbers.get("mean", math.nan), numbers.get("std", math.nan))


@dataclass(frozen=True, kw_only=True)
class UnnormalizedInput(TableRule):
    """Finds a model whose first input is large, and reaches its first layer like that.

    Args:
        threshold: The input's root mean square must be above this.
        patience: How many of the last saved steps must show the fault.
        regex: Check the tensors that match this pattern, in place of the rule's own choice.

    Example:
        >>> findings = trial.check(tt.rules.UnnormalizedInput(threshold=3))
    """

    threshold: float = 10.0
    patience: int = 3

    _needs = ("mean", "std")
    _also_reads = ("min", "max")
    _collection = "model_inputs"

    def _wants(self, tensor: Tensor, inventory: Inventory) -> bool:
        return tensor in inventory.keep("first inputs", lambda: _first_inputs(inventory))

    def _without_data(self, inventory: Inventory, chosen: set[str]) -> Result:
        if chosen or self.regex is not None:
            return super()._without_data(inventory, chosen)
        return NoSubject('the collection "model_inputs" has no floating-point features')

    def _update(self, history: History, window: Window, inventory: Inventory) -> None:
        usable, size = (
            window.usable(*self._needs),
            (window["mean"] ** 2 + window["std"] ** 2) ** 0.5,
        )
        history.add(
            window, usable, size=size, **{n: window[n] for n in (*self._needs, *self._also_reads)}
        )
        history.add_streak("large", window, usable, size > self.threshold)

    def _suspects(self, history: History) -> Flags:
        # The steps around one bad batch are saved too, and that is a spike.
        suspects: Flags = history.has_lasted("large", self.patience) & (
            2 * history.streaks["large"].length >= history.count
        )
        return suspects

    def _inspect(self, history: History, row: int, inventory: Inventory) -> Finding | None:
        subject, start = history.subject(row), history.since("large", row)
        numbers = {name: values[row] for name, values in history.numbers.items()}
        if self.regex is None and self._is_scaled_down(subject, start, inventory):
            return None
        return self._report(
            subject,
            start,
            f"{subject.label} is not normalised, as of {subject.when(start)}: it has the mean"
            f" {numbers['mean']:.3g} and the deviation {numbers['std']:.3g}, and ranges from"
            f" {numbers['min']:.3g} to {numbers['max']:.3g}. Scale each feature to a mean near 0"
            " and a deviation near 1, or as a pretrained model's own preprocessing does.",
        )

    def _is_scaled_down(self, subject: Subject, step: int, inventory: Inventory) -> bool:
        """A model may normalise its input itself, before or in its first layer with parameters."""
        size = _root_mean_square(subject.tensor, step, subject)
        for tensor in inventory.after(subject.tensor):
            if tensor.kind == "output" and tensor.layer in inventory.layers_with_parameters:
                return _root_mean_square(tensor, step, subject) < max(self.threshold / 5, size / 20)
        return False


def _first_inputs(inventory: Inventory) -> set[Tensor]:
    """Later inputs are often time steps, masks or targets, which have their own scales."""
    first: dict[str | None, Tensor] = {}
    for tensor in inventory.of_kind("input"):
        is_of_model = "model_inputs" in tensor._collections or (
            tensor.layer == tensor.layer_class and tensor.layer not in _loss_layers(inventory)
        )
        if is_of_model and tensor.call == 0 and not _NO_FEATURES.search(tensor._key):
            first.setdefault(tensor.layer, tensor)
    return {one for one in first.values() if "float" in one.dtype(one.steps()[0])}


def _loss_layers(inventory: Inventory) -> set[str | None]:
    return inventory.keep(
        "loss layers",
        lambda: {t.layer for t in inventory.tensors if t._is_loss and t._key != "output_loss"},
    )
