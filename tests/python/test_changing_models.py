"""Models whose modules are wrapped, swapped, quantized, unfrozen or dropped after `attach`."""

import copy
import gc
import io

import pytest
import torch
from support import PlainHooks, array, assert_equal, attach_raw, mlp, train
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import tensortap as tt


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(4, 2), nn.Linear(2, 8)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def wrap(model):
    model[0] = Adapted(model[0])


def exchange(model):
    model[1] = nn.Sequential(model[1], nn.Linear(8, 8))
    model[2] = nn.Linear(8, 2)


def shorten(model):
    del model[1]  # The last layer moves up to the name of the removed one.


def parametrize(model):
    nn.utils.parametrizations.weight_norm(model[0])


@pytest.mark.filterwarnings("ignore:tensortap.*not all that was selected")
@pytest.mark.parametrize("registers_again", [False, True])
@pytest.mark.parametrize("change", [wrap, exchange, shorten, parametrize])
def test_a_changed_model_is_recorded_under_its_present_names(run, change, registers_again):
    model = mlp()
    with attach_raw(model, run, save_all=False) as hook:
        train(model, 2)
        change(model)
        if registers_again:
            hook.register_module(model)
        plain = PlainHooks(model)
        train(model, 1)
    for name, parameter in model.named_parameters():
        plain.seen |= {name: array(parameter), f"gradient/{name}": array(parameter.grad)}
    trial = tt.create_trial(run)
    assert set(trial.tensor_names(step=2)) == set(plain.seen)
    for name, value in plain.seen.items():
        assert_equal(trial.tensor(name).value(2), value)
    assert 1 in trial.tensor("0.weight").steps()


def test_a_module_that_was_taken_out_is_no_longer_recorded(run):
    model = mlp()
    with attach_raw(model, run):
        old, model[2] = model[2], nn.Linear(8, 2)
        train(model, 1)
        old(torch.randn(3, 8))
        assert not old._forward_hooks
    assert not tt.create_trial(run).has_tensor("2_1/output_0")


@pytest.mark.filterwarnings("ignore:tensortap.*not all that was selected")
def test_a_part_that_is_unfrozen_within_a_step_has_its_gradient(run):
    model = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])
    with attach_raw(model, run, auto_step=False):
        for part in model:
            model.requires_grad_(False)
            part.requires_grad_()(torch.randn(3, 4)).sum().backward()
    for number, part in enumerate(model):
        assert_equal(
            tt.create_trial(run).tensor(f"gradient/{number}.weight").value(0), part.weight.grad
        )


def prepare_qat(model):
    from torch.ao import quantization

    model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
    quantization.prepare_qat(model, inplace=True)


def fuse(model):
    torch.ao.quantization.fuse_modules(model, ["0", "1"], inplace=True)


def quantize(model):
    torch.ao.quantization.quantize_dynamic(model, inplace=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("closes_first", [False, True])
@pytest.mark.parametrize("convert", [prepare_qat, fuse, quantize])
def test_hooks_that_torch_moves_to_other_modules_do_no_harm(run, convert, closes_first):
    model, x = mlp(), torch.randn(3, 4)
    twin = copy.deepcopy(model)
    convert(twin)
    expected = twin(x)
    with attach_raw(model, run) as hook:
        model(x)
        convert(model)
        if closes_first:
            hook.close()
        assert torch.equal(model(x), expected)
    hooks = [one for module in model.modules() for one in module._forward_hooks.values()]
    assert not [one for one in hooks if "tensortap" in one.__module__]
    if convert is not prepare_qat:  # Its qconfig cannot be pickled.
        torch.save(model, io.BytesIO())
    if not closes_first:
        assert_equal(
            tt.create_trial(run).tensor("2_0/output_0").value(1, tt.modes.GLOBAL), expected
        )


@pytest.mark.parametrize("reentrant", [None, True])
def test_micro_batches_keep_no_leaf_activation_alive(run, reentrant):
    """Under LoRA, transformers makes the frozen embedding's output a leaf."""
    model, storages = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 1)), []
    model[0].requires_grad_(False)

    def require_grad(_module, _inputs, output):
        storages.append(StorageWeakRef(output.requires_grad_().untyped_storage()))

    model[0].register_forward_hook(require_grad)
    if reentrant:
        checkpoint = torch.utils.checkpoint.checkpoint
        model.forward = lambda x: checkpoint(model[1], model[0](x), use_reentrant=True)
    optimizer = torch.optim.SGD(model[1].parameters(), 0.1)
    with attach_raw(model, run, optimizer=optimizer):
        for _ in range(3):
            model(torch.arange(10)).sum().backward()
            assert all(storage.expired() for storage in storages)
        model(torch.arange(10))  # Its graph is dropped with no backward pass.
        assert storages[-1].expired()
    recorded = tt.create_trial(run).tensor("gradient/0_2/output_0").value(0)
    assert_equal(recorded, model[1].weight.expand(10, 8))


@pytest.mark.parametrize("watch", ["light", "full"])
def test_a_dropped_models_parameters_are_freed_while_the_hook_is_open(run, watch):
    model = mlp()
    storages = [StorageWeakRef(one.untyped_storage()) for one in model.parameters()]
    with tt.attach(model, run, watch=watch):
        train(model, 1)
        del model
        gc.collect()
        assert all(storage.expired() for storage in storages)
    assert tt.create_trial(run).tensor("gradient/0.weight").steps() == [0]


def test_a_failed_attach_leaves_the_run_that_it_was_to_overwrite(run):
    with tt.attach(model := mlp(), run):
        train(model, 1)
    model.add_module("x" * 3000, nn.Identity())
    with pytest.raises(tt.TensortapError, match="name"):
        tt.attach(model, run, overwrite=True)
    assert tt.create_trial(run).steps() == [0]
    assert not model._forward_hooks
    tt.Hook(run, overwrite=True).close()  # The failed hook has let go of the files.
