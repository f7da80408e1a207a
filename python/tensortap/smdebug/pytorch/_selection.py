"""Passes each change that a script makes to its collections on to the recorder."""

from __future__ import annotations

import weakref
from collections.abc import MutableMapping
from typing import TYPE_CHECKING, Protocol

import tensortap as tt
from tensortap.smdebug._checks import translated
from tensortap.smdebug._settings import to_core
from tensortap.smdebug.core.collection import (
    BUILT_IN_PATTERNS,
    Collection,
    CollectionKeys,
    built_in_collections,
)
from tensortap.smdebug.core.reduction_config import ReductionConfig, as_reduction_config
from tensortap.smdebug.core.save_config import SaveConfig, as_save_config
from tensortap.smdebug.exceptions import InvalidCollectionConfiguration

if TYPE_CHECKING:
    import torch

    from tensortap.smdebug._recording import Recording


class HookSettings(Protocol):
    include_collections: list[str]
    save_config: SaveConfig
    reduction_config: ReductionConfig
    tensorboard_dir: str | None


class Selection:
    """The hook's own settings are read anew each time, since scripts assign to them."""

    def __init__(self, hook: HookSettings) -> None:
        self._hook = hook
        self.collections: dict[str, Collection] = {}
        self.layer_names: MutableMapping[torch.nn.Module, str] = weakref.WeakKeyDictionary()
        self.recording: Recording | None = None
        self.fixed: set[str] | None = None  # The names that are saved, from the first step on.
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
        """Decide which collections are saved. This also picks up items appended to their lists."""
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
        for weak, suffixes in collection._modules:
            if (module := weak()) is not None and module in self.layer_names:
                patterns = [self.layer_names[module] + suffix for suffix in suffixes]
                collection.include_regex.extend(
                    pattern for pattern in patterns if pattern not in collection.include_regex
                )
        return to_core(
            collection,
            enabled=self._is_saved(collection.name),
            save_config=as_save_config(self._hook.save_config) or SaveConfig(),
            reduction_config=as_reduction_config(self._hook.reduction_config),
            has_tensorboard=self._hook.tensorboard_dir is not None,
        )
