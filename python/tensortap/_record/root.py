"""A registered model, and what happens around a call of its root."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch.distributed
from torch import nn

from tensortap._errors import warn
from tensortap._record import parallel

if TYPE_CHECKING:
    from tensortap._capture import Recorder


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class Root:
    def __init__(
        self,
        recorder: Recorder,
        model: nn.Module,
        name: str,
        layers: list[tuple[str, str, int, bool, bool]],
        modules: Sequence[nn.Module],
        on_call: Callable[[], None],
    ) -> None:
        self._recorder = recorder
        self._model = weakref.ref(model)  # With its wrappers, which may be what is sharded.
        self._name = name
        self._layers = layers
        self._modules = [weakref.ref(module) for module in modules]
        self._on_call = on_call
        self._sharded: dict[int, parallel.ShardedModule] = {}
        self._was_called = False
        self.reporters = self._register(None)
        if is_distributed() and parallel.has_flat_parameters(model):
            warn(
                "FullyShardedDataParallel hides the parameters' gradients, so they are not "
                "recorded. Shard the model with fully_shard instead."
            )

    def before(self, args: object, kwargs: object) -> None:
        if is_distributed():
            self._look_at_ranks()
        self.reporters[0][0](args, kwargs)
        self._on_call()

    def after(self, args: object, kwargs: object, output: object) -> None:
        self.reporters[0][1](args, kwargs, output)
        if self._sharded and not self._recorder.is_idle():
            for module in self._sharded.values():
                for shard, whole in module.gathered():
                    self._recorder.on_gathered(shard, whole)
        self._on_call()

    def _look_at_ranks(self) -> None:
        call = parallel.pipeline_call()
        self._recorder.pause(call is not None and call.is_trial)
        if self._was_called:
            return
        # The model may have been sharded since it was registered.
        self._was_called = True
        self._register(call)

    def _register(
        self, call: parallel.PipelineCall | None
    ) -> list[tuple[Callable[..., None], Callable[..., None]]]:
        parallelism, is_reducing = parallel.Parallelism(), None
        model = self._model() if self._model() is not None else self._modules[0]()
        if is_distributed() and model is not None:
            self._sharded = parallel.sharded_modules(model)
            parallelism = parallel.parallelism_of(model, call)
            is_reducing = parallel.is_reducing_gradients(model)
        sources: list[weakref.ref[Any]] = [
            weakref.ref(view) if (view := self._sharded.get(id(weak()))) else weak
            for weak in self._modules
        ]
        return self._recorder.register_model(
            self._name, self._layers, sources, parallelism, is_reducing
        )
