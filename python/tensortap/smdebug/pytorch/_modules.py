"""What the hook must know of a registered model: its names, and when it is first called."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_compiling
from torch.nn.parallel import DistributedDataParallel

from tensortap._record.modules import class_name, unwrap, walk


def wrapper_name(model: nn.Module) -> str | None:
    """The name to register a model under. smdebug's names include those of a parallel wrapper."""
    is_wrapped = isinstance(model, DistributedDataParallel | nn.DataParallel)
    return f"{type(model).__name__}:module" if is_wrapped else None


def layer_names(model: nn.Module) -> list[tuple[nn.Module, str]]:
    prefix = "module" if wrapper_name(model) else ""
    return [
        (module, f"{prefix}.{path}".strip(".") or class_name(module))
        for path, module in walk(model)
    ]


class BeforeCall:
    """A pre-hook that runs `action` ahead of the recorder's own."""

    def __init__(self, model: nn.Module, action: Callable[[], None]) -> None:
        self._action = action
        self._handle = unwrap(model).register_forward_pre_hook(self, prepend=True)

    def __call__(self, module: nn.Module, args: object) -> None:
        if not is_compiling():
            self._action()

    def __reduce__(self) -> tuple[Any, ...]:
        # In a copied or pickled model, this hook becomes `{}.get`. That returns `args` unchanged,
        # and loads without tensortap.
        return getattr, ({}, "get")

    def remove(self) -> None:
        self._handle.remove()
