"""One model under several kinds of parallelism, as run by torchrun for test_compare.py."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from support import EVERY_STEP, SKETCH
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tensortap as tt


def whole():
    return torch.randn(5, 301, 7, generator=torch.Generator().manual_seed(0))


def train(run, wrap=lambda model: model):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(20, 46), nn.GELU(), nn.Linear(46, 20)) for _ in range(2))
    model, x = nn.Sequential(*blocks), torch.randn(16, 20)
    outer = wrap(model)
    optimizer = torch.optim.SGD(outer.parameters(), 0.1, foreach=False)
    with tt.attach(
        model, run, optimizer=optimizer, save_config=EVERY_STEP, reduction_config=SKETCH
    ):
        for _ in range(3):
            optimizer.zero_grad()
            outer(x).square().mean().backward()
            optimizer.step()


def main(folder):
    mesh = init_device_mesh("cpu", (2,))
    with tt.Hook(folder / "shards", reduction_config=SKETCH) as hook:
        for dim in range(3):
            hook.observe(str(dim), distribute_tensor(whole(), mesh, [Shard(dim)]))

    def split(model):
        return parallelize_module(model, mesh, {"*.0": ColwiseParallel(), "*.2": RowwiseParallel()})

    def split_wrongly(model):
        if dist.get_rank() == 1:
            model[1][1].register_forward_hook(lambda _module, _inputs, y: y.flip(-1))
        return split(model)

    def flattened(model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)

    train(folder / "tp", split)
    train(folder / "wrong", split_wrongly)
    train(folder / "fsdp2", fully_shard)
    train(folder / "fsdp1", flattened)
    train(folder / "ddp", nn.parallel.DistributedDataParallel)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(Path(sys.argv[1]))
    dist.destroy_process_group()
