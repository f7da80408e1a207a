"""Python runs a signal handler in the middle of any code, including the code that we call."""

import contextlib
import random
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from support import attach_raw, mlp, train
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import tensortap as tt
from tensortap._record import distributed


class Preempted(Exception):
    pass


@pytest.fixture
def mesh():
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@contextlib.contextmanager
def at_each_call(action):
    sys.setprofile(lambda frame, event, _: action(frame) if event == "call" else None)
    try:
        yield
    finally:
        sys.setprofile(None)


def sharded_training(mesh):
    model = mlp()
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters())
    return model, {"optimizer": optimizer}, lambda: train(model, 1, optimizer)


def dtensor_activations(mesh):
    model = nn.Sequential(nn.Tanh(), nn.Identity(), nn.ReLU())
    x = DTensor.from_local(torch.ones(4, 4), mesh, [Shard(0)]).requires_grad_()
    return model, {}, lambda: model(x).to_local().sum().backward()


def scaled_training(_mesh):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        scaler.scale(model(torch.ones(2, 4)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    return model, {"optimizer": optimizer, "scaler": scaler}, step


def jagged_inputs(_mesh):
    model = nn.Linear(4, 2)
    x = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], layout=torch.jagged)
    return model, {}, lambda: model(x).values().sum().backward()


@pytest.mark.filterwarnings("ignore::tensortap.TensortapWarning")
@pytest.mark.parametrize("watch", ["full", "light"])
@pytest.mark.parametrize(
    "setup", [sharded_training, dtensor_activations, scaled_training, jagged_inputs]
)
def test_no_python_runs_under_the_recorders_lock(run, mesh, setup, watch):
    model, arguments, step = setup(mesh)
    locked = []

    def try_the_lock(frame):
        try:
            hook._recorder.needs_every_call()
        except tt.TensortapError:
            locked.append(frame.f_code.co_name)

    every_other_step = tt.SaveConfig(save_interval=2)
    with (
        attach_raw(model, run, watch=watch, save_config=every_other_step, **arguments) as hook,
        at_each_call(try_the_lock),
    ):
        for _ in range(3):
            step()
            hook.save_scalar("loss", 1.0)
    assert locked == []
    assert tt.create_trial(run).tensor("loss").steps() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore::tensortap.TensortapWarning")
@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, Preempted])
@pytest.mark.parametrize("setup", [sharded_training, dtensor_activations])
def test_a_handlers_exception_reaches_the_program_from_any_place(tmp_path, mesh, setup, error):
    def handler(*_):
        raise error

    def run_with_signal_at(place):
        """Returns how often the recorder looked for a shard."""
        model, arguments, step = setup(mesh)
        count = -1000  # Attaching reads the shards too.

        def find_shard(tensor):
            nonlocal count
            count += 1
            if count == place:
                signal.raise_signal(signal.SIGUSR1)
            return plain_find_shard(tensor)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(distributed, "find_shard", find_shard)
            hook = attach_raw(model, tmp_path / str(place), **arguments)
        count = 0
        with pytest.raises(error) if place > 0 else contextlib.nullcontext():
            step()
        hook.close()  # It would raise if the recording had stopped.
        return count

    plain_find_shard = distributed.find_shard
    with handling(signal.SIGUSR1, lambda *_: None):
        places = run_with_signal_at(-1)
    assert places > 3
    for place in range(1, places + 1):
        with handling(signal.SIGUSR1, handler):
            run_with_signal_at(place)


def test_a_handlers_exit_is_not_swallowed_at_random_moments(tmp_path, mesh):
    model = nn.Sequential(*[nn.Identity() for _ in range(8)]).eval()
    x = DTensor.from_local(torch.ones(4, 4), mesh, [Shard(0)])
    fired, dice = [], random.Random(0)

    def handler(*_):
        fired.append(True)
        sys.exit(143)

    def run_until_the_signal():
        signal.setitimer(signal.ITIMER_VIRTUAL, dice.uniform(0.002, 0.01))
        while not fired:
            model(x)

    with handling(signal.SIGVTALRM, handler):
        for attempt in range(40):
            fired.clear()
            with tt.attach(model, tmp_path / str(attempt)):
                model(x)
                with pytest.raises(SystemExit):
                    run_until_the_signal()


class ReadsItsFlag(nn.Linear):
    on_read = None

    @property
    def training(self):
        if self.on_read:
            self.on_read()
        return True

    @training.setter
    def training(self, _value):
        pass


def test_a_handler_may_flush_the_hook_while_the_recorder_reads_the_model(run):
    model, flushed = ReadsItsFlag(4, 2), []
    with (
        handling(signal.SIGUSR1, lambda *_: flushed.append(hook.flush())),
        attach_raw(model, run) as hook,
    ):
        model.on_read = lambda: signal.raise_signal(signal.SIGUSR1)
        train(model, 2)
    assert set(flushed) == {True}
    assert tt.create_trial(run).steps() == [0, 1]


def test_any_other_error_in_reading_the_model_stops_only_the_recording(run):
    model = ReadsItsFlag(4, 2)
    hook = attach_raw(model, run)
    model.on_read = lambda: 1 / 0
    with pytest.warns(tt.TensortapWarning, match="ZeroDivisionError"):
        assert len(train(model, 2)) == 2
    with pytest.raises(tt.TensortapError, match="recording has stopped"):
        hook.close()
