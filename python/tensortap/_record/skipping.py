"""Makes one `step` of an optimizer change nothing. A hook cannot cancel the call itself."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from tensortap._errors import ArgumentError
from tensortap._record import torch_internals
from tensortap._record.distributed import is_distributed

_PATIENCE_SECONDS = 10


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
    """An optimizer leaves alone the parameters that it cannot see, or that have no gradient."""

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        groups = {id(group): group for one in optimizers for group in one.param_groups}.values()
        # Some optimizers count their steps in the parameter group.
        self._groups = [(group, dict(group)) for group in groups]
        self._gradients: list[tuple[Tensor, Tensor]] = []
        for group in groups:
            for parameter in (one for one in group["params"] if one.grad is not None):
                self._gradients.append((parameter, parameter.grad))
                parameter.grad = None
            group["params"] = []

    def restore(self, *, with_gradients: bool) -> None:
        for group, before in self._groups:
            if with_gradients:
                group.clear()
                group.update(before)
            group["params"] = before["params"]
        for parameter, gradient in self._gradients if with_gradients else ():
            parameter.grad = gradient


class SkippingRanks:
    """Checks that all ranks skip, since many scripts attach a hook only on rank 0.

    It uses the process group's store and no collective, so that a missing rank cannot hang the job.
    """

    _hooks = itertools.count()

    def __init__(self, skipped: list[str]) -> None:
        self._options = " and ".join(skipped)
        self._key = f"tensortap/{next(self._hooks)}/{self._options}"
        self._is_checked = False
        self._announce()

    def _announce(self) -> None:
        if is_distributed():
            torch_internals.default_store().set(f"{self._key}/{dist.get_rank()}", "skips")

    def check_all_skip(self) -> None:
        if self._is_checked or not is_distributed():
            return
        self._announce()
        # The ranks have just shared their gradients, so the others are at their update too.
        keys = [f"{self._key}/{rank}" for rank in range(dist.get_world_size())]
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not torch_internals.default_store().check(keys):
            if time.monotonic() > deadline:
                raise ArgumentError(
                    f'not all ranks have "skip" for {self._options}, so their weights would come to'
                    ' differ. Attach alike on each rank. With include_workers="one", only rank 0'
                    " writes."
                )
            time.sleep(0.01)
        self._is_checked = True
