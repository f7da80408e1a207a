"""The reduction `sketch`, against its definition written out in NumPy."""

import numpy as np
import pytest
import torch
from support import EVERY_STEP, LAYOUTS, SKETCH, assert_sketch, sketch_of, with_outliers

import tensortap as tt


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int32], ids=str
)
def test_any_dtype_and_layout(run, dtype):
    values = with_outliers().nan_to_num(0, 0, 0) if dtype is torch.int32 else with_outliers()
    values = values.repeat(2, 1, 1, 1).to(dtype)
    with tt.Hook(run, save_config=EVERY_STEP, reduction_config=SKETCH) as hook:
        for layout in LAYOUTS.values():
            hook.observe("x", layout(values))
            hook.step()
    for step, layout in enumerate(LAYOUTS.values()):
        assert_sketch(tt.create_trial(run).tensor("x"), step, layout(values.double()).numpy())


def test_a_sparse_tensor_and_a_raw_value_have_the_sketch_of_the_dense_one(run):
    values = torch.randn(40, 7, 30) * (torch.rand(40, 7, 1) < 0.2)
    with tt.Hook(run, reduction_config=SKETCH) as hook:
        hook.observe("coo", values.to_sparse())
        hook.observe("hybrid", values.to_sparse(2))
        hook.observe("csr", values.view(40, -1).to_sparse_csr())
        hook.save_tensor("raw", values)
    for name in ("coo", "hybrid", "csr", "raw"):
        assert_sketch(tt.create_trial(run).tensor(name), 0, values.double().numpy())


@pytest.mark.parametrize("size", [100, 5000, 3_000_000])
@pytest.mark.parametrize("kind", ["constant", "random", "one column", "one element"])
def test_the_length_of_a_sketch_is_that_of_its_tensor(kind, size):
    index = np.arange(size)
    values = {
        "constant": np.ones(size),
        "random": np.random.default_rng(0).normal(size=size),
        "one column": 1.0 * (index % 256 == 3),
        "one element": 1.0 * (index == 77),
    }[kind]
    assert np.linalg.norm(sketch_of(values)) == pytest.approx(np.linalg.norm(values), rel=0.15)


def test_a_sketch_has_no_absolute_form():
    with pytest.raises(tt.TensortapError, match="no 'abs_' form"):
        tt.ReductionConfig(["abs_sketch"])
