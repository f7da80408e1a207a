"""Finds a run's training and validation losses, and keeps their values for the rules."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tensortap import _store
from tensortap._arguments import Regex
from tensortap._modes import modes
from tensortap._query import nonfinite
from tensortap._query.table import Integers, Numbers
from tensortap.rules._base import Inventory, MissingDataError, Subject
from tensortap.rules._history import Window

# Only its name tells whether a saved scalar is a training or a validation loss.
_VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation|eval|test|dev)(?![a-z])", re.IGNORECASE)
_TRAINING = re.compile(r"(?<![a-z])(train|training)(?![a-z])", re.IGNORECASE)


class Loss:
    """The mean of one loss at each step at which it is finite."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.steps: Integers = np.zeros(0, np.int64)
        self.global_steps: Numbers = np.zeros(0)
        self.means: Numbers = np.zeros(0)
        self._cursor: _store.Cursor | None = None
        self._masks = nonfinite.Masks()

    def read_new_steps(self, inventory: Inventory) -> None:
        if self._cursor is inventory.cursor:
            return
        tensor, mode, worker = self.subject.tensor, self.subject.mode, self.subject.worker
        table = replace(inventory.query([tensor.name], mode, worker), after=self._cursor).table()
        self._cursor = inventory.cursor
        if not len(table._steps):
            return
        table._load([*nonfinite.COLUMNS, "mean", "global_step"])
        (usable,) = Window.of(table, self._masks.nonfinite(table, [tensor])).usable("mean")
        # A late block may replace a value, or add one to an earlier step.
        is_late = len(self.steps) and table._steps[0] <= self.steps[-1]
        kept = ~np.isin(self.steps, table._steps) if is_late else slice(None)
        steps = np.concatenate([self.steps[kept], table._steps[usable]])
        order = np.argsort(steps) if is_late else slice(None)
        self.steps = steps[order]
        self.means = np.concatenate([self.means[kept], table["mean"][0, usable]])[order]
        self.global_steps = np.concatenate(
            [self.global_steps[kept], table["global_step"][0, usable]]
        )[order]

    def is_named(self, word: re.Pattern[str]) -> bool:
        tensor = self.subject.tensor
        return tensor.kind == "scalar" and word.search(tensor.name) is not None

    @property
    def stem(self) -> str:
        """The part of the name that "train/loss", "val_loss" and "loss" have in common."""
        return re.sub(
            r"[\W_]", "", _TRAINING.sub("", _VALIDATION.sub("", self.subject.tensor.name))
        )


@dataclass(frozen=True)
class Validations:
    """One validation loss. Each array has an entry for each round of validation."""

    subject: Subject
    steps: Integers
    """The last training step before the round."""
    validation: Numbers
    """The round's mean loss."""
    training: Numbers
    """The training loss at that time."""
    first_loss: float


def _find_losses(inventory: Inventory, mode: modes, regex: Regex | None) -> list[Loss]:
    """Each loss is read from the first worker that has it."""
    trial = inventory.trial
    names = trial.tensor_names(mode=mode, regex=regex, collection=None if regex else "losses")
    if not regex and "loss" in trial.tensor_names(mode=inventory.training_mode, regex="^loss$"):
        # That is the loss that is optimized. A model's own may be scaled, or be only a part of it.
        names = [name for name in names if not name.endswith("/output_loss")] or names
    names = inventory.query([name for name in names if name in inventory.by_name], mode).present()
    workers: dict[str, str] = {}
    for worker in inventory.workers:
        if left := [name for name in names if name not in workers]:
            workers |= dict.fromkeys(inventory.query(left, mode, worker).present(), worker)
    return [Loss(Subject(inventory.by_name[n], mode, workers[n])) for n in names if n in workers]


def _losses(inventory: Inventory, mode: modes, regex: Regex | None) -> list[Loss]:
    losses = inventory.keep(("losses", mode, regex), lambda: _find_losses(inventory, mode, regex))
    for loss in losses:
        loss.read_new_steps(inventory)
    return [loss for loss in losses if len(loss.steps)]


def training_losses(inventory: Inventory, rule: str, regex: Regex | None) -> list[Loss]:
    losses = _losses(inventory, inventory.training_mode, regex)
    losses = [loss for loss in losses if not loss.is_named(_VALIDATION)]
    if not losses:
        raise MissingDataError(
            f"{rule} needs a training loss{' that matches its regex' if regex else ''}. Call"
            ' hook.save_scalar("loss", loss) at each step, or hook.register_loss(criterion).'
        )
    return losses


def evaluations(inventory: Inventory, rule: str, regex: Regex | None) -> Iterator[Validations]:
    training, mode = training_losses(inventory, rule, regex), inventory.training_mode
    validation = [
        one for one in _losses(inventory, modes.EVAL, regex) if not one.is_named(_TRAINING)
    ]
    validation += [one for one in _losses(inventory, mode, regex) if one.is_named(_VALIDATION)]
    pairs = [
        (max(partners, key=lambda loss: len(loss.steps)), held_out)
        for held_out in validation
        if (partners := [loss for loss in training if loss.stem == held_out.stem])
    ]
    if not pairs and len(training) == len(validation) == 1:
        pairs = [(training[0], validation[0])]
    if not pairs:
        raise MissingDataError(
            f"{rule} needs a validation loss. Save the loss under the same name while the model is"
            ' in eval(), or call hook.save_scalar("val_loss", loss).'
        )
    for trained, held_out in pairs:
        if len((rounds := _align(trained, held_out)).steps):
            yield rounds


def _align(training: Loss, validation: Loss) -> Validations:
    seen = np.searchsorted(training.global_steps, validation.global_steps, side="right")
    ends = np.unique(seen[seen > 0])
    means = np.bincount(seen, validation.means)[ends] / np.bincount(seen)[ends]
    # Average the later half of the steps since the previous validation. During those, the model was
    # close to the one that is validated.
    starts = (np.concatenate([[0], ends])[:-1] + ends) // 2
    edges = np.column_stack([starts, ends]).ravel()
    recent = np.add.reduceat(np.append(training.means, 0), edges)[::2] / (ends - starts)
    subject = replace(validation.subject, mode=training.subject.mode)
    return Validations(subject, training.steps[ends - 1], means, recent, abs(training.means[0]))
