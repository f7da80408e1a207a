"""The hooks that one recorder has on modules and optimizers."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.jit._script import RecursiveScriptModule
from torch.nn.modules.loss import _Loss
from torch.utils.weak import WeakIdKeyDictionary

from tensortap import _arguments as check
from tensortap._errors import ArgumentError
from tensortap._glue.module_hook import Entry, ModuleHooks, Reporter
from tensortap._glue.walk import expects_calls, unwrap, walk

if TYPE_CHECKING:
    from torch.utils.hooks import RemovableHandle

    from tensortap._capture import Recorder


def check_module(name: str, module: object) -> None:
    if not isinstance(module, nn.Module):
        hint = " (for a loss function, pass its result to save_scalar)" if callable(module) else ""
        check.refuse(name, f"a torch.nn.Module{hint}", module)
    if isinstance(unwrap(module), RecursiveScriptModule):
        raise ArgumentError(
            "a scripted module takes no hooks. Record the one it was scripted from."
        )


def check_optimizer(optimizer: object, scaler: object) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        check.refuse("optimizer", "a torch.optim.Optimizer", optimizer)
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        check.refuse("scaler", "a torch.amp.GradScaler", scaler)


@dataclass
class _Tapped:
    identity: int
    reporters: tuple[Reporter, Reporter] | None = None
    hooks: ModuleHooks | None = None
    always_needed: bool = False


class Taps:
    """Holds modules and optimizers weakly, so that a forgotten hook keeps no model alive."""

    def __init__(self, recorder: Recorder, deliver: Callable[[], None]) -> None:
        self._recorder = recorder
        self._deliver = deliver
        self._identities = itertools.count()
        self._modules: MutableMapping[nn.Module, _Tapped] = WeakIdKeyDictionary()
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._handles: list[RemovableHandle] = []
        self._can_rest: list[Entry] | None = None
        self._resting = False

    def add_model(self, model: nn.Module, name: str | None, *, is_loss: bool) -> None:
        check_module("module", model)
        paths, modules = zip(*walk(model), strict=True)
        root = modules[0]
        layers = [
            (
                path,
                type(module).__name__,
                self._tapped(module).identity,
                isinstance(module, _Loss) or (is_loss and module is root),
                expects_calls(module),
            )
            for path, module in zip(paths, modules, strict=True)
        ]
        reporters = self._recorder.register_model(name or "", layers, [*map(weakref.ref, modules)])
        every_before = self._recorder.needs_every_before()
        for module, (before, after) in zip(modules, reporters, strict=True):
            if isinstance(module, RecursiveScriptModule):
                continue
            tapped = self._tapped(module)
            tapped.always_needed |= module is root or isinstance(module, _Loss)
            tapped.reporters = (self._and_rest(before) if module is root else before), after
            self._install(module, every_before or module is root or bool(module._modules))

    def rest_if_idle(self) -> None:
        """Lift the hooks that the open step does not need, or put them back.

        A module with any hook takes a slower path through torch, which costs more than the hook.
        """
        self._rest(self._recorder.is_idle())

    def update(self) -> None:
        """Give modules without children a pre-hook too, if the collections now need that."""
        if self._recorder.needs_every_before():
            for module in list(self._modules):
                self._install(module, with_before=True)

    def add_optimizer(
        self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler | None
    ) -> None:
        check_optimizer(optimizer, scaler)
        if optimizer in self._optimizers:
            raise ArgumentError("this optimizer is registered already. Register it once.")
        number = self._recorder.register_optimizer(weakref.ref(optimizer), scaler)
        self._optimizers.add(optimizer)

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def report(after: bool) -> None:
            self._recorder.on_optimizer(number, after)
            self._deliver()

        self._handles += [
            optimizer.register_step_pre_hook(lambda *_: report(False)),
            optimizer.register_step_post_hook(lambda *_: report(True)),
        ]

    def remove(self) -> None:
        self._rest(False)
        self._can_rest = []
        for tapped in self._modules.values():
            if tapped.hooks:
                tapped.hooks.remove()
        for handle in self._handles:
            handle.remove()
        self._modules.clear()
        self._handles.clear()

    def _and_rest(self, report: Reporter) -> Reporter:
        def report_root(args: object, kwargs: object) -> None:
            report(args, kwargs)
            self.rest_if_idle()

        return report_root

    def _rest(self, resting: bool) -> None:
        if resting == self._resting:
            return
        self._resting = resting
        if self._can_rest is None:
            optional = [one.hooks for one in self._modules.values() if not one.always_needed]
            self._can_rest = [entry for hooks in optional if hooks for entry in hooks.entries()]
        for table, key, function in self._can_rest:
            if resting:
                table.pop(key, None)
            else:
                table[key] = function
                if len(table) > 1:
                    table.move_to_end(key, last=False)

    def _tapped(self, module: nn.Module) -> _Tapped:
        if module not in self._modules:
            self._modules[module] = _Tapped(next(self._identities))
        return self._modules[module]

    def _install(self, module: nn.Module, with_before: bool) -> None:
        self._rest(False)
        self._can_rest = None
        tapped = self._tapped(module)
        if tapped.reporters is None or (tapped.hooks and tapped.hooks.has_before >= with_before):
            return
        if tapped.hooks:
            tapped.hooks.remove()
        before, after = tapped.reporters
        tapped.hooks = ModuleHooks(module, before if with_before else None, after)
