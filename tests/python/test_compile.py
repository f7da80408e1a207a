"""Recording within torch.compile. Inductor is slow to start, so most tests stop short of it."""

import copy
import dataclasses
import threading
import weakref

import numpy as np
import pytest
import torch
from support import EVAL, EVERY_STEP, PlainHooks, assert_statistics, attach_raw, reference
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import tensortap as tt


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield
    torch.compiler.reset()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.fc, self.act = nn.LayerNorm(8), nn.Linear(8, 8), nn.ReLU()

    def forward(self, x):
        return x + self.fc(self.act(self.fc(self.norm(x))))


class Net(nn.Module):
    def __init__(self, blocks=2, call=lambda block, x: block(x)):
        super().__init__()
        self.first = nn.Linear(4, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.call = call

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = self.call(block, x)
        return {"logits": x}


def step(model, x):
    model.zero_grad()
    model(x)["logits"].square().mean().backward()


def seen_in_eager(model, x):
    twin = copy.deepcopy(model)
    twin.call = Net(0).call
    hooks = PlainHooks(twin)
    step(twin, x)
    for name, parameter in twin.named_parameters():
        hooks.keep(name, parameter)
        hooks.keep(f"gradient/{name}", parameter.grad)
    return hooks.seen


def assert_recorded(run, expected, at):
    trial = tt.create_trial(run)
    for name, value in expected.items():
        recorded = trial.tensor(name).value(at)
        np.testing.assert_allclose(recorded, value, rtol=1e-4, atol=1e-6, err_msg=name)
    assert not [name for name in trial.tensor_names() if "#" in name]


@pytest.mark.parametrize(("backend", "attach_first"), [("inductor", True), ("aot_eager", False)])
def test_a_whole_model_gives_eagers_statistics_from_one_graph(run, backend, attach_first):
    model, x = Net(), torch.randn(2, 3, 4)
    expected = seen_in_eager(model, x)
    counter = CompileCounterWithBackend(backend)
    options = {"save_config": tt.SaveConfig(save_interval=2)}
    hook = tt.attach(model, run, **options) if attach_first else None
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    with hook or tt.attach(compiled, run, **options):
        for _ in range(5):
            step(compiled, x)

    assert counter.frame_count == 1
    trial = tt.create_trial(run)
    assert trial.steps() == [0, 2, 4]
    assert set(trial.tensor_names()) == set(expected)
    for name, value in expected.items():
        recorded = trial.tensor(name).reduction_values(4)
        for statistic, wanted in reference(value).items():
            assert recorded[statistic] == pytest.approx(wanted, rel=1e-4, abs=1e-6), name


@pytest.mark.parametrize("backend", ["inductor", "eager"])
def test_blocks_share_one_graph_and_keep_their_own_names(run, backend):
    model, x = Net(blocks=10), torch.randn(2, 3, 4)
    expected = seen_in_eager(model, x)
    counter = CompileCounterWithBackend(backend)
    for i, block in enumerate(model.blocks):
        model.blocks[i] = torch.compile(block, fullgraph=True, backend=counter)
    with attach_raw(model, run):
        for _ in range(2):
            step(model, x)
    assert counter.frame_count == 1
    assert_recorded(run, expected, at=1)


def test_the_order_and_the_inputs_are_eagers(tmp_path):
    layers = nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 2), nn.Identity()
    model, x = nn.Sequential(*layers), torch.randn(2, 3, 4, requires_grad=True)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for name, forward in (("eager", model), ("compiled", compiled)):
        model.zero_grad()
        with attach_raw(model, tmp_path / name):
            forward(x).square().mean().backward()
    eager, compiled = (tt.create_trial(tmp_path / name) for name in ("eager", "compiled"))
    assert tt.diff(eager, compiled) is None
    assert compiled.tensor("1_0/input_0").value(0).min() < 0
    layers = {"regex": "put_"}
    assert compiled.tensor_names(**layers) == eager.tensor_names(**layers)


def test_micro_batches_need_no_graph_for_their_call_indices(run):
    model, batches = Net(1), torch.randn(3, 2, 4)
    twin = copy.deepcopy(model)
    hooks = PlainHooks(twin)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with attach_raw(model, run, optimizer=optimizer):
        for one in (twin, compiled):
            sum(one(x)["logits"].square().mean() for x in batches).backward()
        optimizer.step()
    assert counter.frame_count == 1
    assert_recorded(run, hooks.seen, at=0)


@pytest.mark.parametrize("where", ["inside", "outside", "outside, reentrant"])
def test_checkpoints_inside_and_outside_a_graph(run, where):
    reentrant = "reentrant" in where
    model = Net(call=lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    x = torch.randn(2, 4)
    expected = seen_in_eager(model, x)
    for module in [model] if where == "inside" else model.blocks:
        module.compile(fullgraph=True, backend="aot_eager")
    with attach_raw(model, run):
        for _ in range(2):
            step(model, x)
    assert tt.create_trial(run).steps() == [0, 1]
    assert_recorded(run, expected, at=1)


def test_attaching_after_the_first_compiled_call_records(run):
    model, x = Net(), torch.randn(2, 4)
    expected = seen_in_eager(model, x)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    step(compiled, x)
    with attach_raw(compiled, run):
        step(compiled, x)
    step(compiled, x)
    assert_recorded(run, expected, at=0)


def test_the_graph_of_an_unhooked_twin_is_not_reused(run):
    model, x = Net(), torch.randn(2, 4)
    expected = seen_in_eager(model, x)
    with attach_raw(model, run):
        for one in (Net(), model):
            step(torch.compile(one, backend="eager"), x)
    assert_recorded(run, expected, at=0)
    assert torch._dynamo.config.skip_nnmodule_hook_guards


def test_a_graph_that_is_traced_on_an_idle_step_records_later(run):
    model, x = Net(), torch.randn(2, 4)
    expected = seen_in_eager(model, x)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    with attach_raw(model, run, watch=False, save_config=tt.SaveConfig(save_steps=[2])):
        for _ in range(4):
            step(compiled, x)
    assert counter.frame_count == 1
    assert_recorded(run, expected, at=2)


def test_without_activations_the_graph_holds_nothing_of_ours(run):
    model, x = Net(), torch.randn(2, 4)
    expected = seen_in_eager(model, x)
    counter = CompileCounterWithBackend("eager")
    with tt.attach(model, run, watch=False, include_collections=["weights", "gradients"]):
        step(torch.compile(model, fullgraph=True, backend=counter), x)
    assert "tensortap" not in counter.graphs[0].code
    name = "gradient/first.weight"
    assert_statistics(tt.create_trial(run).tensor(name).reduction_values(0), expected[name])


def test_changing_sizes_and_inference(run):
    model = Net(1)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    batches = [torch.randn(size, 3, 4) for size in (2, 5)]
    expected = seen_in_eager(model, batches[1])
    with attach_raw(model, run):
        for x in batches:
            step(compiled, x)
        model.eval()
        with torch.inference_mode():
            compiled(batches[1])
    assert_recorded(run, expected, at=1)
    name = "blocks.0.fc_1/output_0"
    recorded = tt.create_trial(run).tensor(name).value(0, EVAL)
    np.testing.assert_allclose(recorded, expected[name], rtol=1e-4, atol=1e-6)


class Root(nn.Module):
    """The square root of the magnitude, whose slope at 0 is not finite."""

    def forward(self, x):
        return x.abs().sqrt()


def test_the_watch_names_the_layer_within_a_graph(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), Root(), nn.Linear(4, 4), nn.Tanh())
    compiled = torch.compile(model, fullgraph=True)
    x = torch.randn(3, 4)
    with tt.attach(model, tmp_path, on_nonfinite="raise"):
        for _ in range(3):
            compiled(x).sum().backward()
        with pytest.raises(tt.NonFiniteError) as backward:
            compiled(x * 0).sum().backward()
    finding = backward.value.finding
    assert (finding.step, finding.phase, finding.layer) == (3, "backward", "1")

    with tt.attach(model, tmp_path, on_nonfinite="raise", overwrite=True):
        compiled(x).sum().backward()
        model[2].weight.data[0, :2] = torch.tensor([3e38, -3e38])
        with pytest.raises(tt.NonFiniteError) as forward:
            compiled(x * 1e6)
    finding = forward.value.finding
    assert (finding.step, finding.phase, finding.layer) == (1, "forward", "2")


def test_a_graph_keeps_no_activation_alive_for_us(run):
    model = nn.Sequential(nn.Linear(4, 4), nn.Identity())
    with tt.attach(model, run, save_config=EVERY_STEP):
        output = torch.compile(model, fullgraph=True, backend="aot_eager")(torch.randn(2, 4))
        storage = weakref.ref(output.untyped_storage())
        loss = output.sum()
        del output
        assert storage() is None
        loss.backward()
    assert tt.create_trial(run).tensor("gradient/0_0/output_0").reduction_value(0, "l1") == 8


@pytest.mark.parametrize("strict", [False, True])
def test_an_attached_model_exports_without_our_ops(run, strict):
    model, x = Net(1), torch.randn(2, 4)
    with tt.attach(model, run):
        program = torch.export.export(model, (x,), strict=strict)
        step(model, x)
    assert "tensortap" not in program.graph_module.code
    assert torch.equal(program.module()(x)["logits"], model(x)["logits"])
    assert tt.create_trial(run).steps() == [0]


@pytest.mark.parametrize("construct", ["cond", "vmap"])
def test_a_layer_within_a_construct_that_takes_no_report_is_named(run, construct):
    def call(block, x):
        if construct == "vmap":
            return torch.vmap(lambda row: block(row))(x)
        return torch.cond(x.sum() > -1e9, block, torch.neg, (x,))

    model, x = Net(1, call), torch.randn(2, 4)
    expected = seen_in_eager(model, x)
    hook = attach_raw(model, run)
    step(torch.compile(model, fullgraph=True, backend="aot_eager"), x)
    with pytest.warns(tt.TensortapWarning, match=r"'blocks\.0'.*torch\.cond"):
        hook.close()
    outside = {
        name: value for name, value in expected.items() if "blocks" not in name or "put" not in name
    }
    assert_recorded(run, outside, at=0)


@dataclasses.dataclass
class Parts:
    main: torch.Tensor
    rest: list


class Splitter(nn.Module):
    def forward(self, x, activation, *, gate, dtype):
        return Parts(activation(x), [None, {"gated": (x * gate).to(dtype)}])


def test_containers_and_other_arguments_break_no_graph(tmp_path):
    def call(_block, x):
        parts = model.blocks[0](x, torch.tanh, gate=x + 1, dtype=torch.float64)
        return parts.main + parts.rest[1]["gated"]

    model, x = Net(0, call), torch.randn(2, 4)
    model.blocks.append(Splitter())
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for name, forward in (("eager", model), ("compiled", compiled)):
        with attach_raw(model, tmp_path / name):
            step(forward, x)
    assert tt.diff(tmp_path / "eager", tmp_path / "compiled") is None
    assert tt.create_trial(tmp_path / "compiled").has_tensor("blocks.0_0/output_rest.1.gated")


def test_hook_guards_hold_in_the_thread_that_compiles(run):
    """Since torch 2.12, each thread has its own copy of Dynamo's settings."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)

        def forward(self, x):
            return self.fc(x).relu()

    def train():
        torch.compile(teacher, backend="aot_eager")(torch.randn(2, 4))
        torch.compile(student, backend="aot_eager")(torch.randn(2, 4)).sum().backward()

    teacher, student = Net(), Net()
    with tt.attach(student, run, optimizer=torch.optim.SGD(student.parameters(), 0.1)):
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
    assert tt.create_trial(run).has_tensor("fc_0/output_0")
