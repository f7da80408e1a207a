"""Runs an incident's step again. Only calling `replay` imports torch."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from tensortap import _arguments as check
from tensortap._library import require_torch
from tensortap._query.trial import Trial
from tensortap._replay.result import Replay
from tensortap._replay.stored import store_replay

if TYPE_CHECKING:
    import torch

    from tensortap._replay.snapshot import Snapshot


def replay(model: torch.nn.Module, run: check.PathLike | Trial, step: int | None = None) -> Replay:
    """Run an incident's step again, op by op, to find the op and the samples that caused it.

    The run must have been recorded with `snapshot=True`. The replay uses a copy of the model with
    the snapshot's weights, and leaves the model and all random state as they were. It writes its
    message to the run's folder if it can, for the report.

    Args:
        model: The model that was recorded, or a new one of the same architecture.
        run: The run's folder or URL, or its `Trial`.
        step: The step of the incident. By default, the first that has a snapshot.

    Example:
        >>> x[3, 0] = float("nan")
        >>> with tt.attach(model, "runs/nan", snapshot=True, on_nonfinite=lambda finding: None):
        ...     model(x).sum().backward()
        >>> result = tt.replay(model, "runs/nan")
        >>> result.phase, result.samples
        ('input', [3])
    """
    require_torch()
    from tensortap._record.manager import check_module
    from tensortap._replay.snapshot import find_snapshots

    check_module("model", model)
    trial = run if isinstance(run, Trial) else Trial(run)
    results = []
    # The watch cannot always tell which rank made a fault, so the others are tried too.
    for snapshot in find_snapshots(trial, check.optional_integer("step", step)):
        results.append((_replay(model, snapshot), snapshot.incident))
        if results[-1][0].reproduced:
            break
    result, incident = results[-1 if results[-1][0].reproduced else 0]
    store_replay(trial, incident, result.message)
    return result


def _replay(model: torch.nn.Module, snapshot: Snapshot) -> Replay:
    import torch

    from tensortap._replay.model import copy_model
    from tensortap._replay.nonfinite import explain_nonfinite
    from tensortap._replay.passes import isolated
    from tensortap._replay.rerun import run_again
    from tensortap._replay.spike import explain_spike

    incident = snapshot.incident
    with torch.inference_mode(False):
        copied = copy_model(model, snapshot)
        with isolated(copied.device):
            rerun = run_again(copied, snapshot)
            is_nonfinite = incident.rule == "nonfinite" or (
                rerun.fault and incident.rule == "manual"
            )
            result = (explain_nonfinite if is_nonfinite else explain_spike)(rerun)
    worker = f" on {snapshot.worker}" if len(snapshot.trial.workers()) > 1 else ""
    message = f"replay of {incident.mode.name.lower()} step {incident.step}{worker}: {result}"
    if copied.has_own_weights:
        message += " The snapshot lacks some weights, so the replay took those from your model."
    return replace(result, message=message)
