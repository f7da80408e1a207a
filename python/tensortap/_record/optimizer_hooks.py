"""Finds the optimizers that update a model, and reports their steps."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from tensortap import _arguments as check
from tensortap import _capture
from tensortap._errors import ArgumentError
from tensortap._record import flat_shards, skipping, torch_internals
from tensortap._record.patches import Patches

# Two optimizers of the same parameters may both step in each iteration. If one has stepped this
# often without the other, they take turns instead, and a step does not wait for both.
_UPDATES_ALONE = 2


def check_optimizer(optimizer: object, scaler: object) -> None:
    if not is_optimizer(optimizer):
        check.refuse("optimizer", "a torch.optim.Optimizer, or a wrapper that holds one", optimizer)
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        check.refuse("scaler", "a torch.amp.GradScaler", scaler)


def is_optimizer(value: object) -> bool:
    return isinstance(value, Optimizer) or (_may_wrap(value) and any(held_by(value, set())))


def _may_wrap(value: object) -> bool:
    is_other = isinstance(value, nn.Module | torch.optim.lr_scheduler.LRScheduler | type)
    return not is_other and hasattr(type(value), "step") and hasattr(value, "__dict__")


def held_by(wrapper: object, seen: set[int]) -> Iterator[Optimizer]:
    """The innermost optimizers within a wrapper, under whichever attributes it keeps them."""
    seen.add(id(wrapper))
    for value in list(vars(wrapper).values()):
        is_container = type(value) in (list, tuple, dict) and len(value) <= 64
        items = value.values() if type(value) is dict else value
        for item in items if is_container else (value,):
            if id(item) not in seen and _may_wrap(item):
                inner = list(held_by(item, seen))
                yield from inner or ([item] if isinstance(item, Optimizer) else [])


def parameter_ids(optimizer: Any) -> set[int]:
    """A weak reference to a parameter would make `swap_tensors`, and so `module.to`, fail."""
    return {id(one) for group in getattr(optimizer, "param_groups", ()) for one in group["params"]}


def _stepped_together(given: Any) -> list[list[Optimizer]]:
    """Groups of optimizers, each of which makes one update when any of its members steps."""
    # Accelerate calls its own `step` for every micro-batch, so only the inner one tells an update.
    named = getattr(given, "optimizer", None) or getattr(given, "optim", None)
    if isinstance(named, Optimizer):
        return _stepped_together(named)
    own = parameter_ids(given)
    inner = [one for one in held_by(given, set()) if not own or own & parameter_ids(one)]
    if inner and not torch_internals.takes_step_hooks(given):
        return [[one] for one in inner]
    return [[given, *inner]] if isinstance(given, Optimizer) else []


@dataclass(eq=False)
class _Registered:
    number: int
    members: list[weakref.ref[Optimizer]]
    parameters: set[int]
    scaler: torch.amp.GradScaler | None
    handles: list[RemovableHandle] = field(default_factory=list)
    # The other optimizers of its parameters, and how often each has stepped since this one did.
    rivals: dict[_Registered, int] = field(default_factory=dict)
    has_stepped: bool = False
    depth: int = 0  # A subclass may call `super().step()`, which runs the hooks again.
    hidden: skipping.HiddenGradients | None = None  # It is set while an update is being skipped.

    def has(self, optimizer: object) -> bool:
        return any(member() is optimizer for member in self.members)

    def is_gone(self) -> bool:
        return self.members[0]() is None

    def remove_hooks(self) -> None:
        while self.handles:
            self.handles.pop().remove()


class OptimizerHooks:
    """Follows the registered optimizers, and any that replace them. It keeps none alive."""

    def __init__(
        self,
        recorder: _capture.Recorder,
        parameters: Callable[[], Iterable[torch.Tensor]],
        after_report: Callable[[bool], None],
        skipped: list[str],
    ) -> None:
        self._ranks = skipping.SkippingRanks(skipped) if skipped else None
        self._may_skip = bool(skipped)
        self.updates = 0
        self.follows_all_of_the_model = False
        """Whether a new optimizer is followed even if it does not replace a registered one."""
        self._recorder = recorder
        self._parameters = parameters
        self._after_report = after_report
        self._registered: list[_Registered] = []
        self._given: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._seen: weakref.WeakSet[object] = weakref.WeakSet()
        self._global_hook: RemovableHandle | None = None
        self._within_zero: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._patches = Patches()

    def __len__(self) -> int:
        return len(self._registered)

    def add(self, optimizer: Optimizer, scaler: torch.amp.GradScaler | None) -> None:
        check_optimizer(optimizer, scaler)
        for one in (optimizer, getattr(optimizer, "optimizer", None)):
            if flat_shards.is_zero_optimizer(one):
                return self.follow_zero(one)
        groups = _stepped_together(optimizer)
        if any(group[0] in self._given for group in groups):
            raise ArgumentError("this optimizer is registered already. Register it once.")
        for group in groups:
            self._given.add(group[0])
            is_known = any(one.has(group[0]) for one in self._registered)
            if not is_known and group[0] not in self._within_zero:
                self._register(group, scaler)

    def set_scaler(self, optimizer: Optimizer, scaler: torch.amp.GradScaler) -> None:
        for one in self._registered:
            if one.has(optimizer) and one.scaler is not scaler:
                one.scaler = scaler
                self._recorder.register_optimizer(one.members[0], scaler, one.number)

    def report_running_step(self, optimizer: Optimizer) -> None:
        """For an optimizer that was registered from within its closure, after its hook's turn."""
        for one in self._registered:
            if one.has(optimizer) and one.depth == 0:
                self._report(one, after=False, has_closure=True)
                one.depth = sum(map(one.has, torch_internals.running_steps()))

    def follow_zero(self, optimizer: Any) -> None:
        """ZeRO clips within its `step`, and steps the optimizer that it wraps in several parts."""
        if optimizer in self._seen:
            return
        if self._may_skip:
            raise skipping.refuse("ZeRO gives each rank a part of the gradients")
        self._seen.update([optimizer, optimizer.optimizer])
        for wrapped in (one for one in self._registered if one.has(optimizer.optimizer)):
            self._recorder.stop_awaiting(wrapped.number)
            wrapped.remove_hooks()
        self._within_zero.add(optimizer.optimizer)
        number = self._recorder.register_optimizer(None, flat_shards.ZeroScaler(optimizer), None)
        registered, plain = _Registered(number, [], set(), None), optimizer.step

        def step(*args: Any, **kwargs: Any) -> Any:
            flat_shards.stepping.add(optimizer)
            try:
                self._report(registered, after=False)
            finally:
                flat_shards.stepping.discard(optimizer)
            result = plain(*args, **kwargs)
            self._report(registered, after=True)
            return result

        self._patches.replace(optimizer, "step", step)

    def remove(self) -> None:
        self._patches.undo()
        if self._global_hook is not None:
            self._global_hook.remove()
        while self._registered:
            registered = self._registered.pop()
            registered.remove_hooks()
            if registered.hidden:
                registered.hidden.restore(with_gradients=False)

    def _register(self, group: list[Optimizer], scaler: torch.amp.GradScaler | None) -> None:
        for one in group if self._may_skip else ():
            skipping.check_can_skip(one)
        # Some loops make a new optimizer for each iteration, so it takes the place of a dead one.
        gone = next((one for one in self._registered if one.is_gone()), None)
        if gone is not None:
            self._registered.remove(gone)
            for rival in gone.rivals:
                del rival.rivals[gone]
        members = [weakref.ref(one) for one in group]
        number = self._recorder.register_optimizer(
            members[0], scaler, gone.number if gone else None
        )
        new = _Registered(number, members, parameter_ids(group[0]), scaler)
        for other in self._registered:
            # Two optimizers that share parameters from the start may both step in each iteration.
            takes_over = other.parameters & new.parameters and (
                other.has_stepped or other.parameters.difference(map(id, self._parameters()))
            )
            if takes_over or other.is_gone():
                self._recorder.stop_awaiting(other.number)
            if takes_over or other.parameters == new.parameters:
                other.rivals[new] = new.rivals[other] = _UPDATES_ALONE
        if self._global_hook is None:
            self._global_hook = register_optimizer_step_pre_hook(self._before_any_step)
        self._registered.append(new)

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def report(after: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            has_closure = any(map(callable, (*args, *kwargs.values())))
            if not self._report(new, after, has_closure) or after or not self._may_skip:
                return None
            if has_closure:
                return skipping.after_closure(
                    lambda: self._hide_gradients_if_skipped(new), args, kwargs
                )
            return self._hide_gradients_if_skipped(new)

        for member in group:
            if not torch_internals.takes_step_hooks(member):
                torch_internals.enable_step_hooks(member)
            self._seen.add(member)
            new.handles += [
                member.register_step_pre_hook(lambda _, *given: report(False, *given)),
                member.register_step_post_hook(lambda _, *given: report(True, *given)),
            ]

    def _report(self, stepping: _Registered, after: bool, has_closure: bool = False) -> bool:
        """Return False for a `step` within the optimizer's own, which is not reported."""
        # After an exception in `step`, only the stack shows that it is no longer running.
        if not after and stepping.depth > 0:
            stepping.depth = max(sum(map(stepping.has, torch_internals.running_steps())) - 1, 0)
        stepping.depth += -1 if after else 1
        if stepping.depth != (0 if after else 1):
            stepping.depth = max(stepping.depth, 0)
            return False
        hidden, stepping.hidden = stepping.hidden, None
        if hidden:  # After an exception in `step`, the loop has made new gradients.
            hidden.restore(with_gradients=after)
        if not after:
            self._take_turn(stepping)
        self.updates += after
        self._recorder.on_optimizer(stepping.number, after, has_closure)
        self._after_report(after)
        return True

    def _hide_gradients_if_skipped(self, stepping: _Registered) -> None:
        if torch_internals.is_within_backward():
            raise skipping.refuse("this optimizer steps before the backward pass has ended")
        must_skip = self._recorder.must_skip_update(stepping.number)
        if self._ranks is not None:
            self._ranks.check_all_skip()
        if must_skip and stepping.hidden is None:
            members = (member() for member in stepping.members)
            stepping.hidden = skipping.HiddenGradients(filter(None, members))

    def _take_turn(self, stepping: _Registered) -> None:
        """Stop waiting for the optimizers that this one takes over from, and count its update."""
        stepping.has_stepped = True
        for rival, updates in stepping.rivals.items():
            if updates >= _UPDATES_ALONE:
                self._recorder.stop_awaiting(rival.number)
            stepping.rivals[rival] = 0
            rival.rivals[stepping] += 1

    def _before_any_step(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_dynamo_compiling() or optimizer in self._seen:
            return
        self._seen.add(optimizer)
        related = [*held_by(optimizer, set()), *torch_internals.running_steps()]
        if any(one.has(other) for one in self._registered for other in related):
            return
        updated = parameter_ids(optimizer) & set(map(id, self._parameters()))
        for earlier in reversed(self._registered) if updated else ():
            if earlier.parameters & updated or earlier.is_gone() or self.follows_all_of_the_model:
                self._register([optimizer], earlier.scaler)
                return


torch_internals.run_outside_graphs(OptimizerHooks._before_any_step)
