"""Trains a job with the default options, in a loop into which a fault can be planted."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
from scratch_jobs import Batch, Job, digits, sampler
from torch import Tensor, nn
from torch.nn import functional as F

import tensortap as tt

STEPS = 100
VALIDATED_STEPS = (20, 60)


@dataclass
class Loop:
    """The defaults are a sound loop."""

    job: Job
    clears_gradients: bool = True
    steps_optimizer: bool = True
    returns_to_training: bool = True
    synchronizes: bool = True
    has_scaler: bool = False
    left_out: set[Tensor] = field(default_factory=set)
    before_step: Callable[[int], object] = lambda _: None
    change_batch: Callable[[int, Tensor, Tensor], Batch] = lambda _, x, y: (x, y)
    change_targets: Callable[[Tensor], Tensor] = lambda y: y
    """The loss gets these targets, but the true ones are saved."""
    step: int = 0

    def loss_of(self, model: nn.Module, x: Tensor, y: Tensor, hook: tt.Hook) -> Tensor:
        if self.job.own_loss is not None:
            return self.job.own_loss(model, x, y)
        logits = self.job.logits(model, x).float()
        if y.dim() == 1 and model.training:
            hook.save_tensor("labels", y)
            hook.save_tensor("predictions", logits.argmax(1))
        if not x.is_floating_point():
            hook.save_tensor("input_ids", x)
        return F.cross_entropy(logits.flatten(0, -2), self.change_targets(y).flatten())

    def train(self, run: Path) -> None:
        job = self.job
        parameters = [
            p for p in job.model.parameters() if p.requires_grad and p not in self.left_out
        ]
        optimizer = (
            torch.optim.SGD(parameters, job.rate, momentum=0.9)
            if job.uses_sgd
            else torch.optim.AdamW(parameters, job.rate, fused=True)
        )
        scaler = torch.amp.GradScaler("cpu", enabled=self.has_scaler)
        model = (
            nn.parallel.DistributedDataParallel(job.model) if dist.is_initialized() else job.model
        )
        model.train()
        with tt.attach(
            model, run, optimizer=optimizer, scaler=scaler if self.has_scaler else None
        ) as hook:
            for self.step in range(STEPS):
                self.before_step(self.step)
                if self.clears_gradients:
                    model.zero_grad()
                with contextlib.nullcontext() if self.synchronizes else model.no_sync():  # type: ignore[operator]
                    loss = self.loss_of(model, *self.change_batch(self.step, *job.batch()), hook)
                    torch.autograd.backward(scaler.scale(loss))
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(parameters, 1)
                if self.steps_optimizer:
                    scaler.step(optimizer)
                scaler.update()
                hook.save_scalar("loss", loss)
                if self.step in VALIDATED_STEPS:
                    with torch.no_grad():
                        self.loss_of(model.eval(), *job.batch(), hook)
                    model.train(self.returns_to_training)


def train_gan(run: Path) -> None:
    generator = nn.Sequential(
        nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 64), nn.Tanh()
    )
    critic = nn.Sequential(nn.Linear(64, 64), nn.LeakyReLU(0.2), nn.Linear(64, 1))
    of_generator, of_critic = (
        torch.optim.Adam(one.parameters(), 1e-3, (0.5, 0.999)) for one in (generator, critic)
    )
    batch = sampler(*digits(), 32)
    with tt.Hook(run) as hook:
        hook.register_module(generator, "generator")
        hook.register_module(critic, "critic")
        hook.register_optimizer(of_generator)
        hook.register_optimizer(of_critic)
        for _ in range(3 * STEPS):
            real, fake = 2 * batch()[0].flatten(1) - 1, generator(torch.randn(32, 16))
            of_critic.zero_grad()
            d_loss = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
            torch.autograd.backward(d_loss)
            of_critic.step()
            of_generator.zero_grad()
            g_loss = F.softplus(-critic(fake)).mean()
            torch.autograd.backward(g_loss)
            of_generator.step()
            hook.save_scalar("d_loss", d_loss)
            hook.save_scalar("g_loss", g_loss)
