"""Registers one model with the recorder, and reports the calls of its outermost module."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

from torch import nn

from tensortap import _capture
from tensortap._record import distributed, flat_shards, torch_internals
from tensortap._record.modules import structure_of
from tensortap._record.sources import LayerSpec, ModelSource, Reporter


class Root:
    """A registered model, held weakly. `reporters` has a pair for each of `layers`."""

    def __init__(
        self,
        recorder: _capture.Recorder,
        model: nn.Module,
        name: str,
        layers: list[LayerSpec],
        modules: Sequence[nn.Module],
        after_report: Callable[[], None],
        follow_zero: Callable[[object], None],
    ) -> None:
        self.name = name
        self.layers = layers
        self.modules = [weakref.ref(module) for module in modules]
        self._recorder = recorder
        self._model = weakref.ref(model)  # It includes the wrappers, which may be what is sharded.
        self._structure = structure_of(self.modules)
        self._read_modules = list(self.modules)  # The recorder reads the first one's training flag.
        self._after_report = after_report
        self._follow_zero = follow_zero
        self._sharded: list[torch_internals.ShardedParameter] = []
        self._was_called = False
        self.reporters = self._register(stage=None)
        own = self.reporters[0][0]
        self._on_drop = weakref.ref(modules[0], lambda _: recorder.release_model(own))

    def model(self) -> nn.Module | None:
        return self._model() if self._model() is not None else self.modules[0]()

    def has_changed(self) -> bool:
        """Whether a module was added, removed or replaced since the last call."""
        earlier, self._structure = self._structure, structure_of(self.modules)
        return self._structure != earlier

    def note_caller(self, called: nn.Module) -> None:
        """Accelerate may train a shallow copy of the model, with a training flag of its own."""
        read, original = self._read_modules, self.modules[0]
        if called is read[0]() or (root := original()) is None:
            return
        if torch_internals.is_shallow_copy(called, root):
            read[0] = weakref.ref(called, lambda _: read.__setitem__(0, original))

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
        read = self._read_modules
        source = ModelSource(
            read, is_reentered=lambda: torch_internals.running_calls(read[0]()) > 1
        )
        if distributed.is_distributed() and (model := self.model()) is not None:
            zero_optimizer = flat_shards.zero_optimizer_of(model)
            self._sharded = distributed.describe_split(source, model, stage, zero_optimizer)
            if zero_optimizer is not None:
                self._follow_zero(zero_optimizer)
        return self._recorder.register_model(self.name, self.layers, source)
