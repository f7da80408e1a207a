"""The process-wide hook, which is the one that was made or set last."""

import contextlib
import os

from tensortap._arguments import PathLike
from tensortap.smdebug.exceptions import SMDebugTypeError
from tensortap.smdebug.pytorch.hook import Hook

__all__ = ["del_hook", "get_hook", "set_hook"]


def get_hook(
    json_config_path: PathLike | None = None, create_if_not_exists: bool = False
) -> Hook | None:
    """Return the hook that was made or set last, or None.

    Args:
        json_config_path: The config file. By default SMDEBUG_CONFIG_FILE_PATH names it.
        create_if_not_exists: If there is no hook yet, make one from that file if it exists.

    Example:
        >>> hook = smd.get_hook("config.json", create_if_not_exists=True)
    """
    if os.environ.get("USE_SMDEBUG", "").strip().lower() in ("0", "false", "f", "no", "n", "off"):
        return None
    if Hook._current is None and create_if_not_exists:
        with contextlib.suppress(FileNotFoundError):
            Hook.create_from_json_file(json_config_path)
    return Hook._current


def set_hook(custom_hook: Hook) -> None:
    """Make `custom_hook` the one that `get_hook` returns."""
    if not isinstance(custom_hook, Hook):
        raise SMDebugTypeError(f"custom_hook must be a Hook, not {custom_hook!r:.80}.")
    Hook._current = custom_hook


def del_hook() -> None:
    """Make `get_hook` return None again. The hook is not closed."""
    Hook._current = None
