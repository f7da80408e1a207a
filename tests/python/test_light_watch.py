"""The light watch finds the faults that the full watch finds, and says how well it knows where."""

import copy
import weakref

import pytest
import torch
from faults import (
    FAULTS,
    FAULTY_STEP,
    GPT,
    LIGHT_FINDINGS,
    NAN,
    Apply,
    Job,
    find,
    light_finding,
)
from support import EVERY_STEP, assert_statistics, mlp, train
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoTokenizer, GPT2LMHeadModel

import tensortap as tt


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_placed_as_closely_as_the_kept_tensors_allow(run, fault):
    finding = find(run, FAULTS[fault][0], watch="light")
    assert light_finding(finding) == LIGHT_FINDINGS[fault]
    assert tt.create_trial(run).has_tensor(finding.tensor)


def test_on_a_saved_step_it_uses_what_is_saved(run):
    def plant(job):  # Autograd keeps neither the input nor the output of this.
        job.block.middle.function = lambda x: x + NAN

    finding = find(run, plant, watch="light", save_config=EVERY_STEP)
    assert light_finding(finding) == ("forward", "1.middle", True)
    assert not [name for name in tt.create_trial(run).tensor_names() if "#" in name]


def test_a_rough_finding_names_the_last_finite_and_the_first_bad_tensor(run):
    finding = find(run, FAULTS["a layer's backward"][0], watch="light")
    assert finding.tensor == "gradient/1.first.weight"
    assert "in the backward pass of 1 or of a layer within it" in finding.message
    assert "the last finite tensor that it read was gradient/1.last.weight" in finding.message


def first_finding(run, model, loss_of, watch, plant, steps=3):
    """Of a fault at the last step, which is not saved."""
    findings, optimizer = [], torch.optim.SGD(model.parameters(), 1e-4)
    options = {"watch": watch, "on_nonfinite": findings.append, "include_collections": ["weights"]}
    with tt.attach(model, run, optimizer=optimizer, **options):
        for step in range(steps):
            if step == steps - 1:
                plant(model)
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()
    (finding,) = findings
    assert finding.step == steps - 1
    return finding


class NanInBackward(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return x.clone()

    @staticmethod
    def backward(_context, gradient):
        return gradient * NAN


LAYERS = [f"layers.{i}.{name}" for i in (0, 1) for name in ("linear1", "norm1", "linear2", "norm2")]


@pytest.mark.parametrize("spoil", [lambda x: x * NAN, NanInBackward.apply], ids=["fwd", "bwd"])
@pytest.mark.parametrize("path", LAYERS)
def test_the_place_always_holds_the_layer_that_the_full_watch_names(tmp_path, path, spoil):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    x, target = torch.randn(2, 2, 5, 8)

    def plant(model):
        layer = model.get_submodule(path)
        layer.forward = lambda x, forward=layer.forward: spoil(forward(x))

    full, light = (
        first_finding(
            tmp_path / watch, copy.deepcopy(model), lambda m: (m(x) * target).sum(), watch, plant
        )
        for watch in ("full", "light")
    )
    assert light.phase == full.phase
    assert light.layer == "TransformerEncoder" or f"{path}.".startswith(f"{light.layer}.")
    if full.phase == "forward":
        assert full.layer == path
        # Autograd keeps neither the first block's output nor a copy of it in that block.
        assert light.layer.startswith(path[: len("layers.0")]) == (path != "layers.0.norm2")


def test_a_finite_branch_beside_the_fault_does_not_move_the_blame(run):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = Apply(), nn.Sequential(nn.Linear(4, 4), nn.Tanh())
            self.head = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

        def forward(self, x):
            return self.head(self.left(x) + self.right(x))

    def plant(model):
        model.left.function = lambda x: x * NAN

    finding = first_finding(run, Branches(), lambda m: m(torch.ones(4)).sum(), "light", plant)
    assert light_finding(finding) == ("forward", "Branches", False)


class TwoOutputs(nn.Module):
    """As an encoder-decoder model does, it returns a tensor that it also goes on to use."""

    def __init__(self):
        super().__init__()
        self.encoder, self.other_head = nn.Linear(4, 4), nn.Linear(4, 4)
        self.decoder = nn.Sequential(nn.Linear(4, 4), Apply(), nn.Linear(4, 4))

    def forward(self, x):
        encoded = self.encoder(x)
        return self.decoder(encoded), encoded, self.other_head(encoded)


def test_with_several_outputs_the_loss_and_the_model_are_not_blamed_for_each_other(tmp_path):
    spoil = [torch.clone]

    def loss_of(model):
        decoded, _encoded, other = model(torch.ones(4))
        return spoil[0](decoded).sum() + other.sum()

    def in_the_decoder(model):
        model.decoder[1].function = NanInBackward.apply

    finding = first_finding(tmp_path / "model", TwoOutputs(), loss_of, "light", in_the_decoder)
    assert (finding.phase, finding.layer) == ("backward", "decoder")

    def in_the_loss(_model):
        spoil[0] = NanInBackward.apply

    finding = first_finding(tmp_path / "loss", TwoOutputs(), loss_of, "light", in_the_loss)
    assert finding.phase is None


def test_a_mask_and_a_nan_that_the_model_replaces_are_not_blamed(tmp_path):
    tokens = torch.randint(10, (2, 6))
    finding = first_finding(
        tmp_path / "mask",
        GPT(),
        lambda model: nn.functional.cross_entropy(model(tokens).mT, tokens),
        "light",
        lambda model: model.h[1].c_fc.weight.data.sign_().mul_(3e38),
        steps=1,
    )
    assert (finding.phase, finding.layer) == ("forward", "h.1")

    def prepare(job, _hook):
        job.model[0].middle.function = lambda x: x.masked_fill(x < 0, NAN)
        job.model[0].between = torch.nan_to_num

    finding = find(tmp_path / "nan", FAULTS["a layer's forward"][0], prepare, watch="light")
    assert (finding.phase, finding.layer) == ("forward", "1.middle")


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_blocks_are_told_apart(run, reentrant):
    def prepare(job, _hook):
        def forward(x):
            for block in job.model[:2]:
                x = checkpoint(block, x.requires_grad_(), use_reentrant=reentrant)
            return job.model[2](x)

        job.model.forward = forward

    finding = find(run, FAULTS["a layer's forward"][0], prepare, watch="light")
    assert (finding.phase, finding.layer) == ("forward", "1")


def test_every_gradient_of_the_last_eight_steps_is_written_at_the_alarm(run):
    gradients = []

    def prepare(job, _hook):
        job.block.first.weight.register_hook(lambda gradient: gradients.append(gradient.clone()))

    find(run, FAULTS["a layer's forward"][0], prepare, watch="light")
    recorded = tt.create_trial(run).tensor("gradient/1.first.weight")
    kept = range(FAULTY_STEP - 7, FAULTY_STEP + 3)  # The job runs two more steps.
    assert recorded.steps() == [0, 1, 2, 4, *kept]
    for step in kept:
        assert_statistics(recorded.reduction_values(step), gradients[step])


@pytest.mark.parametrize("fault", ["a bad batch", "a layer's backward"])
def test_raise_fires_before_the_update(run, fault):
    job = Job()
    with tt.attach(job.model, run, watch="light", on_nonfinite="raise"):
        job.train(2)
        FAULTS[fault][0](job)
        with pytest.raises(tt.NonFiniteError, match="train step 2"):
            job.train(1)
    assert all(parameter.isfinite().all() for parameter in job.model.parameters())


def test_an_overflow_that_the_scaler_skips_is_no_alarm(run):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**127)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with tt.attach(model, run, optimizer=optimizer, scaler=scaler, watch="light"):
        for _ in range(4):
            optimizer.zero_grad()
            scaler.scale(100 * model(torch.randn(3, 4)).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < 2.0**127
    assert tt.create_trial(run).first_nonfinite() is None


def test_saved_steps_are_the_same_under_both_watches(tmp_path):
    for watch in ("light", "full"):
        torch.manual_seed(0)
        model, config = mlp(), tt.SaveConfig(save_interval=2)
        with tt.attach(model, tmp_path / watch, watch=watch, save_config=config, save_all=True):
            train(model, 5, torch.optim.SGD(model.parameters(), 0.1))
    light, full = (tt.create_trial(tmp_path / watch) for watch in ("light", "full"))
    assert light.steps() == [0, 2, 4]
    assert light.tensor_names() == full.tensor_names()
    assert tt.diff(light, full) is None


def test_a_layer_that_cannot_make_a_nan_is_hooked_only_on_saved_steps(run):
    model, hooked = mlp(), []
    model[2].register_forward_hook(lambda *_: hooked.append(bool(model[1]._forward_hooks)))
    with tt.attach(model, run, watch="light", save_config=tt.SaveConfig(save_interval=2)):
        train(model, 4)
    assert hooked == [True, False, True, False]
    assert tt.create_trial(run).tensor("1_0/output_0").steps() == [0, 2]


def test_it_keeps_no_output_alive(run):
    storages, alive = [], []
    model = nn.Sequential(nn.Linear(4, 4), Apply(), Apply(), nn.Linear(4, 4))
    model[0].register_forward_hook(
        lambda _m, _i, output: storages.append(weakref.ref(output.untyped_storage()))
    )
    model[3].register_forward_hook(lambda *_: alive.append(storages[-1]() is not None))
    with tt.attach(model, run, watch="light"):
        train(model, 3)
    assert alive == [False] * 3


def test_another_depth_is_refused(run):
    with pytest.raises(ValueError, match="'light' or 'full', True or False, not 'deep'"):
        tt.Hook(run, watch="deep")


def test_an_overflow_in_a_pretrained_gpt2_is_traced_to_its_block(run):
    name = "openai-community/gpt2"
    model = GPT2LMHeadModel.from_pretrained(name).train()
    text = "The recorder is left on, so it must cost next to nothing."
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    finding = first_finding(
        run,
        model,
        lambda model: model(input_ids=tokens, labels=tokens).loss,
        "light",
        lambda model: model.transformer.h[7].mlp.c_fc.weight.data.sign_().mul_(3e38),
    )
    assert (finding.phase, finding.layer) == ("forward", "transformer.h.7.mlp.c_fc")
    assert "The light watch knows this place exactly" in finding.message
