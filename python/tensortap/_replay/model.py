"""Checks that a model is the recorded one, and makes a copy of it with a snapshot's weights."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from tensortap._errors import ArgumentError
from tensortap._record import torch_internals
from tensortap._record.modules import class_name, unwrap, walk
from tensortap._replay.snapshot import Snapshot
from tensortap._text import abridged


@dataclass
class ModelCopy:
    """A model as it was at an incident."""

    name: str
    modules: dict[str, nn.Module]
    """By path. A module with several paths has only its first."""
    layers: dict[nn.Module, str]
    """Each module's name in the run."""
    device: torch.device
    has_own_weights: bool
    """Whether the snapshot lacked some weights, so that they are the caller's."""
    originals: dict[int, str]
    """The names of the caller's own parameters and buffers, by their ids. No op may touch them."""
    repairs_buffers: bool = False
    """Whether a pass starts with 1 in place of each NaN and Inf of the buffers."""

    def __post_init__(self) -> None:
        self._buffers = [
            (buffers, {key: one.clone() for key, one in buffers.items() if one is not None})
            for buffers in (torch_internals.own_state(one)[1] for one in self.modules.values())
        ]

    @property
    def parameters(self) -> list[nn.Parameter]:
        return list(self.modules[""].parameters())

    def reset(self) -> None:
        """Undo what a pass has done to the gradients and to buffers such as BatchNorm's."""
        for parameter in self.parameters:
            parameter.grad = None
        for buffers, saved in self._buffers:
            for key, one in saved.items():
                is_repaired = self.repairs_buffers and _is_spoiled(one)
                buffers[key] = one.nan_to_num(1, 1, 1) if is_repaired else one.clone()

    def has_spoiled_buffer(self) -> bool:
        return any(_is_spoiled(one) for _, saved in self._buffers for one in saved.values())

    def convert_to_float32(self) -> None:
        for parameter in self.parameters:
            parameter.data = at_least_float32(parameter.data)
        for _, saved in self._buffers:
            saved.update({key: at_least_float32(one) for key, one in saved.items()})


def _is_spoiled(buffer: Tensor) -> bool:
    if buffer.is_sparse or not buffer.is_floating_point():
        return False
    is_mask = buffer.dim() > 1 and (buffer < math.inf).all()
    return not is_mask and not buffer.isfinite().all()


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _modules_of(model: nn.Module) -> dict[str, nn.Module]:
    first_paths = {id(module): (path, module) for path, module in reversed(list(walk(model)))}
    return {path: module for path, module in walk(model) if first_paths[id(module)][0] == path}


def _state_of(modules: dict[str, nn.Module]) -> Iterator[tuple[str, str, Any, bool]]:
    """List each path, key and tensor, and whether that is a parameter. A buffer may be None."""
    for path, module in modules.items():
        parameters, buffers = torch_internals.own_state(module)
        yield from ((path, key, one, True) for key, one in parameters.items() if one is not None)
        yield from ((path, key, one, False) for key, one in buffers.items())


def _differences(modules: dict[str, nn.Module], recorded: dict[str, Any]) -> list[str]:
    classes = {one["path"]: one["class_name"] for one in recorded["modules"]}
    found = [f"it lacks the module {path}" for path in classes if path not in modules]
    for path, module in modules.items():
        if path not in classes:
            found.append(f"the run has no module {path}")
        elif class_name(module) != classes[path]:
            found.append(f"{path or 'it'} is a {class_name(module)}, but was a {classes[path]}")
    shapes = {(one["path"], one["key"]): tuple(one["shape"]) for one in recorded["state"]}
    for path, key, tensor, is_parameter in _state_of(modules):
        name, shape = f"{path}.{key}".lstrip("."), shapes.pop((path, key), None)
        if not is_parameter:
            continue  # A buffer may be a cache, which grows.
        if shape is None:
            found += [f"the run has no parameter {name}"] * (path in classes)
        elif not nn.parameter.is_lazy(tensor) and tuple(tensor.shape) != shape:
            found.append(f"{name} has the shape {tuple(tensor.shape)}, but had {shape}")
    lacking = (f"{path}.{key}".lstrip(".") for path, key in shapes if path in modules)
    return found + [f"it lacks {name}" for name in lacking]


def _find_recorded(modules: dict[str, nn.Module], snapshot: Snapshot) -> dict[str, Any]:
    models: list[dict[str, Any]] = snapshot.manifest["models"]
    blamed = snapshot.incident.layer or ""

    def distance(recorded: dict[str, Any]) -> tuple[int, bool]:
        is_blamed = f"{blamed}.".startswith(f"{recorded['name']}.")
        return len(_differences(modules, recorded)), not is_blamed

    nearest = min(models, key=distance)
    if differences := _differences(modules, nearest):
        raise ArgumentError(
            f"the model is not the {nearest['name']} that was recorded: {abridged(differences)}."
            " Build it as the training script did."
        )
    return nearest


def _rebound(value: Any, copies: dict[int, Any], depth: int = 0) -> Any:
    """`deepcopy` leaves a function as it is, although its closure may hold the caller's modules."""
    if id(value) in copies or depth == 8:
        return copies.get(id(value), value)
    rebind = partial(_rebound, copies=copies, depth=depth + 1)
    if isinstance(value, MethodType):
        return MethodType(rebind(value.__func__), rebind(value.__self__))
    if type(value) is partial:
        return partial(rebind(value.func), *map(rebind, value.args), **value.keywords)
    if not isinstance(value, FunctionType):
        return value
    if (eager := torch_internals.uncompiled(value)) is not value:
        return rebind(eager)
    cells = tuple(CellType() for _ in value.__closure__ or ())
    for cell, original in zip(cells, value.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Its variable has no value yet.
            cell.cell_contents = rebind(original.cell_contents)
    defaults = tuple(map(rebind, value.__defaults__ or ()))
    function = FunctionType(value.__code__, value.__globals__, value.__name__, defaults, cells)
    function.__kwdefaults__ = value.__kwdefaults__
    function.__dict__.update(value.__dict__)
    return function


def copy_model(model: nn.Module, snapshot: Snapshot) -> ModelCopy:
    modules = _modules_of(model)
    state = {(path, key): (one, is_own) for path, key, one, is_own in _state_of(modules)}
    tensors = [one for one, _ in state.values() if one is not None]
    if any(map(torch_internals.is_dtensor, tensors)) or ("", "_flat_param") in state:
        raise ArgumentError(
            "the model is sharded. Load the whole weights of the incident's step into a model that"
            " is not, and replay that."
        )
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ArgumentError("the model has lazy modules. Call it on one batch first.")
    recorded = _find_recorded(modules, snapshot)
    device = next((one.device for one in tensors if not one.is_meta), torch.device("cpu"))

    # `deepcopy` takes these in place of the model's own, so that those are never copied. It cannot
    # copy a tensor that is part of a graph, such as an activation that a module has kept.
    replacements: dict[int, Any] = {
        id(one): one.detach().clone()
        for module in modules.values()
        for one in vars(module).values()
        if isinstance(one, Tensor)
    }
    loaded: dict[str, Tensor] = {}
    has_own_weights = False
    for one in recorded["state"]:
        own, is_parameter = state[one["path"], one["key"]]
        is_saved = snapshot.has(one["name"])
        if one["name"] not in loaded and (is_saved or own is not None):
            has_own_weights |= is_parameter and not is_saved
            value = snapshot.tensor(one["name"]) if is_saved else own.detach().clone()
            value = value.to(device if own is None or own.is_meta else own.device)
            loaded[one["name"]] = (
                nn.Parameter(value, one["requires_grad"]) if is_parameter else value
            )
        if own is not None:
            replacements.setdefault(id(own), loaded[one["name"]])
    try:
        copied = _modules_of(copy.deepcopy(unwrap(model), replacements))
    except (TypeError, RuntimeError, copy.Error) as error:
        raise ArgumentError(
            f"the model cannot be copied ({error}). Pass a new model of the same architecture."
        ) from error

    for module in copied.values():
        for table in (vars(module), *torch_internals.all_hook_tables(module)):
            table.update(
                {key: _rebound(one, replacements) for key, one in table.items() if callable(one)}
            )
    # This also ties the weights as they were tied in the run.
    for one in (one for one in recorded["state"] if one["name"] in loaded):
        parameters, buffers = torch_internals.own_state(copied[one["path"]])
        (parameters if one["key"] in parameters else buffers)[one["key"]] = loaded[one["name"]]
    for one in recorded["modules"]:
        copied[one["path"]].training = one["training"]
    layers = {copied[one["path"]]: one["name"] for one in recorded["modules"]}
    originals = {
        id(one): f"{path}.{key}".lstrip(".")
        for (path, key), (one, _) in state.items()
        if one is not None
    }
    return ModelCopy(recorded["name"], copied, layers, device, has_own_weights, originals)
