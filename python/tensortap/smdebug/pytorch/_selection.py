"""Converts a script's collections to tensortap's, and tells the recorder of each change."""

from __future__ import annotations

import re
import weakref
from collections.abc import MutableMapping
from typing import TYPE_CHECKING, Any, Protocol

import tensortap as tt
from tensortap.smdebug._checks import core_mode, translated
from tensortap.smdebug.core.collection import (
    BUILT_IN_PATTERNS,
    Collection,
    CollectionKeys,
    built_in_collections,
)
from tensortap.smdebug.core.modes import ModeKeys
from tensortap.smdebug.core.reduction_config import ReductionConfig, as_reduction_config
from tensortap.smdebug.core.save_config import SaveConfig, SaveConfigMode, as_save_config
from tensortap.smdebug.exceptions import InvalidCollectionConfiguration

if TYPE_CHECKING:
    import torch

    from tensortap.smdebug._recording import Recording


# Reductions leave out NaN and Inf. These counts are saved with them, so that a reader can tell.
_COUNTS = ["isnan", "isinf"]

_NEVER = SaveConfigMode(end_step=0)


def _schedule(config: SaveConfigMode, by_mode: dict[tt.modes, tt.SaveConfig]) -> tt.SaveConfig:
    steps = [step for step in config.save_steps if step >= 0]
    start, end = max(config.start_step, 0), config.end_step
    interval: dict[str, Any] = {}
    if end is None or start < end:  # tensortap refuses an empty range, which smdebug allows.
        interval = {"save_interval": config.save_interval, "start_step": start, "end_step": end}
    return tt.SaveConfig(**interval, save_steps=steps, mode_save_configs=by_mode)


def _schedules(collection: Collection, inherited: SaveConfig) -> tt.SaveConfig:
    own = collection.save_config.mode_save_configs if collection.save_config else {}
    configs = {mode: own.get(mode) or inherited.get_save_config(mode) for mode in ModeKeys}
    if collection.name == CollectionKeys.GRADIENTS:
        configs |= {ModeKeys.EVAL: _NEVER, ModeKeys.PREDICT: _NEVER}
    # Every other mode gets its own schedule, so the outer one applies only to GLOBAL.
    outer = configs.pop(ModeKeys.GLOBAL)
    return _schedule(outer, {core_mode(mode): _schedule(one, {}) for mode, one in configs.items()})


def _reductions(config: ReductionConfig, with_histogram: bool) -> tt.ReductionConfig | None:
    names = [*config.reductions, *config.norms]
    names += [f"abs_{name}" for name in (*config.abs_reductions, *config.abs_norms)]
    if names:
        names += [*_COUNTS, "histogram"] if with_histogram else _COUNTS
    elif not (config.save_raw_tensor or config.save_shape):
        return None
    return tt.ReductionConfig(
        names, save_raw_tensor=config.save_raw_tensor, save_shape=config.save_shape
    )


class HookSettings(Protocol):
    """The part of a Hook that its Selection reads."""

    include_collections: list[str]
    save_config: SaveConfig
    reduction_config: ReductionConfig
    tensorboard_dir: str | None


class Selection:
    """A hook's collections. It keeps no copy of the hook's settings, as scripts may change them."""

    def __init__(self, hook: HookSettings) -> None:
        self._hook = hook
        self.collections: dict[str, Collection] = {}
        self.layer_names: MutableMapping[torch.nn.Module, str] = weakref.WeakKeyDictionary()
        self.recording: Recording | None = None
        self.fixed: set[str] | None = None  # The saved collections. None until the first step.
        for collection in built_in_collections().values():
            self.add(collection)

    def add(self, collection: Collection) -> None:
        self._send(collection)
        self.collections[collection.name] = collection
        collection._listeners.append(weakref.WeakMethod(self._on_change))

    def send_all(self) -> None:
        for collection in self.collections.values():
            self._send(collection)

    def fix(self) -> None:
        """Decide which collections are saved, and resend them in case their lists were edited."""
        self.send_all()
        for name, collection in self.collections.items():
            is_empty = not (collection.include_regex or collection.tensor_names)
            if is_empty and name not in BUILT_IN_PATTERNS:
                raise InvalidCollectionConfiguration(name)
        self.fixed = {name for name in self.collections if self._is_saved(name)}

    def _is_saved(self, name: str) -> bool:
        if self.fixed is not None:
            return name in self.fixed
        return not {name, CollectionKeys.ALL}.isdisjoint(self._hook.include_collections)

    def _on_change(self, collection: Collection) -> None:
        if self.collections.get(collection.name) is collection:
            self._send(collection)

    def _send(self, collection: Collection) -> None:
        """Before the recording exists, this only checks the settings."""
        with translated(f"the collection {collection.name!r}: "):
            settings = self._to_core(collection)
            if self.recording and self.recording.is_open():
                self.recording.add_collection(settings)

    def _to_core(self, collection: Collection) -> tt.Collection:
        """Fill in the hook's settings. A collection that is not saved gets an empty schedule."""
        for weak, suffixes in collection._modules:
            if (module := weak()) is not None and module in self.layer_names:
                patterns = [self.layer_names[module] + suffix for suffix in suffixes]
                collection.include_regex.extend(
                    pattern for pattern in patterns if pattern not in collection.include_regex
                )
        schedule = as_save_config(self._hook.save_config) or SaveConfig()
        inherited = as_reduction_config(self._hook.reduction_config)
        config = collection.reduction_config or inherited
        if config is None or collection.name == CollectionKeys.LOSSES:
            config = ReductionConfig(save_raw_tensor=True)
        has_tensorboard = self._hook.tensorboard_dir is not None
        reductions = _reductions(config, has_tensorboard and collection.save_histogram)
        is_saved = reductions is not None and self._is_saved(collection.name)
        steps = _schedules(collection, schedule) if is_saved else _schedule(_NEVER, {})
        exact = [f"^{re.escape(name)}$" for name in sorted(collection.tensor_names)]
        return tt.Collection(collection.name, collection.include_regex + exact, reductions, steps)
