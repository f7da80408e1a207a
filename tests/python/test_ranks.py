"""Two gloo ranks under torchrun, against plain hooks in one process. ranks.py is the job."""

import numpy as np
import pytest
import ranks
from support import PlainHooks, reference, run_on_two_ranks

import tensortap as tt

LAST = ranks.STEPS - 1
LIGHT = ["ddp-light", "fsdp-light"]
# With set_is_last_backward(False), a backward pass returns before its gradients are reduced.
OVERLAPPED = ["fsdp-overlapped-light", "fsdp-overlapped-full"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_on_two_ranks(ranks.__file__, folder)
    return folder


@pytest.fixture(scope="module")
def expected():
    """The last step of the same training in one process."""
    model = ranks.build()
    optimizer = ranks.optimizer_of(model)
    hooks = PlainHooks(model)

    def before_step(_step):
        hooks.calls.clear()
        for name, parameter in model.named_parameters():
            hooks.keep(name, parameter)

    ranks.train(model, optimizer, split=False, before_step=before_step)
    for name, parameter in model.named_parameters():
        hooks.keep(f"gradient/{name}", parameter.grad)
        hooks.keep(
            f"optimizer/{name}/momentum_buffer", optimizer.state[parameter]["momentum_buffer"]
        )
        hooks.seen[f"update/{name}"] = parameter.detach().numpy() - hooks.seen[name]
    return hooks.seen


def assert_merged(trial, name, value):
    merged = trial.tensor(name).reduction_values(LAST, worker="all")
    for statistic, wanted in reference(value).items():
        assert merged[statistic] == pytest.approx(wanted, rel=1e-3, abs=1e-6), (name, statistic)
    assert sum(trial.tensor(name).histogram(LAST, worker="all")[1]) == value.size, name


@pytest.mark.parametrize("way", [*ranks.WAYS, "fsdp-later", "zero", *LIGHT, *OVERLAPPED])
def test_the_ranks_merge_to_the_statistics_of_one_process(runs, expected, way):
    trial = tt.create_trial(runs / way)
    assert trial.workers() == ["worker_0", "worker_1"]
    assert trial.steps() == list(range(ranks.STEPS))
    assert {name for name in trial.tensor_names() if "input" not in name} == set(expected)
    for name, value in expected.items():
        # Each rank's loss is the mean over half the batch.
        of_half = name.startswith("gradient/") and "output" in name and not way.startswith("tp")
        assert_merged(trial, name, 2 * value if of_half else value)
    assert trial.first_nonfinite() is None


def test_a_rank_saves_its_own_shard_and_the_whole_shape_is_known(runs):
    weight = tt.create_trial(runs / "fsdp").tensor("stem.weight")
    shapes = [weight.shape(0, worker=worker) for worker in ("worker_0", "worker_1", "all")]
    assert shapes == [(4, 6), (3, 6), (7, 6)]


def test_fsdps_gradients_are_recorded_though_nothing_else_is(runs, expected):
    trial = tt.create_trial(runs / "fsdp-gradients")
    for name, _ in ranks.build().named_parameters():
        assert_merged(trial, f"gradient/{name}", expected[f"gradient/{name}"])


def test_each_pipeline_stage_has_its_own_layers(runs, expected):
    trial = tt.create_trial(runs / "pipeline")
    assert trial.steps() == list(range(ranks.STEPS))
    for name, value in expected.items():
        if "Net" not in name:
            assert_merged(trial, name, value)
    assert trial.tensor("stem.weight").workers(0) == ["worker_0"]
    assert trial.tensor("down_1/output_0").workers(0) == ["worker_1"]
    assert not trial.has_tensor("stem_2/output_0")  # The stage's trial run is no micro-batch.


def test_saved_dtensors(runs):
    trial = tt.create_trial(runs / "saved")
    assert trial.tensor("zeros").reduction_value(0, "zeros", worker="all") == 10
    np.testing.assert_array_equal(trial.tensor("addend").value(0, worker="worker_1"), [1, 1])


def test_what_cannot_be_recorded_is_named_with_a_remedy(runs):
    (addend,) = (runs / "warnings-1").read_text().splitlines()
    assert "'addend'" in addend
    assert "full_tensor()" in addend


@pytest.mark.parametrize("way", ranks.FSDP1)
def test_fsdp1s_flat_parameters_are_recorded_under_their_own_names(runs, expected, way):
    trial = tt.create_trial(runs / way)
    assert trial.steps() == list(range(ranks.STEPS))
    assert not trial.tensor_names(regex="flat_param")
    for name, parameter in ranks.build().named_parameters():
        assert trial.tensor(name).shape(LAST, worker="all") == parameter.shape
        assert_merged(trial, name, expected[name])
        assert_merged(trial, f"gradient/{name}", expected[f"gradient/{name}"])


def test_replicas_that_differ_are_not_added_up(runs):
    weight = tt.create_trial(runs / "diverged").tensor("stem.weight")
    with pytest.warns(tt.TensortapWarning, match="copies of 'stem.weight' differ"):
        merged = weight.reduction_value(0, "l2", worker="all")
    assert merged == pytest.approx(ranks.build().stem.weight.norm().item())


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("fault", ["forward", "backward"])
@pytest.mark.parametrize("way", ["ddp", "fsdp", "tp", "pipeline"])
def test_the_first_nan_names_the_rank_that_made_it(runs, way, fault, rank):
    trial = tt.create_trial(runs / f"{way}-{fault}-{rank}")
    finding = trial.first_nonfinite()
    layer = "norm" if (way, rank) == ("pipeline", 0) else "act"
    assert (finding.worker, finding.step) == (f"worker_{rank}", 1)
    assert (finding.phase, finding.layer) == (fault, layer)
    assert f"on worker_{rank}" in finding.message
    assert trial.check()[0].message == finding.message


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("way", ["ddp", "fsdp"])
def test_the_light_watch_names_the_rank_whose_forward_made_a_nan(runs, way, rank):
    finding = tt.create_trial(runs / f"light-{way}-forward-{rank}").first_nonfinite()
    assert (finding.worker, finding.step, finding.phase) == (f"worker_{rank}", 1, "forward")
    assert finding.layer in ("act", "Net")


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("way", ["ddp", "fsdp"])
def test_the_light_watch_reads_only_reduced_gradients_and_says_so(runs, way, rank):
    finding = tt.create_trial(runs / f"light-{way}-backward-{rank}").first_nonfinite()
    assert (finding.step, finding.phase, finding.layer) == (1, "backward", "Net")
    assert finding.tensor in ("gradient/up.weight", "gradient/up.bias")
    assert "may have come from another rank" in finding.message
