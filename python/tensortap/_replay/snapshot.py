"""Reads an incident's snapshot from a run. docs/format.md describes its manifest."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import torch

from tensortap._errors import NotFoundError
from tensortap._finding import Finding
from tensortap._modes import modes
from tensortap._query.trial import Trial
from tensortap._record.call_arguments import dtype_named
from tensortap._text import abridged

_MANIFEST = "snapshot/manifest"


@dataclass
class Snapshot:
    """One worker's snapshot of one step."""

    trial: Trial
    incident: Finding
    worker: str
    manifest: dict[str, Any]

    def tensor(self, name: str) -> torch.Tensor:
        saved, (step, mode) = self.trial.tensor(name), (self.incident.step, self.incident.mode)
        # Under DDP, not every rank saves the weights.
        workers = saved.workers(step, mode)
        worker = self.worker if self.worker in workers or not workers else workers[0]
        value = torch.from_numpy(saved.value(step, mode, worker).copy())
        return value.to(dtype_named(saved.dtype(step, mode, worker)))

    def has(self, name: str) -> bool:
        return self.trial.has_tensor(name) and bool(
            self.trial.tensor(name).workers(self.incident.step, self.incident.mode)
        )

    def recorded(self, name: str, reduction: str) -> float | None:
        """Return a reduction that this worker has at the step, or None."""
        try:
            step, mode = self.incident.step, self.incident.mode
            return self.trial.tensor(name).reduction_value(step, reduction, mode, self.worker)
        except NotFoundError:
            return None


def find_snapshots(trial: Trial, step: int | None) -> list[Snapshot]:
    """Return each worker's snapshot of the incident. That of the incident's own worker is first."""
    incidents = trial.incidents()
    if not incidents:
        raise NotFoundError("the run has no incident, so there is nothing to replay.")
    chosen = [one for one in incidents if step in (None, one.step)]
    if not chosen:
        steps = abridged(
            [
                str(one.step) + f" ({one.mode.name.lower()})" * (one.mode != modes.TRAIN)
                for one in incidents
            ],
            10,
        )
        raise NotFoundError(f"the run has no incident at step {step}. It has them at {steps}.")
    if not trial.has_tensor(_MANIFEST):
        raise NotFoundError(
            "the run has no snapshot. Record it with snapshot=True, or see why there is none in"
            f" the incident's message: {chosen[0].message}"
        )
    saved = trial.tensor(_MANIFEST)
    # If the user has also reported the step, the watch's own finding says more.
    for incident in sorted(chosen, key=lambda one: (one.rule == "manual") * (step is not None)):
        workers = saved.workers(incident.step, incident.mode)
        texts = {w: saved.value(incident.step, incident.mode, w).tobytes() for w in workers}
        snapshots = [Snapshot(trial, incident, w, json.loads(text)) for w, text in texts.items()]
        if snapshots:
            return sorted(snapshots, key=lambda one: one.worker != incident.worker)
    raise NotFoundError(f"the incident at step {step} has no snapshot: {chosen[0].message}")
