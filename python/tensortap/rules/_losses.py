"""Rules for losses that do not fall, or fall only on the training data."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

import numpy as np

from tensortap._arguments import Regex
from tensortap._finding import Finding
from tensortap._query.table import Numbers
from tensortap.rules._base import BuiltInRule, Inventory, NoSubject, has_lasted
from tensortap.rules._loss_values import Loss, Validations, evaluations, training_losses
from tensortap.rules._pretrained import is_pretrained

_STANDARD_ERRORS = 3
# A pretrained model starts near its best loss, so a fall takes this many times as long to show.
_PATIENCE_IF_PRETRAINED = 10
_ADVERSARIAL = re.compile(
    r"(?<![a-z])(d|g|disc|discriminator|gen|generator|critic|actor|policy|adv|adversarial)(?![a-z])",
    re.IGNORECASE,
)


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

    def _check(self, inventory: Inventory) -> list[Finding]:
        losses = [
            loss
            for loss in training_losses(inventory, self.name, self.regex)
            if len(loss.steps) >= min(self.num_steps, 8)
            and loss.steps[-1] - loss.steps[0] + 1 >= max(self.num_steps, 2)
        ]
        stuck = [loss for loss in losses if not self._has_fallen(loss.means)]
        if len(stuck) < len(losses) and self.regex is None:
            return []
        if not losses:
            return NoSubject(f"it needs a loss over {self.num_steps} steps")
        if self.regex is None:
            if any(loss.is_named(_ADVERSARIAL) for loss in stuck):
                return NoSubject("the losses of GANs and of reinforcement learning need not fall")
            enough = _PATIENCE_IF_PRETRAINED * self.num_steps
            if is_pretrained(inventory) and all(
                loss.steps[-1] - loss.steps[0] + 1 < enough for loss in stuck
            ):
                return NoSubject(f"a pretrained model's loss may take {enough} steps to fall")
        return [self._describe(loss) for loss in stuck]

    def _has_fallen(self, loss: Numbers) -> bool:
        quarter = max(len(loss) // 4, 1)
        loss = np.minimum(loss, loss[:quarter].max())  # One spike must not outweigh all the rest.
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

    def _describe(self, stuck: Loss) -> Finding:
        subject, steps, loss = stuck.subject, stuck.steps, stuck.means
        quarter = max(len(loss) // 4, 1)
        late, peak = loss[-quarter:].mean(), int(loss.argmax())
        has_spiked = loss[peak] > 3 * max(abs(loss[0]), abs(late))
        spike = f", rose to {loss[peak]:.4g} at step {steps[peak]}" if has_spiked else ""
        return self._report(
            subject,
            steps[0],
            f"{subject.label} has not fallen since {subject.when(steps[0])}: it began at"
            f" {loss[0]:.4g}{spike}, and averaged {late:.4g} over steps {steps[-quarter]} to"
            f" {steps[-1]}. Check the learning rate, that optimizer.step() is called, and that"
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

    def _check(self, inventory: Inventory) -> list[Finding]:
        return [
            f for one in evaluations(inventory, self.name, self.regex) if (f := self._inspect(one))
        ]

    def _inspect(self, rounds: Validations) -> Finding | None:
        subject, training, validation = rounds.subject, rounds.training, rounds.validation
        allowed = np.maximum(
            self.ratio_threshold * np.abs(training), self.min_gap * rounds.first_loss
        )
        good = np.flatnonzero(~(validation - training > allowed))
        start = int(good[-1]) + 1 if len(good) else 0
        if not has_lasted(len(training) - start, len(training), self.patience):
            return None
        # A model that has not learned the training data has not overfitted it.
        if not training[-1] < rounds.first_loss:
            return None
        step = rounds.steps[start]
        return self._report(
            subject,
            step,
            f"the model has been overfitting since {subject.when(step)}: {subject.label} is"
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

    def _check(self, inventory: Inventory) -> list[Finding]:
        return [
            f for one in evaluations(inventory, self.name, self.regex) if (f := self._inspect(one))
        ]

    def _inspect(self, rounds: Validations) -> Finding | None:
        subject, training, validation = rounds.subject, rounds.training, rounds.validation
        best = int(validation.argmin())
        lowest, later = validation[best], validation[best + 1 :]
        allowed = max(self.delta * abs(lowest), self.min_rise * rounds.first_loss)
        if not (
            len(later) >= self.patience
            and later[-self.patience :].min() - lowest > allowed
            and training[-1] <= training[best]
        ):
            return None
        step = rounds.steps[best]
        return self._report(
            subject,
            step,
            f"training past {subject.when(step)} has made the model worse: {subject.label} rose"
            f" in validation from {lowest:.3g} to {later[-1]:.3g} at step {rounds.steps[-1]},"
            f" while the training loss went from {training[best]:.3g} to"
            f" {training[-1]:.3g}. Stop early, and keep the checkpoint of that step.",
        )
