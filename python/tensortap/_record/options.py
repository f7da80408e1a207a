"""The options of a Hook, and their checks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypedDict

from tensortap import _arguments as check
from tensortap import _store
from tensortap._config import ReductionConfig, SaveConfig
from tensortap._errors import ArgumentError, ArgumentTypeError
from tensortap._finding import Finding

Watch = bool | Literal["light", "full"]
Action = Literal["warn", "raise", "skip"] | Callable[[Finding], object]


class HookOptions(TypedDict, total=False):
    """The keywords of Hook and attach. docs/recording.md describes them."""

    save_interval: int | None
    save_config: SaveConfig | None
    reduction_config: ReductionConfig | None
    include_collections: str | Iterable[str] | None
    include_regex: check.Regex | Iterable[check.Regex] | None
    save_all: bool
    watch: Watch
    on_nonfinite: Action
    on_spike: Action | None
    snapshot: bool
    max_snapshots: int
    max_snapshot_bytes: int
    log: Callable[..., object] | None
    auto_step: bool
    export_tensorboard: bool
    tensorboard_dir: check.PathLike | None
    include_workers: Literal["all", "one"]
    overwrite: bool
    resume_from_step: int | None
    max_queue_bytes: int
    max_bytes: int | None
    dry_run: bool


def _one_of(name: str, value: object, *choices: str, other: str = "") -> object:
    if not isinstance(value, str) or value not in choices:
        listed = " or ".join(map(repr, choices))
        raise ArgumentError(f"{name} must be {listed}{other}, not {value!r}.")
    return value


def _action(name: str, value: object, other: str = "") -> object:
    if callable(value):
        return value
    return _one_of(name, value, "warn", "raise", "skip", other=f" or a function{other}")


def _logger(name: str, value: object) -> object:
    if value is not None and not callable(value):
        check.refuse(name, "a function of (metrics, step), such as wandb.log", value)
    return value


def skips_updates(options: Mapping[str, object]) -> list[str]:
    """Return the options whose action is "skip"."""
    return [name for name in ("on_nonfinite", "on_spike") if options.get(name) == "skip"]


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "save_interval": check.optional_integer,
    "save_config": lambda name, value: check.optional_instance(name, value, SaveConfig),
    "reduction_config": lambda name, value: check.optional_instance(name, value, ReductionConfig),
    "include_collections": lambda name, value: None if value is None else check.texts(name, value),
    "include_regex": check.regexes,
    "save_all": check.flag,
    "watch": lambda name, value: (
        _one_of(name, value, "light", "full", other=", True or False")
        if isinstance(value, str)
        else check.flag(name, value)
    ),
    "on_nonfinite": _action,
    "on_spike": lambda name, value: None if value is None else _action(name, value, ", or None"),
    "snapshot": check.flag,
    "max_snapshots": check.integer,
    "max_snapshot_bytes": check.integer,
    "log": _logger,
    "auto_step": check.flag,
    "export_tensorboard": check.flag,
    "tensorboard_dir": lambda name, value: None if value is None else check.path(name, value),
    "include_workers": lambda name, value: _one_of(name, value, "all", "one"),
    "overwrite": check.flag,
    "resume_from_step": check.optional_integer,
    "max_queue_bytes": check.integer,
    "max_bytes": check.optional_integer,
    "dry_run": check.flag,
}


def parse_options(given: Mapping[str, object]) -> dict[str, Any]:
    """Check and convert the given options. Their defaults are those of the C++ `Options`."""
    for name in given:
        if name in _CHECKS:
            continue
        hint = _store.suggestion(name, list(_CHECKS))
        for option, config in (("save_config", SaveConfig), ("reduction_config", ReductionConfig)):
            if name in config.__annotations__:
                hint = f" Write {option}=tensortap.{config.__name__}({name}=...)."
        raise ArgumentTypeError(
            f"there is no option {name!r}.{hint} The options are {', '.join(_CHECKS)}."
        )
    return {name: _CHECKS[name](name, value) for name, value in given.items()}
