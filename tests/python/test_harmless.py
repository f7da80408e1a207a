"""Recording leaves the job as it was."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
from support import EVERY_STEP, assert_equal, attach_raw, mlp, run_python, train
from torch import nn

import tensortap as tt


@pytest.mark.parametrize("options", [{}, {"save_config": EVERY_STEP, "save_all": True}])
def test_training_and_the_random_state_are_bit_identical(run, options):
    def trained(record):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.ReLU(True))
        optimizer = torch.optim.Adam(model.parameters())
        hook = tt.attach(model, run, optimizer=optimizer, **options) if record else None
        losses = train(model, 5, optimizer)
        if hook:
            hook.close()
        return losses, [*model.state_dict().values(), model[0].weight.grad, torch.get_rng_state()]

    (plain_losses, plain), (losses, recorded) = trained(False), trained(True)
    assert losses == plain_losses
    for ours, theirs in zip(recorded, plain, strict=True):
        assert_equal(ours.numpy(), theirs)


def test_the_users_gradient_hooks_still_run(run):
    model, calls = nn.Linear(4, 1), []
    model.weight.register_hook(lambda gradient: calls.append("before") or 2 * gradient)
    with attach_raw(model, run):
        model.weight.register_hook(lambda _: calls.append("after"))
        for _ in range(2):
            model.zero_grad()
            output = model(torch.ones(1, 4))
            output.register_hook(lambda _: calls.append("output"))
            output.sum().backward()
    assert calls == ["output", "before", "after"] * 2
    assert_equal(tt.create_trial(run).tensor("gradient/weight").value(1), torch.full((1, 4), 2.0))


def count_calls(module, args, output):
    module.calls = getattr(module, "calls", 0) + 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_records_nothing_and_keeps_the_users_hooks(run, clone):
    model = mlp()
    handle = model.register_forward_hook(count_calls)
    with attach_raw(model, run):
        twin = clone(model)
        train(twin, 3)
        handle.remove()
        train(model, 1)
    assert twin.calls == 3
    assert not hasattr(model, "calls")
    assert len(twin._forward_hooks) == 1
    assert tt.create_trial(run).steps() == [0]


def test_a_model_saved_while_attached_loads_without_tensortap(run, tmp_path):
    model = mlp()
    with attach_raw(model, run):
        train(model, 1)
        torch.save(model, tmp_path / "model.pt")
    result = run_python(
        """
        import sys, torch
        sys.modules["tensortap"] = None
        print(torch.load(sys.argv[1], weights_only=False)(torch.ones(4)).tolist())
        """,
        tmp_path / "model.pt",
    )
    assert result.stdout.strip() == str(model(torch.ones(4)).tolist()), result.stderr


def test_close_removes_every_hook(run):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with attach_raw(model, run, optimizer=optimizer):
        train(model, 1, optimizer)
    train(model, 2, optimizer)
    for module in model.modules():
        assert not module._forward_hooks
        assert not module._forward_pre_hooks
        assert not vars(module._forward_hooks)
    assert not optimizer._optimizer_step_post_hooks
    assert tt.create_trial(run).steps() == [0]


def test_no_activation_and_no_model_is_kept_alive(run):
    model = mlp()
    with tt.attach(model, run, save_config=EVERY_STEP) as hook:
        output = model(torch.randn(3, 4))
        output.sum().backward()
        activation = weakref.ref(output.untyped_storage())
        del output
        assert activation() is None
        hook.step()
        weight = weakref.ref(model[0].weight)
        del model
        gc.collect()
        assert weight() is None


def test_parameters_can_be_swapped_within_a_step(run):
    model = mlp()
    with attach_raw(model, run):
        train(model, 1)
        torch.utils.swap_tensors(model[0].bias, nn.Parameter(torch.ones(8)))
        train(model, 1)
    assert_equal(tt.create_trial(run).tensor("0.bias").value(1), torch.ones(8))


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_steps_go_on_after_a_forward_that_raised(run, error):
    class Flaky(nn.Module):
        def forward(self, x):
            if x.item() == 1:
                raise error
            return x

    model = nn.Sequential(nn.Sequential(Flaky()))
    with attach_raw(model, run):
        model(torch.tensor(0.0))
        with pytest.raises(error):
            model(torch.tensor(1.0))
        model(torch.tensor(2.0))
    assert tt.create_trial(run).tensor("0.0_0/output_0").values() == {0: 0, 2: 2}


def test_function_transforms_work_on_an_attached_model(run):
    model, x = mlp(), torch.randn(5, 4)
    per_sample = torch.vmap(torch.func.grad(lambda row: model(row).sum()))
    expected = per_sample(x)
    with pytest.warns(tt.TensortapWarning), tt.attach(model, run):
        assert torch.equal(per_sample(x), expected)


def test_compile_and_export_work_on_an_attached_model(run):
    model, x = mlp(), torch.randn(5, 4)
    expected = model(x)
    with tt.attach(model, run):
        train(model, 1)
        assert torch.equal(torch.export.export(model, (x,)).module()(x), expected)
        assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(x), expected)


def test_forwards_from_several_threads_lose_no_call(run):
    model = mlp()

    def work():
        for _ in range(25):
            model(torch.randn(3, 4)).sum().backward()

    with tt.attach(model, run, auto_step=False):
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    names = tt.create_trial(run).tensor_names(regex=r"^(gradient/)?2_\d+/")
    assert len(names) == 2 * 100


def test_forked_workers_neither_hang_nor_touch_the_run(run):
    model = mlp()

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return model(torch.ones(4)).detach().repeat(2)

    loader = torch.utils.data.DataLoader(Data(), num_workers=2, multiprocessing_context="fork")
    with attach_raw(model, run):
        train(model, 1)
        for x in loader:
            model(x).sum().backward()
    assert tt.create_trial(run).steps() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("ending", ["pass", "raise RuntimeError('the job broke')"])
def test_the_last_step_is_kept_without_close(run, ending):
    result = run_python(
        f"""
        import sys, torch, tensortap as tt
        model = torch.nn.Linear(2, 1)
        tt.attach(model, sys.argv[1], save_config=tt.SaveConfig(save_interval=1))
        for _ in range(3):
            model(torch.ones(2)).backward()
        {ending}
        """,
        run,
    )
    assert result.returncode == (ending != "pass"), result.stderr
    assert "tensortap" not in result.stderr
    assert tt.create_trial(run).tensor("gradient/weight").steps() == [0, 1, 2]


def test_a_full_disk_warns_once_and_close_raises(run):
    result = run_python(
        """
        import resource, sys, torch, tensortap as tt
        hook = tt.Hook(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        for step in range(20):
            hook.save_tensor("x", torch.full((1000,), float(step)))
            hook.step()
            written = hook.flush()
        print("trained", written)
        hook.close()
        """,
        run,
    )
    assert result.stdout == "trained False\n"
    assert result.stderr.count("TensortapWarning") == 1
    assert "StorageError: recording has stopped: cannot write" in result.stderr
    values = tt.create_trial(run).tensor("x").values()
    assert [value[0] for value in values.values()] == list(range(12))
