"""`compare` and `diff --profile`."""

import copy

import compare_ranks
import pytest
import torch
from command import as_json, tensortap
from support import EVERY_STEP, RAW, SKETCH, assert_sketch, run_on_two_ranks
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensortap as tt


def network(depth=3):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()) for _ in range(depth))
    return nn.Sequential(*blocks)


def record(run, model, config=SKETCH, steps=1, rates=None):
    torch.manual_seed(1)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    with tt.attach(
        model, run, optimizer=optimizer, reduction_config=config, save_config=EVERY_STEP
    ):
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = (rates or {}).get(step, 1e-3)
            optimizer.zero_grad()
            x = torch.randn(24, 32).to(next(model.parameters()).dtype)
            model(x).float().square().mean().backward()
            optimizer.step()
    return run


def changed(model, path, change):
    model.get_submodule(path).register_forward_hook(lambda _module, _inputs, y: change(y))
    return model


@pytest.mark.parametrize(
    ("configs", "source", "rel"),
    [
        ((RAW, RAW), "raw", 1e-5),
        ((SKETCH, SKETCH), "sketch", 0.15),
        ((RAW, SKETCH), "sketch", 0.15),
    ],
)
def test_errors_and_cosines_match_torch_and_a_permutation_is_a_jump(tmp_path, configs, source, rel):
    a = record(tmp_path / "a", network(), configs[0])
    b = record(tmp_path / "b", changed(network(), "1.1", lambda y: y.roll(1, 0)), configs[1])
    torch.manual_seed(1)
    x = torch.randn(24, 32)
    plain, rolled = (
        m(x).detach().flatten()
        for m in (network(), changed(network(), "1.1", lambda y: y.roll(1, 0)))
    )
    result = tt.compare(a, b)
    assert (result.first_jump.layer, result.first_jump.step) == ("1.1", 0)
    (last,) = (one for one in result.errors if one.name == "Sequential_0/output_0")
    assert last.source == source
    assert last.error == pytest.approx(((plain - rolled).norm() / plain.norm()).item(), rel=rel)
    assert last.cosine == pytest.approx(torch.cosine_similarity(plain, rolled, 0).item(), abs=rel)


def test_summaries_give_a_lower_bound_and_say_so(tmp_path):
    a, b = record(tmp_path / "a", network(), None), record(tmp_path / "b", network(), None)
    assert "lower bound" in tt.compare(a, b).message
    c = record(tmp_path / "c", changed(network(), "1.0", lambda y: 1.5 * y), None)
    result = tt.compare(a, c)
    assert result.first_jump.layer == "1.0"
    assert "at least 0.5" in result.message
    assert {one.source for one in result.errors} == {"summary"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("config", [SKETCH, RAW, None])
def test_rounding_is_no_jump_at_any_step_but_a_bug_beneath_it_is(tmp_path, dtype, config):
    a = record(tmp_path / "a", network(), config, 1 if dtype is torch.float16 else 12)
    b = record(tmp_path / "b", network().to(dtype), config, 1 if dtype is torch.float16 else 12)
    assert tt.compare(a, b).first_jump is None
    c = record(tmp_path / "c", changed(network().to(dtype), "2.0", lambda y: 1.3 * y), config)
    assert tt.compare(a, c).first_jump.layer == "2.0"


def test_a_fault_of_the_backward_pass_or_of_a_later_update(tmp_path):
    a = record(tmp_path / "a", network(), steps=6)
    b = record(tmp_path / "b", changed(network(), "1.1", lambda y: 2 * y - y.detach()))
    assert tt.compare(a, b).first_jump.tensor.startswith("gradient/1.")
    jump = tt.compare(a, record(tmp_path / "c", network(), steps=6, rates={3: 2e-3})).first_jump
    assert (jump.step, jump.tensor) == (4, "0.0.weight")


def test_a_nan_or_another_shape_is_a_jump(tmp_path):
    a = record(tmp_path / "a", network())
    b = record(tmp_path / "b", changed(network(), "1.2", lambda y: y[:5]))
    assert "its shape is (24, 32) against (5, 32)" in tt.compare(a, b).message
    with pytest.warns(tt.TensortapWarning):
        c = record(tmp_path / "c", changed(network(), "1.2", torch.log))
    assert tt.compare(a, c).first_jump.layer == "1.2"


class Port(nn.Module):
    """It has other names, and layers that the original lacks."""

    def __init__(self, original):
        super().__init__()
        self.before, self.layers = nn.Identity(), copy.deepcopy(original)
        self.layers[0].append(nn.Dropout(0))

    def forward(self, x):
        return self.layers(self.before(x))


@pytest.mark.parametrize(
    "names",
    ["order", {"": "layers"}, {str(i): f"layers.{i}" for i in range(3)}, "layers.{}".format],
    ids=["order", "prefix", "dict", "function"],
)
def test_a_port_with_other_names(tmp_path, names):
    a, b = record(tmp_path / "a", network()), record(tmp_path / "b", Port(network()))
    result = tt.compare(a, b, names=names)
    assert result.first_jump is None
    assert "before_0/output_0" in result.only_in_b
    pairs = {one.name: one.other_name for one in result.errors}
    assert pairs["gradient/1.0.weight"] == "gradient/layers.1.0.weight"
    c = record(tmp_path / "c", changed(Port(network()), "layers.1.1", lambda y: y.flip(1)))
    assert tt.compare(a, c, names=names).first_jump.layer == "1.1"


def test_wrong_names_are_explained(tmp_path):
    a, b = record(tmp_path / "a", network()), record(tmp_path / "b", Port(network()))
    for names, words in [
        (None, 'names="order"'),
        ("shape", "a dict, a function"),
        (3, "a dict, a function"),
        ({"layers.0": "0"}, "no module and no tensor of the first run"),
    ]:
        with pytest.raises(tt.TensortapError, match=words):
            tt.compare(a, b, names=names)


def test_the_command(tmp_path):
    a, b = record(tmp_path / "a", network()), record(tmp_path / "b", Port(network()))
    assert "No error jumps" in tensortap("diff", a, b, "--profile", "--names", "order").stdout
    c = record(tmp_path / "c", changed(network(), "1.1", torch.neg))
    lines = tensortap("diff", a, c, "--profile", status=1).stdout.splitlines()
    (marked,) = (line.split() for line in lines if "first jump" in line and "<-" in line)
    assert marked[:4] == ["1.1_0/output_0", "2", "-1", "sketch"]
    assert as_json("diff", a, c, "--profile", status=1)["first_jump"]["layer"] == "1.1"


def test_a_pretrained_model_with_fused_attention_and_in_bfloat16(tmp_path):
    name = "distilbert/distilgpt2"
    ids = AutoTokenizer.from_pretrained(name)("The sky is blue, and so is the sea.").input_ids

    def run_of(label, attention="eager", dtype=torch.float32, factor=1):
        model = AutoModelForCausalLM.from_pretrained(
            name, attn_implementation=attention, dtype=dtype
        )
        model.transformer.h[3].attn.scaling *= factor
        with tt.attach(model, tmp_path / label, reduction_config=SKETCH) as hook:
            hook.set_mode("train")
            model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
        return tmp_path / label

    eager = run_of("eager")
    fused = tt.compare(eager, run_of("fused", "sdpa"))
    assert fused.first_jump is None
    assert "transformer.h.0.attn_0/output_1" in fused.only_in_a
    assert tt.compare(eager, run_of("bfloat16", dtype=torch.bfloat16)).first_jump is None
    jump = tt.compare(eager, run_of("bug", dtype=torch.bfloat16, factor=2)).first_jump
    assert jump.layer.startswith("transformer.h.3.attn")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_on_two_ranks(compare_ranks.__file__, folder)
    compare_ranks.train(folder / "single")
    return folder


@pytest.mark.parametrize("dim", ["0", "1", "2"])
def test_the_sketches_of_shards_add_up(ranks, dim):
    recorded = tt.create_trial(ranks / "shards").tensor(dim)
    assert_sketch(recorded, 0, compare_ranks.whole().double().numpy(), "all")


@pytest.mark.parametrize("kind", ["tp", "fsdp2", "fsdp1", "ddp"])
def test_one_rank_agrees_with_two(ranks, kind):
    result = tt.compare(ranks / "single", ranks / kind)
    assert result.first_jump is None
    sources = {one.name: one.source for one in result.errors}
    for name in ("1.0.weight", "1.2.weight", "gradient/0.2.weight", "1.2_0/output_0"):
        assert sources[name] == "sketch"


def test_a_permutation_within_one_rank_is_found(ranks):
    assert tt.compare(ranks / "single", ranks / "wrong").first_jump.layer == "1.2"
    assert tt.compare(ranks / "tp", ranks / "wrong").first_jump.layer == "1.1"
