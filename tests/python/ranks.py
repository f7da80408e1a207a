"""Each way to split a model, as run by torchrun for test_ranks.py, which holds the checks."""

import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import tensortap as tt

STEPS = 3


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(6, 7)  # Two ranks get shards of different sizes.
        self.norm = nn.LayerNorm(7)
        self.up, self.act, self.down = nn.Linear(7, 8), nn.Tanh(), nn.Linear(8, 3)

    def forward(self, x):
        return self.down(self.act(self.up(self.norm(self.stem(x)))))


def build():
    torch.manual_seed(0)
    return Net()


def batch(step):
    return torch.randn(8, 6, generator=torch.Generator().manual_seed(step))


def loss_of(output):
    return output.square().mean()


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False)


def attach(model, folder, optimizer, **options):
    options = {"save_config": tt.SaveConfig(save_interval=1), "save_all": True, **options}
    return tt.attach(model, folder, optimizer=optimizer, **options)


def train(
    model,
    optimizer,
    split=True,
    before_step=lambda _step: None,
    scaler=None,
    before_part=lambda _is_last: None,
):
    """In two micro-batches. Each rank takes its half of both, if `split`."""
    for step in range(STEPS):
        before_step(step)
        optimizer.zero_grad()
        for part, x in enumerate(batch(step).chunk(2)):
            before_part(part == 1)
            loss = loss_of(model(x.chunk(2)[dist.get_rank()] if split else x))
            (scaler.scale(loss) if scaler else loss).backward()
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()


def mesh():
    return dist.device_mesh.init_device_mesh("cpu", (2,))


def ddp(model):
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)


def fsdp(model):
    from torch.distributed.fsdp import fully_shard

    for module in (model.up, model.down, model):
        fully_shard(module, mesh=mesh())
    return model


def fsdp1(model, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel

    options["device_id"] = torch.device("cpu")
    model.up = FullyShardedDataParallel(model.up, **options)
    return FullyShardedDataParallel(model, **options)


def tensor_parallel(model):
    from torch.distributed.tensor import parallel

    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, mesh(), plan)


def compiled(model):
    return torch.compile(model, backend="aot_eager")


def fsdp_with_all_wrappers(model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model.up = compiled(checkpoint_wrapper(model.up))
    return fsdp(model)


WAYS = {
    "ddp": ddp,
    "ddp-compiled": lambda model: compiled(ddp(model)),
    "fsdp": fsdp,
    "fsdp-wrappers": fsdp_with_all_wrappers,
    "tp": tensor_parallel,
    "tp-compiled": lambda model: compiled(tensor_parallel(model)),
}


ONLY_PARAMETERS = {"save_all": False, "include_collections": ["weights", "biases", "gradients"]}
FSDP1 = {
    "fsdp1": ({}, {}),
    "fsdp1-original": ({"use_orig_params": True}, {}),
    "fsdp1-inner-light": ({"use_orig_params": True}, {"watch": "light"}),
    "fsdp1-unwatched": ({}, {"watch": False, **ONLY_PARAMETERS}),
}


class Spoil(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return x.clone()

    @staticmethod
    def backward(_context, gradient):
        return gradient * torch.nan


def plant(model, fault, rank):
    """From step 1 on, `act` makes NaN on one rank."""
    spoiled = {"forward": lambda x: x * torch.nan, "backward": Spoil.apply}[fault]

    def before_step(step):
        if step == 1 and dist.get_rank() == rank:
            model.act.forward = spoiled

    return before_step


def overlap_reductions(model):
    """Gloo reduces at once. On a GPU a gradient is not ready until later, which a NaN imitates."""
    weight, held = model.up.weight, []

    def hide(weight):
        if held == [None]:
            held[0] = weight.grad.to_local().clone()
            weight.grad.to_local().fill_(torch.nan)

    def before_part(is_last):
        model.set_is_last_backward(is_last)
        if is_last:
            weight.grad.to_local().copy_(held.pop())
        else:
            held.append(None)

    weight.register_post_accumulate_grad_hook(hide)
    return before_part


def run_pipeline(folder, fault=None, rank=None):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    whole = build()
    is_first = dist.get_rank() == 0
    model = nn.Sequential()
    for name in ("stem", "norm") if is_first else ("up", "act", "down"):
        model.add_module(name, getattr(whole, name))
    if rank == 0:
        whole.act = whole.norm
    before_step = plant(whole, fault, rank) if fault else lambda _step: None
    stage = PipelineStage(model, dist.get_rank(), 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, lambda output, _: loss_of(output), scale_grads=False)
    optimizer = optimizer_of(model)
    with attach(model, folder, optimizer):
        for step in range(STEPS):
            before_step(step)
            optimizer.zero_grad()
            schedule.step(batch(step)) if is_first else schedule.step(target=batch(step))
            optimizer.step()


def run_healthy(folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    for name, split in WAYS.items():
        model = split(build())
        optimizer = optimizer_of(model)
        with attach(model, folder / name, optimizer):
            train(model, optimizer, split=not name.startswith("tp"))

    model = build()
    with attach(model, folder / "fsdp-later", None, watch=False) as hook:
        optimizer = optimizer_of(fsdp(model))
        scaler = torch.amp.GradScaler("cpu")
        hook.register_optimizer(optimizer, scaler)
        train(model, optimizer, scaler=scaler)

    model = fsdp(build())
    optimizer = optimizer_of(model)
    only = {"save_all": False, "include_collections": "gradients", "watch": False}
    with attach(model, folder / "fsdp-gradients", optimizer, **only):
        train(model, optimizer)
    run_pipeline(folder / "pipeline")

    for name in ("ddp", "fsdp"):
        model = WAYS[name](build())
        optimizer = optimizer_of(model)
        with attach(model, folder / f"{name}-light", optimizer, watch="light"):
            train(model, optimizer)

    for watch in ("light", "full"):
        model = fsdp(build())
        optimizer = optimizer_of(model)
        with attach(model, folder / f"fsdp-overlapped-{watch}", optimizer, watch=watch):
            train(model, optimizer, before_part=overlap_reductions(model))

    for name, (options, ours) in FSDP1.items():
        model = fsdp1(inner := build(), **options)
        optimizer = optimizer_of(model)
        with attach(inner if "inner" in name else model, folder / name, optimizer, **ours):
            train(model, optimizer)

    model = build()
    wrapper = ddp(model)
    with attach(model, folder / "diverged", None):
        model.stem.weight.data += dist.get_rank()
        wrapper(batch(0)).sum().backward()

    model = ddp(build())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    with attach(model, folder / "zero", optimizer):
        train(model, optimizer)


def run_broken(folder):
    for fault in ("forward", "backward"):
        for rank in (0, 1):
            run_pipeline(folder / f"pipeline-{fault}-{rank}", fault, rank)
            for name in ("ddp", "fsdp", "tp"):
                model = build()
                before_step = plant(model, fault, rank)
                model = WAYS[name](model)
                optimizer = optimizer_of(model)
                with attach(model, folder / f"{name}-{fault}-{rank}", optimizer):
                    train(model, optimizer, name != "tp", before_step)


def run_broken_lightly(folder):
    for fault in ("forward", "backward"):
        for rank in (0, 1):
            for name in ("ddp", "fsdp"):
                model = build()
                before_step = plant(model, fault, rank)
                model = WAYS[name](model)
                optimizer = optimizer_of(model)
                with tt.attach(
                    model,
                    folder / f"light-{name}-{fault}-{rank}",
                    optimizer=optimizer,
                    watch="light",
                ):
                    train(model, optimizer, before_step=before_step)


def run_with_warnings(folder):
    from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

    with tt.Hook(folder / "saved") as hook, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        hook.save_tensor("zeros", distribute_tensor(torch.zeros(5, 2), mesh(), [Shard(0)]))
        hook.save_tensor("addend", DTensor.from_local(torch.ones(2), mesh(), [Partial()]))
    ours = [str(one.message) for one in caught if one.category is tt.TensortapWarning]
    (folder / f"warnings-{dist.get_rank()}").write_text("\n".join(ours))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    warnings.simplefilter("error", tt.TensortapWarning)
    warnings.filterwarnings("ignore", "tensortap: 'gradient/up_0/input_0'.* addend")
    run_healthy(Path(sys.argv[1]))
    run_with_warnings(Path(sys.argv[1]))
    warnings.filterwarnings("ignore", "tensortap: first non-finite")
    run_broken(Path(sys.argv[1]))
    run_broken_lightly(Path(sys.argv[1]))
    dist.destroy_process_group()
