"""The rule for attention logits that grow without bound."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensortap._finding import Finding
from tensortap._query.table import Flags
from tensortap._query.tensor import Tensor
from tensortap._text import printable
from tensortap.rules._base import Inventory, NoSubject, Result
from tensortap.rules._history import History, Window
from tensortap.rules._scan import TableRule


@dataclass(frozen=True, kw_only=True)
class AttentionLogits(TableRule):
    """Finds an attention layer whose largest logit has grown so far that training may diverge.

    Some pretrained models have large logits from the start, which is no fault.

    Args:
        threshold: A logit above this is a fault. So is a tenth of it, if it has just doubled.
        growth: The factor by which the logit must exceed that of the first saved step.
        regex: Check the tensors that match this pattern, in place of the rule's own choice.

    Example:
        >>> findings = trial.check(tt.rules.AttentionLogits(threshold=100))
    """

    threshold: float = 1000.0
    growth: float = 5.0

    _needs = ("max",)
    _collection = "attention"

    def _wants(self, tensor: Tensor, inventory: Inventory) -> bool:
        return tensor.kind == "attention" and tensor._key == "attention_max_logit"

    def _without_data(self, inventory: Inventory, chosen: set[str]) -> Result:
        if chosen or self.regex is not None:
            return super()._without_data(inventory, chosen)
        return NoSubject('the run has nothing in the collection "attention"')

    def _update(self, history: History, window: Window, inventory: Inventory) -> None:
        numbers, usable = history.numbers, window.usable("max")
        logit = np.where(usable, window["max"], np.nan)
        history.add_first("first", window, usable, first_logit=logit)
        highest = np.fmax.accumulate(np.column_stack([numbers["highest"], logit]), axis=1)
        numbers["highest"] = highest[:, -1]
        is_racing = (logit > self.threshold / 10) & (logit > 2 * highest[:, :-1])
        has_grown = logit > self.growth * numbers["first_logit"][:, None]
        history.add_first("bad", window, has_grown & (is_racing | (logit > self.threshold)))
        history.add(window, usable, latest=logit)
        history.add_streak("grown", window, usable, has_grown)

    def _suspects(self, history: History) -> Flags:
        numbers = history.numbers
        # Logits that are large from the start, as in wav2vec2, can be 20 times so for one batch.
        fewest_steps = np.where(numbers["first_logit"] > self.threshold / 20, 2, 1)
        suspects: Flags = (
            (numbers["bad"] >= 0)
            & (numbers["latest"] > self.threshold / 10)
            & (history.streaks["grown"].length >= fewest_steps)
        )
        return suspects

    def _inspect(self, history: History, row: int, inventory: Inventory) -> Finding | None:
        subject, numbers = history.subject(row), history.numbers
        tensor, step, last = subject.tensor, int(numbers["bad"][row]), int(history.last_step[row])
        head = ""
        if tensor.kind == "attention":
            head = f", in head {np.nanargmax(tensor.value(last, subject.mode, subject.worker))}"
        return self._report(
            subject,
            step,
            f"the attention logits of {printable(tensor.layer or tensor.name)} have been growing"
            f" out of bounds since {subject.when(step)}: the largest was"
            f" {numbers['first_logit'][row]:.3g} at step {numbers['first'][row]:.0f}, and is"
            f" {numbers['latest'][row]:.3g} at step {last}{head}. Lower the learning rate,"
            " normalise the queries and the keys, or add weight decay.",
        )
