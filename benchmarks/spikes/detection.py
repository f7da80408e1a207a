"""How many planted spikes the watch finds, and how often it is wrong. See docs/incidents.md."""

import argparse
import itertools
import random
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Literal

import torch
from noisy import NOISY, Job
from supervised import FAULTS, MODELS, SCHEDULES

import tensortap as tt

Watch = Literal["full", "light"]

HEALTHY_STEPS = 1500
FAULTY_STEPS = (130, 330)
# The phase and the wording that a finding should have, by the fault that was planted.
PHASES = {"inputs": "input", "targets": "loss", "weights": "forward", "learning rate": "forward"}
COURSES = {"inputs": "bad batch", "targets": "bad batch"}


def supervised(model: str, schedule: str, faults: dict[int, str]) -> Job:
    job = MODELS[model]()
    return Job([job.model], [job.optimizer], job.train(schedule, faults))


def record(job: Job, steps: int, watch: Watch) -> list[tt.Finding]:
    with tempfile.TemporaryDirectory() as run:
        with tt.Hook(run, watch=watch) as hook:
            for number, model in enumerate(job.models):
                hook.register_module(model, f"model{number}")
            for optimizer in job.optimizers:
                hook.register_optimizer(optimizer)
            for losses in itertools.islice(job.losses, steps):
                for name, loss in losses.items():
                    hook.save_scalar(name, loss)
        return tt.create_trial(run).incidents()


def healthy_jobs() -> Iterator[tuple[str, Job]]:
    for model, schedule in itertools.product(MODELS, SCHEDULES):
        yield f"{model}, {schedule}", supervised(model, schedule, {})
    for (name, make), _repeat in itertools.product(NOISY.items(), range(3)):
        yield name, make()


def count_false_incidents(watch: Watch) -> None:
    steps = false = 0
    for name, job in healthy_jobs():
        steps += HEALTHY_STEPS
        for finding in record(job, HEALTHY_STEPS, watch):
            false += 1
            print(f"False, in {name}: {finding}")
    print(f"{false} false incidents in {steps:,} healthy steps")


def count_found_spikes(watch: Watch) -> None:
    counts: dict[str, Counter[str]] = {fault: Counter() for fault in FAULTS}
    for model, fault, step in itertools.product(MODELS, FAULTS, FAULTY_STEPS):
        found = record(supervised(model, "constant", {step: fault}), step + 40, watch)
        # A learning rate takes effect in the step after the one in which it is set.
        expected = step + (fault == "learning rate")
        counts[fault]["planted"] += 1
        if not found or found[0].step != expected:
            print(
                f"Missed: {fault} of {model} at step {step}", *(f"(found {f.step})" for f in found)
            )
            continue
        counts[fault]["found"] += 1
        counts[fault]["more incidents"] += sum(one.rule == "spike" for one in found[1:])
        counts[fault]["right phase"] += found[0].phase == PHASES[fault]
        counts[fault]["right kind"] += COURSES.get(fault, "diverging") in found[0].message
    columns = ("planted", "found", "right phase", "right kind", "more incidents")
    print("| Fault |", *(f"{name} |" for name in columns))
    print("|---" * (len(columns) + 1) + "|")
    for fault, own in counts.items():
        print(f"| {fault} |", *(f"{own[name]} |" for name in columns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2000)
    parser.add_argument("--watch", choices=["full", "light"], default="full")
    given = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", tt.TensortapWarning)
    for count in (count_found_spikes, count_false_incidents):
        torch.manual_seed(given.seed)
        random.seed(given.seed)
        count(given.watch)


if __name__ == "__main__":
    main()
