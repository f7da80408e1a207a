"""With the light watch, a compiled step that is not saved runs the graph of an unrecorded model."""

import copy

import pytest
import torch
from faults import FAULTS, NAN, Block, find
from support import EVAL, TRAIN
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensortap as tt

EVERY_THIRD = tt.SaveConfig(save_interval=3)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True, recompile_limit=8):
        yield
    torch.compiler.reset()


class Graphs:
    """A backend that notes the code of each graph that runs."""

    def __init__(self):
        self.ran = []

    def __call__(self, graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        # Any hook changes the order in which Dynamo lists a graph's inputs.
        nodes = [node.format_node() for node in graph.graph.nodes if node.op != "placeholder"]
        inputs = sorted(node.name for node in graph.graph.find_nodes(op="placeholder"))
        code = "\n".join(inputs + nodes)

        def run(*arguments):
            self.ran.append(code)
            return compiled(*arguments)

        return run

    def reported(self):
        return ["tensortap" in code for code in self.ran]


class Net(nn.Module):
    """Torch calls the hooks of a user's own class before the graph, and traces a Sequential's."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.blocks(x)


def sequential():
    return nn.Sequential(Block(), Block())


def compile_model(model, criterion, backend):
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    return lambda x: criterion(compiled(x), x)


def compile_function(model, criterion, backend):
    return torch.compile(lambda x: criterion(model(x), x), fullgraph=True, backend=backend)


def train(model, loss_of, steps, optimizer=None):
    torch.manual_seed(1)
    for _ in range(steps):
        model.zero_grad()
        loss_of(torch.randn(8, 4)).backward()
        if optimizer:
            optimizer.step()


@pytest.mark.parametrize("registers_optimizer", [False, True])
@pytest.mark.parametrize("compile_it", [compile_model, compile_function])
@pytest.mark.parametrize("make", [Net, sequential])
def test_only_saved_steps_run_a_graph_of_ours(tmp_path, make, compile_it, registers_optimizer):
    original, graphs = make(), {}
    for name in ("unrecorded", "eager", "compiled"):
        torch.compiler.reset()
        model, criterion, graphs[name] = copy.deepcopy(original), nn.MSELoss(), Graphs()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loss_of = compile_it(model, criterion, graphs[name])
        if name == "unrecorded":
            train(model, loss_of, 1, optimizer)
            continue
        options = {"optimizer": optimizer} if registers_optimizer else {}
        with (
            tt.attach(
                model, tmp_path / name, watch="light", save_config=EVERY_THIRD, **options
            ) as hook,
            torch.compiler.set_stance("force_eager" if name == "eager" else "default"),
        ):
            hook.register_loss(criterion)
            train(model, loss_of, 8, optimizer)

    assert graphs["compiled"].reported() == [step % 3 == 0 for step in range(8)]
    assert {graphs["compiled"].ran[step] for step in (1, 2, 4, 5, 7)} == {*graphs["unrecorded"].ran}
    eager, compiled = (tt.create_trial(tmp_path / name) for name in ("eager", "compiled"))
    assert compiled.tensor("MSELoss_0/output_0").steps() == list(range(8))
    for step in range(8):
        assert sorted(compiled.tensor_names(step=step)) == sorted(eager.tensor_names(step=step))
    assert tt.diff(eager, compiled) is None


@pytest.mark.parametrize("make", [Net, sequential])
def test_evaluation_has_its_own_schedule(run, make):
    model, graphs = make(), Graphs()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss_of = compile_model(model, nn.functional.mse_loss, graphs)
    with tt.attach(model, run, optimizer=optimizer, watch="light", save_config=EVERY_THIRD):
        for _ in range(2):
            train(model.train(), loss_of, 2, optimizer)
            with torch.no_grad():
                model.eval()
                for _ in range(2):
                    loss_of(torch.randn(8, 4))
    assert graphs.reported() == [True, False, True, False, False, True, False, True]
    trial = tt.create_trial(run)
    name = trial.tensor_names(regex=r"1\.last_0/output_0$")[0]
    assert trial.tensor(name).steps(TRAIN) == trial.tensor(name).steps(EVAL) == [0, 3]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("a bad batch", ("input", "Sequential")),
        ("a bad parameter", ("parameter", "1.last")),
        ("a layer's forward", ("forward", "Sequential")),
        ("a layer's backward", ("backward", "1")),
    ],
)
def test_the_watch_goes_on_outside_the_graph(run, fault, expected):
    def prepare(job, _hook):
        job.model = torch.compile(job.model, fullgraph=True, backend="aot_eager")

    finding = find(run, FAULTS[fault][0], prepare, watch="light")
    assert (finding.phase, finding.layer) == expected


def test_a_function_that_hides_the_outputs_gets_no_guess_about_the_place(run):
    model, criterion, findings = Net(), nn.MSELoss(), []
    loss_of = compile_function(model, criterion, "aot_eager")
    with tt.attach(model, run, watch="light", on_nonfinite=findings.append) as hook:
        hook.register_loss(criterion)
        train(model, loss_of, 3)
        model.blocks[1].middle.function = lambda x: x * NAN
        train(model, loss_of, 1)
    assert [(one.step, one.phase, one.layer) for one in findings] == [(3, None, None)]
    assert "in the loss or before it" in findings[0].message


def test_a_functions_gradients_are_read_before_they_are_clipped(run):
    def prepare(job, _hook):
        model = job.model
        job.model = torch.compile(lambda x: model(x).square().mean(), backend="aot_eager")
        job.model.parameters, job.loss = model.parameters, lambda loss: loss

    finding = find(run, FAULTS["a layer's backward"][0], prepare, watch="light")
    assert (finding.phase, finding.layer) == ("backward", "1")


def test_inductor_makes_no_cuda_graphs_of_a_saved_step_and_is_left_alone_otherwise(
    run, monkeypatch
):
    from torch._inductor.graph import GraphLowering

    reasons, compile_to_module = [], GraphLowering.compile_to_module

    def note_reason(graph):
        reasons.append(graph.disable_cudagraphs_reason)
        return compile_to_module(graph)

    monkeypatch.setattr(GraphLowering, "compile_to_module", note_reason)
    model = nn.Sequential(nn.Linear(4, 4, bias=False))
    compiled = torch.compile(model, options={"fx_graph_cache": False})
    with tt.attach(model, run, watch="light", save_config=EVERY_THIRD), torch.no_grad():
        model.eval()
        for _ in range(3):
            compiled(torch.randn(8, 4))
    assert reasons == ["tensortap records this step's layers", None]


def test_two_recorders_in_one_graph_keep_their_own_schedules(tmp_path):
    first, second = sequential(), sequential()
    compiled = torch.compile(lambda x: second(first(x)).sum(), fullgraph=True, backend="aot_eager")
    every_other = tt.SaveConfig(save_interval=2)
    with (
        tt.attach(first, tmp_path / "3", watch="light", save_config=EVERY_THIRD),
        tt.attach(second, tmp_path / "2", watch="light", save_config=every_other),
    ):
        train(nn.Sequential(first, second), compiled, 7)
    for interval in (2, 3):
        recorded = tt.create_trial(tmp_path / str(interval)).tensor("1.last_0/output_0")
        assert recorded.steps() == list(range(0, 7, interval))


def test_compiled_blocks_share_their_two_graphs_and_a_fault_is_traced_to_its_block(run):
    graphs = Graphs()

    def prepare(job, _hook):
        for block in job.model[:2]:
            block.compile(fullgraph=True, backend=graphs)

    def plant(job):
        job.block.first.weight.data.sign_().mul_(3e38)

    finding = find(run, plant, prepare, watch="light")
    assert (finding.phase, finding.layer) == ("forward", "1")
    assert graphs.reported()[:8] == [True] * 6 + [False] * 2  # Steps 0 to 2 are saved.


def test_a_checkpoint_within_the_graph_is_left_alone(run):
    model, graphs = Net(), Graphs()
    model.forward = lambda x: checkpoint(model.blocks, x, use_reentrant=False)
    with tt.attach(model, run, watch="light", save_config=EVERY_THIRD):
        train(model, compile_function(model, nn.functional.mse_loss, graphs), 4)
    assert graphs.reported() == [True, False, False, True]
    assert tt.create_trial(run).tensor("blocks.1.last_0/output_0").steps() == [0, 3]


def test_the_second_graph_does_not_take_a_job_over_dynamos_limit(run):
    model, graphs = nn.Sequential(nn.Linear(4, 4)), Graphs()
    compiled = torch.compile(model, fullgraph=True, dynamic=False, backend=graphs)
    with (
        torch._dynamo.config.patch(recompile_limit=3),
        tt.attach(model, run, watch="light", save_config=tt.SaveConfig(save_interval=2)),
    ):
        for batch in (1, 1, 2, 2, 3, 3):
            compiled(torch.randn(batch, 4)).sum().backward()
    assert graphs.reported() == [True, False] * 3
