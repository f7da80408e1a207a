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
from tensortap import _capture
from tensortap._errors import ArgumentError
from tensortap._record.compiled import NextForward, Site
from tensortap._record.cuda_graphs import Replays
from tensortap._record.dynamo import guard_on_hooks, stop_guarding
from tensortap._record.module_hook import Entry, ModuleHooks, Reporter
from tensortap._record.resting import Rest
from tensortap._record.root import Root
from tensortap._record.walk import class_name, expects_calls, keeps_values_finite, unwrap, walk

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
    site: Site | None = None
    always_needed: bool = False


class Taps:
    """Holds modules and optimizers weakly, so that a forgotten hook keeps no model alive."""

    def __init__(self, recorder: Recorder, deliver: Callable[[], None], *, is_full: bool) -> None:
        self._recorder = recorder
        self._deliver = deliver
        self._identities = itertools.count()
        self._modules: MutableMapping[nn.Module, _Tapped] = WeakIdKeyDictionary()
        self._roots: MutableMapping[nn.Module, Root] = WeakIdKeyDictionary()
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._handles: list[RemovableHandle] = []
        self._rest = Rest()
        self._replays = Replays(recorder, deliver)
        self._of_first_root = NextForward(not is_full, self.prepare_next_calls)
        self._of_other_roots = NextForward(not is_full, self.prepare_next_calls)
        self._has_first_root = False

    def add_model(self, model: nn.Module, name: str | None, *, is_loss: bool) -> None:
        check_module("module", model)
        paths, modules = zip(*walk(model), strict=True)
        layers = [
            (
                path,
                class_name(module),
                self._tapped(module).identity,
                isinstance(module, _Loss) or (is_loss and module is modules[0]),
                expects_calls(module),
            )
            for path, module in zip(paths, modules, strict=True)
        ]
        root = Root(self._recorder, model, name or "", layers, modules, self.prepare_next_calls)
        self._roots[modules[0]] = root
        self._rest.forget()
        next_forward = self._of_other_roots
        if not self._has_first_root and not layers[0][3]:
            self._has_first_root, next_forward = True, self._of_first_root
            next_forward.first_root = self._of_other_roots.first_root = weakref.ref(modules[0])
        for module, reporters in zip(modules, root.reporters, strict=True):
            if isinstance(module, RecursiveScriptModule):
                continue
            tapped = self._tapped(module)
            tapped.always_needed |= module is modules[0] or isinstance(module, _Loss)
            tapped.site = tapped.site or Site(_capture.layer_handle(reporters[0]), next_forward)
            if module is modules[0]:
                tapped.site.is_root = True
                tapped.reporters = root.before, root.after
                self._uninstall(tapped)
            elif tapped.reporters is None:
                tapped.reporters = reporters
            if tapped.always_needed:
                _report_after_graphs(tapped.site, *tapped.reporters)
        self.update()
        guard_on_hooks(self)

    def prepare_next_calls(self, *_: object) -> None:
        """Lift the hooks that the open step does not need, and choose the graph that is to run."""
        if self._recorder.only_watches_lightly():
            self._rest.lift(self._entries_of_safe_layers)
        else:
            self._rest.lift(self._optional_entries if self._recorder.is_idle() else None)
        self._replays.follow_if_capturing()
        self._choose_graphs()

    def _choose_graphs(self) -> None:
        first, others = self._of_first_root, self._of_other_roots
        if first.can_differ:
            needs = self._recorder.graph_needs()
            first.in_training, first.in_eval, others.in_training, others.in_eval = needs

    def update(self) -> None:
        """Install the hooks that the collections now need."""
        every_before = self._recorder.needs_every_before()
        every_call = self._recorder.needs_every_call()
        self._rest.forget()
        for module, tapped in list(self._modules.items()):
            if tapped.reporters is None or tapped.site is None:
                continue
            tapped.site.is_wanted = every_call or tapped.always_needed
            tapped.site.saves_inputs = every_before
            with_before = every_before or module in self._roots or bool(module._modules)
            if tapped.hooks and tapped.hooks.has_before >= with_before:
                continue
            self._uninstall(tapped)
            before, after = tapped.reporters
            tapped.hooks = ModuleHooks(module, before if with_before else None, after, tapped.site)
        self._choose_graphs()

    def add_optimizer(
        self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler | None
    ) -> None:
        check_optimizer(optimizer, scaler)
        optimizer = _innermost(optimizer)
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
        stop_guarding(self)
        self._rest.end()
        self._replays.stop()
        for tapped in self._modules.values():
            self._uninstall(tapped)
        for handle in self._handles:
            handle.remove()
        self._rest.forget()
        self._modules.clear()
        self._handles.clear()

    def _optional_entries(self) -> list[Entry]:
        optional = [one.hooks for one in self._modules.values() if not one.always_needed]
        return [entry for hooks in optional if hooks for entry in hooks.entries()]

    def _entries_of_safe_layers(self) -> list[Entry]:
        """The light watch sees their outputs anyway, as the inputs of the next layers."""
        return [
            entry
            for module, tapped in self._modules.items()
            if keeps_values_finite(module) and tapped.hooks and not tapped.always_needed
            for entry in tapped.hooks.entries()
        ]

    def _tapped(self, module: nn.Module) -> _Tapped:
        if module not in self._modules:
            self._modules[module] = _Tapped(next(self._identities))
        return self._modules[module]

    @staticmethod
    def _uninstall(tapped: _Tapped) -> None:
        if tapped.hooks:
            tapped.hooks.remove()
        tapped.hooks = None


def _report_after_graphs(site: Site, before: Reporter, after: Reporter) -> None:
    site.report_before = lambda inputs, _outputs: before((), inputs)
    site.report_after = lambda inputs, outputs: after((), inputs, outputs)


def _innermost(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Accelerate, Lightning and ZeRO wrap the optimizer that has the hooks and the state."""
    inner = getattr(optimizer, "optimizer", None) or getattr(optimizer, "optim", None)
    return _innermost(inner) if isinstance(inner, torch.optim.Optimizer) else optimizer
