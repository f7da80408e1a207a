"""Small models that really train, for the tests of the rules."""

from collections import OrderedDict
from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import nn

import tensortap as tt

CONTEXT = 12


@cache
def digits():
    data = load_digits()
    order = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))
    return torch.tensor(data.data / 16, dtype=torch.float32)[order], torch.tensor(data.target)[
        order
    ]


@cache
def counting():
    """Sequences that count up in strides of 1 to 5, and the next token at each place."""
    generator = torch.Generator().manual_seed(0)
    start, stride = (torch.randint(high, (1800, 1), generator=generator) for high in (16, 5))
    tokens = (start + (stride + 1) * torch.arange(CONTEXT + 1)) % 16
    return tokens[:, :-1], tokens[:, 1:]


def dense(activation=nn.ReLU, depth=2, width=32):
    """Its layers are fc1, act1, fc2, ..., head."""
    layers = OrderedDict()
    for i in range(1, depth + 1):
        layers[f"fc{i}"] = nn.Linear(64 if i == 1 else width, width)
        layers[f"act{i}"] = activation()
    return nn.Sequential(OrderedDict(**layers, head=nn.Linear(width, 10)))


def cnn():
    """That of examples/digits.py."""
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    )


class CausalMask(nn.Module):
    def __init__(self, fill):
        super().__init__()
        self.fill = fill

    def forward(self, scores):
        return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), self.fill)


class Block(nn.Module):
    def __init__(self, width, fill):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mask, self.softmax = CausalMask(fill), nn.Softmax(-1)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        normed = self.norm1(x)
        scores = self.query(normed) @ self.key(normed).mT / x.shape[-1] ** 0.5
        x = x + self.out(self.softmax(self.mask(scores)) @ self.value(normed))
        return x + self.mlp(self.norm2(x))


class Gpt(nn.Module):
    def __init__(self, width=32, fill=-torch.inf):
        super().__init__()
        self.tokens, self.places = nn.Embedding(16, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(Block(width, fill), Block(width, fill))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 16, bias=False)
        self.head.weight = self.tokens.weight
        for name, parameter in self.named_parameters():
            if "norm" not in name:
                nn.init.normal_(parameter, std=0 if "bias" in name else 0.02)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places(torch.arange(tokens.shape[1]))
        return self.head(self.norm(self.blocks(x)))


def cross_entropy(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def fit(
    model,
    run,
    optimizer=None,
    *,
    steps=210,
    data=None,
    examples=1500,
    loss_of=cross_entropy,
    before_step=None,
    **options,
):
    """Trains on the first `examples`, validates every 30 steps, and returns the trial."""
    x, y = data or digits()
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 3e-3)
    with tt.attach(model, run, optimizer=optimizer, **options) as hook:
        for step in range(steps):
            if before_step:
                with torch.no_grad():
                    before_step(step)
            batch = torch.randint(examples, (32,))
            model.train().zero_grad()
            loss = loss_of(model(x[batch]), y[batch])
            loss.backward()
            optimizer.step()
            hook.save_scalar("loss", loss)
            if step % 30 == 29:
                with torch.no_grad():
                    hook.save_scalar("loss", loss_of(model.eval()(x[1500:]), y[1500:]))
    return tt.create_trial(run)
