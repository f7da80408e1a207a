"""Shards and replicas on two ranks, as run by torchrun for test_outlier_ranks.py."""

import contextlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from incident_jobs import batch, regressor
from support import OUTLIERS, with_outliers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import tensortap as tt

PLACEMENTS = [Shard(0), Shard(1), Shard(3), Replicate()]


def whole():
    torch.manual_seed(0)
    values = with_outliers()
    values[2, 3, 5], values[3:, 10:] = 0.25, values[3:, 10:] - 5
    return values


def train(folder, wrap, step_context=lambda _model, _step: contextlib.nullcontext()):
    torch.manual_seed(0)
    model = wrap(regressor())
    torch.manual_seed(1 + dist.get_rank())
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with tt.attach(model, folder, optimizer=optimizer):
        for step in range(20):
            x, y = batch()
            optimizer.zero_grad()
            with step_context(model, step):
                (model(x) - y).square().mean().backward()
            optimizer.step()


def main(folder):
    mesh = init_device_mesh("cpu", (2,))
    with tt.Hook(folder / "shards", reduction_config=OUTLIERS) as hook:
        for number, placement in enumerate(PLACEMENTS):
            hook.observe(str(number), distribute_tensor(whole(), mesh, [placement]))
        hook.observe("batch", whole().split([2, 4])[dist.get_rank()])
    train(folder / "ddp", DistributedDataParallel)
    train(folder / "fsdp", fully_shard)
    train(folder / "unwrapped", lambda model: model)
    train(
        folder / "no_sync",
        DistributedDataParallel,
        lambda model, step: model.no_sync() if step >= 5 else contextlib.nullcontext(),
    )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(Path(sys.argv[1]))
    dist.destroy_process_group()
