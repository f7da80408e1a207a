"""Runs one recorded call of a model forward and backward, as it was or with other samples."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from tensortap._errors import NotFoundError
from tensortap._record import call_arguments, torch_internals
from tensortap._record.tensors import flatten
from tensortap._replay.model import ModelCopy, at_least_float32
from tensortap._replay.snapshot import Snapshot

T = TypeVar("T")
Tensors = dict[str, Tensor]

# What a model raises if its batch cannot be split, or if it cannot run in another dtype.
MODEL_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError, TypeError)


def attempt(action: Callable[[], T]) -> T | None:
    try:
        return action()
    except MODEL_ERRORS:
        return None


def is_finite(tensor: Tensor) -> bool:
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    return bool(values.isfinite().all())


def norm_of(tensors: Sequence[Tensor]) -> float:
    values = (one.coalesce().values() if one.is_sparse else one for one in tensors)
    norms = [torch.linalg.vector_norm(one.abs(), dtype=torch.float64).item() for one in values]
    return float(sum(norm * norm for norm in norms) ** 0.5)


@dataclass
class Outcome:
    outputs: Tensors
    gradients: list[Tensor]
    """Those of the parameters."""
    input_gradients: list[Tensor]
    inner_keys: frozenset[str]
    """The outputs whose gradients all came from other outputs, as the logits' does from a loss."""

    @property
    def loss(self) -> float | None:
        key = loss_key(self.outputs)
        return None if key is None else self.outputs[key].item()


def loss_key(outputs: Tensors) -> str | None:
    """Return the key of the loss among a call's outputs. Other scalars may be its terms."""
    key = next(iter(outputs)) if len(outputs) == 1 else "loss"
    return key if key in outputs and outputs[key].dim() == 0 else None


def _is_causal_mask(tensor: Tensor) -> bool:
    if tensor.dim() != 2 or not 2 < tensor.size(0) == tensor.size(1):
        return False
    is_future = torch.ones_like(tensor, dtype=torch.bool).triu(1)
    past, future = tensor[0, 0], tensor[0, 1]
    return bool(past != future) and torch.equal(tensor, torch.where(is_future, future, past))


@dataclass(frozen=True)
class Call:
    """A call of a model or of one of its layers, with all that it takes to run it again."""

    path: str
    number: int
    """It counts the step's calls of this module, so it is the micro-batch."""
    arguments: dict[str, Any]
    inputs: Tensors
    differentiable: frozenset[str]
    output_gradients: Tensors
    has_graph: bool
    autocast: torch.dtype | None
    random_states: Tensors
    inner_keys: frozenset[str] = frozenset()
    """As in the `Outcome` of its first pass."""
    batch_dimension: int | None = 0
    """It is None if the samples cannot be told apart."""

    @property
    def batch_size(self) -> int:
        if (dimension := self.batch_dimension) is None:
            return 0
        return next(
            (one.size(dimension) for one in self.inputs.values() if one.dim() > dimension), 0
        )

    @property
    def has_own_loss(self) -> bool:
        gradients = self._gradients_from_outside().values()
        return bool(gradients) and all(one.dim() == 0 for one in gradients)

    @property
    def may_be_compiled(self) -> bool:
        return "compiled" in self.arguments or bool(self.arguments.get("may_be_compiled"))

    def dimension_of(self, tensor: Tensor) -> int | None:
        """Return the dimension that has the samples. Masks have them first in any model."""
        if self.batch_dimension is None or _is_causal_mask(tensor):
            return None
        dimensions = (one for one in (self.batch_dimension, 0) if one < tensor.dim())
        return next((one for one in dimensions if tensor.size(one) == self.batch_size), None)

    def with_samples(self, indices: Sequence[int]) -> Call:
        """Return the call of a batch that has these samples."""

        def select(tensor: Tensor) -> Tensor:
            if (dimension := self.dimension_of(tensor)) is None:
                return tensor
            return tensor.index_select(dimension, torch.tensor(indices, device=tensor.device))

        inputs = {key: select(one) for key, one in self.inputs.items()}
        gradients = {key: select(one) for key, one in self._gradients_from_outside().items()}
        return replace(self, inputs=inputs, output_gradients=gradients)

    def in_float32(self) -> Call:
        inputs = {key: at_least_float32(one) for key, one in self.inputs.items()}
        gradients = self._gradients_from_outside()
        return replace(self, inputs=inputs, output_gradients=gradients, autocast=None)

    def _gradients_from_outside(self) -> Tensors:
        saved = self.output_gradients
        keys = (
            ["loss"]
            if loss_key(saved) == "loss"
            else [key for key in saved if key not in self.inner_keys]
        )
        return {key: saved[key].nan_to_num(0, 0, 0) for key in keys}

    def run(
        self, model: ModelCopy, note: Callable[[Tensor, str, str], None] = lambda *_: None
    ) -> Outcome:
        """`note` is given each tensor that comes from outside the model, its phase and its name."""
        model.reset()
        leaves = {
            key: one.detach().requires_grad_(key in self.differentiable)
            for key, one in self.inputs.items()
        }
        with torch.set_grad_enabled(self.has_graph):
            inputs = {key: one.clone() for key, one in leaves.items()}
            for key, one in inputs.items():
                note(one, "input", f"input {key}")
            args, kwargs = (
                call_arguments.rebuild(self.arguments[part], inputs.__getitem__, model.device)
                for part in ("args", "kwargs")
            )
            for name, one in (
                *model.modules[""].named_parameters(),
                *model.modules[""].named_buffers(),
            ):
                note(one, "parameter", name)
            self._set_random_state(model.device)
            with torch.autocast(model.device.type, self.autocast, self.autocast is not None):
                outputs = dict(flatten(None, model.modules[self.path](*args, **kwargs)))
        inner_keys = self._run_backward(outputs, note)
        return Outcome(
            {key: one.detach() for key, one in outputs.items()},
            [one.grad for one in model.parameters if one.grad is not None],
            [one.grad for one in leaves.values() if one.grad is not None],
            inner_keys,
        )

    def _run_backward(
        self, outputs: Tensors, note: Callable[[Tensor, str, str], None]
    ) -> frozenset[str]:
        roots: dict[int, tuple[str, Tensor, Tensor]] = {}
        for key, saved in self.output_gradients.items():
            output = outputs.get(key)
            if output is not None and output.requires_grad:
                # With fewer samples, an output such as the distances of all pairs is smaller.
                fitted = saved if output.shape == saved.shape else saved.abs().mean()
                gradient = fitted.to(output.device, output.dtype).expand_as(output).clone()
                note(gradient, "loss", f"the gradient of output {key}")
                roots[id(output)] = key, output, gradient
        inner_keys = set()

        # One output may be computed from another, and the saved gradient includes that already.
        def count_once(key: str, saved: Tensor, total: Tensor) -> Tensor:
            from_outside = norm_of([2 * saved - total])
            if saved.dim() > 0 and not from_outside > norm_of([saved]) / 20:
                inner_keys.add(key)
            return saved if is_finite(total) else total

        for key, output, gradient in roots.values() if len(roots) > 1 else ():
            output.register_hook(partial(count_once, key, gradient))  # type: ignore[no-untyped-call]
        if roots:
            _, tensors, gradients = zip(*roots.values(), strict=True)
            torch.autograd.backward(tensors, gradients)
        return frozenset(inner_keys)

    def _set_random_state(self, device: torch.device) -> None:
        if "cpu" in self.random_states:
            torch.set_rng_state(self.random_states["cpu"])
        if "cuda" in self.random_states and device.type == "cuda":
            torch.cuda.set_rng_state(self.random_states["cuda"], device)
        if "random_state" in self.arguments:
            call_arguments.set_random_state(self.arguments["random_state"])


def _arguments_from_keys(keys: list[str]) -> dict[str, Any]:
    """A program in C++ describes no arguments, but its keys give the tensors' places."""
    return {
        "args": {"tuple": [{"tensor": key} for key in keys if key.isdigit()]},
        "kwargs": {
            "dict": [[{"value": key}, {"tensor": key}] for key in keys if not key.isdigit()]
        },
    }


def load_calls(snapshot: Snapshot, model: ModelCopy) -> list[Call]:
    def load(listed: list[dict[str, Any]], device: torch.device) -> Tensors:
        return {one["key"]: snapshot.tensor(one["name"]).to(device) for one in listed}

    calls: list[Call] = []
    for saved in snapshot.manifest["calls"]:
        if saved["model"] != model.name or saved["is_loss"]:
            continue
        if not saved["has_all_inputs"]:
            raise NotFoundError(
                "the snapshot lacks an input of the model. It cannot hold a sparse, nested or"
                " distributed tensor, and it sees one that a compiled function computes only with"
                ' watch="full".'
            )
        inputs = load(saved["inputs"], model.device)
        arguments = json.loads(saved["arguments"] or "null") or _arguments_from_keys(list(inputs))
        autocast = (
            arguments.get("compiled", {}).get("autocast", {}).get("dtype") or saved["autocast"]
        )
        call = Call(
            saved["path"],
            sum(earlier.path == saved["path"] for earlier in calls),
            arguments,
            inputs,
            frozenset(one["key"] for one in saved["inputs"] if one["requires_grad"]),
            load(saved["output_gradients"], model.device),
            saved["has_graph"],
            call_arguments.dtype_named(autocast) if autocast else None,
            load(saved["random_states"], torch.device("cpu")),
        )
        calls.append(call)
    if not calls:
        raise NotFoundError(
            f"the snapshot has no call of {model.name}. Replay the run's other model."
        )
    return calls


class WithoutHalfPrecision(torch_internals.DispatchMode):  # type: ignore[no-untyped-call]
    """Gives float32 wherever the model's own code asks for float16 or bfloat16."""

    def run_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs.get("dtype") in (torch.float16, torch.bfloat16):
            kwargs = {**kwargs, "dtype": torch.float32}
        return op(*args, **kwargs)


@contextlib.contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Within this, nothing is compiled, and the caller's random state is safe."""
    state = call_arguments.random_state()
    try:
        with (
            torch.random.fork_rng(
                [] if device.type == "cpu" else [device], device_type=device.type
            ),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        call_arguments.set_random_state(state)
