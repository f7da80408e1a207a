"""The models that the benchmarks train, each with one fixed batch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass
class Workload:
    model: nn.Module
    batch: Tensor
    labels: Tensor
    steps_per_round: int

    def __post_init__(self) -> None:
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5)

    def loss(self) -> Tensor:
        return nn.functional.cross_entropy(self.model(self.batch), self.labels)

    def step(self) -> None:
        self.optimizer.zero_grad()
        torch.autograd.backward(self.loss())
        self.optimizer.step()


def mlp() -> Workload:
    """72 tiny layers, so that the cost of each hook call dominates."""
    model = nn.Sequential()
    for _ in range(24):
        model.extend([nn.Linear(128, 128), nn.LayerNorm(128), nn.ReLU()])
    return Workload(model, torch.randn(32, 128), torch.randint(128, (32,)), 20)


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv2d(channels, channels, 3, 1, 1, bias=False) for _ in range(2)
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(channels) for _ in range(2))
        self.activation = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        inner = self.activation(self.norms[0](self.convs[0](x)))
        result: Tensor = self.activation(x + self.norms[1](self.convs[1](inner)))
        return result


def cnn() -> Workload:
    """A ResNet of three stages, on 32 x 32 images."""
    model, channels = nn.Sequential(), 3
    for wider in (64, 128, 256):
        model.append(nn.Conv2d(channels, wider, 3, stride=1 if channels == 3 else 2, padding=1))
        model.extend(ResidualBlock(wider) for _ in range(2))
        channels = wider
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10)])
    return Workload(model, torch.randn(8, 3, 32, 32), torch.randint(10, (8,)), 1)


class DecoderBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention_in, self.attention_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.attention_in(self.attention_norm(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(self.mlp_norm(x))
        return result


def gpt(
    layers: int = 4, width: int = 256, vocabulary: int = 2048, batch: int = 4, length: int = 128
) -> Workload:
    """A decoder-only transformer."""
    model = nn.Sequential(nn.Embedding(vocabulary, width))
    model.extend(DecoderBlock(width, width // 64) for _ in range(layers))
    model.extend([nn.Linear(width, vocabulary), nn.Flatten(0, 1)])
    tokens = torch.randint(vocabulary, (batch, length))
    return Workload(model, tokens, torch.randint(vocabulary, (batch * length,)), 2)


WORKLOADS: dict[str, Callable[[], Workload]] = {"mlp": mlp, "cnn": cnn, "gpt": gpt}
