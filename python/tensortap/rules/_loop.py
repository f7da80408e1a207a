"""Rules for a training loop that lacks a step, or leaves some parameters out."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from tensortap._finding import Finding
from tensortap._query.tensor import Tensor
from tensortap.rules._base import BuiltInRule, Inventory, MissingDataError, NoSubject
from tensortap.rules._unchanged import Unchanged, find_unchanged, name_parameters

# Stock models have these, and use them only for some tasks.
_OPTIONAL = re.compile(r"(^|\.)(pooler\.|mask_token$|masked_spec_embed$|mask_emb$)")
_HALF_PRECISION = ("float16", "bfloat16")


def _stored(rule: BuiltInRule, inventory: Inventory) -> list[Finding]:
    """Return what the recorder has seen of the loop itself."""
    found = [one for one in inventory.trial._run.findings() if one.rule == rule.name]
    return found[:1] if found or inventory.trainable else NoSubject("it saw no torch model train")


def _has_gradient(parameter: Tensor, inventory: Inventory) -> bool:
    return inventory.counterpart(parameter, "gradient") is not None


@dataclass(frozen=True, kw_only=True)
class GradientsNotCleared(BuiltInRule):
    """Finds a loop that never calls `zero_grad`, so that its gradients add up across updates.

    Example:
        >>> findings = trial.check(tt.rules.GradientsNotCleared())
    """

    def _check(self, inventory: Inventory) -> list[Finding]:
        found = _stored(self, inventory)
        if not found and inventory.keep("is sharded", lambda: _is_sharded(inventory)):
            return NoSubject("the model is sharded")
        return found


def _is_sharded(inventory: Inventory) -> bool:
    mode, worker = inventory.training_mode, inventory.workers[0] if inventory.workers else ""
    for parameter in inventory.trainable[:1] if len(inventory.workers) > 1 else ():
        for step in parameter.steps(mode)[:1]:
            if worker in parameter.workers(step, mode):
                return (parameter._placement(step, mode, worker) or (0, 0))[1] > 1
    return False


@dataclass(frozen=True, kw_only=True)
class TrainingInEvalMode(BuiltInRule):
    """Finds a model that is trained in eval mode, as it is after a forgotten `model.train()`.

    Example:
        >>> findings = trial.check(tt.rules.TrainingInEvalMode())
    """

    def _check(self, inventory: Inventory) -> list[Finding]:
        return _stored(self, inventory)


@dataclass(frozen=True, kw_only=True)
class OptimizerNeverStepped(BuiltInRule):
    """Finds a loop that computes gradients, but never calls `optimizer.step()`.

    Example:
        >>> findings = trial.check(tt.rules.OptimizerNeverStepped())
    """

    def _check(self, inventory: Inventory) -> list[Finding]:
        if (found := _stored(self, inventory)) or inventory.optimized:
            return list(found)
        unchanged = find_unchanged(inventory)
        if unchanged is None or not unchanged.is_everything:
            return found if unchanged is None else []
        # The action "skip" and a GradScaler leave out each update that has a NaN.
        if inventory.trial.first_nonfinite() is not None:
            return []
        message = (
            f"no parameter has changed {unchanged.when}, although they get gradients. Call"
            " optimizer.step() after backward(). If you do, check that the optimizer holds this"
            " model's parameters, and that its learning rate is not 0."
        )
        return [unchanged.finding(self, None, message)]


@dataclass(frozen=True, kw_only=True)
class NoGradient(BuiltInRule):
    """Finds trainable parameters that get no gradient, or that get one but are in no optimizer.

    Example:
        >>> findings = trial.check(tt.rules.NoGradient())
    """

    def _check(self, inventory: Inventory) -> list[Finding]:
        # The default options save the gradients, so a run of those that has none has had none.
        has_defaults = any("model_inputs" in one._collections for one in inventory.of_kind("input"))
        can_tell = "gradient" in inventory.kinds or (has_defaults and inventory.optimized)
        if "parameter" not in inventory.kinds or not can_tell:
            raise MissingDataError(f'{self.name} needs the collections "weights" and "gradients".')
        if (unchanged := find_unchanged(inventory)) is None:
            return NoSubject("it needs weights that were saved over more steps")
        return [
            *self._without_gradient(unchanged, inventory),
            *self._without_optimizer(unchanged, inventory),
        ]

    def _without_gradient(self, unchanged: Unchanged, inventory: Inventory) -> list[Finding]:
        # A teacher or a target network often requires gradients, but no optimizer holds it.
        parameters = [
            one
            for one in unchanged.parameters
            if not _has_gradient(one, inventory)
            and (one.name in inventory.optimized or not inventory.optimized)
            and not _OPTIONAL.search(one.name)
        ]
        if not parameters:
            return []
        message = (
            f"no gradient has come {unchanged.when} for {name_parameters(parameters, inventory)}."
            " The loss does not depend on them: look for detach(), .data or torch.no_grad() after"
            " them, or for a layer that forward leaves out. If they should stay as they are, set"
            " requires_grad to False."
        )
        return [unchanged.finding(self, parameters[0], message)]

    def _without_optimizer(self, unchanged: Unchanged, inventory: Inventory) -> list[Finding]:
        parameters = [
            one for one in unchanged.with_gradients if one.name not in inventory.optimized
        ]
        if not inventory.optimized:  # Then only a change that is missing shows it.
            parameters = [
                one for one in parameters if unchanged.dtype_of(one) not in _HALF_PRECISION
            ]
            if unchanged.is_everything or not unchanged.has_matrix(parameters):
                return []
        if not parameters:
            return []
        cause = (
            "are in no optimizer that steps"
            if inventory.optimized
            else "seem to be in no optimizer"
        )
        message = (
            f"{name_parameters(parameters, inventory)} {cause}: they get gradients, but have not"
            f" changed {unchanged.when}. Make the optimizer after the model's last change, and give"
            " it these too. If they should stay as they are, set requires_grad to False."
        )
        return [unchanged.finding(self, parameters[0], message)]


@dataclass(frozen=True, kw_only=True)
class UpdatesRoundAway(BuiltInRule):
    """Finds weights in bfloat16 or float16 whose updates are too small to change them.

    Args:
        threshold: The fraction of the weights that a typical update must leave as they were.

    Example:
        >>> findings = trial.check(tt.rules.UpdatesRoundAway(threshold=0.5))
    """

    threshold: float = 0.8

    _fractions = ("threshold",)
    _advice = (
        "Half precision has too few digits for updates so much smaller than the weights. Keep the"
        " weights in float32 and use autocast, or use an optimizer with stochastic rounding."
    )

    def _check(self, inventory: Inventory) -> list[Finding]:
        if "parameter" not in inventory.kinds:
            raise MissingDataError(f'{self.name} needs the collection "weights".')
        unchanged = find_unchanged(inventory)
        stuck = [
            one
            for one in (unchanged.with_gradients if unchanged else ())
            if unchanged
            and unchanged.dtype_of(one) in _HALF_PRECISION
            and (
                one.name in inventory.optimized
                or not (inventory.optimized or unchanged.is_everything)
            )
        ]
        if not stuck and "vitals/unchanged_weights" not in inventory.by_name:
            return []
        rates = _values("vitals/lr", inventory)
        latest = list(rates.values())[-2:]
        if len(latest) == 2 and latest[0] < latest[1] == max(rates.values()):
            return NoSubject("the learning rate is still rising")
        # Updates are meant to be tiny during a warm-up, and at the end of a decay.
        least_rate = max(rates.values(), default=0) / 2
        shares = {
            step: share
            for step, share in _values("vitals/unchanged_weights", inventory).items()
            if rates.get(step, np.inf) > least_rate
        }
        steps = list(shares)[:8]
        if (
            len(steps) > 2
            and (share := float(np.median([shares[one] for one in steps]))) >= self.threshold
        ):
            mode = inventory.training_mode
            message = (
                f"the updates round to nothing: from {mode.name.lower()} step {steps[0]} on, a"
                f" typical one left {share:.0%} of the weights that had a gradient exactly as they"
                f" were. {self._advice}"
            )
            return [self.finding(None, steps[0], message, mode=mode)]
        if not stuck or unchanged is None:
            return []
        message = (
            f"the updates of {name_parameters(stuck, inventory)} round to nothing: they get"
            f" gradients, but have not changed {unchanged.when}. {self._advice}"
        )
        return [unchanged.finding(self, stuck[0], message)]


def _values(name: str, inventory: Inventory) -> dict[int, float]:
    if name not in inventory.by_name:
        return {}
    table = inventory.query([name], inventory.training_mode).table()._load(["mean"])
    pairs = zip(table.steps, table["mean"].ravel().tolist(), strict=True)
    return {step: value for step, value in pairs if np.isfinite(value)}
