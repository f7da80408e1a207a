"""Finds what a script trains, and records it. See Note [Recording a script with no edit].

A model is being trained if an optimizer has its parameters, which rules out averaged copies and
teachers. So making an optimizer starts a search, which ends just before the first call of such a
module with gradients. The first step is thus recorded, and later calls pay nothing for the search.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from tensortap._errors import NonFiniteError, SpikeError, print_warnings
from tensortap._record import flat_shards, torch_internals
from tensortap._record.optimizer_hooks import held_by, parameter_ids
from tensortap._record.sources import is_interruption
from tensortap._run import models
from tensortap._run.settings import MOST_TRAININGS, Settings
from tensortap._run.training import Training
from tensortap._text import note

# Going through all of Python's objects takes a while, and a loop may keep making optimizers.
_MOST_SEARCHES_IN_VAIN = 8


class Finder:
    def __init__(self, settings: Settings) -> None:
        self._options, self._folders = settings.options, settings.folders()
        # Only the first and the latest training stay open. A script may return to the first one
        # after it has trained something else.
        self._trainings: list[Training] = []
        self._waiting: list[weakref.ref[Optimizer]] = []  # Not all their parameters are recorded.
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._examined: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._scaler: Callable[[], torch.amp.GradScaler | None] = lambda: None
        self._searches_in_vain = 0
        self._is_busy = self._has_failed = False

    def guarded(self, method: Callable[..., None]) -> Callable[..., None]:
        """No fault of ours may reach the script."""

        def call(*args: Any) -> None:
            if torch.compiler.is_dynamo_compiling() or self._is_busy or self._has_failed:
                return
            self._is_busy = True
            try:
                method(*args)
            except (NonFiniteError, SpikeError):
                raise  # The user has asked for these.
            except Exception as error:
                if is_interruption(error, error.__traceback__):
                    raise
                self._has_failed = True
                torch_internals.notice_module_calls(None)
                note(f"the script goes on, but no further model or loss is recorded: {error}")
            finally:
                self._is_busy = False

        torch_internals.run_outside_graphs(call)
        return call

    def on_new_optimizer(self, optimizer: Optimizer) -> None:
        self._known.add(optimizer)
        if self._is_recorded(optimizer) or self._searches_in_vain >= _MOST_SEARCHES_IN_VAIN:
            return
        self._waiting.append(weakref.ref(optimizer))
        self._examined.clear()
        torch_internals.notice_module_calls(self.guarded(self._before_call))
        torch_internals.call_before_compiling(self._guarded_before_compiling)

    def on_new_scaler(self, scaler: torch.amp.GradScaler) -> None:
        self._scaler = weakref.ref(scaler)
        if self._trainings:
            self._trainings[-1].use_scaler(scaler)

    def before_backward(self, loss: torch.Tensor) -> None:
        if self._trainings:
            first, latest = self._trainings[0], self._trainings[-1]
            is_latest = latest is first or not latest.parameters().isdisjoint(
                models.parameters_in_graph(loss)
            )
            (latest if is_latest else first).save_loss(loss)

    def before_step(self, optimizer: Optimizer, *_: object) -> None:
        for training in self._trainings:
            if training.has(optimizer):
                training.count_update(optimizer)

    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        """Find a model that no call has shown, such as one whose `forward` uses only functions."""
        if optimizer not in self._known:  # It was copied or unpickled.
            self.on_new_optimizer(optimizer)
        if not any(weak() is optimizer for weak in self._waiting):
            return
        # If a wrapper is stepping this optimizer, wait until the wrapper's own step has ended.
        if any(optimizer in held_by(one, set()) for one in torch_internals.running_steps()):
            return
        earlier = self._trainings[-1:]
        self._record_models_of([optimizer])
        self._waiting = [weak for weak in self._waiting if weak() is not optimizer]
        self._stop_if_done()
        if self._trainings[-1:] != earlier:
            self._trainings[-1].hook._recorder.advance_to(1)  # This was step 0.

    @contextlib.contextmanager
    def without_hooks(self) -> Iterator[None]:
        """TorchScript cannot compile our hooks, and a script may end by exporting its model."""
        was_busy, self._is_busy = self._is_busy, True
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_is_busy", was_busy)
            for training in () if was_busy else self._trainings:
                stack.enter_context(training.hook._hooks.without_module_hooks())
            yield

    def _before_call(self, module: nn.Module) -> None:
        if module in self._examined or not (torch.is_grad_enabled() or self._joinable()):
            return
        if torch.compiler.is_exporting():  # The module has stand-ins for its parameters.
            return
        waiting = self._waiting_optimizers()
        own = models.parameters_of([module]) - self._recorded_parameters()
        if trainers := [one for one in waiting if models.trained_by([one]) & own]:
            model = models.model_around(module, models.trained_by(trainers))
            self._record(model)
        elif own and (zero := flat_shards.zero_optimizer_of(module)):
            # ZeRO has replaced its optimizer's parameters, and the hook follows it by itself.
            self._waiting = [weak for weak in self._waiting if weak() is not zero.optimizer]
            self._record(module)
        self._examined[module] = True
        self._stop_if_done()

    @functools.cached_property
    def _guarded_before_compiling(self) -> Callable[..., None]:
        return self.guarded(self._before_compiling)

    def _before_compiling(self, *_: object) -> None:
        """The modules that a compiled function calls are traced, and not called."""
        if torch.is_grad_enabled() and (waiting := self._waiting_optimizers()):
            self._record_models_of(waiting)
            self._stop_if_done()

    def _record_models_of(self, optimizers: Iterable[Optimizer]) -> None:
        left = models.trained_by(optimizers) - self._recorded_parameters()
        found = list(models.models_with(left)) if left else []
        self._searches_in_vain += bool(left and not found)
        for model in found:
            self._record(model)

    def _record(self, model: nn.Module) -> None:
        own, waiting = models.parameters_of([model]), self._waiting_optimizers()
        optimizers = [one for one in waiting if parameter_ids(one) & own]
        if training := self._joinable():
            training.add(model, optimizers)
        elif self._folders:
            others = models.trained_by(waiting) - own
            has_several = bool(others) and any(True for _ in models.models_with(others))
            if len(self._trainings) > 1:
                self._trainings.pop().close()
            folder = self._folders.pop(0)
            self._trainings.append(
                Training(folder, self._options, model, optimizers, self._scaler(), has_several)
            )
            self._options.pop("resume_from_step", None)  # It is meant for the first run.
        else:
            note(f"{MOST_TRAININGS} trainings were recorded, and further ones are not.")
            self._waiting, self._searches_in_vain = [], _MOST_SEARCHES_IN_VAIN

    def _joinable(self) -> Training | None:
        latest = self._trainings[-1] if self._trainings else None
        return latest if latest and latest.is_in_first_iteration and latest.parameters() else None

    def _waiting_optimizers(self) -> list[Optimizer]:
        alive = [one for weak in self._waiting if (one := weak()) is not None]
        wrapped = [inner for one in alive for inner in held_by(one, set())]
        return [one for one in alive if one not in wrapped]

    def _recorded_parameters(self) -> set[int]:
        return set().union(*(training.parameters() for training in self._trainings))

    def _is_recorded(self, optimizer: Optimizer) -> bool:
        return parameter_ids(optimizer) <= self._recorded_parameters()

    def _stop_if_done(self) -> None:
        self._waiting = [
            weak for weak in self._waiting if (one := weak()) and not self._is_recorded(one)
        ]
        if not self._waiting:
            torch_internals.notice_module_calls(None)


def install() -> None:
    print_warnings()
    finder = Finder(Settings.read())
    register_optimizer_step_pre_hook(finder.guarded(finder.before_step))
    register_optimizer_step_post_hook(finder.guarded(finder.after_step))
    torch_internals.notice_new_scalers(finder.guarded(finder.on_new_scaler))
    torch_internals.script_within(finder.without_hooks)
    _notice_new_optimizers(finder.guarded(finder.on_new_optimizer))
    _notice_losses(finder.guarded(finder.before_backward))


def _notice_new_optimizers(notice: Callable[[Optimizer], None]) -> None:
    plain = Optimizer.__init__

    @functools.wraps(plain)
    def __init__(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        plain(optimizer, *args, **kwargs)
        notice(optimizer)

    torch_internals.run_outside_graphs(__init__)
    Optimizer.__init__ = __init__  # type: ignore[method-assign,assignment]


def _notice_losses(notice: Callable[[torch.Tensor], None]) -> None:
    plain, running = torch.autograd.backward, 0

    @functools.wraps(plain)
    def backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
        nonlocal running
        is_one = isinstance(tensors, list | tuple) and len(tensors) == 1
        loss = tensors[0] if is_one else tensors
        is_loss = isinstance(loss, torch.Tensor) and loss.numel() == 1 and grad_tensors is None
        # A reentrant checkpoint, and a mode of __torch_function__, call this function again.
        if is_loss and running == 0:
            notice(loss)
        running += 1
        try:
            plain(tensors, grad_tensors, *args, **kwargs)
        finally:
            running -= 1

    torch_internals.run_outside_graphs(backward)
    torch.autograd.backward = backward
