"""Stands in for `smdebug.pytorch`. See docs/smdebug.md."""

from tensortap.smdebug import CollectionKeys, ReductionConfig, SaveConfig, SaveConfigMode, modes
from tensortap.smdebug.pytorch.collection import Collection
from tensortap.smdebug.pytorch.hook import Hook
from tensortap.smdebug.pytorch.singleton_utils import del_hook, get_hook, set_hook
from tensortap.smdebug.trials import create_trial

__all__ = [
    "Collection",
    "CollectionKeys",
    "Hook",
    "ReductionConfig",
    "SaveConfig",
    "SaveConfigMode",
    "create_trial",
    "del_hook",
    "get_hook",
    "modes",
    "set_hook",
]
