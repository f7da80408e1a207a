"""The command `precision`, against tensors that are really cast, and a real float16 run."""

import numpy as np
import pytest
import torch
from command import as_json, tensortap
from support import TEN
from torch import nn
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import tensortap as tt


def flushed(values, dtype, scale=1):
    is_zero = (values.double() * scale).float().to(dtype).float() == 0
    return (is_zero & (values != 0)).sum().item() / (values != 0).sum().item()


def forecast_of(run, *options):
    forecast = as_json("precision", run, *options)
    return forecast, {one["name"]: one for one in forecast["tensors"]}


@pytest.fixture
def values(run):
    """A layer whose output overflows from step 1 on, and whose gradient is tiny."""
    x = torch.randn(200, 500) * torch.logspace(-9, 0, 500)
    gradient = torch.randn(200, 500) * torch.logspace(-13, -3, 500)
    model = nn.Sequential(nn.Identity())
    with tt.attach(model, run):
        for factor in (1, 2**15):
            model((factor * x).requires_grad_() + 0).backward(gradient)
    return torch.cat([x, 2**15 * x]), gradient


def test_float16_overflows_flushes_and_a_loss_scale(run, values):
    (outputs, gradient), (forecast, tensors) = values, forecast_of(run, "--dtype", "float16")
    output, of_gradient, scale = (
        tensors["0_0/output_0"],
        tensors["gradient/0_0/output_0"],
        forecast["loss_scale"],
    )
    assert (output["overflows_at"], of_gradient["overflows_at"]) == (1, None)
    assert output["flushed"] == pytest.approx(flushed(outputs, torch.float16))
    assert of_gradient["flushed"] == pytest.approx(flushed(gradient, torch.float16))
    assert of_gradient["flushed_with_loss_scale"] == pytest.approx(
        flushed(gradient, torch.float16, scale)
    )
    assert (scale * gradient).half().isfinite().all()
    assert not (2 * scale * gradient).half().isfinite().all()
    text = tensortap("precision", run).stdout
    assert "3 tensors would overflow" in text
    assert f"A loss scale of up to {scale:.0f} fits" in text


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_with_one_scale_for_each_tensor(run, values, dtype):
    _, tensors = forecast_of(run, "--dtype", dtype)
    for name, own in zip(("0_0/output_0", "gradient/0_0/output_0"), values, strict=True):
        scale = torch.finfo(getattr(torch, dtype)).max / own.abs().max().item()
        assert (tensors[name]["scale"], tensors[name]["overflows_at"]) == (
            pytest.approx(scale),
            None,
        )
        assert tensors[name]["flushed"] == pytest.approx(
            flushed(own, getattr(torch, dtype), scale), abs=0.01
        )
    assert "so none overflows" in tensortap("precision", run, "--dtype", "float8").stdout


def test_a_mask_does_not_overflow_and_missing_data_is_named(tmp_path):
    model, mask = nn.Identity(), torch.full((4, 4), torch.finfo(torch.float32).min).triu(1)
    with tt.attach(model, tmp_path / "ten", reduction_config=tt.ReductionConfig(TEN)):
        model(mask + 3 * torch.eye(4))
    text = tensortap("precision", tmp_path / "ten").stdout
    assert "The largest magnitude is 3," in text
    assert 'lacks the reduction "exponents"' in text
    with tt.attach(model, tmp_path / "half"):
        model(mask.half())
    assert "in float32 or bfloat16" in tensortap("precision", tmp_path / "half", status=2).stderr


@pytest.mark.parametrize("name", ["google/flan-t5-small", "google-t5/t5-small"])
def test_the_forecast_for_t5_matches_a_real_run_in_float16(run, name):
    model = AutoModelForSeq2SeqLM.from_pretrained(name)
    sentences = ["translate English to German: How old are you?", "Is the sky blue today?"]
    batch = AutoTokenizer.from_pretrained(name)(
        sentences, text_target=["Wie alt bist du?", "yes"], padding=True, return_tensors="pt"
    )
    with tt.attach(model, run):
        model(**batch).loss.backward()
    forecast, tensors = forecast_of(run)
    linears = {
        f"{path}_0/output_0": one
        for path, one in model.named_modules()
        if isinstance(one, nn.Linear)
    }
    foreseen = [key for key, one in tensors.items() if key in linears and one["overflows_at"] == 0]

    outputs = {}
    for key, layer in linears.items():
        layer.register_forward_hook(lambda _m, _i, y, key=key: outputs.update({key: y}))
    with torch.autocast("cpu", torch.float16):
        loss = model(**batch).loss
    real = [key for key, output in outputs.items() if not output.isfinite().all()]
    print(name, foreseen, real[:1], forecast["loss_scale"])
    assert foreseen[:1] == real[:1]
    if real:
        return

    def backward(scale):
        return torch.autograd.grad(scale * loss, list(outputs.values()), retain_graph=True)

    assert all(one.isfinite().all() for one in backward(forecast["loss_scale"]))
    assert not all(one.isfinite().all() for one in backward(4 * forecast["loss_scale"]))
    real_zeros = (backward(1)[-1] == 0).double().mean().item()
    np.testing.assert_allclose(
        tensors["gradient/lm_head_0/output_0"]["flushed"], real_zeros, atol=0.01
    )
