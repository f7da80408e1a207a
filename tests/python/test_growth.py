"""Models whose size could make the work or the files grow faster than they do."""

import numpy as np
import pytest
import torch
from support import EVERY_STEP, RAW, TEN, assert_equal, assert_statistics
from torch import nn

import tensortap as tt
from tensortap._record import modules


class Experts(nn.ModuleList):
    def forward(self, x):
        self.outputs = [expert(x) for expert in self]
        return sum(self.outputs)


def test_a_module_shared_by_many_experts_takes_linear_room(tmp_path):
    sizes = {}
    for count in (30, 300):
        activation, run = nn.GELU(), tmp_path / str(count)
        model = Experts(nn.Sequential(nn.Linear(4, 4), activation) for _ in range(count))
        with tt.attach(model, run, reduction_config=RAW):
            model(torch.ones(2, 4)).sum().backward()
        sizes[count] = sum(path.stat().st_size for path in run.iterdir())
    assert sizes[300] < 12 * sizes[30]
    trial = tt.create_trial(run)
    assert_equal(trial.tensor("217.1_217/output_0").value(0), model.outputs[217])
    assert trial.tensor("gradient/217.1_217/output_0").name == "gradient/0.1_217/output_0"
    assert not trial.has_tensor("217.1_300/output_0")


def test_blocks_that_refer_to_earlier_ones_have_few_paths_and_the_usual_names(run):
    blocks = []
    for _ in range(60):  # There are trillions of paths to the first.
        blocks.append(nn.ModuleDict({"fc": nn.Linear(2, 2), "skips": nn.ModuleList(blocks[-2:])}))
    model = nn.ModuleList(blocks)
    assert len(list(modules.walk(model))) < 200 * len(list(model.modules()))
    with tt.attach(model, run, include_collections=["weights", "biases"]):
        blocks[0].fc(torch.ones(2))
    assert set(tt.create_trial(run).tensor_names()) == {
        name for name, _ in model.named_parameters()
    }


def test_dict_keys_that_change_keep_their_values_apart(run):
    model = nn.Identity()
    with tt.attach(model, run, save_config=EVERY_STEP, reduction_config=RAW):
        for step in range(3):
            model({f"image{key}": torch.tensor(key + step / 4) for key in range(10 * step, 40)})
    values = tt.create_trial(run).tensor("Identity_0/output_image15").values()
    assert values == {0: 15, 1: 15.25}


def test_many_models_each_have_their_gradients(run):
    models = [nn.Linear(2, 2) for _ in range(100)]
    with tt.Hook(run, reduction_config=RAW) as hook:
        for number, model in enumerate(models):
            hook.register_module(model, f"model{number}")
        sum(model(torch.randn(2)).sum() for model in models).backward()
    trial = tt.create_trial(run)
    for number, model in enumerate(models):
        assert_equal(trial.tensor(f"gradient/model{number}.weight").value(0), model.weight.grad)


@pytest.mark.parametrize(
    ("base", "shape"), [((300,), (300, 300)), ((1, 1), (300, 300)), ((5, 1, 7), (5, 2000, 7))]
)
def test_an_expanded_view_has_the_statistics_of_its_copy(run, base, shape):
    x = torch.randn(base).relu().index_fill(-1, torch.tensor([0]), 0.5)
    x = x.expand(shape)
    config = tt.ReductionConfig([*TEN, "histogram", "dead_units", "abs_std"])
    with tt.attach(model := nn.Identity(), run, save_config=EVERY_STEP, reduction_config=config):
        model(x), model(x.clone())
    recorded = tt.create_trial(run).tensor("Identity_0/output_0")
    assert recorded.shape(0) == x.shape
    assert_statistics(recorded.reduction_values(0), x)
    assert recorded.reduction_values(0) == pytest.approx(recorded.reduction_values(1), rel=1e-4)
    edges, counts = recorded.histogram(0)
    assert counts.tolist() == np.histogram(x.double(), edges)[0].tolist()


@pytest.mark.parametrize("watch", ["light", "full"])
def test_an_expanded_view_costs_its_storage_and_not_its_size(run, watch):
    x = torch.tensor([1.0, 0.0]).expand(10**15, 2)  # Reading each element would take days.
    with tt.attach(model := nn.Identity(), run, watch=watch):
        model(x), model(x)
    assert tt.create_trial(run).tensor("Identity_0/output_0").reduction_value(0, "zeros") == 10**15
