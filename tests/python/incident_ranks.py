"""Incidents on two ranks, as run by torchrun for test_incident_ranks.py, which holds the checks."""

import sys
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from incident_jobs import fit, gradient_norm, huge_inputs, nan_input, regressor
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tensortap as tt
from tensortap._record import skipping as skipping_module

ROWS = [1, 6]


def train(folder, wrap, faults, steps=60, **options):
    torch.manual_seed(0)
    model = wrap(regressor())
    torch.manual_seed(1 + dist.get_rank())
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with tt.attach(model, folder, optimizer=optimizer, **options) as hook:
        fit(model, optimizer, hook, steps, faults if dist.get_rank() == 1 else {}, micro_batches=2)
    return model, optimizer


def main(folder):
    faults = {(30, 1): partial(huge_inputs, rows=ROWS), (45, 0): nan_input}
    skipping = {"on_spike": "skip", "on_nonfinite": "skip", "snapshot": True}
    results = {}
    for watch in ("full", "light"):
        model, optimizer = train(
            folder / watch, DistributedDataParallel, faults, watch=watch, **skipping
        )
        results[watch] = model.state_dict(), optimizer.state_dict()["state"], gradient_norm(model)

    model, _ = train(folder / "sharded", fully_shard, {}, steps=4)
    gradients = [one.grad.full_tensor().flatten() for one in model.parameters()]
    results["sharded"] = torch.cat(gradients).double().norm().item()
    train(folder / "sharded-nan", fully_shard, {0: nan_input}, steps=2, snapshot=True)
    try:
        train(folder / "refused", fully_shard, {}, on_nonfinite="skip")
    except ValueError as error:
        results["refused"] = str(error)
    model = DistributedDataParallel(regressor())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    skipping_module._PATIENCE_SECONDS = 0.5
    action = "warn" if dist.get_rank() else "skip"
    try:
        with tt.attach(model, folder / "alone", optimizer=optimizer, on_nonfinite=action) as hook:
            fit(model, optimizer, hook, 1)
    except ValueError as error:
        results["alone"] = str(error)
    dist.barrier()
    torch.save(results, folder / f"results-{dist.get_rank()}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    warnings.simplefilter("ignore", tt.TensortapWarning)
    main(Path(sys.argv[1]))
    dist.destroy_process_group()
