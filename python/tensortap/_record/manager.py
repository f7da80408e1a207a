"""Installs and removes the hooks that one recorder has on modules and optimizers."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from tensortap import _arguments as check
from tensortap import _capture
from tensortap._errors import ArgumentError, TensortapError, warn
from tensortap._record import torch_internals
from tensortap._record.compiled import GraphChoice, TracedModule
from tensortap._record.cuda_graphs import ReplayReporter
from tensortap._record.module_hooks import (
    HookEntry,
    HookSuspender,
    ModuleHooks,
    remove_moved_hooks,
)
from tensortap._record.modules import (
    class_name,
    expects_calls,
    keeps_values_finite,
    may_run_measured_ops,
    unwrap,
    walk,
)
from tensortap._record.optimizer_hooks import OptimizerHooks
from tensortap._record.options import skips_updates
from tensortap._record.root import Root
from tensortap._record.sources import LayerSpec, Reporter

# A `forward` may assign a new module at every call. After this many changes in a row, the model is
# registered again only at the 16th, the 32nd and so on.
_ALWAYS_FOLLOWED = 8


def check_module(name: str, module: object) -> None:
    if not isinstance(module, nn.Module):
        hint = " (for a loss function, pass its result to save_scalar)" if callable(module) else ""
        check.refuse(name, f"a torch.nn.Module{hint}", module)
    if torch_internals.is_scripted(unwrap(module)):
        raise ArgumentError(
            "a scripted module takes no hooks. Record the one it was scripted from."
        )


@dataclass
class _HookedModule:
    identity: int
    reporters: tuple[Reporter, Reporter] | None = None
    hooks: ModuleHooks | None = None
    traced: TracedModule | None = None
    root: Root | None = None
    is_always_needed: bool = False  # Roots and loss modules are reported at every step.
    used_by: set[int] = field(default_factory=set)  # The identities of the roots that contain it.


class HookManager:
    """It holds modules and optimizers weakly, so that a forgotten Hook keeps no model alive."""

    def __init__(
        self,
        recorder: _capture.Recorder,
        deliver: Callable[[], None],
        options: Mapping[str, object],
    ) -> None:
        is_full = options.get("watch") == "full"
        self._takes_snapshots = bool(options.get("snapshot"))
        self._recorder = recorder
        self._deliver = deliver
        self._identities = itertools.count()
        self._modules: MutableMapping[nn.Module, _HookedModule] = WeakIdKeyDictionary()
        self._roots: dict[int, Root] = {}  # By identity.
        self._changes: dict[int, int] = {}  # How many checks in a row have found a root changed.
        self._checked_roots: set[int] = set()  # Those that were called since the last update.
        self.optimizers = OptimizerHooks(
            recorder, self._parameters, self._after_optimizer, skips_updates(options)
        )
        self._suspender = HookSuspender()
        self._replays = ReplayReporter(recorder, deliver)
        self._of_first_root = GraphChoice(not is_full, self.prepare_next_calls)
        self._of_other_roots = GraphChoice(not is_full, self.prepare_next_calls)
        self._first_root: int | None = None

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
        callbacks = self.prepare_next_calls, self.optimizers.follow_zero
        root = Root(self._recorder, model, name or "", layers, modules, *callbacks)
        self._suspender.forget_entries()
        identity = layers[0].identity
        if earlier := self._roots.get(identity):
            self._forget_removed_modules(earlier, root)
        self._roots[identity] = root
        if self._first_root is None and not layers[0].is_loss:
            self._first_root = identity
            self._of_first_root.first_root = self._of_other_roots.first_root = root.modules[0]
        choice = self._of_first_root if identity == self._first_root else self._of_other_roots
        for module, layer, reporters in zip(modules, layers, root.reporters, strict=True):
            if not torch_internals.is_scripted(module):
                self._connect(module, root, layer, reporters, choice)
        self.update(modules)
        torch_internals.guard_on_hooks(self)

    def update(self, modules: Iterable[nn.Module] | None = None) -> None:
        """Install the hooks that the collections now need, on these modules or on all."""
        every_before = self._recorder.needs_every_before()
        every_call, ops = self._recorder.needs_every_call(), self._recorder.needs_ops()
        self._suspender.forget_entries()
        for module in list(self._modules) if modules is None else modules:
            hooked = self._modules[module]
            if hooked.reporters is None or hooked.traced is None:
                continue
            hooked.traced.is_needed = every_call or hooked.is_always_needed
            hooked.traced.saves_inputs = every_before
            with_before = every_before or bool(hooked.root or torch_internals.children(module))
            with_before = with_before or (ops and may_run_measured_ops(module))
            if hooked.hooks and hooked.hooks.has_before >= with_before:
                continue
            _uninstall(hooked)
            before, after = hooked.reporters
            on_enter = functools.partial(self._enter, hooked.identity) if hooked.root else None
            hooked.hooks = ModuleHooks(
                module, before if with_before else None, after, hooked.traced, on_enter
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

    @contextlib.contextmanager
    def without_module_hooks(self) -> Iterator[None]:
        self._suspender.forget_entries()
        for hooked in self._modules.values():
            _uninstall(hooked)
        try:
            yield
        finally:
            if self._modules:  # A closed hook has none.
                self.update()

    def remove(self) -> None:
        torch_internals.stop_guarding(self)
        self._suspender.stop()
        self._replays.stop()
        self.optimizers.remove()
        for hooked in self._modules.values():
            _uninstall(hooked)
        for module in (one for model in self._models() for one in model.modules()):
            remove_moved_hooks(module)
        self._suspender.forget_entries()
        self._modules.clear()
        self._roots.clear()

    def _connect(
        self,
        module: nn.Module,
        root: Root,
        layer: LayerSpec,
        reporters: tuple[Reporter, Reporter],
        choice: GraphChoice,
    ) -> None:
        hooked, identity = self._hooked(module), root.layers[0].identity
        hooked.used_by.add(identity)
        remove_moved_hooks(module)
        # A module that was moved within its model reports under another name from now on.
        earlier = None if hooked.root else hooked.reporters
        if earlier and not _capture.have_same_layer(earlier[0], reporters[0]):
            _uninstall(hooked)
            hooked.reporters = hooked.traced = None
        hooked.traced = hooked.traced or TracedModule(_capture.layer_handle(reporters[0]), choice)
        if layer.identity == identity:
            if hooked.root is None:
                _uninstall(hooked)
                roots = self._roots  # The hooks stay when the root is registered again.
                hooked.reporters = (
                    lambda *call: roots[identity].before(*call) if identity in roots else None,
                    lambda *call: roots[identity].after(*call) if identity in roots else None,
                )
            hooked.root, hooked.traced.is_root = root, True
            if self._takes_snapshots and not layer.is_loss:
                describe = functools.partial(self._recorder.describe_arguments, reporters[0])
                hooked.traced.describe_after_graphs(describe)
        hooked.reporters = hooked.reporters or reporters
        hooked.is_always_needed |= hooked.root is not None or layer.is_loss
        if hooked.is_always_needed:
            hooked.traced.report_after_graphs(*hooked.reporters)

    def _forget_removed_modules(self, earlier: Root, now: Root) -> None:
        kept = {layer.identity for layer in now.layers}
        for weak in earlier.modules:
            module = weak()
            hooked = None if module is None else self._modules.get(module)
            if module is None or hooked is None or hooked.identity in kept:
                continue
            hooked.used_by.discard(now.layers[0].identity)
            if not hooked.used_by:
                _uninstall(self._modules.pop(module))

    def _enter(self, identity: int, called: nn.Module) -> None:
        self._follow_changes(identity)
        self._checked_roots.add(identity)
        if root := self._roots.get(identity):
            root.note_caller(called)

    def _after_optimizer(self, has_stepped: bool) -> None:
        # Once in each iteration is enough, however many optimizers there are.
        if has_stepped and self.optimizers.updates % max(len(self.optimizers), 1) == 0:
            # No Python hook runs for a model that is compiled, or whose `forward` is called.
            for identity in self._roots.keys() - self._checked_roots:
                self._follow_changes(identity)
            self._checked_roots.clear()
        self._deliver()

    def _follow_changes(self, identity: int) -> None:
        root = self._roots.get(identity)
        if root is None:
            return
        count = self._changes.pop(identity, 0)
        if root.has_changed():
            self._changes[identity] = count = count + 1
            is_due = count <= _ALWAYS_FOLLOWED or count.bit_count() == 1
        else:
            is_due = count > _ALWAYS_FOLLOWED  # The last change may have been skipped.
        if not is_due or (model := root.model()) is None:
            return
        try:
            self.add_model(model, root.name, is_loss=root.layers[0].is_loss)
        except TensortapError as error:
            warn(f"the model has changed, and its new modules are not recorded: {error}")

    def _models(self) -> list[nn.Module]:
        return [model for root in self._roots.values() if (model := root.model()) is not None]

    def _parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for model in self._models() for parameter in model.parameters())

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
