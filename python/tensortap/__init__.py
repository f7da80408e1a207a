"""A flight recorder for neural-network training. Reading a run never imports torch."""

from tensortap import _store
from tensortap._config import Collection, ReductionConfig, SaveConfig
from tensortap._errors import NonFiniteError, TensortapError, TensortapWarning
from tensortap._finding import Finding
from tensortap._hook import Hook, attach
from tensortap._modes import modes
from tensortap._tensor import Tensor
from tensortap._trial import Trial, create_trial

__version__ = _store.VERSION

__all__ = [
    "Collection",
    "Finding",
    "Hook",
    "NonFiniteError",
    "ReductionConfig",
    "SaveConfig",
    "Tensor",
    "TensortapError",
    "TensortapWarning",
    "Trial",
    "attach",
    "create_trial",
    "modes",
]
