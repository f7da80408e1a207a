"""Reductions from end to end, against NumPy in float64. tests/cpp/stats has each kernel path."""

import numpy as np
import pytest
import torch
from support import RAW, TEN, assert_statistics
from torch import nn

import tensortap as tt

NAN, INF = float("nan"), float("inf")


def recorded(run, tensor, reductions):
    model = nn.Identity()
    config = tt.ReductionConfig(reductions) if reductions else RAW
    with tt.attach(model, run, reduction_config=config, watch=False):
        model(tensor)
    return tt.create_trial(run).tensor("Identity_0/output_0")


CASES = {
    "some non-finite": lambda: torch.tensor([1, NAN, -INF, 0, 3, INF, -2.5]),
    "only nan": lambda: torch.full((5,), NAN),
    "bfloat16 1e30": lambda: torch.tensor([1e30, -3e30, 2e30], dtype=torch.bfloat16),
    "float16 past its range": lambda: torch.full((10_000,), 100.0, dtype=torch.float16),
    "float8": lambda: torch.randn(100).to(torch.float8_e5m2),
    "int8": lambda: torch.tensor([-1, -128, 127], dtype=torch.int8),
    "token ids": lambda: torch.randint(50_257, (4, 128)),
    "bool": lambda: torch.rand(100) > 0.3,
    "empty": lambda: torch.empty(0, 3),
    "0-d": lambda: torch.tensor(2.5),
    "narrow": lambda: 1e4 + 1e-2 * torch.randn(100_000),
    "strided": lambda: torch.randn(50, 60)[::3, 5::2],
    "expanded": lambda: torch.randn(7, 1).expand(7, 9),
    "channels last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "several threads": lambda: torch.randn(3_000_001).relu(),
}


@pytest.mark.parametrize("reductions", [TEN, None], ids=["stored", "from raw"])
@pytest.mark.parametrize("case", CASES)
def test_the_ten_statistics(run, case, reductions):
    tensor = CASES[case]()
    saved = recorded(run, tensor, reductions)
    assert saved.shape(0) == tensor.shape
    assert_statistics({name: saved.reduction_value(0, name) for name in TEN}, tensor.double())
    assert isinstance(saved.reduction_value(0, "zeros"), int)


def test_a_complex_tensor_counts_by_magnitude(run):
    tensor = torch.randn(100, dtype=torch.complex128)
    saved = recorded(run, tensor, TEN).reduction_values(0)
    assert saved["mean"] == pytest.approx(np.abs(tensor.numpy()).mean(), rel=1e-9)


def test_the_other_reductions(run):
    tensor = 1 + torch.randn(3, 7)
    tensor[:, 2] = 0
    x = tensor.double().numpy()
    expected = {
        "sum": x.sum(),
        "variance": x.var(ddof=1),
        "prod": 0,
        "median": np.median(x),
        "dead_units": 1 / 7,
        "abs_mean": np.abs(x).mean(),
        "abs_std": np.abs(x).std(ddof=1),
        "abs_quantile99.9": np.percentile(np.abs(x), 99.9),
    }
    assert recorded(run, tensor, expected).reduction_values(0) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("size", [101, 2**24 + 1])
def test_quantiles_are_exact(run, size):
    tensor = torch.randn(size)
    names = ["quantile25", "quantile75", "quantile90"]
    expected = np.percentile(tensor.double().numpy(), [25, 75, 90])
    saved = recorded(run, tensor, names).reduction_values(0)
    assert list(saved.values()) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("outlier", [None, 1e6])
def test_a_histogram_shows_a_narrow_bulk(run, outlier):
    tensor = 1 + 0.005 * torch.randn(10_000)
    tensor[0] = outlier or 1
    edges, counts = recorded(run, tensor, ["histogram"]).histogram(0)
    assert edges.nbytes + counts.nbytes <= 1024
    assert counts.tolist() == np.histogram(tensor.double().numpy(), edges)[0].tolist()
    assert counts.sum() == 10_000
    assert counts.max() < 2_000


def test_a_sparse_gradient_counts_as_its_dense_form(run):
    model = nn.Embedding(50, 4, sparse=True)
    with tt.attach(model, run):
        model(torch.tensor([3, 7, 3])).square().sum().backward()
    gradient = tt.create_trial(run).tensor("gradient/weight")
    assert gradient.shape(0) == (50, 4)
    assert_statistics(gradient.reduction_values(0), model.weight.grad.to_dense())


@pytest.mark.parametrize("shape", [(6, 7), (2, 3, 4, 5)])
def test_norms_of_a_raw_value_equal_the_stored_ones(tmp_path, shape):
    tensor = torch.randn(shape)
    stored, raw = recorded(tmp_path / "a", tensor, TEN), recorded(tmp_path / "b", tensor, None)
    for name, order in (("l1", 1), ("l2", 2)):
        assert raw.reduction_value(0, name) == stored.reduction_value(0, name)
        expected = np.linalg.norm(tensor.double().numpy().ravel(), order)
        assert raw.reduction_value(0, name) == pytest.approx(expected, rel=1e-5)
