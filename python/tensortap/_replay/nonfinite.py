"""Explains a NaN or an Inf from its rerun."""

from __future__ import annotations

import linecache
import math
from collections.abc import Sequence
from dataclasses import replace

from tensortap._replay import samples
from tensortap._replay.passes import Call, attempt, is_finite
from tensortap._replay.rerun import Fault, Rerun
from tensortap._replay.result import Replay
from tensortap._replay.tracing import Origin, Site
from tensortap._text import printable

_OUTSIDE = (
    "the fault lies in code outside the model, such as the loss. To trace that code too, compute"
    " the loss within the model's forward."
)


def explain_nonfinite(rerun: Rerun) -> Replay:
    fault, incident = rerun.fault, rerun.incident
    blames_model = incident.phase != "loss" and incident.layer in rerun.model.layers.values()
    # The saved gradients hold the recorded NaN, even if the model does not make it again.
    is_from_outside = fault is None or fault.origin.phase == "loss"
    if is_from_outside and (rerun.changed_output or blames_model):
        return rerun.does_not_reproduce(rerun.changed_output or "the model makes no NaN or Inf")
    if is_from_outside and (of_target := _explain_target(rerun)):
        return of_target
    if fault is None:
        return _explain_absence(rerun)

    call = samples.with_batch_dimension(fault.call, rerun.model)
    result = Replay(
        reproduced=True, message="", phase=fault.origin.phase, micro_batch=rerun.micro_batch(call)
    )
    if (site := fault.origin.site) is None:
        return _explain_given_values(rerun, call, fault.origin, result)
    indices, about_samples = _find_samples(rerun, call, fault)
    in_float32 = rerun.try_float32(call, fault.recurs, fault.origin.made.dtype)
    message = " ".join([*_describe_op(fault.origin, site), about_samples, in_float32])
    place = {"layer": site.layer, "op": site.op, "file": site.file, "line": site.line}
    return replace(result, message=message, samples=indices, **place)  # type: ignore[arg-type]


def _name_op(site: Site) -> str:
    return f"{site.op} at {site.file}:{site.line}" if site.file else site.op


def _describe_op(origin: Origin, site: Site) -> list[str]:
    of = "the backward pass of " if origin.phase == "backward" else ""
    layer = f", in {printable(site.layer)}" if site.layer else ""
    sentences = [
        f"the first bad values come from {of}{_name_op(site)}{layer}:"
        f" {origin.made.bad_values()} among {math.prod(origin.made.shape):,}."
    ]
    if source := linecache.getline(site.file or "", site.line or 0).strip():
        sentences.append(f"The line is `{printable(source)}`.")
    if site.inputs:
        subject = "inputs are" if len(site.inputs) > 1 else "input is"
        sentences.append(f"The op's {subject} {'; '.join(map(str, site.inputs[:4]))}.")
    if mask := origin.mask:
        sentences.append(
            "A whole row is -Inf, as when a mask hides everything. The -Inf came from"
            f" {_name_op(mask.site) if mask.site else printable(mask.name)}."
        )
    return sentences


def _find_samples(rerun: Rerun, call: Call, fault: Fault) -> tuple[list[int], str]:
    def fails(indices: Sequence[int]) -> bool:
        return rerun.has_same_fault(call.with_samples(indices), fault)

    size = call.batch_size
    found = attempt(lambda: samples.failing_samples(size, fails)) if size else None
    if found is None:
        return [], f"The replay could not split {rerun.name_samples(call)} into samples."
    indices, has_tried_all = found
    if not indices:
        return [], f"It cannot be traced to single samples of {rerun.name_samples(call)}."
    if len(indices) == size > 1:
        return indices, f"Each of the {size} samples of {rerun.name_samples(call)} causes it."
    others = "" if has_tried_all else ", and by others that were not tried alone"
    return indices, f"It is caused by {rerun.name_samples(call, indices)}{others}."


def _explain_given_values(rerun: Rerun, call: Call, origin: Origin, result: Replay) -> Replay:
    """The values were bad before any op of the model had touched them."""
    holds = f"{printable(origin.name)} holds {origin.made.bad_values()}"
    if origin.phase == "parameter":
        owner = rerun.model.modules[""].get_submodule(origin.name.rpartition(".")[0])
        message = f"{holds} before the update. Check the last update, or the loaded weights."
        if origin.is_doubtful and rerun.incident.phase != "parameter":
            message += " It is a buffer, so the recorded step itself may have spoiled it."
        return replace(result, message=message, layer=rerun.model.layers.get(owner))
    if origin.phase == "input":
        tensors = [one for key, one in call.inputs.items() if origin.name == f"input {key}"]
        layer, advice = rerun.layer_of(call), "Check the data."
    else:
        tensors = list(call.output_gradients.values())
        layer, advice = None, f"The outputs themselves are sound, so {_OUTSIDE}"
    indices = samples.nonfinite_samples(call, tensors)
    message = f"{holds}, in {rerun.name_samples(call, indices)}. {advice}"
    return replace(result, message=message, layer=layer, samples=indices)


def _explain_target(rerun: Rerun) -> Replay | None:
    """Look for a NaN or an Inf in what the loss modules were given besides the predictions."""
    losses = [saved for saved in rerun.snapshot.manifest["calls"] if saved["is_loss"]]
    for number, saved in enumerate(losses):
        for one in saved["inputs"]:
            if is_finite(target := rerun.snapshot.tensor(one["name"])):
                continue
            call = rerun.calls[number if len(losses) == len(rerun.calls) else -1]
            indices = samples.nonfinite_samples(call, [target])
            where = f"input {one['key']} of {saved['model']}"
            return Replay(
                reproduced=True,
                message=f"{printable(where)} is not finite, in {rerun.name_samples(call, indices)}."
                " Check the data.",
                phase="input",
                layer=saved["model"],
                samples=indices,
                micro_batch=rerun.micro_batch(call),
            )
    return None


def _explain_absence(rerun: Rerun) -> Replay:
    layer, phase = rerun.incident.layer, rerun.incident.phase
    if layer is not None and phase != "loss":
        message = f"the watch named {printable(layer)}, so replay the model that has that layer."
        return Replay(reproduced=False, message=f"this model makes no NaN or Inf, and {message}")
    if (rerun.incident.tensor or "").endswith("/output_loss"):
        return rerun.does_not_reproduce("the model's loss is finite")
    return Replay(
        reproduced=False, message=f"the model makes no NaN or Inf, so {_OUTSIDE}", phase="loss"
    )
