"""A flight recorder for neural-network training. Reading a run never imports torch."""

import importlib
from typing import TYPE_CHECKING

from tensortap import _loader, _store  # noqa: F401 (_loader must run before _store is imported)
from tensortap._config import Collection, ReductionConfig, SaveConfig
from tensortap._errors import NonFiniteError, TensortapError, TensortapWarning
from tensortap._finding import Finding
from tensortap._modes import modes
from tensortap._query.diff import Difference, diff
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial, create_trial
from tensortap._record.hook import Hook, attach
from tensortap._rule import Rule

if TYPE_CHECKING:
    from tensortap import rules
else:

    def __getattr__(name: str) -> object:
        # The rules import NumPy, which would double the time that the command takes to start.
        if name == "rules":
            return importlib.import_module("tensortap.rules")
        raise AttributeError(f"module 'tensortap' has no attribute {name!r}")


__version__ = _store.VERSION

__all__ = [
    "Collection",
    "Difference",
    "Finding",
    "Hook",
    "NonFiniteError",
    "ReductionConfig",
    "Rule",
    "SaveConfig",
    "Tensor",
    "TensortapError",
    "TensortapWarning",
    "Trial",
    "attach",
    "create_trial",
    "diff",
    "modes",
    "rules",
]
