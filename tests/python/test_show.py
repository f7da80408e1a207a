"""The tables of `show`."""

import pytest
import torch
from command import as_json, tensortap
from torch import nn

import tensortap as tt


def block():
    attention = nn.Sequential()
    attention.add_module("a_projection_with_a_long_name", nn.Linear(8, 8))
    attention.add_module("activation", nn.ReLU())
    return nn.Sequential(nn.LayerNorm(8), attention)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    run, model = tmp_path_factory.mktemp("deep"), nn.Sequential()
    model.add_module("the_decoder_layers", nn.Sequential(*(block() for _ in range(30))))
    model[0][17][1][0].bias.data[3] = -500
    with tt.attach(model, run):
        model(torch.randn(4, 8)).sum().backward()
    return run


@pytest.mark.parametrize("columns", [60, 80])
@pytest.mark.parametrize("options", [[], ["--sort", "abs_max"], ["--collection", "gradients"]])
def test_it_fits_the_terminal_and_keeps_the_layers_numbers(deep, monkeypatch, columns, options):
    monkeypatch.setenv("COLUMNS", str(columns))
    lines = tensortap("show", deep, *options).stdout.splitlines()
    assert max(len(line) for line in lines if str(deep) not in line) <= columns
    table = lines[lines.index("") + 1 :]  # With a long path, the title takes two lines.
    assert len(table) == 1 + 120 if "--collection" in options else len(lines) < 50
    names = [line.split()[0] for line in lines if "  " in line]
    assert len(set(names)) == len(names) > 30


def test_it_folds_sorts_and_looks_inside_a_module(deep):
    def layers(*options):
        return [row["layer"] for row in as_json("show", deep, *options)["layers"]]

    blocks = [f"the_decoder_layers.{i}" for i in range(30)]
    assert layers("--depth", 2) == [*blocks, "the_decoder_layers", "Sequential"]
    assert "folded to depth 2" in tensortap("show", deep).stdout
    odd = "the_decoder_layers.17.1.a_projection_with_a_long_name"
    assert layers("--sort", "abs_max", "--top", 1) == [odd]
    inside = layers("the_decoder_layers.1")
    assert len(inside) == 5
    assert all(f"{name}.".startswith("the_decoder_layers.1.") for name in inside)
    (bias,) = as_json("show", deep, "--collection=biases", "--sort=l2", "--top=1")["tensors"]
    assert bias["name"] == f"{odd}.bias"
    assert "Did you mean 'abs_max'" in tensortap("show", deep, "--sort=absmax", status=2).stderr
    assert "1 or more" in tensortap("show", deep, "--top=0", status=2).stderr


def test_folding_hides_no_nan(run):
    model = nn.Sequential(nn.Sequential(nn.Threshold(9, torch.nan), nn.Flatten(0)))
    model[0][1].register_forward_hook(lambda _module, _inputs, y: y.nan_to_num())
    with tt.attach(model, run, watch=False):
        model(torch.ones(3))
    assert as_json("show", run, "--depth", 1)["layers"][0]["NaN or Inf"] == 3


def test_thinning_a_curve_hides_no_spike(run):
    odd = {301: 70.0, 305: 9.0, 777: -4.0, 1500: torch.nan}
    with tt.Hook(run, watch=False) as hook:
        for step in range(2000):
            hook.save_scalar("loss", odd.get(step, 3 - step / 1000 + step % 3 / 50))
            hook.step()
    lines = tensortap("show", run, "loss").stdout.splitlines()
    assert {0, 1999, *odd} <= {int(line.split()[0]) for line in lines[3:23]}
