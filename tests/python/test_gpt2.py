"""A real architecture, with tied weights, keyword arguments and a ModelOutput."""

import copy

import pytest
import torch
from support import PlainHooks, array, assert_equal, assert_statistics
from transformers import GPT2Config, GPT2LMHeadModel

import tensortap as tt

STEPS = 3


def fine_tune(model, optimizer, after_backward):
    torch.manual_seed(1)  # Dropout is on.
    for step in range(STEPS):
        tokens = torch.randint(100, (2, 16))
        optimizer.zero_grad()
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        after_backward(step, loss)
        optimizer.step()


def training_of(model):
    """The loss, and each parameter and gradient, of each step."""
    steps = []

    def keep(_step, loss):
        state = {"GPT2LMHeadModel_0/output_loss": array(loss)}
        for name, parameter in model.named_parameters():
            state |= {name: array(parameter), f"gradient/{name}": array(parameter.grad)}
        steps.append(state)

    return steps, keep


@pytest.mark.parametrize("raw", [False, True], ids=["defaults", "raw"])
def test_a_gpt2_is_recorded_as_plain_hooks_see_it_and_trains_the_same(run, raw):
    config = GPT2Config(vocab_size=100, n_positions=16, n_embd=32, n_layer=2, n_head=2)
    config._attn_implementation = "eager"
    model = GPT2LMHeadModel(config).train()
    unrecorded, hooked = copy.deepcopy(model), copy.deepcopy(model)

    expected, keep = training_of(unrecorded)
    fine_tune(unrecorded, torch.optim.AdamW(unrecorded.parameters()), keep)

    plain, seen = PlainHooks(hooked), []

    def keep_seen(_step, _loss):
        seen.append(dict(plain.seen))
        plain.calls.clear()

    fine_tune(hooked, torch.optim.AdamW(hooked.parameters()), keep_seen)

    trained, keep = training_of(model)
    optimizer = torch.optim.AdamW(model.parameters())
    options = {"reduction_config": tt.ReductionConfig(save_raw_tensor=True)} if raw else {}
    every_step = tt.SaveConfig(save_interval=1)
    with tt.attach(model, run, optimizer=optimizer, save_config=every_step, **options):
        fine_tune(model, optimizer, keep)

    trial = tt.create_trial(run)
    for step in range(STEPS):
        for name, value in expected[step].items():
            assert_equal(trained[step][name], value)
        reference = expected[step] | seen[step]
        assert sorted(trial.tensor_names(step=step)) == sorted(reference)
        for name, value in reference.items():
            if raw:
                assert_equal(trial.tensor(name).value(step), value)
            else:
                assert_statistics(trial.tensor(name).reduction_values(step), value)
    assert trial.tensor("lm_head.weight").name == "transformer.wte.weight"
