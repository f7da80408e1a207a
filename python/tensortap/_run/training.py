"""One run of a script: a hook, with the models and optimizers that it has been given so far."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tensortap._arguments import Location
from tensortap._errors import TensortapError
from tensortap._record import torch_internals
from tensortap._record.hook import Hook
from tensortap._record.modules import class_name, unwrap
from tensortap._record.optimizer_hooks import parameter_ids
from tensortap._run.models import name_of, parameters_of
from tensortap._text import note


class Training:
    """It holds models and optimizers weakly, as the hook does."""

    def __init__(
        self,
        folder: Location,
        options: Any,
        model: nn.Module,
        optimizers: list[Optimizer],
        scaler: torch.amp.GradScaler | None,
        has_several_models: bool,
    ) -> None:
        self._folder = folder
        self._models: list[weakref.ref[nn.Module]] = []
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._names: set[str] = set()
        self._updates: Counter[int] = Counter()
        self._scalers = [] if scaler is None else [scaler]
        self._has_deepspeeds_scale = False

        def register(hook: Hook) -> None:
            self.hook = hook
            hook._hooks.optimizers.follows_all_of_the_model = True
            self.add(model, optimizers, is_named=has_several_models)

        Hook._with_models(folder, options, register)
        # Lightning and LBFGS run the forward pass within the optimizer's `step`.
        for optimizer in self._optimizers:
            if optimizer in torch_internals.running_steps():
                self.hook._hooks.optimizers.report_running_step(optimizer)
                self.count_update(optimizer)

    @property
    def is_in_first_iteration(self) -> bool:
        """Models that are called before any optimizer steps a second time are trained together."""
        return max(self._updates.values(), default=0) < 2

    def parameters(self) -> set[int]:
        return parameters_of(model for weak in self._models if (model := weak()) is not None)

    def has(self, optimizer: Optimizer) -> bool:
        return optimizer in self._optimizers

    def add(self, model: nn.Module, optimizers: list[Optimizer], is_named: bool = True) -> None:
        name = name_of(model, self._names) if is_named else None
        self.hook.register_module(model, name)
        self._models.append(weakref.ref(unwrap(model)))
        self._names.add(name or class_name(unwrap(model)))
        engine: Any = model
        if torch_internals.is_instance(engine, "deepspeed", "DeepSpeedEngine"):
            self._has_deepspeeds_scale |= engine.fp16_enabled()
        given = set().union(*map(parameter_ids, self._optimizers))
        for optimizer in optimizers:
            # If a second optimizer of the same parameters ever steps, the hook finds it by itself.
            if not self.has(optimizer) and not given & parameter_ids(optimizer):
                self.hook.register_optimizer(optimizer, next(reversed(self._scalers), None))
                self._optimizers.add(optimizer)
                given |= parameter_ids(optimizer)
        self._await_all_in_first_step()
        note(f"recording {name or class_name(unwrap(model))} to {self._folder}")

    def use_scaler(self, scaler: torch.amp.GradScaler, optimizer: Optimizer | None = None) -> None:
        """Give the scaler to this optimizer, or else to all that have not yet stepped."""
        if scaler not in self._scalers:
            self._scalers.append(scaler)
        for one in self._optimizers:
            if one is optimizer or (optimizer is None and not self._updates[id(one)]):
                self.hook._hooks.optimizers.set_scaler(one, scaler)
        self._await_all_in_first_step()

    def count_update(self, optimizer: Optimizer) -> None:
        if not self._updates[id(optimizer)] and (scaler := torch_internals.stepping_scaler()):
            self.use_scaler(scaler, optimizer)
        self._updates[id(optimizer)] += 1

    def close(self) -> None:
        with contextlib.suppress(TensortapError):  # The user has had a message about it.
            self.hook.close()

    def save_loss(self, loss: torch.Tensor) -> None:
        # DeepSpeed multiplies a float16 loss by a factor of its own, which we do not know.
        if not self._has_deepspeeds_scale:
            self.hook.save_scalar("loss", torch_internals.unscaled(loss, self._scalers))

    def _await_all_in_first_step(self) -> None:
        """What we find within the first step counts as if it had been registered before it."""
        if not any(self._updates.values()):
            self.hook._recorder.await_new_optimizers()
