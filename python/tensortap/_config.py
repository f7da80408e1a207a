"""The settings that say when to save, what to save, and of which tensors."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tensortap import _arguments as check
from tensortap import _store
from tensortap._arguments import as_mode
from tensortap._errors import ArgumentError
from tensortap._modes import modes


def _set_fields(config: object, **fields: object) -> None:
    for name, value in fields.items():
        object.__setattr__(config, name, value)


@dataclass(frozen=True, init=False)
class SaveConfig:
    """The steps at which tensors are saved.

    With neither `save_interval` nor `save_steps`, a collection follows its hook's schedule, and a
    hook saves every 100th step.

    Args:
        save_interval: Save at the multiples of this number.
        start_step: The first step to which the interval applies.
        end_step: The interval applies only to the steps before this one.
        save_steps: Also save at these steps. Without `save_interval`, save only at these.
        mode_save_configs: Gives a mode a SaveConfig of its own.

    Example:
        >>> every_eval_step = {"eval": tt.SaveConfig(save_interval=1)}
        >>> config = tt.SaveConfig(save_interval=50, mode_save_configs=every_eval_step)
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
    for mode, config in configs.items():
        if not isinstance(config, SaveConfig):
            check.refuse(f"mode_save_configs[{mode!r}]", "a tensortap.SaveConfig", config)
        if config.mode_save_configs:
            raise ArgumentError("mode_save_configs cannot be nested. Set it on the outer config.")
    return {as_mode(mode): config for mode, config in configs.items()}


@dataclass(frozen=True, init=False)
class ReductionConfig:
    """What is saved of a tensor. Its shape and dtype are always saved.

    Args:
        reductions: The names of the reductions. docs/reductions.md lists them.
        save_raw_tensor: Also save all of the tensor's values.
        save_shape: Allows a config that saves nothing but the shape and dtype.

    Example:
        >>> config = tt.ReductionConfig(["mean", "abs_max"], save_raw_tensor=True)
    """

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


@dataclass
class Collection:
    """A named group of tensors, whose settings override those of the hook.

    If a hook holds the collection, assigning to a setting takes effect at the next step.

    Args:
        name: The name under which the run lists these tensors.
        include_regex: One pattern or several. A tensor belongs if its name contains a match.
        reduction_config: What to save of these tensors. By default, the hook's setting applies.
        save_config: When to save them. By default, the hook's setting applies.

    Example:
        >>> attention = tt.Collection("attention", r"attn.*/output")
        >>> attention.save_config = tt.SaveConfig(save_interval=10)
    """

    name: str
    include_regex: check.Regex | Iterable[check.Regex] | None = None
    reduction_config: ReductionConfig | None = None
    save_config: SaveConfig | None = None

    @cached_property
    def _listeners(self) -> list[Callable[[Collection], None]]:
        return []

    def __setattr__(self, name: str, value: object) -> None:
        if name == "name" and "name" not in vars(self):  # Only the constructor sets the name.
            return _set_fields(self, name=check.text("name", value))
        if name not in _SETTINGS:
            raise AttributeError(f"{name!r} cannot be set. Set one of {', '.join(_SETTINGS)}.")
        change = {name: _SETTINGS[name](name, value)}
        changed = copy.copy(self)
        _set_fields(changed, **change)
        _store.check_collection(changed)
        _set_fields(self, **change)
        for listener in self._listeners:
            listener(self)
