"""A flight recorder for neural-network training. Reading a run never imports torch."""

import importlib
from typing import TYPE_CHECKING

from tensortap import _loader, _store  # noqa: F401 (_loader must run before _store is imported)
from tensortap._config import Collection, ReductionConfig, SaveConfig
from tensortap._errors import NonFiniteError, SpikeError, TensortapError, TensortapWarning
from tensortap._finding import Finding
from tensortap._modes import modes
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial, create_trial
from tensortap._record.hook import Hook, attach
from tensortap._replay import replay
from tensortap._replay.result import Replay

if TYPE_CHECKING:
    from tensortap import rules
    from tensortap._query.comparison import Comparison, compare
    from tensortap._query.diff import Difference, diff
    from tensortap._query.table import Table
    from tensortap.rules._base import Rule
else:
    # These names load on first use. They need NumPy, which would double the command's start time.
    def __getattr__(name: str) -> object:
        if name == "rules":
            return importlib.import_module("tensortap.rules")
        if name == "Rule":
            return importlib.import_module("tensortap.rules._base").Rule
        if name == "Table":
            return importlib.import_module("tensortap._query.table").Table
        if name in ("Difference", "diff"):
            return getattr(importlib.import_module("tensortap._query.diff"), name)
        if name in ("Comparison", "compare"):
            return getattr(importlib.import_module("tensortap._query.comparison"), name)
        raise AttributeError(f"module 'tensortap' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = _store.VERSION

__all__ = [
    "Collection",
    "Comparison",
    "Difference",
    "Finding",
    "Hook",
    "NonFiniteError",
    "ReductionConfig",
    "Replay",
    "Rule",
    "SaveConfig",
    "SpikeError",
    "Table",
    "Tensor",
    "TensortapError",
    "TensortapWarning",
    "Trial",
    "attach",
    "compare",
    "create_trial",
    "diff",
    "modes",
    "replay",
    "rules",
]
