"""The command's export."""

import csv
import zipfile
from urllib.parse import quote

import numpy as np
import pyarrow.parquet
import pytest
import torch
from command import tensortap
from support import EVERY_STEP, reference, run_python
from torch import nn

import tensortap as tt

HOSTILE = ['=HYPERLINK("x"),1', "../../outside"]
INPUTS = [[[-1.0, 2.0], [-3.0, 4.0]], [[5.0, 6.0], [0.0, 0.5]]]


@pytest.fixture
def recorded(run):
    model = nn.ReLU()
    with tt.attach(model, run, save_config=EVERY_STEP) as hook:
        for step, x in enumerate(INPUTS):
            model(torch.tensor(x))
            hook.save_scalar(HOSTILE[0], [0.25, float("nan")][step])
            hook.save_tensor(HOSTILE[1], np.arange(3) + step)
    return run


def assert_relu_rows(rows):
    relu = [row for row in rows if row["layer"] == "ReLU"]
    assert [(row["mode"], int(row["step"])) for row in relu] == [("TRAIN", 0), ("TRAIN", 1)]
    for row, x in zip(relu, INPUTS, strict=True):
        for name, expected in reference(np.maximum(x, 0)).items():
            assert float(row[name]) == pytest.approx(expected, rel=1e-6)
    assert [float(row["dead_units"]) for row in relu] == [0.5, 0]


def test_csv(recorded):
    tensortap("export", "--csv", recorded)
    with (recorded / "export.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert_relu_rows(rows)
    scalars = [
        (row["tensor"], row["value"], row["isnan"]) for row in rows if row["kind"] == "scalar"
    ]
    assert scalars == [(f"'{HOSTILE[0]}", "0.25", "0"), (f"'{HOSTILE[0]}", "nan", "1")]


def test_parquet(recorded, tmp_path):
    tensortap("export", recorded, "--parquet", tmp_path / "a.parquet")
    table = pyarrow.parquet.read_table(tmp_path / "a.parquet")
    assert_relu_rows(table.to_pylist())
    assert set(table["tensor"].to_pylist()) == {"ReLU_0/output_0", *HOSTILE}
    assert table.schema.field("zeros").type == "int64"


def test_parquet_without_pyarrow_says_what_to_install(recorded):
    before = set(recorded.iterdir())
    code = """
        import sys
        from tensortap._cli import main
        sys.modules["pyarrow"] = None
        sys.exit(main(["export", sys.argv[1], "--parquet"]))
    """
    result = run_python(code, recorded)
    assert (result.returncode, "pip install pyarrow" in result.stderr) == (2, True)
    assert set(recorded.iterdir()) == before


def test_npz_holds_raw_values_under_keys_that_are_no_paths(recorded, tmp_path):
    path = tmp_path / "a.npz"
    tensortap("export", recorded, "--npz", path)
    with np.load(path, allow_pickle=False) as arrays:
        assert arrays[f"{quote(HOSTILE[1], safe='')}:raw:1"].tolist() == [1, 2, 3]
        assert arrays["ReLU_0%2Foutput_0:max"].tolist() == [4, 6]
        assert arrays["ReLU_0%2Foutput_0:mode"].tolist() == ["TRAIN", "TRAIN"]
    with zipfile.ZipFile(path) as archive:
        assert not any("/" in name for name in archive.namelist())


def test_tensorboard(recorded):
    tensortap("export", "--tensorboard", recorded)
    assert list((recorded / "tensorboard" / "train" / "max").glob("*tfevents*"))


def test_a_file_is_replaced_only_with_force(recorded, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("mine")
    assert "--force" in tensortap("export", recorded, "--csv", path, status=2).stderr
    assert path.read_text() == "mine"
    tensortap("export", recorded, "--csv", path, "--force", "--regex", "ReLU")
    assert len(path.read_text().splitlines()) == 1 + len(INPUTS)
