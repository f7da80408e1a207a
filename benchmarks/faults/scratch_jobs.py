"""Small models that are trained from scratch, and the data that all jobs share."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F

Batch = tuple[Tensor, Tensor]
TEXT = " ".join(" ".join(topics.values()).split())[:60_000]


@dataclass
class Job:
    model: nn.Module
    batch: Callable[[], Batch]
    rate: float
    logits: Callable[[Any, Tensor], Tensor] = lambda model, x: model(x)
    own_loss: Callable[[Any, Tensor, Tensor], Tensor] | None = None
    """For a model that computes its loss. Any other is trained on its logits' cross-entropy."""
    before_relu: str | None = None
    """The path of a layer with a bias whose output goes to a ReLU."""
    uses_sgd: bool = False


def sampler(x: Tensor, y: Tensor, size: int) -> Callable[[], Batch]:
    def batch() -> Batch:
        rows = torch.randint(len(x), (size,))
        return x[rows], y[rows]

    return batch


@functools.cache
def digits() -> Batch:
    """scikit-learn's handwritten digits, as images of one channel from 0 to 1."""
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x / 16, dtype=torch.float32).view(-1, 1, 8, 8), torch.tensor(y)


def next_tokens(tokens: list[int], length: int, size: int) -> Callable[[], Batch]:
    rows = torch.tensor(tokens).unfold(0, length + 1, length)
    return sampler(rows[:, :-1], rows[:, 1:], size)


def characters() -> Callable[[], Batch]:
    """Python's own help texts."""
    return next_tokens(list(TEXT.encode("ascii", "ignore")), 32, 8)


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.head = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Any:
        return self.head(F.relu(self.second(F.relu(self.first(x.flatten(1))))))


class GptBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x: Tensor) -> Any:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.dropout(self.down(torch.relu(self.up(x))))


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.last = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Any:
        return x + self.last(F.relu(self.norm(self.conv(x)), inplace=True))


class Vit(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.patches, self.head = nn.Conv2d(1, width, 2, stride=2), nn.Linear(width, 10)
        self.positions = nn.Parameter(torch.randn(16, width) / 2)
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True) for _ in range(2))
        )

    def forward(self, x: Tensor) -> Any:
        return self.head(self.blocks(self.patches(x).flatten(2).mT + self.positions).mean(1))


class Recurrent(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.tokens, self.lstm = nn.Embedding(128, width), nn.LSTM(width, width, batch_first=True)
        self.middle, self.head = nn.Linear(width, width), nn.Linear(width, 128)

    def forward(self, x: Tensor) -> Any:
        return self.head(self.middle(self.lstm(self.tokens(x))[0]).relu())


def mlp() -> Job:
    return Job(Mlp(), sampler(*digits(), 32), 0.1, before_relu="second", uses_sgd=True)


def gpt() -> Job:
    blocks = (GptBlock(48) for _ in range(2))
    model = nn.Sequential(nn.Embedding(128, 48), *blocks, nn.LayerNorm(48), nn.Linear(48, 128))
    return Job(model, characters(), 3e-3, before_relu="2.up")


def resnet() -> Job:
    model = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), Residual(16), Residual(16))
    model.extend([nn.AvgPool2d(4), nn.Flatten(), nn.Linear(64, 10)])
    return Job(model, sampler(*digits(), 32), 0.03, before_relu="2.norm", uses_sgd=True)


def vit() -> Job:
    return Job(Vit(), sampler(*digits(), 32), 3e-3, before_relu="blocks.1.linear1")


def lstm() -> Job:
    return Job(Recurrent(), characters(), 5e-3, before_relu="middle")


def llama() -> Job:
    """Hugging Face's eager attention, with grouped heads."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 128, "hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2}
    config = LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, attn_implementation="eager"
    )
    return Job(LlamaForCausalLM(config), characters(), 3e-3, lambda model, x: model(x).logits)
