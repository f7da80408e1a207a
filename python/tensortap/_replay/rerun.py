"""Runs a snapshot's calls as they were recorded, and keeps what the explanations need of that."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from tensortap._errors import ArgumentError
from tensortap._replay.model import ModelCopy
from tensortap._replay.passes import (
    MODEL_ERRORS,
    Call,
    Outcome,
    WithoutHalfPrecision,
    attempt,
    is_finite,
    load_calls,
    loss_key,
    norm_of,
)
from tensortap._replay.result import Replay
from tensortap._replay.snapshot import Snapshot
from tensortap._replay.tracing import Origin, Tracer
from tensortap._text import abridged, printable

Recurs = Callable[[Outcome], bool]

# An output's norm may differ by this factor. A compiled step has had other dropout masks.
_TOLERANCE = 1.25
_TOLERANCE_IF_COMPILED = 3


@dataclass(frozen=True)
class Fault:
    """NaN or Inf values that have reached an output or a gradient."""

    call: Call
    origin: Origin
    recurs: Recurs
    """Whether another pass has the same fault."""


def _limits(dtype: torch.dtype) -> str:
    info, name = torch.finfo(dtype), str(dtype).removeprefix("torch.")
    largest = f"{info.max:.0f}" if info.max < 1e5 else f"{info.max:.2g}"
    return (
        f"the largest {name} is {largest}, the smallest above 0 is {info.tiny * info.eps:.1g}, and"
        f" the next after 1 is {1 + info.eps:.4g}"
    )


class Rerun:
    """What happens when the calls run again. It stops at the first fault that the model makes."""

    def __init__(self, model: ModelCopy, snapshot: Snapshot) -> None:
        self.model, self.snapshot, self.incident = model, snapshot, snapshot.incident
        self.calls = load_calls(snapshot, model)
        self.numbers: dict[str, float] = snapshot.manifest["numbers"]
        self.loss_scale: float = self.numbers.get("loss_scale", 1)
        self.fault: Fault | None = None
        self.losses: list[float | None] = []
        self.norms: list[float] = []
        self.half_dtypes: set[torch.dtype] = set()
        self.changed_output: str | None = None
        """It says how an output differs from the recorded one, if one does."""
        self._gradients: dict[int, torch.Tensor] = {}
        for index, call in enumerate(self.calls):
            try:
                outcome, found = self._trace(call)
            except ArgumentError:
                raise
            except MODEL_ERRORS as error:
                raise ArgumentError(
                    f"the model fails on the recorded batch: {error!r}. Build it as the training"
                    " script did."
                ) from error
            self._measure(call, outcome)
            self.calls[index] = replace(call, inner_keys=outcome.inner_keys)
            if found:
                found = replace(found, call=replace(found.call, inner_keys=outcome.inner_keys))
            # The fault of a later call may be what has spoiled the gradient of an earlier one.
            if found and found.origin.phase != "loss":
                self.fault = found
                break
            self.fault = self.fault or found

    def total_norm(self) -> float:
        return norm_of(list(self._gradients.values())) / self.loss_scale

    def layer_of(self, call: Call) -> str:
        return self.model.layers[self.model.modules[call.path]]

    def micro_batch(self, call: Call) -> int | None:
        is_one_of_several = any(other.number for other in self.calls if other.path == call.path)
        return call.number if is_one_of_several else None

    def name_samples(self, call: Call, indices: list[int] | None = None) -> str:
        """Return a phrase such as "samples 1, 4 of micro-batch 2", or else one for the batch."""
        batch = "the batch" if self.micro_batch(call) is None else f"micro-batch {call.number}"
        if not indices:
            return batch
        return f"sample{'s' * (len(indices) > 1)} {abridged([*map(str, indices)], 12)} of {batch}"

    def does_not_reproduce(self, evidence: str) -> Replay:
        causes = ["the model's code or settings differ from the recorded ones"]
        if self.changed_output is None and self.incident.phase not in ("input", "forward"):
            causes.insert(
                0,
                "a term of the loss, such as a penalty, uses weights or inner outputs directly",
            )
        if any(call.may_be_compiled for call in self.calls):
            causes.append("compiling has changed the rounding or the dropout masks")
        ran_on_gpu = any("cuda" in call.random_states for call in self.calls)
        if ran_on_gpu != (self.model.device.type == "cuda"):
            causes.append("this kind of device has other kernels and dropout masks")
        if self.snapshot.manifest["is_partly_updated"]:
            causes.append("an optimizer had already updated some of the weights")
        if self.model.has_own_weights:
            causes.append("your model's weights are not those of that step")
        return Replay(
            reproduced=False,
            message=f"it does not reproduce: {evidence}. Check whether"
            f" {', or whether '.join(causes)}. If not, that points to faulty hardware or to"
            " non-determinism.",
        )

    def try_float32(self, call: Call, recurs: Recurs, dtype: torch.dtype) -> str:
        """Say whether float32 cures a fault in `dtype`. It converts the model, so call it last."""
        if not self.half_dtypes:
            return "The step used no half precision, so float32 is no cure."
        if dtype not in self.half_dtypes:
            dtype = min(self.half_dtypes, key=lambda half: torch.finfo(half).max)
        self.model.convert_to_float32()
        with WithoutHalfPrecision():  # type: ignore[no-untyped-call]
            outcome = attempt(lambda: call.in_float32().run(self.model))
        if outcome is None:
            return f"The model could not be run in float32. Note that {_limits(dtype)}."
        if recurs(outcome):
            return "It also happens in float32."
        return f"It goes away in float32: {_limits(dtype)}."

    def has_same_fault(self, call: Call, fault: Fault) -> bool:
        """A part of a batch may fail in a new way, as when none of its samples has a label."""
        if not fault.recurs(call.run(self.model)):
            return False
        _, found = self._trace(call)
        sites = (one.origin.site if one else None for one in (found, fault))
        return len({site and (site.op, site.file, site.line) for site in sites}) == 1

    def _trace(self, call: Call) -> tuple[Outcome, Fault | None]:
        _, is_input, key = (self.incident.tensor or "").partition("/input_")
        is_blamed = is_input and self.incident.phase == "input"
        tracer = Tracer(self.model, f"input {key}" if is_blamed else None)
        with tracer.following_layers(), tracer:
            outcome = call.run(self.model, tracer.note)
        self.half_dtypes |= tracer.half_dtypes
        fault = self._fault_of_outputs(call, outcome, tracer)
        return outcome, fault or _fault_of_gradients(call, outcome, tracer)

    def _fault_of_outputs(self, call: Call, outcome: Outcome, tracer: Tracer) -> Fault | None:
        forward = replace(call, output_gradients={})
        # The loss comes first, since another output may hold an Inf that does no harm.
        loss = loss_key(outcome.outputs)
        for key in sorted(outcome.outputs, key=lambda key: key != loss):
            output = outcome.outputs[key]
            if is_finite(output) or (origin := tracer.origin_of(output)) is None:
                continue
            if key != loss and output.isnan().any():
                return Fault(forward, origin, lambda again: bool(again.outputs[key].isnan().any()))  # noqa: B023
            if key == loss or not (origin.is_mask or self.incident.phase == "backward"):
                return Fault(forward, origin, lambda again: not is_finite(again.outputs[key]))  # noqa: B023
        return None

    def _measure(self, call: Call, outcome: Outcome) -> None:
        self.losses.append(outcome.loss)
        self.norms.append(norm_of(outcome.gradients) / self.loss_scale)
        for index, parameter in enumerate(self.model.parameters):
            if parameter.grad is not None and self.incident.rule != "nonfinite":
                earlier = self._gradients.get(index)
                self._gradients[index] = (
                    parameter.grad if earlier is None else earlier + parameter.grad
                )
        tolerance = _TOLERANCE_IF_COMPILED if call.may_be_compiled else _TOLERANCE
        for key, output in outcome.outputs.items():
            name = f"{self.layer_of(call)}_{call.number}/output_{key}"
            if not output.is_floating_point():
                continue
            had, now = self.snapshot.recorded(name, "l2"), norm_of([output.nan_to_num(0, 0, 0)])
            if is_finite(output) and self.snapshot.recorded(name, "isnan"):
                self.changed_output = f"{printable(name)} is finite, and had NaN"
            elif (
                had is not None
                and math.isfinite(had)
                and not had / tolerance <= now <= had * tolerance
            ):
                self.changed_output = f"{printable(name)} has the norm {now:.3g}, and had {had:.3g}"


def _fault_of_gradients(call: Call, outcome: Outcome, tracer: Tracer) -> Fault | None:
    def bad_gradients(of: Outcome) -> list[torch.Tensor]:
        return [one for one in (*of.gradients, *of.input_gradients) if not is_finite(one)]

    origins = list(filter(None, map(tracer.origin_of, bad_gradients(outcome))))
    if not origins:
        return None
    first = min(origins, key=lambda origin: (origin.is_doubtful, origin.order))
    return Fault(call, first, lambda again: bool(bad_gradients(again)))


def run_again(model: ModelCopy, snapshot: Snapshot) -> Rerun:
    """A snapshot has the buffers from after the forward pass, which may have spoiled them."""
    if snapshot.incident.phase != "parameter" and model.has_spoiled_buffer():
        model.repairs_buffers = True
        rerun = Rerun(model, snapshot)
        if rerun.fault and rerun.fault.origin.phase != "loss":
            return rerun
        model.repairs_buffers = False
    return Rerun(model, snapshot)
