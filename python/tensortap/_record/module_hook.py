"""Puts our forward hooks on a module, such that copies of the module do not get them."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from tensortap._record.compiled import Site, trace_call
from tensortap._record.dynamo import run_outside_graphs

Reporter = Callable[..., None]
Entry = tuple[OrderedDict[int, Any], int, Callable[..., None]]


class _ReduceWithoutOurs:
    """Stands in for `__reduce_ex__` on one of a module's tables of hooks.

    `deepcopy` and `pickle` then leave our entries out, so that a copy records nothing and loads
    without tensortap. The table itself must stay: the user's own handles refer to it.
    """

    def __init__(self, table: dict[int, Any]) -> None:
        self.table = weakref.ref(table)
        self.ours: set[int] = set()

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        items = [item for item in (self.table() or {}).items() if item[0] not in self.ours]
        return OrderedDict, (), None, None, iter(items)


class ModuleHooks:
    """Reports the calls of one module. Without `before`, its inputs are reported after the call."""

    def __init__(
        self, module: nn.Module, before: Reporter | None, after: Reporter, site: Site
    ) -> None:
        def before_call(_module: nn.Module, args: object, kwargs: object) -> None:
            if is_dynamo_compiling():
                trace_call(site, False, args, kwargs, None)
            elif before is not None:
                before(args, kwargs)

        def after_call(_module: nn.Module, _args: object, _kwargs: object, output: object) -> None:
            if is_dynamo_compiling():
                trace_call(site, True, None, None, output)
            else:
                after(None, None, output)

        def whole_call(_module: nn.Module, args: object, kwargs: object, output: object) -> None:
            if is_dynamo_compiling():
                trace_call(site, True, args, kwargs, output)
            else:
                after(args, kwargs, output)

        for hook in (before_call, after_call, whole_call):
            run_outside_graphs(hook)
        self.has_before = before is not None
        self._handles: list[RemovableHandle] = []
        self._hidden: list[tuple[_ReduceWithoutOurs, int]] = []
        self._hide(
            module.register_forward_hook(after_call if before else whole_call, with_kwargs=True),
            module._forward_hooks,
            module._forward_hooks_with_kwargs,
        )
        if before:
            self._hide(
                module.register_forward_pre_hook(before_call, with_kwargs=True),
                module._forward_pre_hooks,
                module._forward_pre_hooks_with_kwargs,
            )

    def entries(self) -> list[Entry]:
        """Our hooks as (table, key, function), unless the module has others' hooks too."""
        tables = [handle.hooks_dict_ref() for handle in self._handles]
        if any(table is None or len(table) != 1 for table in tables):
            return []
        return [(table, *item) for table in tables if table for item in table.items()]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        for reducer, key in self._hidden:
            reducer.ours.discard(key)
            if not reducer.ours and (table := reducer.table()) is not None:
                vars(table).pop("__reduce_ex__", None)

    def _hide(self, handle: RemovableHandle, *tables: dict[int, Any]) -> None:
        self._handles.append(handle)
        for table in tables:
            reducer = vars(table).setdefault("__reduce_ex__", _ReduceWithoutOurs(table))
            reducer.ours.add(handle.id)
            self._hidden.append((reducer, handle.id))
