"""Small models with faults to plant, for the tests of both watches on any device."""

import math

import torch
from torch import nn

import tensortap as tt

NAN, INF = math.nan, math.inf
FAULTY_STEP = 13  # Between two saved steps.


class Apply(nn.Module):
    """A layer that does nothing until it is given a function."""

    def __init__(self):
        super().__init__()
        self.function = torch.clone

    def forward(self, x):
        return self.function(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle = nn.Linear(4, 4), Apply()
        self.relu, self.last = nn.ReLU(inplace=True), nn.Linear(4, 4)
        self.between = torch.clone

    def forward(self, x):
        return self.last(self.relu(self.between(self.middle(self.first(x)))))


class Job:
    """A model that trains well, until a test plants a fault."""

    def __init__(self, device="cpu"):
        self.model = nn.Sequential(Block(), Block(), nn.Linear(4, 1)).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        self.device, self.block = device, self.model[1]
        self.batch = lambda: torch.randn(8, 4).to(device)
        self.loss = lambda output: output.square().mean()
        self.after_loss = lambda _loss: None

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            loss = self.loss(self.model(self.batch()))
            self.after_loss(loss)
            loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1)  # Spreads a NaN everywhere.
            self.optimizer.step()


def nan_in_backward(x):
    return x + (x - x).sqrt()


def find(run, plant, prepare=lambda _job, _hook: None, device="cpu", **options):
    job, findings = Job(device), []
    with tt.attach(
        job.model, run, optimizer=job.optimizer, on_nonfinite=findings.append, **options
    ) as hook:
        prepare(job, hook)
        job.train(FAULTY_STEP)
        assert not findings
        plant(job)
        job.train(3)
    (finding,) = findings
    assert finding == tt.create_trial(run).first_nonfinite()
    assert (finding.step, finding.mode, finding.worker) == (FAULTY_STEP, tt.modes.TRAIN, "worker_0")
    return finding


FAULTS = {
    "a bad batch": (
        lambda job: setattr(job, "batch", lambda: torch.full((8, 4), NAN).to(job.device)),
        ("input", "Sequential", "Sequential_0/input_0"),
    ),
    "a bad parameter": (
        lambda job: job.block.last.weight.data[0].fill_(NAN),
        ("parameter", "1.last", "1.last.weight"),
    ),
    "a layer's forward": (
        lambda job: setattr(job.block.middle, "function", lambda x: (1000 * x.abs()).exp()),
        ("forward", "1.middle", "1.middle_0/output_0"),
    ),
    "a parent's own code": (
        lambda job: setattr(job.block, "between", lambda x: (-1 - x.abs()).log()),
        ("forward", "1", None),
    ),
    "the loss": (
        lambda job: setattr(job, "loss", lambda output: (output - output).log().mean()),
        ("loss", None, "gradient/2_0/output_0"),
    ),
    "a layer's backward": (
        lambda job: setattr(job.block.middle, "function", nan_in_backward),
        ("backward", "1.middle", "gradient/1.first_0/output_0"),
    ),
    "the backward of a parent's own code": (
        lambda job: setattr(job.block, "between", nan_in_backward),
        ("backward", "1", "gradient/1.middle_0/output_0"),
    ),
}


class Mask(nn.Module):
    def forward(self, length):
        return torch.full((length, length), -INF).triu(1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qk, self.softmax = nn.Linear(8, 8), nn.Softmax(-1)
        self.c_fc, self.c_proj = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x, mask):
        x = x + self.softmax(self.qk(x) @ x.mT + mask) @ x
        return x + self.c_proj(self.c_fc(x).relu())


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mask = nn.Embedding(10, 8), Mask()
        self.h, self.head = nn.ModuleList(Attention() for _ in range(3)), nn.Linear(8, 10)

    def forward(self, tokens):
        x, mask = self.embed(tokens), self.mask(tokens.size(1))
        for block in self.h:
            x = block(x, mask=mask)
        return self.head(x)


# What the light watch knows of the same faults, as (phase, layer, whether it is exact).
LIGHT_FINDINGS = {
    "a bad batch": ("input", "Sequential", True),
    "a bad parameter": ("parameter", "1.last", True),
    "a layer's forward": ("forward", "1.middle", True),
    "a parent's own code": ("forward", "1", False),
    "the loss": ("loss", None, True),
    "a layer's backward": ("backward", "1", False),
    "the backward of a parent's own code": ("backward", "1", False),
}


def light_finding(finding):
    assert "The light watch knows" in finding.message
    return finding.phase, finding.layer, "knows this place exactly" in finding.message
