"""The rules for inputs, labels, padding and attention, and for ReLUs that are no modules."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tensortap as tt


def check_saved(run, rule, make, steps=60):
    """`make` returns the tensors that one step saves."""
    with tt.Hook(run) as hook:
        for _ in range(steps):
            for name, value in make().items():
                hook.save_tensor(name, value)
            hook.step()
    return [one.message for one in tt.create_trial(run).check(rule)]


def labels_of(weights, size=32):
    return torch.multinomial(torch.tensor(weights, dtype=torch.float), size, replacement=True)


@pytest.mark.parametrize(
    "form", [lambda y: y, lambda y: y[:, None].float(), lambda y: F.one_hot(y, 2)]
)
def test_imbalanced_labels_are_counted(run, form):
    labels = (torch.arange(40) == 0).long()
    (message,) = check_saved(run, "class_imbalance", lambda: {"train/labels": form(labels)})
    assert "of 2,400 samples, class 0 has 2,340, and class 1 only 60" in message


@pytest.mark.parametrize(
    "make",
    [
        lambda: labels_of([3, 1, 1]),
        lambda: labels_of([1] * 1000),
        lambda: labels_of([100, 1, 1], 64).view(4, 16),
        lambda: torch.randn(32),
    ],
    ids=["mild", "many rare classes", "tokens", "regression"],
)
def test_other_labels_are_not_imbalanced(run, make):
    assert check_saved(run, "class_imbalance", lambda: {"y": make()}) == []


@pytest.mark.parametrize("form", [lambda y: y, lambda y: F.one_hot(y, 4).float()])
@pytest.mark.parametrize("is_confused", [True, False])
def test_a_class_that_is_taken_for_another_is_named(run, form, is_confused):
    def make():
        labels = torch.arange(32) % 4
        guesses = labels.masked_fill(labels == 3, 1) if is_confused else labels_of([1] * 4)
        return {"labels": labels, "logits": form(guesses)}

    expected = ["from train step 45 to 59, the model took class 3 for class 1 in 120 of its 120"]
    messages = check_saved(run, "confusion", make)
    assert [one[: len(expected[0])] for one in messages] == expected * is_confused


@pytest.mark.parametrize("name", ["input_ids", "attention_mask"])
@pytest.mark.parametrize("is_left", [False, True])
@pytest.mark.parametrize(
    ("lengths", "expected"), [([2, 3, 4, 3], ["70% of"]), ([10, 8, 5, 10], [])]
)
def test_the_share_of_padding(run, name, is_left, lengths, expected):
    def make():
        mask = torch.arange(10) < torch.tensor(lengths)[:, None]
        tokens = (
            mask.long() if "mask" in name else torch.randint(50_000, (4, 10)).where(mask, 50_256)
        )
        return {name: tokens.flip(1) if is_left else tokens}

    assert [one[:6] for one in check_saved(run, "padding_ratio", make)] == expected


class Timed(nn.Linear):
    def forward(self, x, timesteps):
        return super().forward(x) * timesteps.cos()[:, None]


class Rescales(nn.Sequential):
    def forward(self, x):
        return super().forward(x / 255)


@pytest.mark.parametrize(
    ("model", "inputs", "expected"),
    [
        (nn.Sequential(nn.Linear(9, 9), nn.BatchNorm1d(9)), lambda x: [255 * x], 1),
        (nn.Sequential(nn.Linear(9, 9)), lambda x: [x * torch.logspace(0, 3, 9)], 1),
        (nn.Sequential(nn.BatchNorm1d(9), nn.Linear(9, 9)), lambda x: [255 * x], 0),
        (Rescales(nn.Linear(9, 9)), lambda x: [255 * x], 0),
        (Timed(9, 9), lambda x: [x, 1000 * torch.rand(len(x))], 0),
        (nn.Embedding(1000, 9), lambda x: [(1000 * x).long()], 0),
    ],
)
def test_an_input_is_unnormalized_only_if_it_reaches_a_layer_like_that(
    run, model, inputs, expected
):
    with tt.attach(model, run):
        for _ in range(5):
            model(*inputs(torch.rand(16, 9))).sum().backward()
    assert len(tt.create_trial(run).check("unnormalized_input")) == expected


@pytest.mark.parametrize(
    ("start", "growth", "expected"), [(1, 1.05, [64]), (40, 1, []), (1, 1.01, [])]
)
def test_attention_logits_are_a_fault_only_if_they_grow_large(run, start, growth, expected):
    model, x = nn.MultiheadAttention(8, 2), torch.randn(6, 3, 8)
    of_last_head = model.in_proj_weight.data[:16].view(2, 2, 4, 8)[:, 1].mul_(start)
    with tt.attach(model, run):
        for _ in range(70):
            model(x, x, x)[0].sum().backward()
            of_last_head.mul_(growth)
    findings = tt.create_trial(run).check("attention_logits")
    assert [one.step for one in findings] == expected
    assert all("in head 1" in one.message for one in findings)


@pytest.mark.parametrize("odd_step", [1, 4])
def test_one_batch_with_huge_attention_logits_is_no_fault_if_they_were_large(run, odd_step):
    model, x = nn.MultiheadAttention(8, 2), 10 * torch.randn(6, 3, 8)
    with tt.attach(model, run):
        for step in range(5):
            model(*[x * (5 if step == odd_step else 1)] * 3)[0].sum().backward()
    trial = tt.create_trial(run)
    assert trial.table(regex="max_logit")["max"].max() > 1000
    assert trial.check("attention_logits") == []


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.module, self.b = nn.Linear(4, 10), nn.ReLU(inplace=True), nn.Linear(10, 10)
        self.c = nn.Linear(10, 1)

    def forward(self, x):
        self.hidden = F.relu(self.b(self.module(self.a(x))).relu_() - 0.01).detach().clone()
        shifted = F.relu(self.hidden - 1e-9)
        shifted += 1  # What a later op does to a ReLU's result is not recorded.
        return {"loss": F.relu(self.c(shifted) - 100).mean()}


@pytest.mark.parametrize("watch", ["full", "light", False])
def test_each_functional_relu_is_recorded_and_a_hinge_loss_is_not_dead(run, watch):
    model = Functional()
    model.b.bias.data = torch.tensor([9.0, *[-9] * 9])
    with tt.attach(model, run, watch=watch), torch.no_grad():
        for _ in range(3):
            model(torch.randn(16, 4))
    trial = tt.create_trial(run)
    names = [f"Functional_0/relu_{i}" for i in range(4)]
    assert trial.tensor_names(collection="activations") == names
    assert trial.tensor(names[2]).reduction_value(2, "l2") == pytest.approx(
        model.hidden.norm().item()
    )
    findings = trial.check("dead_relu")
    assert [one.tensor for one in findings] == names[:3]
    assert "9 of its 10 units" in findings[0].message


class HandsOnItsBias(nn.Linear):
    def forward(self, x):
        return super().forward(x), torch.zeros_like(x)


def test_a_further_output_an_unused_token_or_some_batches_of_class_0_may_be_zero(run):
    model = HandsOnItsBias(4, 4)
    model.token = nn.Parameter(torch.zeros(4))
    with tt.attach(model, run) as hook:
        for step in range(10):
            model(torch.randn(2, 4))[0].sum().backward()
            hook.save_tensor("labels", [0, int(step < 3)])
            hook.save_tensor("targets", [0, 0])
    assert [one.tensor for one in tt.create_trial(run).check("all_zero")] == ["targets"]


class WithSideBranch(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.first, self.side, self.scale = nn.Linear(4, 4), nn.Linear(4, 4), scale

    def forward(self, x):
        x = self.first(x)
        return x + self.scale * self.side(x)


@pytest.mark.parametrize(("scale", "expected"), [(1e-8, []), (1e-12, ["gradient/side.weight"])])
def test_a_side_branch_has_a_vanishing_gradient_only_if_adam_cannot_train_it(run, scale, expected):
    model = WithSideBranch(scale)
    with tt.attach(model, run):
        for _ in range(5):
            model.zero_grad()
            model(torch.randn(16, 4)).sum().backward()
    assert [one.tensor for one in tt.create_trial(run).check("vanishing_gradient")] == expected
