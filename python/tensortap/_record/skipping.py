"""Makes one `step` of an optimizer change nothing. A hook cannot cancel the call itself."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from tensortap._errors import ArgumentError


def refuse(cause: str) -> ArgumentError:
    return ArgumentError(f'{cause}, so its updates cannot be skipped. Use "raise" or a function.')


def check_can_skip(optimizer: Optimizer) -> None:
    if isinstance(optimizer, LBFGS):
        raise refuse("LBFGS changes the weights between its backward passes")


class HiddenGradients:
    """An optimizer leaves a parameter and its state alone if that has no gradient."""

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        # Some optimizers count their steps in the parameter group.
        self._groups = [(group, dict(group)) for group in groups]
        self._gradients: list[tuple[Tensor, Tensor]] = []
        for parameter in (one for group in groups for one in group["params"]):
            if parameter.grad is not None:
                self._gradients.append((parameter, parameter.grad))
                parameter.grad = None

    def restore(self) -> None:
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        for group, before in self._groups:
            group.clear()
            group.update(before)
