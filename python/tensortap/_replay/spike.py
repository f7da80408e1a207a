"""Explains a spike from its rerun, or an incident that the user has reported."""

from __future__ import annotations

import math
import statistics

import torch

from tensortap._replay import samples
from tensortap._replay.passes import Call, Outcome, attempt, norm_of
from tensortap._replay.rerun import Rerun
from tensortap._replay.result import Replay

_WORDS = {
    "loss": "the loss",
    "worst_loss": "the worst micro-batch's loss",
    "grad_norm": "the gradient norm",
}


def explain_spike(rerun: Rerun) -> Replay:
    recorded, now = rerun.numbers, {"grad_norm": rerun.total_norm()}
    if losses := [loss for loss in rerun.losses if loss is not None]:
        now["loss"] = statistics.fmean(losses)
        if "limit_of_worst_loss" in recorded and "limit_of_loss" not in recorded:
            now["worst_loss"] = max(losses)
    evidence = " and ".join(_compare(rerun, name, now[name]) for name in _WORDS if name in now)
    spiked = [name for name in now if f"limit_of_{name}" in recorded]
    # With other dropout masks, a spike may be much lower than the recorded one.
    is_exact = not any(call.may_be_compiled for call in rerun.calls)

    def has_gone(name: str) -> bool:
        is_nearer_to_usual = now[name] < (recorded[name] + recorded[f"usual_{name}"]) / 2
        return is_nearer_to_usual and (is_exact or now[name] < recorded[f"limit_of_{name}"])

    if rerun.changed_output:
        return rerun.does_not_reproduce(rerun.changed_output)
    if spiked and all(map(has_gone, spiked)):
        if spiked == ["grad_norm"] and not _is_alone(rerun):
            message = f"{evidence}, so the spike came from another rank or another model."
            return Replay(reproduced=False, message=message)
        return rerun.does_not_reproduce(evidence)
    if rerun.incident.rule == "manual":
        return Replay(reproduced=True, message=f"{evidence}. No NaN or Inf does any harm.")

    by_loss = bool({"loss", "worst_loss"}.intersection(spiked))
    scores = [loss or 0 for loss in rerun.losses] if by_loss else rerun.norms
    call = samples.with_batch_dimension(rerun.calls[scores.index(max(scores))], rerun.model)
    # Gradients are mostly noise, so the norm of a sum of n grows with the square root of n.
    share = math.sqrt(len(rerun.snapshot.trial.workers()) / len(rerun.calls))
    usual = recorded["usual_loss"] if by_loss else recorded.get("usual_grad_norm", 0) * share
    indices, about_samples = _find_samples(rerun, call, by_loss, usual)
    sentences = [f"the spike comes again: {evidence}.", about_samples]

    def recurs(again: Outcome) -> bool:
        value = (again.loss or 0) if by_loss else norm_of(again.gradients) / rerun.loss_scale
        return not value < (max(scores) + usual) / 2

    # If the loss lies outside the model, its saved gradient would spike in any dtype.
    if rerun.half_dtypes and (by_loss or call.has_own_loss):
        sentences.append(rerun.try_float32(call, recurs, torch.float32))
    return Replay(
        reproduced=True,
        message=" ".join(sentences),
        phase=rerun.incident.phase,
        layer=rerun.incident.layer,
        samples=indices,
        micro_batch=rerun.micro_batch(call),
    )


def _is_alone(rerun: Rerun) -> bool:
    """With other ranks or other models, the recorded norm has their gradients too."""
    calls = (call for call in rerun.snapshot.manifest["calls"] if not call["is_loss"])
    has_one_model = all(call["model"] == rerun.model.name for call in calls)
    return has_one_model and len(rerun.snapshot.trial.workers()) == 1


def _compare(rerun: Rerun, name: str, value: float) -> str:
    text, recorded = f"{_WORDS[name]} is {value:.3g}", rerun.numbers
    if name not in recorded or (name == "grad_norm" and not _is_alone(rerun)):
        return text
    return f"{text} (recorded {recorded[name]:.3g}, usually {recorded[f'usual_{name}']:.3g})"


def _find_samples(rerun: Rerun, call: Call, by_loss: bool, usual: float) -> tuple[list[int], str]:
    usuals = (usual, None) if by_loss else (None, usual * rerun.loss_scale)
    excess = (
        attempt(lambda: samples.excess_samples(call, rerun.model, *usuals))
        if call.batch_size
        else None
    )
    if excess is None:
        return [], f"It cannot be traced to single samples of {rerun.name_samples(call)}."
    unit = rerun.loss_scale if excess.measure == "gradient norm" else 1
    text = (
        f"The excess comes from {rerun.name_samples(call, excess.samples)}, which has"
        f" {call.batch_size}. The median {excess.measure} is {excess.of_those / unit:.3g} there"
    )
    if excess.of_others is not None:
        text += f", and {excess.of_others / unit:.3g} for the others"
    if len(excess.samples) > call.batch_size / 2 > 1:
        text += ". That is most of the batch, so the weights may be at fault instead"
    return excess.samples, f"{text}."
