"""The time that the defaults add to a step of a GPT-2-sized model on a GPU. The target is 5%."""

import os
import statistics
import sys
import tempfile
import time

import torch
from workloads import Workload, gpt

import tensortap as tt

ROUNDS = 5
STEPS = 100  # So that each round has one saved step, as a real run has.
TARGET = 0.05


def gpt2() -> Workload:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return gpt(layers=12, width=768, vocabulary=50_304, batch=8, length=1024)


def seconds_for_round(workload: Workload) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(STEPS):
        with torch.autocast("cuda", torch.bfloat16):
            workload.step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> int:
    if not torch.cuda.is_available():
        print("Skipped: torch finds no GPU.")
        return int(os.environ.get("TENSORTAP_REQUIRE_CUDA") == "1")
    plain, recorded = gpt2(), gpt2()
    with tempfile.TemporaryDirectory() as out, tt.attach(recorded.model, out):
        rounds = [
            (seconds_for_round(plain), seconds_for_round(recorded)) for _ in range(ROUNDS + 1)
        ]
    added = statistics.median(ours / base for base, ours in rounds[1:]) - 1
    print(
        f"{torch.cuda.get_device_name()}: {rounds[-1][0] / STEPS * 1e3:.1f} ms a step, {added:+.1%}"
    )
    return int(added > TARGET)


if __name__ == "__main__":
    sys.exit(main())
