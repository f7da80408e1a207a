"""Rules for activation layers that no longer pass a gradient."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, replace

import numpy as np

from tensortap._errors import DamagedValueError
from tensortap._finding import Finding
from tensortap._modes import modes
from tensortap._query.table import Flags, Table
from tensortap._query.tensor import Tensor
from tensortap.rules._base import Inventory, Subject, reductions_at
from tensortap.rules._history import History, Window
from tensortap.rules._pretrained import is_pretrained
from tensortap.rules._scan import TableRule

# If a batch has fewer values per unit than this, a unit can be zero in all of them by chance.
_FEWEST_SAMPLES = 8
_MAY_END_IN_RELU = ("dense", "conv1d", "conv2d", "conv3d", "activation")


def _function_of(tensor: Tensor, inventory: Inventory) -> str:
    """Return the function that has given the tensor, or else its layer's class, in lower case."""
    if tensor.kind == "activation":
        return tensor._key.partition("_")[0]
    # A layer of Keras may have both. Only the activation has its channels where torch has them.
    declared = inventory.keep(
        "activations", lambda: {t.layer for t in inventory.of_kind("activation")}
    )
    is_own = tensor.kind == "output" and tensor.layer not in declared
    return (tensor.layer_class or "").lower() if is_own else ""


@dataclass(frozen=True, kw_only=True)
class DeadRelu(TableRule):
    """Finds a ReLU, GELU or Hardswish whose units are zero for the whole batch.

    It also sees `F.relu`, `torch::relu`, and the activations of Keras's and MXNet's layers.

    Args:
        threshold: The fraction of the units that must be dead.
        patience: How many of the last saved steps must show the fault.
        regex: Check the tensors that match this pattern, in place of the rule's own choice.

    Example:
        >>> findings = trial.check(tt.rules.DeadRelu(threshold=0.5))
    """

    threshold: float = 0.8
    patience: int = 3

    _fractions = ("threshold",)
    _needs = ("dead_units",)
    _collection = "outputs"
    _lack = "it saw no ReLU"

    def _wants(self, tensor: Tensor, inventory: Inventory) -> bool:
        ends = ("relu", "relu6", "gelu", "geluactivation", "hardswish", "threshold")
        function = _function_of(tensor, inventory)
        if function not in _MAY_END_IN_RELU:
            return function.endswith(ends)
        # Without the collection "activations", such a layer's ReLU shows only in this reduction.
        with contextlib.suppress(DamagedValueError):
            first = tensor.steps(modes.GLOBAL)[0]
            return "dead_units" in tensor._describe(first, modes.GLOBAL, None).reductions
        return False

    def _prepare(self, window: Window) -> bool:
        """Compute `dead_units` from the raw values, if only those were saved."""
        if (computable := np.isnan(window["dead_units"]) & (window["_is_raw"] == 1)).any():
            table = window.table
            query = replace(table._query, names=window.names, computes_from_raw=True)
            computed = Table(query, table._steps, table._segments)._load(self._needs)
            window["dead_units"] = computed["dead_units"]
        return bool(computable.any()) or super()._prepare(window)

    def _update(self, history: History, window: Window, inventory: Inventory) -> None:
        dead, usable = window["dead_units"], window.usable("dead_units")
        history.add(window, usable, dead=dead)
        history.add_first("first", window, usable, first_dead=dead)
        history.add_streak("mostly", window, usable, dead >= self.threshold)
        history.add_streak("wholly", window, usable, dead >= 1)

    def _suspects(self, history: History) -> Flags:
        return history.has_lasted("mostly", self.patience)

    def _inspect(self, history: History, row: int, inventory: Inventory) -> Finding | None:
        subject, dead = history.subject(row), history.numbers["dead"][row]
        last = subject.tensor._describe(int(history.last_step[row]), subject.mode, subject.worker)
        shape = last.shape or (1,)
        units = shape[1 if len(shape) in (4, 5) else -1]
        streak = "mostly" if math.prod(shape) >= _FEWEST_SAMPLES * units else "wholly"
        if not history.has_lasted(streak, self.patience)[row]:
            return None
        # A pretrained model uses few of its units for any one batch.
        had_many_more = 1 - dead < (1 - history.numbers["first_dead"][row]) / 10
        if is_pretrained(inventory) and not (
            had_many_more or history.has_lasted("wholly", self.patience)[row]
        ):
            return None
        if subject.tensor.kind == "activation" and _is_part_of_loss(subject.tensor, inventory):
            return None
        start = history.since(streak, row)
        return self._report(
            subject,
            start,
            f"{subject.label} has been dead since {subject.when(start)}: {round(dead * units)} of"
            f" its {units} units ({dead:.0%}) are zero for the whole batch, and pass no"
            " gradient. Lower the learning rate, check the bias of the layer before it, or use"
            " LeakyReLU.",
        )


@dataclass(frozen=True, kw_only=True)
class SaturatedActivation(TableRule):
    """Finds a Tanh or Sigmoid whose outputs sit at its limits.

    Args:
        threshold: The mean slope must be below this fraction of the function's steepest slope.
        patience: How many of the last saved steps must show the fault.
        regex: Check the tensors that match this pattern, in place of the rule's own choice.

    Example:
        >>> findings = trial.check(tt.rules.SaturatedActivation(threshold=0.05))
    """

    threshold: float = 0.1
    patience: int = 3

    _fractions = ("threshold",)
    _needs = ("mean", "l2")
    _collection = "outputs"
    _lack = "it saw no Tanh or Sigmoid layer"

    def _wants(self, tensor: Tensor, inventory: Inventory) -> bool:
        return _function_of(tensor, inventory) in ("tanh", "sigmoid")

    def _update(self, history: History, window: Window, inventory: Inventory) -> None:
        # Both slopes are quadratic in the output y, so two moments give their exact mean:
        # 1 - y^2 for tanh, and y - y^2, at most 1/4, for the sigmoid.
        square = window["l2"] ** 2 / window["numel"]
        is_sigmoid = history.flags(
            lambda tensor: "sigmoid" in f"{tensor.layer_class} {tensor._key}".lower()
        )
        slope = np.where(is_sigmoid, 4 * (window["mean"] - square), 1 - square)
        usable = window.usable(*self._needs)
        history.add(window, usable, slope=slope, l2=window["l2"])
        history.add_first("first", window, usable, first_slope=slope)
        history.add_streak("flat", window, usable, slope < self.threshold)

    def _suspects(self, history: History) -> Flags:
        return history.has_lasted("flat", self.patience)

    def _inspect(self, history: History, row: int, inventory: Inventory) -> Finding | None:
        subject, start = history.subject(row), history.since("flat", row)
        last = int(history.last_step[row]), history.numbers["l2"][row]
        # A classifier that has become confident saturates its last layer, which is no fault.
        if history.was_once_good("flat", row) and _is_prediction(subject, *last, inventory):
            return None
        slope = max(history.numbers["slope"][row], 0)
        if is_pretrained(inventory) and not slope < history.numbers["first_slope"][row] / 10:
            return None
        return self._report(
            subject,
            start,
            f"{subject.label} has been saturated since {subject.when(start)}: its values sit at the"
            f" limits, where the mean slope is {slope:.1%} of the steepest. Normalise"
            " its inputs, start with smaller weights, or lower the learning rate.",
        )


def _later_outputs(tensor: Tensor, inventory: Inventory) -> list[Tensor]:
    return [one for one in inventory.after(tensor) if one.kind == "output"]


def _is_part_of_loss(tensor: Tensor, inventory: Inventory) -> bool:
    """The ReLU of a hinge loss is zero once the model has learned its task."""
    later = _later_outputs(tensor, inventory)
    of_this_call = [one for one in later if one.call == tensor.call and one.layer != tensor.layer]
    feeds_layer = any(one.layer in inventory.layers_with_parameters for one in of_this_call)
    return not feeds_layer and any(
        one._is_loss or not one.shape(one.steps()[0]) for one in later[:1]
    )


def _is_prediction(subject: Subject, step: int, l2: float, inventory: Inventory) -> bool:
    """Return whether no layer with parameters runs later, or the model returns these values."""
    if subject.tensor.kind not in ("output", "activation") or subject.tensor._is_loss:
        return False
    later = [one for one in _later_outputs(subject.tensor, inventory) if not one._is_loss]
    with_parameters = inventory.layers_with_parameters
    if not later or (with_parameters and all(t.layer not in with_parameters for t in later)):
        return True
    last = reductions_at(later[-1], step, subject.mode, subject.worker)
    return math.isclose(last.get("l2", math.nan), l2, rel_tol=1e-6)
