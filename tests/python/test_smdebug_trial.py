"""smdebug's Trial and rules, over our reader."""

import json
import pickle
import threading
from pathlib import Path

import pytest
import torch
from support import run_python
from torch import nn

import tensortap.smdebug.pytorch as smd
from tensortap.smdebug import exceptions
from tensortap.smdebug.analysis.utils import no_refresh, refresh
from tensortap.smdebug.core.tensor import StepState
from tensortap.smdebug.rules import Rule, invoke_rule

TRAIN, EVAL, PREDICT, GLOBAL = smd.modes
OUTPUT = "Identity_output_0"


class Job:
    """Saves every other step of each mode. Each value is its own global step."""

    def __init__(self, run, **options):
        config = smd.SaveConfig(save_interval=2)
        self.hook = smd.Hook(run, save_config=config, include_regex=["output"], **options)
        self.model, self.step = nn.Identity(), 0
        self.hook.register_module(self.model)

    def run(self, steps, mode=TRAIN):
        self.hook.set_mode(mode)
        for _ in range(steps):
            self.model(torch.tensor([float(self.step)]))
            self.step += 1


@pytest.fixture
def job(run):
    job = Job(run)
    yield job
    job.hook.close()


@pytest.fixture
def trial(job, run):
    """Global steps 0, 2, 3 (EVAL 0) and 6 (TRAIN 4) are saved, and step 7 ends the run."""
    job.run(3)
    job.run(2, EVAL)
    job.hook.save_tensor("labels", 1)
    job.run(3)
    job.hook.close()
    return smd.create_trial(f" {run}/ ")


def test_steps_and_their_conversions(trial):
    assert (trial.name, trial.workers(), trial.loaded_all_steps) == ("run", ["worker_0"], True)
    assert [trial.steps(mode) for mode in smd.modes] == [[0, 2, 4], [0, 1], [], [0, 2, 3, 4, 6]]
    assert [trial.global_step(TRAIN, step) for step in (4, 3)] == [6, None]
    assert [trial.mode_modestep(step) for step in (3, 1)] == [(EVAL, 0), (None, None)]
    assert trial.tensor(OUTPUT).values(TRAIN) == {0: [0], 2: [2], 4: [6]}
    assert [trial.tensor(OUTPUT).prev_steps(3, n) for n in (None, 2)] == [[0, 2, 3], [2, 3]]
    assert [trial.has_passed_step(step).value for step in (0, 1, 99)] == [1, 0, 0]


def test_names_are_filtered(trial):
    assert trial.tensor_names() == [OUTPUT, "labels"]
    assert trial.tensor_names(step=1, mode=EVAL) == ["labels"]
    assert trial.tensor_names(mode=TRAIN) == trial.tensor_names(regex="(?<=_)out") == [OUTPUT]
    assert trial.tensor_names(collection="weights") == trial.tensor_names(step=1) == []
    trial.collection("new").include("^lab")
    assert trial.tensor_names(collection=trial.collections()["new"]) == ["labels"]
    with pytest.raises(ValueError, match="not both"):
        trial.tensor_names(regex="a", collection="default")


def test_a_range_hides_the_other_steps(trial):
    ranged = smd.create_trial(trial.path, range_steps=(2, 4))
    assert (ranged.steps(), ranged.steps(TRAIN), ranged.tensor_names()) == ([2, 3], [2], [OUTPUT])
    assert ranged.tensor(OUTPUT).values() == {2: [2], 3: [3]}


@pytest.mark.parametrize(
    ("ask", "error", "fields"),
    [
        (lambda t: t.tensor("x"), "TensorUnavailable", {"tname": "x"}),
        (lambda t: t.tensor(OUTPUT).value(1), "StepUnavailable", {"step": 1, "mode": GLOBAL}),
        (lambda t: t.tensor(OUTPUT).shape(99), "StepUnavailable", {"step": 99}),
        (lambda t: t.tensor("labels").value(0), "TensorUnavailableForStep", {"tname": "labels"}),
        (lambda t: t.tensor(OUTPUT).value(0, worker="w"), "InvalidWorker", {"worker": "w"}),
        (lambda t: t.wait_for_steps([0, 3], TRAIN), "StepUnavailable", {"step": 3}),
        (lambda t: t.wait_for_steps([7]), "NoMoreData", {"step": 7, "last_step": 6}),
        (lambda t: smd.create_trial(t.path + "x"), "MissingCollectionFiles", {}),
    ],
)
def test_missing_data_raises_smdebugs_exceptions(trial, ask, error, fields):
    with pytest.raises(getattr(exceptions, error)) as raised:
        ask(trial)
    copied = pickle.loads(pickle.dumps(raised.value))
    assert str(copied) == str(raised.value)
    assert fields.items() <= vars(copied).items()


def test_no_refresh_holds_a_live_trial_still(job, run):
    job.run(2)
    trial = smd.create_trial(run)
    with no_refresh([trial]):
        job.hook.save_tensor("late", 1)
        job.run(2)
        assert (trial.steps(), trial.tensor(OUTPUT).steps()) == ([0], [0])
        assert not trial.has_tensor("late")
        assert trial.has_passed_step(2) == StepState.NOT_YET_AVAILABLE
        with refresh(trial) as same:
            assert same.steps() == [0, 1, 2]
    job.run(2)
    assert trial.steps() == [0, 1, 2, 4]


def test_a_step_is_complete_once_every_worker_is_past_it(run, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("tensortap.smdebug._recording.recordings_in", lambda folder: [])
    jobs = []
    for rank, steps in ((0, 6), (1, 2)):
        monkeypatch.setenv("RANK", str(rank))
        jobs.append(Job(run, include_workers="all"))
        jobs[rank].run(steps)
    trial = smd.create_trial(run)
    assert (trial.steps(), trial.steps(show_incomplete_steps=True)) == ([0], [0, 2, 4])
    assert trial.tensor(OUTPUT).workers(0) == ["worker_0", "worker_1"]
    for job in jobs:
        job.hook.close()
    assert trial.steps() == [0, 2, 4]


class Above(Rule):
    def __init__(self, trial, limit):
        super().__init__(trial, "")
        self.limit, self.seen = limit, []

    def set_required_tensors(self, step):
        self.req_tensors.add("output", [step], should_match_regex=True)

    def invoke_at_step(self, step):
        (tensor,) = self.req_tensors.get()
        self.seen.append(step)
        return tensor.value(step) > self.limit


def test_a_rule_skips_what_is_missing_and_raises_only_if_asked(trial):
    rule = Above(trial, 2)
    assert invoke_rule(rule, start_step=1, end_step=7) is None
    assert rule.seen == [2, 3, 6]
    with pytest.raises(exceptions.RuleEvaluationConditionMet, match="Above was met at step 3"):
        invoke_rule(rule, raise_eval_cond=True)
    with pytest.raises(exceptions.NoMoreData):
        invoke_rule(rule)
    with pytest.raises(exceptions.SMDebugNotImplementedError, match="actions call SageMaker"):
        Rule.__init__(rule, trial, '{"name": "stoptraining"}')


def test_a_rule_waits_for_a_run_that_has_not_begun(run):
    def work():
        job = Job(run)
        job.run(6)
        job.hook.close()

    run.mkdir()
    worker = threading.Timer(0.2, work)
    worker.start()
    rule = Above(smd.create_trial(run), 99)
    with pytest.raises(exceptions.NoMoreData):
        invoke_rule(rule)
    worker.join()
    assert rule.seen == [0, 2, 4]


def test_reading_imports_no_torch(trial):
    code = """
        import sys, tensortap.smdebug.pytorch as smd, tensortap.smdebug.rules
        print(smd.create_trial(sys.argv[1]).tensor("labels").values(), "torch" in sys.modules)
    """
    assert run_python(code, trial.path).stdout == "{4: array([1])} False\n"


def test_a_run_of_smdebug_reads_as_smdebug_read_it():
    data = Path(__file__).parents[1] / "data"
    expected = json.loads((data / "smdebug-run.expected.json").read_text())
    trial = smd.create_trial(data / "smdebug-run")
    assert trial.tensor_names() == expected["tensor_names"]
    assert {mode.name: trial.steps(mode) for mode in smd.modes} == expected["steps"]
    members = {name: trial.tensor_names(collection=name) for name in trial.collections()}
    assert members == expected["collections"]
    assert trial.collection("biases").reduction_config.reductions == ["variance"]
    for record in expected["records"]:
        tensor, step = trial.tensor(record["name"]), record["step"]
        if record["value"]:
            assert tensor.value(step).tolist() == record["value"]["data"]
        else:
            with pytest.raises(exceptions.TensorUnavailableForStep):
                tensor.value(step)
        stored = {(one["name"], one["abs"]): one["data"] for one in record["reductions"]}
        assert tensor.reduction_values(step) == stored
    with pytest.raises(exceptions.ShapeUnavailableForStep):
        trial.tensor("gradient/Net_fc1.bias").shape(0)


def test_none_is_the_mode_of_all_steps_and_a_computed_reduction_is_a_number(job, run):
    job.run(3)
    job.run(1, EVAL)
    job.hook.close()
    trial = smd.create_trial(run)
    assert trial.steps(mode=None) == trial.tensor(OUTPUT).steps(mode=None) == [0, 2, 3]
    assert round(trial.tensor(OUTPUT).reduction_value(2, "mean", mode=None), 2) == 2
