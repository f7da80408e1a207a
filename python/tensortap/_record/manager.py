"""Installs and removes the hooks that one recorder has on modules and optimizers."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from tensortap import _arguments as check
from tensortap import _capture
from tensortap._errors import ArgumentError, warn
from tensortap._record import distributed, torch_internals
from tensortap._record.compiled import GraphChoice, TracedModule
from tensortap._record.cuda_graphs import ReplayReporter
from tensortap._record.module_hooks import HookEntry, HookSuspender, ModuleHooks
from tensortap._record.modules import class_name, expects_calls, keeps_values_finite, unwrap, walk
from tensortap._record.sources import LayerSpec, ModelSource, Reporter


def check_module(name: str, module: object) -> None:
    if not isinstance(module, nn.Module):
        hint = " (for a loss function, pass its result to save_scalar)" if callable(module) else ""
        check.refuse(name, f"a torch.nn.Module{hint}", module)
    if torch_internals.is_scripted(unwrap(module)):
        raise ArgumentError(
            "a scripted module takes no hooks. Record the one it was scripted from."
        )


def check_optimizer(optimizer: object, scaler: object) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        check.refuse("optimizer", "a torch.optim.Optimizer", optimizer)
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        check.refuse("scaler", "a torch.amp.GradScaler", scaler)


class _Root:
    """Registers a model with the recorder, and reports the calls of its outermost module."""

    def __init__(
        self,
        recorder: _capture.Recorder,
        model: nn.Module,
        name: str,
        layers: list[LayerSpec],
        modules: Sequence[nn.Module],
        after_report: Callable[[], None],
    ) -> None:
        self._recorder = recorder
        self._model = weakref.ref(model)  # It includes the wrappers, which may be what is sharded.
        self._name = name
        self._layers = layers
        self._modules = [weakref.ref(module) for module in modules]
        self._after_report = after_report
        self._sharded: list[torch_internals.ShardedParameter] = []
        self._was_called = False
        self.reporters = self._register(stage=None)
        if distributed.is_distributed() and distributed.has_flat_parameters(model):
            warn(
                "FullyShardedDataParallel hides the parameters' gradients, so they are not "
                "recorded. Shard the model with fully_shard instead."
            )

    def before(self, args: object, kwargs: object) -> None:
        if distributed.is_distributed():
            stage, is_finding_shapes = torch_internals.calling_pipeline_stage()
            self._recorder.pause(is_finding_shapes)
            if not self._was_called:  # The model may have been sharded since it was registered.
                self._was_called = True
                self._register(stage)
        self.reporters[0][0](args, kwargs)
        self._after_report()

    def after(self, args: object, kwargs: object, output: object) -> None:
        self.reporters[0][1](args, kwargs, output)
        for parameter in () if not self._sharded or self._recorder.is_idle() else self._sharded:
            shard, whole = parameter.shard(), parameter.whole()
            if shard is not None and whole is not None:
                self._recorder.on_gathered(shard, whole)
        self._after_report()

    def _register(self, stage: object) -> list[tuple[Reporter, Reporter]]:
        root = self._modules[0]
        source = ModelSource(
            self._modules, is_reentered=lambda: torch_internals.running_calls(root()) > 1
        )
        model = self._model() if self._model() is not None else root()
        if distributed.is_distributed() and model is not None:
            self._sharded = distributed.describe_split(source, model, stage)
        return self._recorder.register_model(self._name, self._layers, source)


@dataclass
class _HookedModule:
    identity: int
    reporters: tuple[Reporter, Reporter] | None = None
    hooks: ModuleHooks | None = None
    traced: TracedModule | None = None
    is_root: bool = False
    is_always_needed: bool = False  # Roots and loss modules are reported at every step.


class HookManager:
    """It holds modules and optimizers weakly, so that a forgotten Hook keeps no model alive."""

    def __init__(
        self, recorder: _capture.Recorder, deliver: Callable[[], None], *, is_full: bool
    ) -> None:
        self._recorder = recorder
        self._deliver = deliver
        self._identities = itertools.count()
        self._modules: MutableMapping[nn.Module, _HookedModule] = WeakIdKeyDictionary()
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._handles: list[RemovableHandle] = []
        self._suspender = HookSuspender()
        self._replays = ReplayReporter(recorder, deliver)
        self._of_first_root = GraphChoice(not is_full, self.prepare_next_calls)
        self._of_other_roots = GraphChoice(not is_full, self.prepare_next_calls)
        self._has_first_root = False

    def add_model(self, model: nn.Module, name: str | None, *, is_loss: bool) -> None:
        check_module("module", model)
        paths, modules = zip(*walk(model), strict=True)
        layers = [
            LayerSpec(
                path,
                class_name(module),
                self._hooked(module).identity,
                torch_internals.is_loss_module(module) or (is_loss and module is modules[0]),
                expects_calls(module),
            )
            for path, module in zip(paths, modules, strict=True)
        ]
        root = _Root(self._recorder, model, name or "", layers, modules, self.prepare_next_calls)
        self._suspender.forget_entries()
        choice = self._of_other_roots
        if not self._has_first_root and not layers[0].is_loss:
            self._has_first_root, choice = True, self._of_first_root
            choice.first_root = self._of_other_roots.first_root = weakref.ref(modules[0])
        for module, layer, reporters in zip(modules, layers, root.reporters, strict=True):
            if torch_internals.is_scripted(module):
                continue
            hooked = self._hooked(module)
            hooked.traced = hooked.traced or TracedModule(
                _capture.layer_handle(reporters[0]), choice
            )
            if module is modules[0]:
                hooked.is_root = hooked.traced.is_root = True
                hooked.reporters = root.before, root.after
                _uninstall(hooked)
            elif hooked.reporters is None:
                hooked.reporters = reporters
            hooked.is_always_needed |= hooked.is_root or layer.is_loss
            if hooked.is_always_needed:
                hooked.traced.report_after_graphs(*hooked.reporters)
        self.update()
        torch_internals.guard_on_hooks(self)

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

    def update(self) -> None:
        """Install the hooks that the collections now need."""
        every_before = self._recorder.needs_every_before()
        every_call = self._recorder.needs_every_call()
        self._suspender.forget_entries()
        for module, hooked in list(self._modules.items()):
            if hooked.reporters is None or hooked.traced is None:
                continue
            hooked.traced.is_needed = every_call or hooked.is_always_needed
            hooked.traced.saves_inputs = every_before
            with_before = every_before or hooked.is_root or bool(torch_internals.children(module))
            if hooked.hooks and hooked.hooks.has_before >= with_before:
                continue
            _uninstall(hooked)
            before, after = hooked.reporters
            hooked.hooks = ModuleHooks(
                module, before if with_before else None, after, hooked.traced
            )
        self._choose_graphs()

    def prepare_next_calls(self, *_: object) -> None:
        """Suspend the hooks that the open step does not need, and choose the graph to run next."""
        if self._recorder.only_watches_lightly():
            self._suspender.suspend(self._hooks_of_finite_layers)
        else:
            self._suspender.suspend(self._optional_hooks if self._recorder.is_idle() else None)
        self._replays.follow_if_capturing()
        self._choose_graphs()

    def remove(self) -> None:
        torch_internals.stop_guarding(self)
        self._suspender.stop()
        self._replays.stop()
        for hooked in self._modules.values():
            _uninstall(hooked)
        for handle in self._handles:
            handle.remove()
        self._suspender.forget_entries()
        self._modules.clear()
        self._handles.clear()

    def _choose_graphs(self) -> None:
        first, others = self._of_first_root, self._of_other_roots
        if first.has_two_graphs:
            needs = self._recorder.graph_needs()
            first.in_training, first.in_eval, others.in_training, others.in_eval = needs

    def _optional_hooks(
        self, only: Callable[[nn.Module], bool] = lambda _: True
    ) -> list[HookEntry]:
        return [
            entry
            for module, hooked in self._modules.items()
            if hooked.hooks and not hooked.is_always_needed and only(module)
            for entry in hooked.hooks.entries()
        ]

    def _hooks_of_finite_layers(self) -> list[HookEntry]:
        """The light watch sees the outputs of these anyway, as the inputs of the next layers."""
        return self._optional_hooks(only=keeps_values_finite)

    def _hooked(self, module: nn.Module) -> _HookedModule:
        if module not in self._modules:
            self._modules[module] = _HookedModule(next(self._identities))
        return self._modules[module]


def _uninstall(hooked: _HookedModule) -> None:
    if hooked.hooks:
        hooked.hooks.remove()
    hooked.hooks = None


def _innermost(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Accelerate, Lightning and ZeRO wrap the optimizer that has the hooks and the state."""
    inner = getattr(optimizer, "optimizer", None) or getattr(optimizer, "optim", None)
    return _innermost(inner) if isinstance(inner, torch.optim.Optimizer) else optimizer
