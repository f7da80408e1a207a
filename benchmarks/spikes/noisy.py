"""Healthy jobs whose losses are noisy, change their sign, or grow: a GAN, REINFORCE and DQN."""

import copy
import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from supervised import digits
from torch import Tensor, nn
from torch.nn import functional as F

State = tuple[float, float, float, float]


@dataclass
class Job:
    models: list[nn.Module]
    optimizers: list[torch.optim.Optimizer]
    losses: Iterator[dict[str, Tensor]]


def _network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.LeakyReLU(0.2), nn.Linear(64, 64), nn.LeakyReLU(0.2)
    ).append(nn.Linear(64, outputs))


def _update(optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    optimizer.zero_grad()
    torch.autograd.backward(loss)
    optimizer.step()
    return loss


def gan() -> Job:
    images = digits()[0]
    models = generator, critic = [_network(16, 64), _network(64, 1)]
    optimizers: list[torch.optim.Optimizer] = [
        torch.optim.Adam(one.parameters(), 1e-3, (0.5, 0.999)) for one in models
    ]

    def train() -> Iterator[dict[str, Tensor]]:
        while True:
            real, fake = images[torch.randint(len(images), (32,))], generator(torch.randn(32, 16))
            of_critic = (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean()
            yield {
                "critic_loss": _update(optimizers[1], of_critic),
                "generator_loss": _update(optimizers[0], F.softplus(-critic(fake)).mean()),
            }

    return Job(models, optimizers, train())


def _push_cart(state: State, action: int) -> tuple[State, bool]:
    """Barto, Sutton and Anderson's pole on a cart, 20 ms later, and whether the pole has fallen."""
    x, speed, angle, spin = state
    push = (20 * action - 10 + 0.05 * spin**2 * math.sin(angle)) / 1.1
    turn = (9.8 * math.sin(angle) - math.cos(angle) * push) / (2 / 3 - math.cos(angle) ** 2 / 22)
    x, speed = x + speed / 50, speed + (push - turn * math.cos(angle) / 22) / 50
    angle, spin = angle + spin / 50, spin + turn / 50
    return (x, speed, angle, spin), abs(x) > 2.4 or abs(angle) > 0.21


def _episode(choose: Callable[[Tensor], int]) -> Iterator[tuple[State, int, State, bool]]:
    state = (0.0, 0.0, random.uniform(-0.05, 0.05), 0.0)
    for _ in range(60):
        with torch.no_grad():
            action = choose(torch.tensor(state))
        after, has_fallen = _push_cart(state, action)
        yield state, action, after, has_fallen
        if has_fallen:
            return
        state = after


def reinforce() -> Job:
    policy = _network(4, 2)
    optimizer = torch.optim.Adam(policy.parameters(), 1e-3)

    def train() -> Iterator[dict[str, Tensor]]:
        while True:
            moves = _episode(lambda state: int(policy(state).softmax(0).multinomial(1)))
            states, actions, *_ = map(torch.tensor, zip(*moves, strict=True))
            returns = torch.arange(len(states), 0.0, -1)
            advantages = (returns - returns.mean()) / returns.std()
            loss = (F.cross_entropy(policy(states), actions, reduction="none") * advantages).sum()
            yield {"loss": _update(optimizer, loss)}

    return Job([policy], [optimizer], train())


def dqn() -> Job:
    values = _network(4, 2)
    target, optimizer = copy.deepcopy(values), torch.optim.Adam(values.parameters(), 1e-3)

    def choose(state: Tensor) -> int:
        return random.randrange(2) if random.random() < 0.3 else int(values(state).argmax())

    def train() -> Iterator[dict[str, Tensor]]:
        moves = itertools.chain.from_iterable(_episode(choose) for _ in itertools.count())
        memory = list(itertools.islice(moves, 200))
        for step, move in enumerate(moves):
            memory.append(move)
            if step % 100 == 0:
                target.load_state_dict(values.state_dict())
            states, actions, after, ends = map(
                torch.tensor, zip(*random.sample(memory, 32), strict=True)
            )
            expected = 1 + 0.99 * ~ends * target(after).detach().amax(1)
            loss = F.mse_loss(values(states).gather(1, actions[:, None])[:, 0], expected)
            yield {"loss": _update(optimizer, loss)}

    return Job([values], [optimizer], train())


NOISY: dict[str, Callable[[], Job]] = {"gan": gan, "reinforce": reinforce, "dqn": dqn}
