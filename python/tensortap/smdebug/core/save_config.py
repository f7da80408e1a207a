"""When to save."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tensortap.smdebug._checks import core_mode, whole_number
from tensortap.smdebug.core._json_form import JsonForm, as_dict
from tensortap.smdebug.core.modes import ModeKeys
from tensortap.smdebug.exceptions import SMDebugTypeError, SMDebugValueError

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["SaveConfig", "SaveConfigMode"]

_FIELDS = ("save_interval", "save_steps", "start_step", "end_step")


class SaveConfigMode(JsonForm):
    """The steps of one mode at which tensors are saved.

    Args:
        save_interval: Save at the multiples of this number. The default is 500.
        start_step: The first step to which the interval applies.
        end_step: The interval applies only to the steps before this one.
        save_steps: Save at these steps too.

    Example:
        >>> SaveConfigMode(save_interval=10, save_steps=[3]).should_save_step(3)
        True
    """

    def __init__(
        self,
        save_interval: int | str | None = None,
        start_step: int | str | None = None,
        end_step: int | str | None = None,
        save_steps: Iterable[int] | None = None,
    ) -> None:
        self.save_interval = (
            500 if save_interval is None else whole_number("save_interval", save_interval)
        )
        self.start_step = 0 if start_step is None else whole_number("start_step", start_step)
        self.end_step = None if end_step is None else whole_number("end_step", end_step)
        if isinstance(save_steps, str) or not isinstance(save_steps, Iterable | None):
            raise SMDebugValueError(f"save_steps must be a list of steps, not {save_steps!r}.")
        steps = () if save_steps is None else save_steps
        self.save_steps = [whole_number("each of save_steps", step) for step in steps]
        if self.save_interval < 1:
            raise SMDebugValueError(
                f"save_interval must be 1 or more, not {save_interval}. To save only save_steps, "
                "set end_step to 0."
            )

    def should_save_step(self, step_num: int) -> bool:
        """Return whether a step is saved.

        Args:
            step_num: The step's number within its mode.
        """
        within = self.start_step <= step_num and (self.end_step is None or step_num < self.end_step)
        return step_num in self.save_steps or (within and step_num % self.save_interval == 0)

    def to_json_dict(self) -> dict[str, Any]:
        return {field: getattr(self, field) for field in _FIELDS}

    @classmethod
    def from_dict(cls, params: Mapping[str, Any] | None) -> Self | None:
        if params is None:
            return None
        return cls(**{field: as_dict("params", params).get(field) for field in _FIELDS})


class SaveConfig(JsonForm):
    """The steps at which tensors are saved, for each mode.

    Args:
        mode_save_configs: A SaveConfigMode by mode. If given, the other arguments are ignored.
        save_interval, start_step, end_step, save_steps: As for `SaveConfigMode`, for all modes.

    Example:
        >>> config = SaveConfig(save_interval=100)
        >>> config.set_save_config(ModeKeys.EVAL, SaveConfigMode(save_interval=1))
        >>> config.should_save_step(ModeKeys.EVAL, 7)
        True
    """

    def __init__(
        self,
        mode_save_configs: Mapping[ModeKeys, SaveConfigMode | None] | None = None,
        save_interval: int | str | None = None,
        start_step: int | str | None = None,
        end_step: int | str | None = None,
        save_steps: Iterable[int] | None = None,
    ) -> None:
        self.mode_save_configs: dict[ModeKeys, SaveConfigMode | None] = dict.fromkeys(ModeKeys)
        if mode_save_configs is None:
            fields = SaveConfigMode(save_interval, start_step, end_step, save_steps).to_json_dict()
            mode_save_configs = {mode: SaveConfigMode(**fields) for mode in ModeKeys}
        for mode, config in as_dict("mode_save_configs", mode_save_configs).items():
            core_mode(mode)
            if config is not None:
                self.set_save_config(mode, config)

    def get_save_config(self, mode: ModeKeys) -> SaveConfigMode:
        """Return a mode's schedule, or the default schedule if the mode was given none.

        Args:
            mode: The mode.
        """
        core_mode(mode)
        return self.mode_save_configs[mode] or SaveConfigMode()

    def set_save_config(self, mode: ModeKeys, save_config_mode: SaveConfigMode) -> None:
        """Set a mode's schedule.

        Args:
            mode, save_config_mode: The mode, and its new schedule.
        """
        core_mode(mode)
        if not isinstance(save_config_mode, SaveConfigMode):
            raise SMDebugValueError(
                f"the config of {mode.name} must be a SaveConfigMode, not {save_config_mode!r}."
            )
        self.mode_save_configs[mode] = save_config_mode

    def should_save_step(self, mode: ModeKeys, step_num: int) -> bool:
        """Return whether a step is saved.

        Args:
            mode, step_num: The step's mode, and its number within that mode.
        """
        return self.get_save_config(mode).should_save_step(step_num)

    def to_json_dict(self) -> dict[str, Any]:
        configs = self.mode_save_configs.items()
        return {mode.name: config and config.to_json_dict() for mode, config in configs}

    @classmethod
    def from_dict(cls, params: Mapping[Any, Any] | None) -> Self | None:
        """Make a SaveConfig from a dict.

        Args:
            params: Maps modes or their names to SaveConfigModes or their dicts.
        """
        if params is None:
            return None
        return cls(
            {
                ModeKeys.__members__.get(mode, mode): (
                    SaveConfigMode.from_dict(config) if isinstance(config, dict) else config
                )
                for mode, config in as_dict("params", params).items()
            }
        )


SaveConfigLike = SaveConfig | SaveConfigMode | Mapping[Any, Any]


def as_save_config(config: SaveConfigLike | None) -> SaveConfig | None:
    if isinstance(config, SaveConfigMode):
        return SaveConfig(dict.fromkeys(ModeKeys, config))
    if isinstance(config, dict):
        return SaveConfig.from_dict(config)
    if isinstance(config, SaveConfig | None):
        return config
    raise SMDebugTypeError(
        "save_config must be a SaveConfig or SaveConfigMode of tensortap.smdebug, or a dict by "
        f"mode, not {config!r:.80}."
    )
