"""save_tensor and save_scalar."""

import numpy as np
import pytest
import torch
from support import EVAL, GLOBAL, TRAIN, assert_equal, mlp, train

import tensortap as tt


@pytest.mark.parametrize("explicit_step", [False, True])
@pytest.mark.parametrize("register_optimizer", [False, True])
def test_each_place_in_the_loop_lands_on_its_own_step(run, register_optimizer, explicit_step):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with tt.attach(model, run, optimizer=optimizer if register_optimizer else None) as hook:
        hook.save_tensor("before_loop", -1)
        for step in range(3):
            hook.save_tensor("before_forward", step)
            loss = model(torch.randn(4)).sum()
            hook.save_tensor("before_backward", step)
            loss.backward()
            hook.save_tensor("after_backward", step)
            optimizer.step()
            hook.save_tensor("after_update", step)
            if explicit_step:
                hook.step()
        hook.set_mode(EVAL)
        hook.save_tensor("after_set_mode", 7)
        model(torch.randn(4))
        hook.save_tensor("after_loop", 8)
    trial = tt.create_trial(run)
    assert trial.tensor("before_loop").values() == {0: -1}
    for name in ("before_forward", "before_backward", "after_backward", "after_update"):
        assert trial.tensor(name).values(TRAIN) == {0: 0, 1: 1, 2: 2}, name
    assert trial.tensor("after_set_mode").values(EVAL) == {0: 7}
    assert trial.tensor("after_loop").values(GLOBAL) == {3: 8}


def test_values_at_the_top_of_micro_batches_stay_in_their_step(run):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with tt.attach(model, run, optimizer=optimizer) as hook:
        for batch in range(4):
            hook.save_tensor("batch", batch)
            train(model, 1, optimizer if batch % 2 else None)
    trial = tt.create_trial(run)
    assert trial.tensor("batch").values() == {0: 0, 1: 2}
    assert trial.tensor("batch#1").values() == {0: 1, 1: 3}


def test_an_explicit_step_takes_all_that_was_saved_in_its_iteration(run):
    model = mlp()
    with tt.attach(model, run) as hook:
        for step in range(2):
            hook.save_tensor("x", step)
            train(model, 1)
            hook.save_tensor("x", step + 10)
            hook.step()
    trial = tt.create_trial(run)
    assert trial.tensor("x").values() == {0: 0, 1: 1}
    assert trial.tensor("x#1").values() == {0: 10, 1: 11}


def test_nothing_is_lost_or_altered(run):
    model, value = mlp(), torch.arange(3.0)
    with tt.attach(model, run, reduction_config=tt.ReductionConfig(["min"])) as hook:
        train(model, 2)  # Step 1 is not due.
        for _ in range(3):
            hook.save_tensor("x", value, collections=["mine", "yours"])
            value += 1
    trial = tt.create_trial(run)
    for count, name in enumerate(["x", "x#1", "x#2"]):
        assert_equal(trial.tensor(name).value(1), torch.arange(3.0) + count)
    assert trial.collection("mine").tensor_names == ["x", "x#1", "x#2"]
    assert trial.tensor_names(collection="yours") == ["x", "x#1", "x#2"]


def test_a_scalar_with_no_forward_at_all_is_stored(run):
    hook = tt.Hook(run)
    hook.save_scalar("lr", 0.1)
    hook.close()
    hook.close()
    assert tt.create_trial(run).tensor("lr").values(TRAIN) == {0: 0.1}


def test_values_that_pile_up_with_no_step_get_a_warning_before_close(run):
    with tt.Hook(run) as hook:
        for _ in range(1000):
            hook.save_scalar("x", 1)
        with pytest.warns(tt.TensortapWarning, match=r"End each iteration with step\(\)"):
            hook.save_scalar("x", 2)
    assert tt.create_trial(run).tensor("x#1000").value(0) == 2


class OnlyArray:
    def __array__(self, dtype=None, copy=None):
        return np.arange(3, dtype=np.int16)


class OnlyDLPack:
    def __dlpack__(self, **options):
        return torch.arange(3.0).__dlpack__(**options)

    def __dlpack_device__(self):
        return 1, 0


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0.1, np.array(0.1)),
        (2**60 + 1, np.array(2**60 + 1)),
        (True, np.array(True)),
        (1 + 2j, np.array(1 + 2j)),
        (np.float32(1.5), np.array(1.5, np.float32)),
        ([[1, 2], [3, 4]], np.array([[1, 2], [3, 4]])),
        ([], np.array([])),
        ([torch.tensor(1.0, requires_grad=True), torch.tensor(2.0)], np.float32([1, 2])),
        (np.arange(4, dtype=">i4")[::-1], np.int32([3, 2, 1, 0])),
        (np.broadcast_to(np.uint16(7), (2, 2)), np.full((2, 2), 7, np.uint16)),
        (OnlyArray(), np.int16([0, 1, 2])),
        (OnlyDLPack(), np.float32([0, 1, 2])),
        (torch.arange(6).view(2, 3).t(), np.arange(6).reshape(2, 3).T),
        (torch.tensor([1.5, -2], dtype=torch.bfloat16), np.float32([1.5, -2])),
        (torch.tensor([1.5, -2]).to(torch.float8_e4m3fn), np.float32([1.5, -2])),
        (torch.tensor([1.5], dtype=torch.float16), np.float16([1.5])),
        (torch.tensor([1 + 2j]).conj(), np.complex64([1 - 2j])),
        (torch.eye(2).to_sparse(), np.eye(2, dtype=np.float32)),
        (torch.empty(0, 3), np.empty((0, 3), np.float32)),
    ],
)
def test_every_kind_of_value_round_trips(run, value, expected):
    with tt.Hook(run) as hook:
        hook.save_tensor("x", value)
    assert_equal(tt.create_trial(run).tensor("x").value(0), expected)


def test_scalars_with_the_word_loss_are_losses(run):
    losses = ["loss", "train/loss", "val_loss", "valLoss", "Loss/train", "MSELoss", "loss2"]
    others = ["glossary", "lossy", "GLOSS", "lr"]
    with tt.Hook(run) as hook:
        for name in losses + others:
            hook.save_scalar(name, 1)
    trial = tt.create_trial(run)
    assert trial.tensor_names(collection="losses") == losses
    assert trial.tensor_names(collection="scalars") == losses + others


def test_a_name_that_is_taken_gets_a_suffix_and_a_warning(run):
    model = mlp()
    with tt.attach(model, run) as hook:
        with pytest.warns(tt.TensortapWarning, match="saved as '0.bias~2'"):
            hook.save_tensor("0.bias", 5)
        train(model, 1)
    trial = tt.create_trial(run)
    assert trial.tensor("0.bias").kind == "parameter"
    assert trial.tensor("0.bias~2").value(0) == 5


def test_names_stay_text(run):
    names = ["../../escape", "a b/ü😀", "new\nline", "nul\0byte"]
    with tt.Hook(run) as hook:
        for name in names:
            hook.save_scalar(name, 1)
    assert tt.create_trial(run).tensor_names() == names
    assert all(path.name.startswith("worker_0.") for path in run.iterdir())


def test_a_record_larger_than_the_queue_goes_alone(run):
    values = torch.randn(5, 100_000)
    with tt.Hook(run, max_queue_bytes=1000) as hook:
        for value in values:
            hook.save_tensor("x", value)
            hook.step()
    assert_equal(np.stack([*tt.create_trial(run).tensor("x").values().values()]), values)


def test_max_bytes_stops_with_a_warning(run):
    def record():
        with tt.Hook(run, max_bytes=30_000) as hook:
            for step in range(20):
                hook.save_tensor("x", torch.full((1000,), float(step)))
                hook.step()
            return hook.flush()

    with pytest.warns(tt.TensortapWarning, match="max_bytes"):
        assert record() is False
    assert sum(path.stat().st_size for path in run.iterdir()) <= 30_000
    assert tt.create_trial(run).steps() == list(range(7))


def test_a_dry_run_writes_nothing(run):
    model = mlp()
    with tt.attach(model, run, dry_run=True) as hook:
        train(model, 2)
        hook.save_scalar("loss", 1)
        assert hook.flush()
    assert not run.exists()
