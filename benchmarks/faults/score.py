"""How often `check` names a planted fault first, and how often it faults a healthy job.

docs/rules.md has the method and the results.
"""

import argparse
import multiprocessing
import pickle
import sys
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pretrained_jobs as pretrained
import scratch_jobs as scratch
import torch
import torch.distributed as dist
import transformers
from loop import Loop, train_gan
from plants import FAULTS, Cause

import tensortap as tt

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# The thresholds were chosen on the first half alone.
HALVES: dict[str, dict[str, Callable[[], scratch.Job] | None]] = {
    "tuning": {
        "mlp": scratch.mlp,
        "gpt": scratch.gpt,
        "lstm": scratch.lstm,
        "MiniLM": partial(pretrained.text_classifier, MINILM),
        "distilgpt2": partial(pretrained.language_model, pretrained.GPT2),
        "distilgpt2-lora": partial(pretrained.lora, pretrained.GPT2),
        "t5-small": partial(pretrained.t5, "google-t5/t5-small"),
        "resnet-50": partial(pretrained.image_classifier, "microsoft/resnet-50", 48, 3e-4),
        "whisper-tiny": pretrained.whisper,
    },
    "held-out": {
        "resnet": scratch.resnet,
        "vit": scratch.vit,
        "llama": scratch.llama,
        "dinov2-small": partial(pretrained.image_classifier, "facebook/dinov2-small", 28, 2e-5),
        "SmolLM2": partial(pretrained.language_model, pretrained.SMOL),
        "SmolLM2-lora": partial(pretrained.lora, pretrained.SMOL),
        "flan-t5-small": partial(pretrained.t5, "google/flan-t5-small"),
        "e5-small": partial(pretrained.sentence_encoder, "intfloat/e5-small-v2"),
        "wav2vec2": pretrained.wav2vec2,
        "gan": None,
    },
}
JOBS = HALVES["tuning"] | HALVES["held-out"]
WITH_FAULTS = ("mlp", "gpt", "lstm", "MiniLM", "resnet", "vit", "llama", "dinov2-small")
QUICK = ("mlp", "gpt", "gan")
HEALTHY = "healthy"


@dataclass(frozen=True)
class Trained:
    job: str
    fault: str
    cause: Cause | None
    warnings: list[str]


def _train(job: str, fault: str, run: Path, seed: int, rank: int = 0) -> Trained:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    make, cause = JOBS[job], None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tt.TensortapWarning)
        if make is None:
            train_gan(run)
        elif (loop := Loop(make())) and (fault == HEALTHY or (cause := FAULTS[fault](loop))):
            torch.manual_seed(seed + rank)
            loop.train(run)
    told = [str(one.message) for one in caught if one.category is tt.TensortapWarning]
    return Trained(job, fault, cause, told)


def _train_rank(job: str, fault: str, run: Path, seed: int, rank: int) -> Trained:
    store = run.with_name(f"{run.name}.store").as_uri()
    dist.init_process_group("gloo", store, rank=rank, world_size=2)
    try:
        return _train(job, fault, run, seed, rank)
    finally:
        dist.destroy_process_group()


def train(job: str, fault: str, folder: Path, seed: int) -> Trained:
    """Train the job, unless an earlier call has left its run in the folder."""
    run = folder / f"{job}.{fault}"
    if (kept := run.with_name(f"{run.name}.pickle")).exists():
        trained: Trained = pickle.loads(kept.read_bytes())
        return trained
    if fault == "ranks_never_synchronize":
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
            other.submit(_train_rank, job, fault, run, seed, 1)
            trained = _train_rank(job, fault, run, seed, 0)
    else:
        trained = _train(job, fault, run, seed)
    kept.write_bytes(pickle.dumps(trained))
    return trained


def score(results: list[Trained], folder: Path) -> bool:
    """Print the scores of one half, and return whether they meet the targets."""
    counts = {fault: [0, 0] for fault in FAULTS}
    healthy = false_alarms = 0
    for one in results:
        if one.fault != HEALTHY and one.cause is None:
            continue
        findings = tt.create_trial(folder / f"{one.job}.{one.fault}").check()
        if one.cause is None:
            healthy += 1
            false_alarms += len(findings) + len(one.warnings)
            for alarm in [*findings, *one.warnings]:
                print(f"False, in {one.job}: {getattr(alarm, 'message', alarm)}")
            continue
        is_named = bool(findings) and one.cause.is_named_by(findings[0])
        counts[one.fault][0] += is_named
        counts[one.fault][1] += 1
        if not is_named:
            first = findings[0].message if findings else "no finding"
            print(f"Missed, in {one.job}: {one.fault}. It gave: {first}")
    print("| Fault | Named first | Planted |\n|---|---|---|")
    for fault, (named, planted) in counts.items():
        print(f"| {fault.replace('_', ' ')} | {named} | {planted} |")
    named, planted = map(sum, zip(*counts.values(), strict=True))
    print(f"{named} of {planted} causes were named first ({named / max(planted, 1):.0%}).")
    print(f"{false_alarms} false alarms in {healthy} healthy jobs.")
    return bool(named >= 0.9 * planted and not false_alarms)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument(
        "--quick",
        action="store_const",
        const=QUICK,
        dest="jobs",
        help="use only three small models",
    )
    parser.add_argument("--keep", type=Path, help="keep the runs in this folder, and reuse them")
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    cases = [
        (job, fault)
        for job in given.jobs
        for fault in (HEALTHY, *(FAULTS if job in WITH_FAULTS else ()))
    ]
    with (
        tempfile.TemporaryDirectory() as temporary,
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool,
    ):
        folder = (given.keep or Path(temporary)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        futures = [pool.submit(train, job, fault, folder, given.seed) for job, fault in cases]
        results, have_passed = [future.result() for future in futures], []
        for half, jobs in HALVES.items():
            if own := [one for one in results if one.job in jobs]:
                print(f"\nThe {half} half: {', '.join(job for job in jobs if job in given.jobs)}")
                have_passed.append(score(own, folder))
    return 0 if all(have_passed) else 1


if __name__ == "__main__":
    sys.exit(main())
