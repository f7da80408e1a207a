"""tensortap and similar tools, each set to record layer outputs, parameters and their gradients.

A recorder attaches to a model, and returns a function to call after each round of steps. Each
imports its own package, because the packages are installed in different environments.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

EndRound = Callable[[], object]
TEN = ("min", "max", "mean", "std", "l1", "l2", "abs_max", "isnan", "isinf", "zeros")


def nothing(_model: nn.Module, _folder: Path) -> EndRound:
    return lambda: None


def _hook_by_hand(model: nn.Module, take: Callable[[str, Tensor], None]) -> None:
    def take_output(name: str, _module: nn.Module, _inputs: object, output: Tensor) -> None:
        take(name, output.detach())

    def take_parameters(_module: nn.Module, _inputs: object) -> None:
        for name, parameter in model.named_parameters():
            take(name, parameter.detach())

    for path, module in model.named_modules(prefix="model"):
        module.register_forward_hook(partial(take_output, path))
    for name, parameter in model.named_parameters(prefix="gradient"):
        parameter.register_hook(partial(take, name))  # type: ignore[no-untyped-call]
    model.register_forward_pre_hook(take_parameters)


def by_hand_stats(model: nn.Module, _folder: Path) -> EndRound:
    """Compute the ten statistics in as few torch calls as possible, and do not write them."""
    kept: list[Tensor] = []

    def take(_name: str, x: Tensor) -> None:
        extremes = x.aminmax()
        numbers = [*extremes, *torch.std_mean(x), extremes.max.maximum(-extremes.min)]
        numbers += [torch.linalg.vector_norm(x, 1), torch.linalg.vector_norm(x, 2)]
        numbers += [x.isnan().count_nonzero(), x.isinf().count_nonzero(), x.count_nonzero()]
        kept.append(torch.stack(numbers))

    _hook_by_hand(model, take)
    return kept.clear


def add_histogram(model: nn.Module, folder: Path) -> EndRound:
    from torch.utils.tensorboard.writer import SummaryWriter

    writer: Any = SummaryWriter(folder)
    _hook_by_hand(model, partial(writer.add_histogram, global_step=0))
    end_round: EndRound = writer.flush
    return end_round


def smdebug(model: nn.Module, folder: Path, *, raw: bool) -> EndRound:
    from smdebug.pytorch import Hook, ReductionConfig, SaveConfig

    statistics = ReductionConfig(list(TEN[:4]), abs_reductions=["max"], norms=["l1", "l2"])
    Hook(
        str(folder),
        include_collections=["weights", "biases", "gradients", "default"],
        include_regex=["_output_"],
        reduction_config=None if raw else statistics,
        save_config=SaveConfig(save_interval=1),
    ).register_module(model)
    return nothing(model, folder)  # smdebug flushes at each step by itself.


def wandb_watch(model: nn.Module, folder: Path) -> EndRound:
    """Record histograms of parameters and gradients. wandb cannot record layer outputs."""
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    import wandb

    folder.mkdir()
    run = wandb.init(dir=folder, mode="offline")
    run.watch(model, log="all", log_freq=1)
    model.register_forward_pre_hook(lambda *_: run.log({}))
    return nothing(model, folder)


def tensortap(model: nn.Module, folder: Path, *, setting: str) -> EndRound:
    import tensortap as tt

    if setting == "default":
        return tt.attach(model, folder).flush
    if setting == "light":
        return tt.attach(model, folder, watch="light").flush
    if setting == "idle":
        return tt.attach(
            model, folder, save_config=tt.SaveConfig(save_steps=[0]), watch=False
        ).flush
    names = {"stats": TEN, "histograms": (*TEN, "histogram", "quantile50"), "raw": ()}[setting]
    hook = tt.attach(
        model,
        folder,
        include_collections=["outputs", "weights", "biases", "gradients"],
        reduction_config=tt.ReductionConfig(names, save_raw_tensor=setting == "raw"),
        save_config=tt.SaveConfig(save_interval=1),
        watch=False,
    )
    return hook.flush


RECORDERS: dict[str, Callable[[nn.Module, Path], EndRound]] = {
    "nothing": nothing,
    "by-hand-stats": by_hand_stats,
    "smdebug-stats": partial(smdebug, raw=False),
    "tensortap-stats": partial(tensortap, setting="stats"),
    "add_histogram": add_histogram,
    "wandb.watch": wandb_watch,
    "tensortap-histograms": partial(tensortap, setting="histograms"),
    "smdebug-raw": partial(smdebug, raw=True),
    "tensortap-raw": partial(tensortap, setting="raw"),
    "tensortap-default": partial(tensortap, setting="default"),
    "tensortap-light": partial(tensortap, setting="light"),
    "tensortap-idle": partial(tensortap, setting="idle"),
}
