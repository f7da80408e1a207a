"""The base of all rules."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar

from tensortap import _arguments as check
from tensortap._errors import TensortapError
from tensortap._finding import Finding
from tensortap._modes import ModeLike, as_mode, modes

if TYPE_CHECKING:
    from tensortap._query.tensor import Tensor
    from tensortap._query.trial import Trial


class MissingDataError(TensortapError, LookupError):
    """A rule cannot judge this run. The message says what to record."""


class Rule(ABC):
    """Looks for one kind of fault in a run. A subclass defines `check`."""

    name: ClassVar[str]
    """The class's name in snake case, unless the class sets it."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

    @abstractmethod
    def check(self, trial: Trial) -> Iterable[Finding]:
        """Yield or return the findings. Raise `MissingDataError` if the run lacks the data."""

    def finding(
        self,
        tensor: Tensor | None,
        step: int,
        message: str,
        *,
        mode: ModeLike = modes.TRAIN,
        worker: str | None = None,
    ) -> Finding:
        """A finding of this rule about `tensor`, or with None, about the whole run."""
        if tensor is not None and not hasattr(tensor, "layer"):
            check.refuse("tensor", "None or what trial.tensor(name) returns", tensor)
        return Finding(
            rule=self.name,
            step=check.integer("step", step),
            tensor=tensor.name if tensor else None,
            message=check.text("message", message),
            mode=as_mode(mode),
            worker=worker,
            layer=tensor.layer if tensor else None,
            call=tensor.call if tensor else None,
        )
