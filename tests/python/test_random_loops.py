"""Seeded random training loops, whose steps, modes and gradients must match plain hooks'."""

import random
from dataclasses import dataclass, field

import pytest
import torch
from support import EVAL, TRAIN, array, assert_equal, attach_raw
from torch import nn

import tensortap as tt

pytestmark = pytest.mark.filterwarnings("ignore:tensortap.*not all that was selected")


@dataclass
class Step:
    mode: tt.modes
    values: dict = field(default_factory=dict)
    calls: int = 0


class Loop:
    """Runs iterations of random kinds, and notes what each step should hold."""

    def __init__(self, dice):
        self.dice, self.steps = dice, []
        self.model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 2))
        self.model[3].register_forward_hook(self.note_output)
        self.call = dice.choice([self.model, self.model, self.model.forward])
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4) if dice.random() < 0.4 else None
        self.groups = dice.choice([[self.model], [self.model[:1], self.model[2:]]])
        self.optimizers = [torch.optim.SGD(group.parameters(), 0.1) for group in self.groups]

    def note_output(self, _module, _inputs, output):
        step = self.steps[-1]
        step.values[f"3_{step.calls}/output_0"] = array(output)
        step.calls += 1

    def backward(self, overflows=False):
        loss = self.call(torch.randn(3, 4)).square().mean()
        loss = loss * torch.inf if overflows else loss
        (self.scaler.scale(loss) if self.scaler else loss).backward()

    def train(self):
        self.model.train()
        step = Step(TRAIN, {name: array(one) for name, one in self.model.named_parameters()})
        self.steps.append(step)
        overflows = self.scaler and self.dice.random() < 0.2
        takes_turns = not self.scaler and self.dice.random() < 0.5
        for number, optimizer in enumerate(self.optimizers):
            if number == 0 or takes_turns:  # A later pass also adds to the first one's gradients.
                optimizer.zero_grad() if takes_turns else self.model.zero_grad()
                for _ in range(self.dice.randint(1, 5)):
                    self.backward(overflows)
            own = {id(one) for one in optimizer.param_groups[0]["params"]}
            scale = self.scaler.get_scale() if self.scaler else 1
            for name, parameter in self.model.named_parameters():
                if id(parameter) in own and not overflows:
                    step.values[f"gradient/{name}"] = array(parameter.grad / scale)
            if self.scaler:
                self.scaler.step(optimizer)
            else:
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
                optimizer.step()
        if self.scaler:
            self.scaler.update()

    def evaluate(self):
        self.model.eval()
        for _ in range(self.dice.randint(1, 3)):
            self.steps.append(Step(EVAL))
            with torch.no_grad():
                self.call(torch.randn(3, 4))

    def swap_module(self, hook):
        """Replaces a layer, and with it the optimizer that trained it."""
        self.model[2] = self.dice.choice([nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4))])
        if self.call is not self.model:  # Otherwise the hook would notice only at the update.
            hook.register_module(self.model)
        group = self.model if len(self.optimizers) == 1 else self.model[2:]
        self.optimizers[-1] = torch.optim.Adam(group.parameters(), 0.01)
        if self.scaler or self.dice.random() < 0.5:
            hook.register_optimizer(self.optimizers[-1], self.scaler)


@pytest.mark.parametrize("seed", range(200))
def test_a_random_loop(run, seed):
    dice = random.Random(seed)
    torch.manual_seed(seed)
    loop, interval = Loop(dice), dice.choice([1, 1, 2, 3])
    watch = dice.choice([False, "light", "full"])
    config = tt.SaveConfig(save_interval=interval)
    with attach_raw(loop.model, run, watch=watch, save_config=config) as hook:
        for optimizer in loop.optimizers:
            hook.register_optimizer(optimizer, loop.scaler)
        for _ in range(10):
            loop.train()
            if dice.random() < 0.3:
                loop.evaluate()
            if dice.random() < 0.15:
                loop.swap_module(hook)

    trial = tt.create_trial(run)
    assert trial.first_nonfinite() is None
    assert [trial.mode(number) for number in range(len(loop.steps))] == [
        step.mode for step in loop.steps
    ]
    for mode in (TRAIN, EVAL):
        saved = list(enumerate(step for step in loop.steps if step.mode == mode))[::interval]
        assert trial.steps(mode) == [number for number, _ in saved]
        for number, step in saved:
            assert (
                len(trial.tensor_names(step=number, mode=mode, regex="^3_.*output")) == step.calls
            )
            for name, value in step.values.items():
                assert_equal(trial.tensor(name).value(number, mode), value)
