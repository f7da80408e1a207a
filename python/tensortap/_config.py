"""When and what to save."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tensortap import _arguments as check
from tensortap import _store
from tensortap._errors import ArgumentError
from tensortap._modes import ModeLike, as_mode, modes


def _set_fields(config: object, **fields: object) -> None:
    for name, value in fields.items():
        object.__setattr__(config, name, value)


@dataclass(frozen=True, init=False)
class SaveConfig:
    """Save at `save_steps`, and at multiples of `save_interval` in [`start_step`, `end_step`).

    `save_steps` alone means only those steps. With neither, the hook's schedule applies, and for
    the hook itself an interval of 100. `mode_save_configs` gives a mode its own SaveConfig.
    """

    save_interval: int | None
    start_step: int
    end_step: int | None
    save_steps: tuple[int, ...] | None
    mode_save_configs: Mapping[modes, SaveConfig] | None

    def __init__(
        self,
        *,
        save_interval: int | None = None,
        start_step: int = 0,
        end_step: int | None = None,
        save_steps: Iterable[int] | None = None,
        mode_save_configs: Mapping[modes, SaveConfig] | Mapping[str, SaveConfig] | None = None,
    ) -> None:
        _set_fields(
            self,
            save_interval=check.optional_integer("save_interval", save_interval),
            start_step=check.integer("start_step", start_step),
            end_step=check.optional_integer("end_step", end_step),
            save_steps=None if save_steps is None else check.integers("save_steps", save_steps),
            mode_save_configs=None if mode_save_configs is None else _by_mode(mode_save_configs),
        )
        _store.check_save_config(self)


def _by_mode(configs: Mapping[Any, SaveConfig]) -> dict[modes, SaveConfig]:
    if not isinstance(configs, Mapping):
        check.refuse("mode_save_configs", "a dict from mode to SaveConfig", configs)
    mode: ModeLike
    for mode, config in configs.items():
        if not isinstance(config, SaveConfig):
            check.refuse(f"mode_save_configs[{mode!r}]", "a tensortap.SaveConfig", config)
        if config.mode_save_configs:
            raise ArgumentError("mode_save_configs cannot be nested. Set it on the outer config.")
    return {as_mode(mode): config for mode, config in configs.items()}


@dataclass(frozen=True, init=False)
class ReductionConfig:
    """What to save of a tensor. Its shape and dtype are always saved."""

    reductions: tuple[str, ...]
    save_raw_tensor: bool
    save_shape: bool

    def __init__(
        self,
        reductions: str | Iterable[str] = (),
        *,
        save_raw_tensor: bool = False,
        save_shape: bool = False,
    ) -> None:
        _set_fields(
            self,
            reductions=check.texts("reductions", reductions),
            save_raw_tensor=check.flag("save_raw_tensor", save_raw_tensor),
            save_shape=check.flag("save_shape", save_shape),
        )
        _store.check_reduction_config(self)


_SETTINGS: dict[str, Callable[[str, Any], object]] = {
    "include_regex": check.regexes,
    "reduction_config": lambda name, value: check.optional_instance(name, value, ReductionConfig),
    "save_config": lambda name, value: check.optional_instance(name, value, SaveConfig),
}


@dataclass(init=False)
class Collection:
    """A group of tensors, whose settings override the hook's.

    Assigning to a setting of a collection that a hook holds takes effect at the next step.
    """

    name: str
    include_regex: check.Regex | Iterable[check.Regex] | None
    reduction_config: ReductionConfig | None
    save_config: SaveConfig | None

    def __init__(
        self,
        name: str,
        include_regex: check.Regex | Iterable[check.Regex] | None = None,
        reduction_config: ReductionConfig | None = None,
        save_config: SaveConfig | None = None,
    ) -> None:
        self._listeners: list[Callable[[Collection], None]]
        _set_fields(self, name=check.text("name", name), _listeners=[])
        _set_fields(self, include_regex=(), reduction_config=None, save_config=None)
        self.include_regex = include_regex
        self.reduction_config = reduction_config
        self.save_config = save_config

    def __setattr__(self, name: str, value: object) -> None:
        if name not in _SETTINGS:
            raise AttributeError(f"{name!r} cannot be set. Set one of {', '.join(_SETTINGS)}.")
        change = {name: _SETTINGS[name](name, value)}
        changed = copy.copy(self)
        _set_fields(changed, **change)
        _store.check_collection(changed)
        _set_fields(self, **change)
        for listener in self._listeners:
            listener(self)
