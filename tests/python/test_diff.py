"""diff finds the first tensor at which two runs part."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from support import EVAL, EVERY_STEP, RAW, mlp, train
from test_libtorch import TOKENS, Net, backward, record_in_cpp
from torch import nn

import tensortap as tt

BOTH = pytest.mark.parametrize("reductions", [None, RAW], ids=["summaries", "raw"])


def record(path, model=None, *, seed=0, steps=4, fault=None, **options):
    """`fault` is called with the model before step 2."""
    torch.manual_seed(seed)
    model = model or mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with tt.attach(model, path, optimizer=optimizer, **{"save_config": EVERY_STEP, **options}):
        train(model, 2, optimizer)
        if fault:
            fault(model)
        train(model, steps - 2, optimizer)
    return path


def place(difference):
    return difference.step, difference.layer, difference.call, difference.tensor


@BOTH
def test_two_seeds_part_at_the_first_weight_and_one_seed_nowhere(tmp_path, reductions):
    a, same, other = (
        record(tmp_path / str(i), seed=seed, reduction_config=reductions)
        for i, seed in enumerate([0, 0, 1])
    )
    assert tt.diff(a, tt.create_trial(same)) is None
    assert place(tt.diff(str(a), other)) == (0, "0", None, "0.weight")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(None, None), (RAW, RAW), (RAW, None), (RAW, tt.ReductionConfig("quantile90"))],
)
def test_a_fault_in_one_layer_is_named_before_what_it_spoils(tmp_path, ours, theirs):
    def fault(model):
        model[1].forward = lambda x: x.relu() * 1.01

    a = record(tmp_path / "a", reduction_config=ours)
    b = record(tmp_path / "b", reduction_config=theirs, fault=fault)
    assert place(tt.diff(a, b)) == place(tt.diff(b, a)) == (2, "1", 0, "1_0/output_0")
    assert tt.diff(a, b, rtol=0.5, atol=0.01) is None


def test_the_second_call_of_a_shared_layer_is_told_from_the_first(tmp_path):
    class Twice(nn.Sequential):
        def forward(self, shift):
            return self[0](self[0](torch.ones(2)) + shift)

    model = Twice(nn.Linear(2, 2)).eval()
    for name, shift in (("a", 0), ("b", 1)):
        with tt.attach(model, tmp_path / name):
            model(shift)
    difference = tt.diff(tmp_path / "a", tmp_path / "b")
    assert (*place(difference), difference.mode) == (0, "0", 1, "0_1/output_0", EVAL)


def saved(path, *values):
    with tt.Hook(path) as hook:
        for value in values:
            hook.save_tensor("x", value)
            hook.step()
    return path


NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("ours", "theirs", "evidence"),
    [
        ([1.0, 2.0, 4.0], [2.0, 1.0, 4.0], "2 of its 3 values differ, most at [0]: 1 against 2"),
        ([[1.0, 2.0]], [[1.0], [2.0]], "shape is (1, 2) against (2, 1)"),
        ([1.0, NAN], [1.0, 3.0], "nan against 3"),
        (INF, -INF, "inf against -inf"),
        (2**60, 2**60 + 1, f"{2**60} against {2**60 + 1}"),
        ([NAN, -INF, 1.0], [NAN, -INF, 1.00001], None),
        ([], [], None),
    ],
)
def test_raw_values_are_compared_element_by_element(tmp_path, ours, theirs, evidence):
    difference = tt.diff(saved(tmp_path / "a", 0.0, ours), saved(tmp_path / "b", 0.0, theirs))
    if evidence is None:
        assert difference is None
    else:
        assert difference.step == 1
        assert evidence in difference.message


def test_a_mean_near_zero_is_judged_by_the_size_of_the_elements(tmp_path):
    for name, values in (("a", [-100.0, 100.0]), ("b", [-100.0, 100.001])):
        with tt.attach(model := nn.Identity(), tmp_path / name):
            model(torch.tensor(values))
    assert tt.diff(tmp_path / "a", tmp_path / "b") is None
    assert tt.diff(tmp_path / "a", tmp_path / "b", rtol=1e-6).tensor == "Identity_0/input_0"


def test_what_only_one_run_has_is_reported(tmp_path):
    a = record(tmp_path / "a")
    more = tt.diff(a, record(tmp_path / "more", include_regex="^2_0/input"))
    assert (more.tensor, more.only_in_a) == ("2_0/input_0", ())
    assert "2_0/input_0" in more.only_in_b
    longer = tt.diff(a, record(tmp_path / "longer", steps=7, save_config=None))
    assert (longer.step, longer.tensor) == (4, None)
    assert "longer has train steps 4 to 6" in longer.message
    assert tt.diff(a, record(tmp_path / "sparser", save_config=None)) is None


def test_a_port_may_rename_the_root_and_return_a_dict(tmp_path):
    class Port(nn.Sequential):
        def forward(self, x):
            return {"logits": super().forward(x) * self.scale}

    original = mlp()
    port = Port(*copy.deepcopy(original))
    for name, model, scale in (("a", original, 1), ("same", port, 1), ("wrong", port, 2)):
        model.scale = scale
        with tt.attach(model.eval(), tmp_path / name):
            model(torch.ones(4))
    assert tt.diff(tmp_path / "a", tmp_path / "same") is None
    assert tt.diff(tmp_path / "a", tmp_path / "wrong").tensor == "Sequential_0/output_0"


def test_other_kernels_agree_until_the_tolerance_is_zero(tmp_path):
    """Stands for a second machine: torch's kernels for a processor without vector units."""
    code = """if True:
        import sys, torch, tensortap as tt
        from torch import nn
        model = nn.Sequential(nn.Identity(), nn.LayerNorm(500), nn.Softmax(-1)).eval()
        raw = tt.ReductionConfig(save_raw_tensor=True)
        with tt.attach(model, sys.argv[1], reduction_config=raw):
            model((torch.arange(2000).reshape(4, 500) * 37 % 101) / 8)
    """
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("torch has one set of kernels for this processor")
    environment = {**os.environ, "ATEN_CPU_CAPABILITY": "default"}
    subprocess.run([sys.executable, "-c", code, tmp_path / "plain"], env=environment, check=True)
    model = nn.Sequential(nn.Identity(), nn.LayerNorm(500), nn.Softmax(-1)).eval()
    with tt.attach(model, tmp_path / "vector", reduction_config=RAW):
        model((torch.arange(2000).reshape(4, 500) * 37 % 101) / 8)
    assert tt.diff(tmp_path / "plain", tmp_path / "vector", atol=1e-6) is None
    assert tt.diff(tmp_path / "plain", tmp_path / "vector", rtol=0, atol=0).layer in ("1", "2")


def test_a_compiled_model_agrees_with_the_eager_one_until_a_layer_differs(tmp_path):
    def compiled(fault=None):
        torch.manual_seed(0)
        model = mlp()
        if fault:
            model[1].forward = fault
        model.forward = torch.compile(model.forward, backend="aot_eager")
        return model

    options = {"reduction_config": RAW}
    torch.manual_seed(0)
    eager = record(tmp_path / "eager", mlp(), **options)
    assert tt.diff(eager, record(tmp_path / "same", compiled(), **options)) is None
    wrong = tt.diff(eager, record(tmp_path / "wrong", compiled(torch.tanh), **options))
    assert (wrong.step, wrong.layer) == (0, "1")


def test_a_libtorch_port_agrees_until_a_layer_differs(tmp_path):
    net = Net()
    cpp = record_in_cpp(net, tmp_path)
    for name, eps in (("same", 1e-5), ("wrong", 1e-2)):
        model, criterion = copy.deepcopy(net), nn.MSELoss()
        model.norm.eps = eps
        with tt.attach(model, tmp_path / name, save_all=True) as hook:
            hook.register_loss(criterion)
            backward(model, criterion)
            hook.save_tensor("tokens", TOKENS)
    assert tt.diff(tmp_path / "same", cpp) is None
    assert place(tt.diff(tmp_path / "wrong", cpp)) == (0, "norm", 0, "norm_0/output_0")


def test_mistakes_are_named(tmp_path):
    a = record(tmp_path / "a", save_config=tt.SaveConfig(save_steps=[0]))
    b = record(tmp_path / "b", save_config=tt.SaveConfig(save_steps=[1]))
    with pytest.raises(tt.TensortapError, match="no tensor at the same step"):
        tt.diff(a, b)
    with pytest.raises(tt.TensortapError, match="rtol must be finite and 0 or more"):
        tt.diff(a, a, rtol=-1)
    with pytest.raises(tt.TensortapError, match="b must be a Trial or the path"):
        tt.diff(a, None)
