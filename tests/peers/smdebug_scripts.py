"""Training scripts as smdebug's users write them. `smd` is `smdebug.pytorch`, or our stand-in.

Run as a program, with a package, a folder and `include_workers`, it is one rank of two under DDP.
"""

import importlib
import json
import os
import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional

OPS = ["min", "max", "mean", "std", "variance", "sum", "prod"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 2, 3)
        self.norm = nn.BatchNorm2d(2)
        self.relu = nn.ReLU()
        self.blk = nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3))

    def forward(self, x):
        return self.blk(self.relu(self.relu(self.norm(self.conv(x))).flatten(1) - 0.1))


class Nested(nn.Module):
    """Containers, keywords, a reused cell, and tied and frozen parameters."""

    class Pair(nn.Module):
        def forward(self, pair, extra=None, scale=None):
            return pair[0] + pair[1], {"skipped": pair[0]}, [pair[1] * 2, (None, pair[0] * scale)]

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(3, 16), nn.Linear(16, 3, bias=False)
        self.head.weight = self.embed.weight
        self.lstm, self.cell, self.pair = nn.LSTM(16, 16), nn.GRUCell(16, 16), self.Pair()
        self.cell.bias_hh.requires_grad_(False)

    def forward(self, x):
        x, (state, _) = self.lstm(x.flatten(1) + self.embed(torch.arange(4) % 3))
        for _ in range(3):
            x = self.cell(x, x)
        return self.head(self.pair([x, state.expand_as(x)], self.embed.weight, scale=x)[0])


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.main = nn.Sequential(nn.Linear(2, 4), nn.Tanh())

    def forward(self, x):
        return self.main(x)


class Discriminator(Generator):
    def __init__(self):
        super().__init__()
        self.main = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())


def batch():
    return torch.randn(4, 1, 4, 4), torch.randint(3, (4,))


def train(hook, model, steps, mode=None, criterion=None):
    criterion = criterion or functional.cross_entropy
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if mode is not None:
        hook.set_mode(mode)
    for _ in range(steps):
        x, y = batch()
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()


def registered(hook, model=None):
    model, criterion = model or Net(), nn.CrossEntropyLoss()
    hook.register_module(model)
    hook.register_loss(criterion)
    return model, criterion


def every_mode(smd, hook):
    model, criterion = registered(hook)
    modes = smd.modes
    order = modes.GLOBAL, modes.TRAIN, modes.EVAL, modes.TRAIN, modes.PREDICT, modes.GLOBAL
    for mode, steps in zip(order, (2, 4, 3, 5, 3, 4), strict=True):
        train(hook, model, steps, mode, criterion)
    return hook


def defaults(smd, out_dir):
    hook = smd.Hook(out_dir)
    model, criterion = registered(hook)
    train(hook, model, 502, criterion=criterion)
    return hook


def save_all(smd, out_dir):
    return every_mode(smd, smd.Hook(out_dir, save_all=True, save_config=smd.SaveConfig(None, 2)))


def containers(smd, out_dir):
    hook = smd.Hook(out_dir, save_all=True, save_config=smd.SaveConfig(save_interval=1))
    model, criterion = registered(hook, Nested())
    train(hook, model, 3, smd.modes.TRAIN, criterion)
    return hook


def schedules(smd, out_dir):
    config = {
        smd.modes.TRAIN: smd.SaveConfigMode(save_interval="4", start_step=1, save_steps=[3]),
        smd.modes.EVAL: smd.SaveConfigMode(save_steps=[2]),
        smd.modes.PREDICT: smd.SaveConfigMode(end_step=0, save_steps=[1]),
        smd.modes.GLOBAL: smd.SaveConfigMode(save_interval=3, end_step=20),
    }
    hook = smd.Hook(out_dir, save_config=config, include_collections=["weights", "gradients"])
    hook.get_collection("gradients").save_config = {smd.modes.TRAIN: smd.SaveConfigMode(2)}
    hook.get_collection("losses").save_config = smd.SaveConfig(save_interval=5)
    return every_mode(smd, hook)


def reductions(smd, out_dir):
    config = smd.ReductionConfig(OPS, OPS, ["l1", "l2"], ["l1", "l2"])
    hook = smd.Hook(
        out_dir,
        reduction_config=config,
        save_config=smd.SaveConfig(save_interval=2),
        include_regex=["relu_output"],
        include_collections=["weights", "biases", "gradients", "shapes"],
    )
    hook.get_collection("biases").reduction_config = smd.ReductionConfig(
        ["max"], save_raw_tensor=True
    )
    shapes = smd.ReductionConfig(save_shape=True)
    hook.add_collection(smd.Collection("shapes", ["^conv_"], reduction_config=shapes))
    model, criterion = registered(hook)
    train(hook, model, 3, smd.modes.TRAIN, criterion)
    return hook


def collections(smd, out_dir):
    included = ["modules", "named", "often"]
    hook = smd.Hook(out_dir, save_config=smd.SaveConfig(None, 3), include_collections=included)
    model = Net()
    hook.get_collection("modules").add_module_tensors(model.blk[1], inputs=True)
    registered(hook, model)
    hook.get_collection("modules").add_module_tensors(model)
    hook.get_collection("named").add_tensor_name("Net_blk.0.weight")
    hook.get_collection("left out").include("conv")
    hook.get_collection("often").include_regex.append("blk.1_output|Loss_output")
    hook.get_collection("often").save_config = smd.SaveConfig(save_interval=2)
    hook.get_collection("late").include("norm_output")
    hook.include_collections.append("late")
    criterion = nn.NLLLoss()
    hook.register_loss(criterion)
    train(hook, model, 5, criterion=criterion)
    return hook


def own_values(smd, out_dir):
    hook = smd.Hook(out_dir, save_config=smd.SaveConfig(None, 1), include_regex=["^kept"])
    model, _ = registered(hook)
    hook.set_mode(smd.modes.TRAIN)
    hook.save_scalar("before", 7)
    hook.save_tensor("words", "crème")
    for step in range(3):
        x, y = batch()
        hook.save_tensor("labels", y)
        hook.save_tensor("number", step)
        hook.save_tensor("list", [step, 0.5])
        hook.save_tensor("list", (step, 1.5))
        hook.save_tensor("array", np.eye(2) * step, "biases")
        output = model(x)
        loss = functional.nll_loss(output, y)
        for name, value in (("nll_loss", loss), ("kept", output), ("kept", x), ("dropped", x)):
            hook.record_tensor_value(name, value)
        loss.backward()
        hook.save_scalar("lr", 1.0)
        hook.save_scalar("lr", 0.1 * step)
        hook.save_scalar("loss", loss)
    hook.set_mode(smd.modes.EVAL)
    for _ in range(2):
        x, y = batch()
        hook.save_tensor("kept_labels", y)
        model(x)
    return hook


def backward_passes(smd, out_dir):
    """Micro-batches whose gradients accumulate, each with two passes."""
    hook = smd.Hook(out_dir, save_config=smd.SaveConfig(None, 1), include_collections=["gradients"])
    model, criterion = registered(hook)
    for _ in range(3):
        x, y = batch()
        output = model(x)
        criterion(output, y).backward(retain_graph=True)
        criterion(output * 2, y).backward()
    return hook


def two_roots(smd, out_dir):
    hook = smd.Hook(out_dir, save_all=True, save_config=smd.SaveConfig(save_interval=1))
    generator, discriminator = Generator(), Discriminator()
    hook.register_module(generator)
    hook.register_module(discriminator)
    for _ in range(2):
        fake = generator(torch.randn(3, 2))
        discriminator(fake.detach()).mean().backward()
        discriminator(fake).mean().backward()
    return hook


def json_config(smd, out_dir):
    own = {"include_regex": "relu_output,^Net_input", "eval.save_interval": "1", "end_step": 6}
    reduced = {"reductions": "mean,abs_max,l2_norm,abs_l1_norm", "save_steps": "1,5"}
    config = {
        "LocalPath": out_dir,
        "HookParameters": {
            "save_interval": "3",
            "train.save_interval": 4,
            "include_regex": "^norm",
        },
        "CollectionConfigurations": [
            {"CollectionName": "weights", "CollectionParameters": None},
            {"CollectionName": "gradients", "CollectionParameters": reduced},
            {"CollectionName": "own", "CollectionParameters": own},
        ],
    }
    with open(f"{out_dir}.json", "w") as file:
        json.dump(config, file)
    smd.del_hook()
    return every_mode(smd, smd.get_hook(f"{out_dir}.json", create_if_not_exists=True))


SCRIPTS = [
    defaults,
    save_all,
    containers,
    schedules,
    reductions,
    collections,
    own_values,
    backward_passes,
    two_roots,
    json_config,
]


def one_rank(package, out_dir, include_workers):
    smd, rank = importlib.import_module(f"{package}.pytorch"), int(os.environ["RANK"])
    torch.distributed.init_process_group(
        "gloo", f"file://{out_dir}.meeting", rank=rank, world_size=2
    )
    torch.manual_seed(rank)
    config = smd.SaveConfig(save_interval=2)
    hook = smd.Hook(out_dir, save_config=config, save_all=True, include_workers=include_workers)
    model, criterion = registered(hook, nn.parallel.DistributedDataParallel(Net()))
    train(hook, model, 3, smd.modes.TRAIN, criterion)
    torch.distributed.barrier()
    hook.close()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    one_rank(*sys.argv[1:])
