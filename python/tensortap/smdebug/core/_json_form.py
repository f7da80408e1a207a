"""The JSON form of smdebug's settings."""

from __future__ import annotations

import abc
import json
import re
from typing import TYPE_CHECKING, Any

from tensortap.smdebug.exceptions import SMDebugValueError

if TYPE_CHECKING:
    from typing_extensions import Self


class JsonForm(abc.ABC):
    """A setting that converts to and from JSON. Two settings are equal if their JSON is."""

    @abc.abstractmethod
    def to_json_dict(self) -> dict[str, Any]:
        """Return the settings as a dict of JSON values."""

    @classmethod
    @abc.abstractmethod
    def from_dict(cls, params: Any) -> Self | None:
        """Make an instance from a dict.

        Args:
            params: A dict like the one that `to_json_dict` returns.
        """

    def to_json(self) -> str:
        """Return the settings as JSON text."""
        return json.dumps(self.to_json_dict())

    @classmethod
    def from_json(cls, json_str: str) -> Self | None:
        """Make an instance from JSON text.

        Args:
            json_str: Text like that which `to_json` returns.
        """
        return cls.from_dict(json.loads(json_str))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, JsonForm):
            return NotImplemented
        return self.to_json_dict() == other.to_json_dict()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.to_json_dict()}>"


def as_dict(name: str, value: object) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise SMDebugValueError(f"{name} must hold keys and values, as {{...}}, not {value!r:.80}.")
    return value


def comma_list(value: object) -> list[Any]:
    """Return the items of a list, or of a text that separates them with commas."""
    if isinstance(value, str):
        # A comma within braces belongs to a regex, as in \d{1,3}.
        value = re.split(r",(?!\d*})", value)
    items = value if isinstance(value, list) else [value]
    stripped = [item.strip() if isinstance(item, str) else item for item in items]
    return [item for item in stripped if item != ""]
