"""Records a small CNN on scikit-learn's digits, then traces a broken variant to its bug."""

import argparse
import linecache
import subprocess
import sys
import textwrap
from collections import OrderedDict
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import tensortap as tt

EPOCHS = 8
TRAINING_IMAGES = 1500


class HalfLogSoftmax(nn.Module):
    """Has a deliberate bug: in float16, exp() overflows once the network gives a logit above 11."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x - x.half().exp().sum(1, keepdim=True).log()


def make_cnn(broken: bool = False) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(1, 16, 3, padding=1),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(16, 32, 3, padding=1),
        relu2=nn.ReLU(),
        pool=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
        head=nn.Linear(32 * 4 * 4, 10),
    )
    if broken:
        layers["log_softmax"] = HalfLogSoftmax()
    return nn.Sequential(layers)


def train(model: nn.Module, out_dir: Path) -> None:
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[order, None]
    labels = torch.tensor(digits.target)[order]
    data = TensorDataset(images[:TRAINING_IMAGES], labels[:TRAINING_IMAGES])
    loader = DataLoader(data, batch_size=50, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)

    schedule = tt.SaveConfig(save_interval=8)
    with (
        tt.attach(
            model,
            out_dir,
            optimizer=optimizer,
            save_config=schedule,
            on_nonfinite="raise",
            snapshot=True,
            overwrite=True,
        ) as hook,
        tqdm(total=EPOCHS * len(loader), desc=str(out_dir), unit="step") as progress,
    ):
        for _ in range(EPOCHS):
            model.train()
            for x, y in loader:
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(x), y)
                loss.backward()  # type: ignore[no-untyped-call]
                optimizer.step()
                hook.save_scalar("loss", loss)
                progress.update()
            model.eval()
            with torch.no_grad():
                logits, y = model(images[TRAINING_IMAGES:]), labels[TRAINING_IMAGES:]
            hook.save_scalar("loss", nn.functional.cross_entropy(logits, y))
            hook.save_scalar("accuracy", (logits.argmax(1) == y).float().mean())


def print_layers(trial: tt.Trial) -> None:
    outputs = [trial.tensor(name) for name in trial.tensor_names(collection="outputs")]
    step = outputs[0].steps()[-1]
    print(f"\nEach layer's output at step {step}:\n")
    print(
        f"{'layer':12}{'class':12}{'shape':13}"
        f"{'mean':>8}{'std':>8}{'max':>8}{'zeros':>7}{'gradient l2':>13}"
    )
    for output in outputs:
        numbers, shape = output.reduction_values(step), torch.Size(output.shape(step))
        gradient = trial.tensor(f"gradient/{output.name}").reduction_value(step, "l2")
        print(
            f"{output.layer:12}{output.layer_class:12}{'x'.join(map(str, shape)):13}"
            f"{numbers['mean']:8.3f}{numbers['std']:8.3f}{numbers['max']:8.3f}"
            f"{numbers['zeros'] / shape.numel():7.0%}{gradient:13.2e}"
        )
    first, *_, last = trial.tensor("loss").values().values()
    *_, accuracy = trial.tensor("accuracy").values().values()
    print(
        f"\nThe loss fell from {first:.3f} to {last:.3f}."
        f" Accuracy on unseen digits: {accuracy:.1%}."
    )


def print_paragraph(text: object) -> None:
    wrapped = textwrap.fill(str(text), 100, break_long_words=False, break_on_hyphens=False)
    print(f"\n{wrapped}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="where the runs go")
    out = parser.parse_args().out

    torch.manual_seed(0)
    train(make_cnn(), out / "digits")
    print_layers(tt.create_trial(out / "digits"))

    print("\nThe same network, with a log-softmax written by hand:", flush=True)
    broken = out / "digits-broken"
    torch.manual_seed(0)
    try:
        train(make_cnn(broken=True), broken)
    except tt.NonFiniteError as error:
        print_paragraph(error)
    subprocess.run([sys.executable, "-m", "tensortap", "report", broken], check=True)

    replay = tt.replay(make_cnn(broken=True), broken)
    print_paragraph(replay)
    print(f"{replay.file}:{replay.line}")
    print(linecache.getline(replay.file or "", replay.line or 0), end="")


if __name__ == "__main__":
    main()
