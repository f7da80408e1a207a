"""DeepSpeed's ZeRO on two gloo ranks, against plain training in one process. It is its own job."""

import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import tensortap as tt

sys.path.append(str(Path(__file__).parents[1] / "python"))
import ranks
from support import SKETCH, reference, run_on_two_ranks, sketch_of

CLIP = 0.05
# The stage, what the hook is given, and further options for the hook.
WAYS = {
    "stage-1": (1, "engine", {}),
    "stage-2": (2, "engine", {"reduction_config": SKETCH}),
    "stage-2-early": (2, "model", {"watch": "light"}),
    "stage-2-own-optimizer": (2, "engine and own optimizer", {}),
    "stage-2-float16": (2, "engine", {}),
    "stage-3": (3, "engine", {"reduction_config": SKETCH}),
    "stage-3-early": (3, "model", {"watch": False, **ranks.ONLY_PARAMETERS}),
    "stage-3-no-optimizer": (3, "engine alone", {"watch": "light", **ranks.ONLY_PARAMETERS}),
    "stage-3-float16": (3, "engine", {}),
}


def train_with_zero(folder, stage, given, options, is_half):
    import deepspeed

    # It refuses float16 on most CPUs, where torch only computes it slowly.
    deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": CLIP,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 10},
        "fp16": {"enabled": is_half, "loss_scale": 64},
    }
    model = ranks.build()
    optimizer = own = ranks.optimizer_of(model)
    if given == "model":
        hook = ranks.attach(model, folder, optimizer, **options)
    engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if given != "model":
        optimizers = {"engine": optimizer, "engine and own optimizer": own, "engine alone": None}
        hook = ranks.attach(engine, folder, optimizers[given], **options)
    with hook:
        for step in range(ranks.STEPS):
            for x in ranks.batch(step).chunk(2):
                x = x.chunk(2)[dist.get_rank()]
                engine.backward(ranks.loss_of(engine(x.half() if is_half else x)))
                engine.step()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    run_on_two_ranks(__file__, folder)
    return folder


@pytest.mark.parametrize("way", WAYS)
def test_weights_and_unclipped_gradients_merge_to_those_of_one_process(runs, way):
    trial, model = tt.create_trial(runs / way), ranks.build()
    optimizer = ranks.optimizer_of(model)
    assert trial.steps() == list(range(ranks.STEPS))
    assert trial.first_nonfinite() is None
    tolerance = {"rel": 2e-2, "abs": 2e-3} if "float16" in way else {"rel": 1e-3, "abs": 1e-6}
    for step in range(ranks.STEPS):
        optimizer.zero_grad()
        ranks.loss_of(model(ranks.batch(step))).backward()
        for name, parameter in model.named_parameters():
            for recorded, value in (
                (name, parameter.detach()),
                (f"gradient/{name}", parameter.grad),
            ):
                tensor, expected = trial.tensor(recorded), reference(value)
                assert tensor.shape(step, worker="all") == value.shape
                for statistic in ("min", "max", "mean", "l2"):
                    merged = tensor.reduction_value(step, statistic, worker="all")
                    assert merged == pytest.approx(expected[statistic], **tolerance), recorded
                if "reduction_config" in WAYS[way][2]:
                    sketch = sketch_of(value.double().numpy())
                    assert tensor._sketch(step, None, "all") == pytest.approx(sketch, **tolerance)
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP) > CLIP
        optimizer.step()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    warnings.simplefilter("error", tt.TensortapWarning)
    for name, way in WAYS.items():
        train_with_zero(Path(sys.argv[1]) / name, *way, is_half="float16" in name)
