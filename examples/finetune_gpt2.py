"""Fine-tunes the pretrained distilgpt2 for a few steps, recorded with the defaults.

Needs transformers, and downloads the model (350 MB) from huggingface.co on first use.
"""

import argparse
import textwrap
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensortap as tt

MODEL = "distilbert/distilgpt2"
TEXT = Path(__file__).parents[1] / "LICENSE"  # Legal English, which is new to the model.
BATCH, LENGTH = 2, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/distilgpt2"))
    parser.add_argument("--steps", type=int, default=6)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    text = " ".join(TEXT.read_text().split())
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor([t for line in textwrap.wrap(text, 1000) for t in tokenizer.encode(line)])
    windows = tokens.unfold(0, LENGTH, LENGTH)
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)

    with tt.attach(model, arguments.out, optimizer=optimizer, overwrite=True):
        for _ in range(arguments.steps):
            batch = windows[torch.randint(len(windows), (BATCH,))]
            optimizer.zero_grad()
            model(input_ids=batch, labels=batch).loss.backward()
            optimizer.step()

    trial = tt.create_trial(arguments.out)
    (loss,) = trial.tensor_names(collection="losses")
    print("Loss at each step:", *(f"{value:.2f}" for value in trial.tensor(loss).values().values()))
    print(f"Step 0 has {len(trial.tensor_names(step=0))} tensors. The largest activations:")
    largest = {
        name: trial.tensor(name).reduction_value(0, "abs_max")
        for name in trial.tensor_names(collection="outputs")
    }
    for name in sorted(largest, key=largest.__getitem__, reverse=True)[:5]:
        print(f"  {largest[name]:8.1f}  {name}")


if __name__ == "__main__":
    main()
