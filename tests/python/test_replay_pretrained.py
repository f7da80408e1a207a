"""Replays of pretrained models from Hugging Face."""

import linecache
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import tensortap as tt

TEXT = " ".join(" ".join(topics.values()).split())[:20_000]


def test_a_float16_overflow_of_t5_is_traced_to_its_matmul(run):
    name = "google/flan-t5-small"
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForSeq2SeqLM.from_pretrained(name),
    )
    model.train()
    sentences = ["translate English to German: How old are you?", "Is the sky blue today?"]
    batch = tokenizer(
        sentences, text_target=["Wie alt bist du?", "yes"], padding=True, return_tensors="pt"
    )
    first_bad = []
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(
                lambda _m, _i, out, path=path: (
                    first_bad.append(path) if not out.isfinite().all() else None
                )
            )
    with (
        pytest.raises(tt.NonFiniteError),
        tt.attach(model, run, snapshot=True, on_nonfinite="raise"),
        torch.autocast("cpu", torch.float16),
    ):
        model(**batch)

    result = tt.replay(AutoModelForSeq2SeqLM.from_pretrained(name), run)
    print(result)
    assert (result.reproduced, result.phase, result.op) == (True, "forward", "mm")
    assert result.layer == first_bad[0]
    assert "self.wo(" in linecache.getline(result.file, result.line)
    assert "goes away in float32: the largest float16 is 65504" in result.message


def test_a_corrupt_batch_of_gpt2_is_traced_to_its_samples(run):
    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name).train()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(TEXT, verbose=False).input_ids)
    batches = tokens.unfold(0, 16, 16)[:176].reshape(22, 2, 4, 16).clone()
    batches[21, 1, [0, 2, 3]] = torch.randint(50_000, (3, 16))
    model.transformer.wte.requires_grad_(False)
    optimizer = torch.optim.SGD(model.transformer.h.parameters(), 1e-4)
    spikes = []
    with tt.attach(model, run, optimizer=optimizer, snapshot=True, on_spike=spikes.append):
        for micro_batches in batches:
            model.zero_grad()
            for x in micro_batches:
                with torch.autocast("cpu", torch.bfloat16):
                    (model(input_ids=x, labels=x, use_cache=False).loss / 2).backward()
            optimizer.step()
    assert [one.message.partition(":")[0] for one in spikes] == [
        "spike at train step 21, in micro-batch 1"
    ]

    result = tt.replay(model, run)
    print(result)
    assert (result.reproduced, result.samples, result.micro_batch) == (True, [0, 2, 3], 1)
    # Only the recorded dropout masks give the recorded numbers.
    norm = tt.create_trial(run).tensor("vitals/grad_norm").value(21)
    assert f"the gradient norm is {norm:.3g} (recorded {norm:.3g}" in result.message
