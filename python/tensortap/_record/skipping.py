"""Makes one `step` of an optimizer change nothing. A hook cannot cancel the call itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from tensortap._errors import ArgumentError


def refuse(cause: str) -> ArgumentError:
    return ArgumentError(f'{cause}, so its updates cannot be skipped. Use "raise" or a function.')


def check_can_skip(optimizer: Optimizer) -> None:
    if isinstance(optimizer, LBFGS):
        raise refuse("LBFGS changes the weights between its backward passes")


def after_closure(
    action: Callable[[], None], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments of `step`, with a closure that ends with `action`.

    Lightning runs the passes in a closure, so the gradients exist only after that.
    """

    def wrapped(argument: Any) -> Any:
        def closure(*given: Any, **named: Any) -> Any:
            loss = argument(*given, **named)
            action()
            return loss

        return closure if callable(argument) else argument

    optimizer, *others = args
    return (optimizer, *map(wrapped, others)), {key: wrapped(one) for key, one in kwargs.items()}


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
