"""Finds GPT-2's massive activation (Sun et al., 2024) and BERT's outlier dimensions (Kovaleva et
al., 2021). It needs `pip install transformers`, and records to runs/."""

import numpy as np
from transformers import AutoModel, AutoTokenizer

import tensortap as tt

TEXT = "Summer is warm. Winter is cold.\n"


def record(name: str, reductions: list[str]) -> tt.Trial:
    model, run = AutoModel.from_pretrained(name), f"runs/{name}"
    with tt.attach(model, run, reduction_config=tt.ReductionConfig(reductions), overwrite=True):
        model(**AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt"))
    return tt.create_trial(run)


block = record("openai-community/gpt2", ["abs_max", "abs_argmax"]).tensor("h.2_0/output_0")
size, place = block.reduction_values(0).values()
_, token, channel = np.unravel_index(int(place), block.shape(0))
print(f"GPT-2 has {size:,.0f} after block 2, at token {token}, channel {channel}")

bert = record("google-bert/bert-base-uncased", ["channel_rms"])
layers = bert.tensor_names(regex=r"^encoder\.layer\.\d+_0/")
rms = np.mean([bert.tensor(layer).channel_rms(0) for layer in layers], axis=0)
print(f"BERT's largest channels are {rms.argsort()[::-1][:2].tolist()}")
