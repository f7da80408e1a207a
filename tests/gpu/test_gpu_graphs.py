"""The light watch within CUDA graphs. On the mock, a capture with an illegal call fails too."""

import copy
import gc
import weakref

import pytest
import torch
from device_jobs import Training, are_finite, assert_same_weights, doubles, network, resident_job
from faults import FAULTS, LIGHT_FINDINGS, NAN, light_finding
from support import EVERY_STEP, assert_statistics

import tensortap as tt

WARM_UP = 3


def capture(gpu, function, warm_up=None, one_stream=False):
    """As torch's manual does it. Gives the graph, and what the function returned within it."""
    side, graph = gpu.Stream(), gpu.Graph()
    gpu.synchronize()
    with gpu.stream(side):
        for _ in range(WARM_UP):
            (warm_up or function)()
    gpu.synchronize()
    illegal = 0 if gpu.is_real else gpu.counters.illegal_calls
    with gpu.graph(graph, stream=side if one_stream else None):
        result = function()
    assert gpu.is_real or gpu.counters.illegal_calls == illegal
    return graph, result


def attach(job, run, findings, **options):
    return tt.attach(
        job.model, run, optimizer=job.optimizer, on_nonfinite=findings.append, **options
    )


@pytest.mark.parametrize("watch", [True, "full", False])
@pytest.mark.parametrize("one_stream", [False, True], ids=["two streams", "one stream"])
def test_the_capture_is_no_step_and_each_replay_is_one(gpu, run, one_stream, watch):
    job = Training(network(), gpu.device)
    twin = Training(copy.deepcopy(job.model), gpu.device, x=job.x)
    twins_graph, twins_loss = capture(gpu, twin.train)
    losses = []
    with job.attach(run, watch=watch, save_config=tt.SaveConfig(save_steps=[0, 2])) as hook:
        graph, loss = capture(gpu, job.train, one_stream=one_stream)
        with gpu.never_waiting():
            for _ in range(4):
                graph.replay()
                hook.save_scalar("loss", loss)
                twins_graph.replay()
                losses.append(twins_loss.clone())
    assert_same_weights(job.model, twin.model)
    trial = tt.create_trial(run)
    recorded = {step: value.item() for step, value in trial.tensor("loss").values().items()}
    assert recorded == {WARM_UP + i: one.item() for i, one in enumerate(losses)}
    assert trial.tensor("gradient/0.weight").steps() == [0, 2]
    assert trial.first_nonfinite() is None


@pytest.mark.parametrize("watch", ["light", "full"])
@pytest.mark.parametrize("holds_update", [True, False], ids=["whole step", "optimizer outside"])
@pytest.mark.parametrize("fault", ["a bad batch", "a bad parameter"])
def test_a_fault_at_a_replay_is_found(gpu, run, fault, holds_update, watch):
    job, findings, gradients = resident_job(gpu.device), [], {}

    def step(updates=True):
        job.optimizer.zero_grad()
        job.loss(job.model(job.x)).backward()
        if updates:
            job.optimizer.step()

    with attach(job, run, findings, watch=watch):
        graph, _ = capture(gpu, lambda: step(holds_update), step)
        with gpu.never_waiting():
            for number in range(WARM_UP, 16):
                if number == 12:
                    job.x.fill_(NAN) if fault == "a bad batch" else FAULTS[fault][0](job)
                graph.replay()
                gradients[number] = job.block.first.weight.grad.clone()
                if not holds_update:
                    job.optimizer.step()
    assert [(one.step, light_finding(one)) for one in findings] == [(12, LIGHT_FINDINGS[fault])]
    recorded = tt.create_trial(run).tensor("gradient/1.first.weight")
    assert recorded.steps() == [0, 1, 2, *range(5, 16)]
    for number in range(5, 13):
        assert_statistics(recorded.reduction_values(number), doubles(gradients[number]))


@pytest.mark.parametrize("fault", [name for name in FAULTS if not name.startswith("a bad")])
def test_a_fault_in_the_captured_code_is_placed_as_without_a_graph(gpu, run, fault):
    job, findings = resident_job(gpu.device), []

    def faulty_step():
        FAULTS[fault][0](job)
        job.train(1)

    with attach(job, run, findings):
        graph, _ = capture(gpu, faulty_step, lambda: job.train(1))
        graph.replay()
        graph.replay()
    found = [(one.step, light_finding(one)) for one in findings]
    assert found == [(WARM_UP, LIGHT_FINDINGS[fault])]


@pytest.mark.parametrize("optimizer", ["registered", "unregistered", "in a second graph"])
def test_raise_protects_the_weights_from_an_optimizer_outside_the_graph(gpu, run, optimizer):
    job = Training(network(), gpu.device)
    update, given = job.optimizer.step, None if optimizer == "unregistered" else job.optimizer

    def step():
        gpu.lag(0.02)
        graph.replay()
        update()

    with tt.attach(job.model, run, optimizer=given, on_nonfinite="raise"):
        graph, _ = capture(gpu, job.backward, job.train)
        if optimizer == "in a second graph":
            second, _ = capture(gpu, job.optimizer.step, lambda: None)
            update = second.replay
        step()
        job.x.fill_(NAN)
        with pytest.raises(tt.NonFiniteError, match=f"train step {WARM_UP + 1}"):
            step()
    assert are_finite(job.model)


def test_raise_does_not_wait_during_a_capture(gpu, run):
    job = Training(network(), gpu.device)
    hook = job.attach(run, on_nonfinite="raise")
    graph, _ = capture(gpu, job.train)
    job.x.fill_(NAN)
    with pytest.raises(tt.NonFiniteError, match=f"train step {WARM_UP}"), hook:
        graph.replay()


def test_a_graph_for_training_and_one_for_evaluation(gpu, run):
    job, findings = Training(network(), gpu.device), []
    other_x = job.x.clone()
    with attach(job, run, findings):
        training, _ = capture(gpu, job.train)
        job.model.eval()
        evaluation, _ = capture(gpu, torch.no_grad()(lambda: job.model(other_x)))
        job.model.train()
        for number in range(3):
            training.replay()
            if number == 2:
                other_x.fill_(NAN)
            evaluation.replay()
    found = [(one.mode, one.step, one.phase) for one in findings]
    assert found == [(tt.modes.EVAL, WARM_UP + 2, "input")]


def test_two_hooks_share_one_graph(gpu, tmp_path):
    job, findings = Training(network(), gpu.device), []
    with attach(job, tmp_path / "first", findings), attach(job, tmp_path / "second", findings):
        graph, _ = capture(gpu, job.train)
        graph.replay()
        job.x.fill_(NAN)
        graph.replay()
    assert [(one.step, one.phase) for one in findings] == [(WARM_UP + 1, "input")] * 2


def test_a_hook_that_is_attached_after_the_warm_up(gpu, run):
    job, findings = Training(network(), gpu.device), []
    capture(gpu, job.train)
    with attach(job, run, findings):
        graph, _ = capture(gpu, job.train, lambda: None)
        with pytest.warns(tt.TensortapWarning, match="step 0 .* ran as a CUDA graph"):
            graph.replay()
        job.x.fill_(NAN)
        graph.replay()
    assert [(one.step, one.phase) for one in findings] == [(1, "input")]


def test_several_replays_before_one_update_are_one_step(gpu, run):
    job, findings = Training(network(), gpu.device), []
    with attach(job, run, findings):
        graph, _ = capture(gpu, lambda: job.loss().backward(), job.train)
        for step in range(3):
            job.optimizer.zero_grad(set_to_none=False)
            for part in range(3):
                if (step, part) == (1, 2):
                    job.x.fill_(NAN)
                graph.replay()
            job.optimizer.step()
    assert [(one.step, one.phase) for one in findings] == [(WARM_UP + 1, "input")]


def test_a_step_that_is_due_but_replayed_gives_one_warning(gpu, run):
    job = Training(network(), gpu.device)
    with job.attach(run, save_config=EVERY_STEP):
        graph, _ = capture(gpu, job.train)
        with pytest.warns(tt.TensortapWarning, match="step 3 .* ran as a CUDA graph"):
            graph.replay()
        graph.replay()
        job.train()
    assert tt.create_trial(run).tensor("0_0/output_0").steps() == [0, 1, 2, 5]


def test_a_value_that_is_saved_during_a_capture_gives_a_warning(gpu, run):
    job = Training(network(), gpu.device)
    with job.attach(run) as hook:
        with pytest.warns(tt.TensortapWarning, match="after the replay"):
            graph, _ = capture(gpu, lambda: hook.save_scalar("loss", job.train()), job.train)
        graph.replay()
        hook.save_scalar("after", job.x[0, 0])
    assert tt.create_trial(run).tensor("after").steps() == [WARM_UP]


def test_replays_after_close_are_harmless(gpu, run):
    job = Training(network(), gpu.device)
    twin = Training(copy.deepcopy(job.model), gpu.device, x=job.x)
    twins_graph, _ = capture(gpu, twin.train)
    with job.attach(run):
        graph, _ = capture(gpu, job.train)
    gc.collect()  # The recorder is gone, and the graph still holds its kernels.
    for _ in range(3):
        graph.replay()
        twins_graph.replay()
    assert_same_weights(job.model, twin.model)
    assert tt.create_trial(run).steps() == list(range(WARM_UP))


def test_a_graph_is_freed_when_it_is_dropped(gpu, run):
    job = Training(network(), gpu.device)
    with job.attach(run):
        graph, _ = capture(gpu, job.train)
        graph.replay()
        gpu.synchronize()
        weak = weakref.ref(graph)
        del graph
        assert weak() is None


def test_a_replay_adds_no_launch_and_reads_what_an_ordinary_step_reads(mock, run):
    job = Training(network(), mock.device)
    with job.attach(run):
        graph, _ = capture(mock, job.train)
        job.train(2)  # The defaults save step 4, and not the two after it.
        mock.reset()
        job.train()
        eager = mock.counters
        mock.reset()
        graph.replay()
        replayed = mock.counters
    assert replayed.kernel_bytes == eager.kernel_bytes
    assert (replayed.launches, replayed.ops, replayed.driver_waits) == (0, 0, 0)
