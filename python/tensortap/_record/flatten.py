"""Finds the tensors in a module's arguments or result."""

import dataclasses
from collections.abc import Iterable, Mapping

from torch import Tensor

from tensortap._errors import warn
from tensortap._record.dynamo import constant_when_traced

_DEEPEST = 32
_DEEPEST_TRACED = 8
_LONGEST_KEY = 1000
_LONG_LIST = 256


def flatten(key: object, value: object) -> list[tuple[str, Tensor]]:
    """Each tensor with its keys and positions, joined by dots after `key`, unless that is None."""
    found: list[tuple[str, Tensor]] = []
    try:
        _visit("" if key is None else str(key), value, found, [])
    except Exception as error:  # The user's container failed, which must not end the job.
        warn(f"cannot look for tensors in a {type(value).__name__}: {error!r}. Use save_tensor.")
    return found


def flatten_traced(value: object, path: str = "", depth: int = 0) -> list[tuple[str, Tensor]]:
    """The same for Dynamo, which can trace neither identities nor warnings."""
    if isinstance(value, Tensor):
        return [(_name(path), value)]
    found: list[tuple[str, Tensor]] = []
    if value is not None and depth < _DEEPEST_TRACED and (items := _items_of(value)) is not None:
        for key, item in items:
            found += flatten_traced(item, _below(path, key), depth + 1)
    return found


def _name(path: str) -> str:
    name = (path or "0")[:_LONGEST_KEY]
    return name if name.isascii() else name.encode(errors="replace").decode()


def _below(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _visit(path: str, value: object, found: list[tuple[str, Tensor]], parents: list[int]) -> None:
    if isinstance(value, Tensor):
        found.append((_name(path), value))
        return
    items = _items_of(value)
    if items is None or id(value) in parents:
        return
    if len(parents) == _DEEPEST:
        warn(f"tensors nested over {_DEEPEST} containers deep are not recorded. Use save_tensor.")
        return
    parents.append(id(value))
    for key, item in items:
        if item is not None:
            _visit(_below(path, key), item, found, parents)
    parents.pop()


def _items_of(value: object) -> Iterable[tuple[object, object]] | None:
    if isinstance(value, tuple | list):
        # A long list of token ids or words is not searched at every step.
        plain = len(value) > _LONG_LIST and isinstance(value[0], int | float | str)
        return None if plain else enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    names = _field_names(type(value))
    return [(name, getattr(value, name, None)) for name in names] if names else None


@constant_when_traced
def _field_names(kind: type) -> tuple[str, ...]:
    is_dataclass = dataclasses.is_dataclass(kind)
    return tuple(field.name for field in dataclasses.fields(kind)) if is_dataclass else ()
