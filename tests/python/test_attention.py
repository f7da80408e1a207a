"""Each attention head's largest logit and its entropy, against NumPy in float64."""

import copy
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import EVERY_STEP
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers import AutoModel, LlamaConfig

import tensortap as tt


def expected_of(logits, is_seen=True, bias=0):
    """`logits` has the shape (batch, heads, queries, keys)."""
    logits = np.where(is_seen, logits.detach().double().numpy(), -np.inf)
    with np.errstate(all="ignore"):
        weights = np.exp(logits + bias - (logits + bias).max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        entropies = -np.where(weights == 0, 0, weights * np.log(weights)).sum(-1)
    return logits.max((0, 2, 3)), np.nanmean(entropies, (0, 2))


def recorded_of(run, call, step=0):
    trial = tt.create_trial(run)
    return [trial.tensor(f"{call}/attention_{key}").value(step) for key in ("max_logit", "entropy")]


def assert_heads(run, call, expected):
    np.testing.assert_allclose(recorded_of(run, call), expected, rtol=1e-4, atol=1e-5)


class Attend(nn.Module):
    def forward(self, q, k, **options):
        return F.scaled_dot_product_attention(q, k, k, **options)


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Attend()

    def forward(self, *args, **options):
        return self.inner(*args, **options)


# With these sizes, a tile has several samples, several heads, or a part of one head's queries.
@pytest.mark.parametrize(("batch", "queries", "keys"), [(3, 5, 7), (2, 700, 700), (1, 1500, 1600)])
@pytest.mark.parametrize("key_heads", [6, 2, 1])
@pytest.mark.parametrize("mask", ["none", "causal", "bool", "float"])
def test_fused_attention_with_any_mask_scale_and_groups(run, batch, queries, keys, key_heads, mask):
    q, k = torch.randn(batch, 6, queries, 4), torch.randn(batch, key_heads, keys, 4)
    is_seen, bias = torch.rand(batch, 1, queries, keys) < 0.5, torch.randn(6, 1, keys)
    is_seen[0, 0, 1] = False
    options, reference = {
        "none": ({}, ()),
        "causal": ({"is_causal": True}, (np.tri(queries, keys, dtype=bool),)),
        "bool": ({"attn_mask": is_seen}, (is_seen.numpy(),)),
        "float": ({"attn_mask": bias.masked_fill(~is_seen, -1e9)}, (is_seen.numpy(), bias.numpy())),
    }[mask]
    model = Outer()
    with tt.attach(model, run):
        model(q, k, scale=0.7, enable_gqa=True, **options)
    logits = 0.7 * q.double() @ k.double().repeat_interleave(6 // key_heads, 1).mT
    assert_heads(run, "inner_0", expected_of(logits, *reference))


@pytest.mark.parametrize(
    ("shape", "as_4d"),
    [((5, 4), (1, 1, 5, 4)), ((3, 5, 4), (3, 1, 5, 4)), ((2, 3, 2, 5, 4), (6, 2, 5, 4))],
)
def test_other_numbers_of_dimensions_under_autocast_and_a_checkpoint(run, shape, as_4d):
    model, q = Outer(), torch.randn(shape, requires_grad=True)
    model.forward = lambda q: checkpoint(model.inner, q, q, use_reentrant=False)
    with tt.attach(model, run), torch.autocast("cpu", torch.bfloat16):
        model(q).sum().backward()
    assert len(tt.create_trial(run).tensor_names(collection="attention")) == 2
    assert_heads(run, "inner_0", expected_of(q.view(as_4d) @ q.view(as_4d).mT / 2))


@pytest.mark.parametrize("path", ["with weights", "fused", "inference"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_multihead_attention_on_each_of_its_paths(run, path, is_causal):
    model, x = nn.MultiheadAttention(12, 3, batch_first=True), torch.randn(4, 5, 12)
    is_padding = torch.arange(5) >= torch.tensor([[5], [2], [3], [4]])
    is_future = torch.ones(5, 5, dtype=torch.bool).triu(1) if is_causal else None
    with tt.attach(model.train(path != "inference"), run), torch.set_grad_enabled(model.training):
        output, _ = model(x, x, x, is_padding, path != "fused", is_future)
        if model.training:
            output.sum().backward()
    projected = F.linear(x, model.in_proj_weight, model.in_proj_bias)
    q, k, _ = projected.view(4, 5, 3, 3, 4).permute(2, 0, 3, 1, 4)
    is_hidden = is_padding[:, None, None] | (is_future if is_causal else False)
    assert_heads(run, "MultiheadAttention_0", expected_of(q @ k.mT / 2, ~is_hidden.numpy()))


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "llama"])
def test_hugging_faces_eager_and_fused_attention_agree_with_its_own_weights(tmp_path, name):
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 4, "vocab_size": 99}
    config = LlamaConfig(**sizes, num_key_value_heads=2, num_hidden_layers=2, initializer_range=0.5)
    model = AutoModel.from_config(config) if name == "llama" else AutoModel.from_pretrained(name)
    tokens, mask = torch.randint(99, (2, 9)), (torch.arange(9) < torch.tensor([[9], [6]])).long()
    for kind in ("sdpa", "eager"):
        model.eval().set_attn_implementation(kind)
        with tt.attach(model, tmp_path / kind):
            weights = model(
                tokens, attention_mask=mask, output_attentions=kind == "eager"
            ).attentions
    call = "layers.1.self_attn_0" if name == "llama" else "h.1.attn_0"
    largest, entropy = recorded_of(tmp_path / "eager", call)
    own = torch.special.entr(weights[1].detach().double()).sum(-1).mean((0, 2))
    np.testing.assert_allclose(entropy, own, rtol=1e-4)
    assert_heads(tmp_path / "sdpa", call, (largest, entropy))


def test_the_softmax_of_a_router_is_no_attention(run):
    model = nn.Sequential(nn.Linear(4, 5), nn.Softmax(-1)).eval()
    with tt.attach(model, run):
        model(torch.randn(2, 3, 5, 4))
    assert tt.create_trial(run).tensor_names(collection="attention") == []


def test_measuring_follows_the_schedule_and_changes_no_bit_of_training(run):
    model, x = nn.TransformerEncoderLayer(8, 2, 16), torch.randn(5, 3, 8)
    plain = copy.deepcopy(model)

    def train(trained):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(trained.parameters(), 0.1)
        for _ in range(7):
            optimizer.zero_grad()
            trained(x).square().mean().backward()
            optimizer.step()
        return trained.state_dict(), torch.get_rng_state()

    with tt.attach(model, run):
        recorded = train(model)
    torch.testing.assert_close(recorded, train(plain), rtol=0, atol=0)
    assert tt.create_trial(run).tensor("self_attn_0/attention_entropy").steps() == [0, 1, 2, 4]


def test_the_collection_can_be_named_and_a_programs_own_of_that_name_stays_its_own(tmp_path):
    q, options = (
        torch.randn(1, 2, 3, 4),
        {"save_config": EVERY_STEP, "include_collections": ["attention"]},
    )
    with tt.attach(model := Outer(), tmp_path / "named", **options):
        model(q, q)
    assert len(tt.create_trial(tmp_path / "named").tensor_names()) == 2
    with tt.attach(model, tmp_path / "own", **options) as hook:
        hook.add_collection(tt.Collection("attention", "^inner"))
        model(q, q)
    assert not any("attention" in name for name in tt.create_trial(tmp_path / "own").tensor_names())


def test_memory_stays_bounded_at_32768_tokens(run):
    code = """if True:
        import resource, sys, torch, tensortap as tt
        class Attention(torch.nn.Module):
            def forward(self, q):
                return torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
        model, q = Attention(), torch.zeros(1, 1, 32768, 4)
        with tt.attach(model, sys.argv[1]):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            model(q)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    added_kib = json.loads(subprocess.check_output([sys.executable, "-c", code, run]))
    assert added_kib < 200 << 10  # All logits at once would take 4 GiB.
    assert_heads(run, "Attention_0", ([0], [np.log(np.arange(1, 32769)).mean()]))
