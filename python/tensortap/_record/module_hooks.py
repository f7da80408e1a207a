"""Puts our forward hooks on a module, and suspends them on the steps that do not need them."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from tensortap._record import torch_internals
from tensortap._record.compiled import TracedModule, trace_call
from tensortap._record.sources import Reporter

# One of a module's dictionaries of hooks, with the key and the function of our hook in it.
HookEntry = tuple[OrderedDict[int, Any], int, Callable[..., None]]
_ListHooks = Callable[[], list[HookEntry]]
_MOVED: Any = Ellipsis  # The last argument of a hook that torch has moved, and calls without it.


class _ReduceWithoutOurs:
    """Replaces `__reduce_ex__` on one of a module's dictionaries of hooks.

    `deepcopy` and `pickle` then leave our entries out, so that a copy records nothing and loads
    without tensortap. The dictionary itself must stay, since the user's own handles refer to it.
    """

    def __init__(self, table: dict[int, Any]) -> None:
        self.table = weakref.ref(table)
        self.ours: set[int] = set()

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        items = [item for item in (self.table() or {}).items() if item[0] not in self.ours]
        return OrderedDict, (), None, None, iter(items)


def remove_moved_hooks(module: nn.Module) -> None:
    """Remove those of our hooks that torch has moved to this module from one that it replaced.

    Quantization and fusion move a hook without the mark that it takes keyword arguments.
    """
    for before in (False, True):
        table, with_kwargs = torch_internals.hook_tables(module, before=before)
        for key, hook in list(table.items()):
            if getattr(hook, "__module__", None) == __name__ and key not in with_kwargs:
                del table[key]


class ModuleHooks:
    """Reports the calls of one module. Without `before`, its inputs are reported after the call.

    `on_enter` is given the module that is called, which may be a shallow copy of `module`.
    """

    def __init__(
        self,
        module: nn.Module,
        before: Reporter | None,
        after: Reporter,
        traced: TracedModule,
        on_enter: Callable[[nn.Module], None] | None = None,
    ) -> None:
        def before_call(called: nn.Module, args: object, kwargs: object = _MOVED) -> None:
            if is_dynamo_compiling():
                if kwargs is not _MOVED:
                    trace_call(traced, False, args, kwargs, None)
            elif kwargs is _MOVED:
                remove_moved_hooks(called)
            elif before is not None:
                if on_enter is not None:
                    on_enter(called)
                before(args, kwargs)

        def after_call(
            called: nn.Module, _args: object, _kwargs: object, output: object = _MOVED
        ) -> None:
            if is_dynamo_compiling():
                if output is not _MOVED:
                    trace_call(traced, True, None, None, output)
            elif output is _MOVED:
                remove_moved_hooks(called)
            else:
                after(None, None, output)

        def whole_call(
            called: nn.Module, args: object, kwargs: object, output: object = _MOVED
        ) -> None:
            if is_dynamo_compiling():
                if output is not _MOVED:
                    trace_call(traced, True, args, kwargs, output)
            elif output is _MOVED:
                remove_moved_hooks(called)
            else:
                after(args, kwargs, output)

        for hook in (before_call, after_call, whole_call):
            torch_internals.run_outside_graphs(hook)
        self.has_before = before is not None
        self._handles: list[RemovableHandle] = []
        self._hidden: list[tuple[_ReduceWithoutOurs, int]] = []
        self._hide_from_copies(
            module.register_forward_hook(after_call if before else whole_call, with_kwargs=True),
            torch_internals.hook_tables(module, before=False),
        )
        if before:
            self._hide_from_copies(
                module.register_forward_pre_hook(before_call, with_kwargs=True),
                torch_internals.hook_tables(module, before=True),
            )

    def entries(self) -> list[HookEntry]:
        """Our hooks, or none if the module has other hooks too, whose order must be kept."""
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

    def _hide_from_copies(self, handle: RemovableHandle, tables: list[dict[int, Any]]) -> None:
        self._handles.append(handle)
        for table in tables:
            reducer = vars(table).setdefault("__reduce_ex__", _ReduceWithoutOurs(table))
            reducer.ours.add(handle.id)
            self._hidden.append((reducer, handle.id))


class HookSuspender:
    """Takes hooks off their modules for a while, since any hook slows a module down."""

    def __init__(self) -> None:
        self._entries: dict[_ListHooks, list[HookEntry]] = {}
        self._suspended: _ListHooks | None = None
        self._is_stopped = False
        _suspenders.add(self)

    def suspend(self, which: _ListHooks | None) -> None:
        """Suspend the hooks that the function `which` lists, and restore all others."""
        which = None if self._is_stopped else which
        if which is not None:
            torch_internals.call_before_compiling(_stop_suspending)
        if which == self._suspended:
            return
        for table, key, function in self._entries[self._suspended] if self._suspended else ():
            table[key] = function
            if len(table) > 1:
                table.move_to_end(key, last=False)
        self._suspended = which
        if which is None:
            return
        if which not in self._entries:
            self._entries[which] = which()
        for table, key, _function in self._entries[which]:
            table.pop(key, None)

    def forget_entries(self) -> None:
        """Call this before any hook is added or removed."""
        self.suspend(None)
        self._entries.clear()

    def stop(self) -> None:
        """Restore all hooks, and never suspend one again."""
        self.suspend(None)
        self._is_stopped = True


_suspenders: weakref.WeakSet[HookSuspender] = weakref.WeakSet()


def _stop_suspending(_event: object) -> None:
    """A graph that Dynamo traced without our hooks would never report anything."""
    for suspender in _suspenders:
        suspender.stop()
