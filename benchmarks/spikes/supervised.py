"""Four kinds of supervised model, whose batches can be corrupted."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from sklearn.datasets import load_diabetes, load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

SCHEDULES: dict[str, Callable[[torch.optim.Optimizer], lr_scheduler.LRScheduler]] = {
    "constant": lambda optimizer: lr_scheduler.ConstantLR(optimizer, 1),
    "warm-up": lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.001, total_iters=150),
    "restarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 300),
    "steps": lambda optimizer: lr_scheduler.LambdaLR(
        optimizer, lambda step: (0.1, 1, 0.1, 1)[step // 250 % 4]
    ),
}
FAULTS = ("inputs", "targets", "weights", "learning rate")


@dataclass
class Supervised:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    data: TensorDataset
    batch_size: int
    loss: Callable[[Tensor, Tensor], Tensor]

    def train(self, schedule: str, faults: dict[int, str]) -> Iterator[dict[str, Tensor]]:
        """Yield the loss of each step. Each epoch ends with a smaller batch."""
        scheduler = SCHEDULES[schedule](self.optimizer)
        loader = DataLoader(self.data, self.batch_size, shuffle=True)
        for step, (x, y) in enumerate(itertools.chain.from_iterable(itertools.repeat(loader))):
            if step in faults:
                x, y = self._plant(faults[step], *next(iter(loader)))
            self.optimizer.zero_grad()
            loss = self.loss(self.model(x), y)
            torch.autograd.backward(loss)
            self.optimizer.step()
            scheduler.step()
            yield {"loss": loss}

    @torch.no_grad()
    def _plant(self, fault: str, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if fault == "inputs":
            return 10 * torch.randn_like(x) if x.is_floating_point() else _any_like(x), y
        if fault == "targets":
            return x, y + 5 * torch.randn_like(y) if y.is_floating_point() else _any_like(y)
        if fault == "weights":
            [one for one in self.model.parameters() if one.dim() > 1][-1].mul_(-5)
        else:
            for group in self.optimizer.param_groups:
                group["lr"] *= 1000
        return x, y


def _any_like(numbers: Tensor) -> Tensor:
    return torch.randint_like(numbers, int(numbers.max()) + 1)


def mlp() -> Supervised:
    """Regression on scikit-learn's diabetes data, by SGD with momentum."""
    x, y = (torch.tensor(one, dtype=torch.float32) for one in load_diabetes(return_X_y=True))
    data = TensorDataset(x / x.std(0), (y[:, None] - y.mean()) / y.std())
    model = nn.Sequential(
        nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    )
    return Supervised(model, torch.optim.SGD(model.parameters(), 0.01, 0.9), data, 40, F.mse_loss)


def digits() -> tuple[Tensor, Tensor]:
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)


def cnn() -> Supervised:
    """Classifies scikit-learn's digits, until the loss of most batches is nearly zero."""
    model = nn.Sequential(nn.Unflatten(1, (1, 8, 8)))
    model.extend([nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU()])
    model.extend([nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.1), nn.Linear(144, 10)])
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    return Supervised(model, optimizer, TensorDataset(*digits()), 64, F.cross_entropy)


class LanguageModel(nn.Module):
    def __init__(self, is_recurrent: bool, length: int, width: int = 48) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, width), nn.Embedding(length, width)
        block = nn.TransformerEncoderLayer(width, 2, 2 * width, batch_first=True)
        self.body = (
            nn.LSTM(width, width, batch_first=True)
            if is_recurrent
            else nn.TransformerEncoder(block, 2)
        )
        self.head = nn.Linear(width, 128)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions.weight
        if isinstance(self.body, nn.LSTM):
            x = self.body(x)[0]
        else:
            x = self.body(x, nn.Transformer.generate_square_subsequent_mask(x.size(1)))
        logits: Tensor = self.head(x)
        return logits


def _language_model(is_recurrent: bool, length: int = 32) -> Supervised:
    """Predicts the next character of Python's own help texts."""
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    rows = torch.tensor(list(text[:100_000])).unfold(0, length + 1, length)
    model = LanguageModel(is_recurrent, length)
    return Supervised(
        model,
        torch.optim.AdamW(model.parameters(), 5e-3),
        TensorDataset(rows[:, :-1], rows[:, 1:]),
        12,
        lambda logits, y: F.cross_entropy(logits.flatten(0, 1), y.flatten()),
    )


MODELS: dict[str, Callable[[], Supervised]] = {
    "mlp": mlp,
    "cnn": cnn,
    "lstm": lambda: _language_model(is_recurrent=True),
    "transformer": lambda: _language_model(is_recurrent=False),
}
