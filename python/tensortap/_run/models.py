"""Decides which modules are the models that some optimizers train, and what to call them."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tensortap._record import torch_internals
from tensortap._record.modules import class_name, unwrap


def parameters_of(modules: Iterable[nn.Module]) -> set[int]:
    return {id(parameter) for module in modules for parameter in module.parameters()}


def trained_by(optimizers: Iterable[Optimizer]) -> set[int]:
    """A script may give its optimizer all parameters, even those of a frozen teacher."""
    groups = (group["params"] for optimizer in optimizers for group in optimizer.param_groups)
    parameters = (one for group in groups for one in group if isinstance(one, nn.Parameter))
    return {id(parameter) for parameter in parameters if parameter.requires_grad}


def model_around(called: nn.Module, trained: set[int]) -> nn.Module:
    """A loop may call only the parts of its model, as Lightning's `training_step` does."""
    around = [one for one in _all_modules() if any(part is called for part in one.modules())]
    for frame in reversed(list(torch_internals.stack())):
        owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if any(owner is one for one in around) and owner is not called:
            called = owner  # type: ignore[assignment]
            break
    best = _best_of([called, *around], trained)
    has_more = len(parameters_of([best]) & trained) > len(parameters_of([called]) & trained)
    return best if has_more else called


def models_with(trained: set[int]) -> Iterator[nn.Module]:
    """The models that have these parameters, for when no call shows which modules are used."""
    modules, left = _all_modules(), set(trained)
    while modules := [one for one in modules if parameters_of([one]) & left]:
        best = _best_of(modules, left)
        left -= parameters_of([best])
        yield best


def name_of(model: nn.Module, taken: set[str]) -> str:
    """The name of the script's variable for the model, or else that of its class."""
    names = (
        name
        for frame in reversed(list(torch_internals.stack()))
        for name, value in (*frame.f_locals.items(), *frame.f_globals.items())
        if issubclass(type(value), nn.Module) and unwrap(value) is unwrap(model)
        if not frame.f_globals.get("__name__", "").startswith(("torch.", "tensortap."))
    )
    own = class_name(unwrap(model))
    others = (own, *(f"{own}{i}" for i in range(2, len(taken) + 3)))
    return next(name for name in (*names, *others) if name not in taken and name != "self")


def parameters_in_graph(loss: torch.Tensor) -> Iterator[int]:
    nodes: list[Any] = [loss.grad_fn]
    seen = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            if node.name().endswith("AccumulateGrad"):
                yield id(node.variable)


def _all_modules() -> list[nn.Module]:
    # `isinstance` would ask each object for its class, which makes some of them warn or import.
    modules = (one for one in gc.get_objects() if issubclass(type(one), nn.Module))
    return [one for one in modules if torch_internals.is_initialized(one)]


def _best_of(modules: list[nn.Module], trained: set[int]) -> nn.Module:
    """The module with the most of the trained parameters, and the fewest others.

    So a module that holds the model beside its averaged copy or its teacher is not chosen.
    """

    def merit(module: nn.Module) -> tuple[int, int, bool, int]:
        own = parameters_of([module])
        is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
        return len(own & trained), -len(own - trained), not is_list, len(list(module.modules()))

    return max(modules, key=merit)
