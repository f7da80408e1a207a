"""`Trial.table`, and the engines that read it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from command import tensortap
from support import EVAL, EVERY_STEP, TEN, assert_statistics, reference, run_python
from torch import nn

import tensortap as tt
from tensortap._query import table as table_module

STEPS = 700


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Identity() for _ in range(24))

    def forward(self, rows):
        for layer, row in zip(self.layers, rows, strict=False):
            layer(row)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A run that is large enough to be sorted, and the arrays that went into it."""
    run, model, random = tmp_path_factory.mktemp("table"), Layers(), np.random.default_rng(0)
    arrays = {}
    config = tt.ReductionConfig([*TEN, "median", "abs_min", "histogram"])
    with tt.attach(
        model, run, save_config=EVERY_STEP, reduction_config=config, watch=False
    ) as hook:
        for step in range(STEPS):
            # The shapes vary, and the last layers run only at some steps.
            rows = random.normal(size=(24 - 4 * (step % 3 > 0), 2, 3 + step % 4)).astype(np.float32)
            rows[5, 0, 0] = [0, np.nan, np.inf, 1][step % 4]
            model(torch.from_numpy(rows))
            hook.save_scalar("lr", step / 8)
            arrays |= {(f"layers.{i}_0/output_0", step): row for i, row in enumerate(rows)}
            if step % 100 == 99:
                model.eval()(torch.full((1, 2), float(step)))
                model.train()
    return tt.create_trial(run), arrays


def test_each_cell_is_what_numpy_gives(recorded):
    trial, arrays = recorded
    table = trial.table(collection="outputs")
    assert table.names == [f"layers.{i}_0/output_0" for i in range(24)]
    assert table.steps == list(range(STEPS))
    assert table.reductions == [*TEN, "median", "abs_min"]
    assert (table["l2"].shape, table["l2"].dtype) == ((24, STEPS), np.float64)
    for row, name in enumerate(table.names):
        for step in range(row % 5, STEPS, 5):
            cell = {one: table[one][row, step] for one in (*table.reductions, "numel")}
            if (values := arrays.get((name, step))) is None:
                assert np.isnan(list(cell.values())).all()
                continue
            assert_statistics(cell, values)
            finite = values[np.isfinite(values)].astype(np.float64)
            assert (cell["numel"], cell["abs_min"]) == (values.size, np.abs(finite).min())
            assert cell["median"] == pytest.approx(np.median(finite))


def test_single_values_read_as_the_table_does(recorded):
    trial, arrays = recorded
    name = "layers.22_0/output_0"
    tensor = trial.tensor(name)
    assert tensor.steps() == list(range(0, STEPS, 3))
    for step in (0, 351, 699):
        assert_statistics(tensor.reduction_values(step), arrays[name, step])
        edges, counts = tensor.histogram(step)
        assert counts.tolist() == np.histogram(arrays[name, step], edges)[0].tolist()
    assert len(trial.tensor_names(step=1, collection="outputs")) == 20


def test_filters(recorded):
    trial, _ = recorded
    table = trial.table(regex=r"layers\.2[23]", steps=range(2, 10**15, 2), reductions="l2")
    assert table.names == ["layers.22_0/output_0", "layers.23_0/output_0"]
    assert (table.steps, table.reductions) == (list(range(6, STEPS, 6)), ["l2"])
    assert trial.table(steps=np.array([9, 3, 3, 5000])).steps == [3, 9]
    assert trial.table(steps=4).steps == [4]
    assert trial.table(steps=[])["l2"].shape == (25, 0)
    assert trial.table(regex="absent")["l2"].shape == (0, 0)

    evaluations = trial.table(mode=EVAL)
    assert evaluations["mean"].tolist() == [list(range(99, STEPS, 100))]
    assert evaluations["global_step"].tolist() == [list(range(100, 707, 101))]
    assert trial.table(mode="global", regex="layers.0").steps == list(range(707))


def test_a_raw_value_gives_any_reduction(recorded):
    table = recorded[0].table(regex="lr")
    expected = [[step / 8 for step in range(STEPS)]]
    assert "value" in table
    assert table["value"].tolist() == table["quantile10"].tolist() == expected


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda trial: trial.table()["l3"], ValueError, "Did you mean 'l"),
        (lambda trial: trial.table(reductions=["histogram"]), ValueError, "not a single number"),
        (lambda trial: trial.table(regex="layers")["prod"], LookupError, "the run has min, max"),
        (lambda trial: trial.table(regex="layers", reductions="prod"), LookupError, "Add it to"),
        (lambda trial: trial.table(worker="worker_9"), LookupError, "no worker 'worker_9'"),
        (lambda trial: trial.table(collection="wieghts"), LookupError, "Did you mean 'weights'"),
        (lambda trial: trial.table(steps=[0.5]), TypeError, "whole number"),
        (lambda trial: trial.table()[0], TypeError, "must be a string"),
    ],
)
def test_mistakes_are_explained(recorded, mistake, error, message):
    with pytest.raises(error, match=message) as raised:
        mistake(recorded[0])
    assert isinstance(raised.value, tt.TensortapError)


def test_engines_take_it_as_an_arrow_stream(recorded):
    trial, arrays = recorded
    table = trial.table(collection="outputs", steps=range(100, 400))
    expected = {key: reference(one)["l2"] for key, one in arrays.items() if 100 <= key[1] < 400}
    # Pandas takes a stream since version 3, which Python 3.10 cannot install.
    from_arrow = getattr(pd.DataFrame, "from_arrow", lambda stream: pa.table(stream).to_pandas())
    for rows in (
        duckdb.sql('SELECT tensor, step, l2 FROM "table"').fetchall(),
        pl.DataFrame(table).select("tensor", "step", "l2").rows(),
        from_arrow(table)[["tensor", "step", "l2"]].to_numpy().tolist(),
    ):
        assert len(rows) == len(expected)
        assert {(name, step): l2 for name, step, l2 in rows} == pytest.approx(expected, rel=1e-5)
    first = pa.table(trial.table(steps=1)).to_pylist()
    assert {(row["tensor"] == "lr", row["value"]) for row in first} == {
        (False, None),
        (True, 1 / 8),
    }
    assert pa.table(trial.table(regex="absent")).num_rows == 0


def test_a_dataset_is_partitioned_by_mode_and_worker(recorded, tmp_path):
    trial, arrays = recorded
    folder = tmp_path / "set"
    tensortap("export", trial.path, "--dataset", folder, "--collection", "outputs")
    query = f"SELECT mode, worker, count(*), max(max) FROM '{folder}/*/*/*.parquet' GROUP BY ALL"
    largest = max(reference(one)["max"] for one in arrays.values())
    assert sorted(duckdb.sql(query).fetchall()) == [
        ("EVAL", "worker_0", 7, 699),
        ("TRAIN", "worker_0", len(arrays), largest),
    ]
    assert "add --force" in tensortap("export", trial.path, "--dataset", folder, status=2).stderr
    tensortap("export", trial.path, "--dataset", folder, "--mode", "eval", "--force")
    assert pl.read_parquet(folder, hive_partitioning=True).height == 7
    (tmp_path / "mine.txt").touch()
    refused = tensortap("export", trial.path, "--dataset", tmp_path, "--force", status=2)
    assert "no part of a dataset" in refused.stderr


def test_workers_are_chosen_and_merged(run, monkeypatch):
    shards = np.random.default_rng(0).normal(size=(3, 2, 8)).astype(np.float32)
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank, batches in enumerate(shards):
        monkeypatch.setenv("RANK", str(rank))
        model, config = nn.Identity(), tt.ReductionConfig([*TEN, "median"])
        with tt.attach(model, run, save_config=EVERY_STEP, reduction_config=config) as hook:
            for batch in batches:
                model(torch.from_numpy(batch))
                if rank == 2:
                    hook.save_scalar("last_stage", 7)
    trial = tt.create_trial(run)
    assert trial.table()["max"].tolist() == [shards[0].max(axis=1).tolist(), [7, 7]]
    np.testing.assert_array_equal(
        trial.table(worker="worker_1")["max"], [shards[1].max(axis=1), [np.nan] * 2]
    )
    merged = trial.table(worker="all")
    assert "median" not in merged
    assert merged["numel"].tolist() == [[24, 24], [1, 1]]
    assert_statistics({name: merged[name][0, 1] for name in TEN}, shards[:, 1])
    assert set(pa.table(merged)["worker"].to_pylist()) == {"all"}
    with pytest.raises(ValueError, match="'median' cannot be merged"):
        merged["median"]


def test_a_table_keeps_the_steps_that_it_was_made_with(run, monkeypatch):
    monkeypatch.setattr(table_module, "_MOST_BYTES_READ_EARLY", 0)
    with tt.Hook(run) as hook:
        for step in range(4):
            hook.save_scalar("x", step)
            hook.step()
            if step == 1:
                hook.flush()
                trial = tt.create_trial(run)
                early, unread = trial.table(), trial.table()
    assert (trial.table().steps, early["value"].tolist()) == ([0, 1, 2, 3], [[0, 1]])
    with tt.Hook(run, resume_from_step=1) as hook:
        hook.save_scalar("x", 9)
    assert trial.table()["value"].tolist() == [[0, 9]]
    with pytest.raises(OSError, match=r"resumed or overwritten.*table\(\) again"):
        unread["value"]


def test_several_threads_read_one_live_trial(run):
    with tt.Hook(run) as hook:
        hook.save_scalar("x", 0)
        hook.step()
        hook.flush()
        trial, done = tt.create_trial(run), threading.Event()

        def read():
            while not done.is_set():
                table = trial.table(regex="^x$")
                assert table["value"].tolist() == [table.steps]
                assert trial.tensor("x").value(table.steps[-1]) == table.steps[-1]

        with ThreadPoolExecutor(3) as threads:
            readers = [threads.submit(read) for _ in range(3)]
            try:
                for step in range(1, 150):
                    hook.save_scalar("x", step)
                    hook.step()
                    hook.flush()
            finally:
                done.set()
            for reader in readers:
                reader.result()


def test_a_damaged_byte_costs_one_chunk_and_no_value_is_wrong(recorded, tmp_path):
    trial, _ = recorded
    data = bytearray((trial.path / "worker_0.000000.tensortap").read_bytes())
    data[-len(data) // 3] ^= 1
    (tmp_path / "worker_0.000000.tensortap").write_bytes(data)
    with pytest.warns(tt.TensortapWarning, match="Up to 4096 values are lost, from TRAIN step"):
        table = tt.create_trial(tmp_path).table()
    lost = np.isnan(table["numel"]) & ~np.isnan(trial.table()["numel"])
    assert 0 < lost.sum() <= 4096
    np.testing.assert_array_equal(table["l2"][~lost], trial.table()["l2"][~lost])


def test_reading_while_python_exits_does_not_abort_it(recorded):
    code = """
    import atexit, sys, threading, time, tensortap as tt
    trial = tt.create_trial(sys.argv[1])
    def read():
        while True:
            trial.steps(), trial.tensor("lr").values(), trial.table(reductions="l2")
    threading.Thread(target=read, daemon=True).start()
    atexit.register(lambda: print(tt.diff(trial, sys.argv[1])))
    time.sleep(0.3)
    """
    result = run_python(code, recorded[0].path)
    assert (result.returncode, result.stdout, result.stderr) == (0, "None\n", "")


@pytest.mark.parametrize("lower_rank_is_open", [False, True])
def test_a_table_keeps_its_worker_when_a_lower_rank_appears(run, monkeypatch, lower_rank_is_open):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with tt.Hook(run) as hook:
        hook.save_tensor("x", np.full(3, 2.0))
    monkeypatch.setenv("RANK", "0")
    early = tt.Hook(run) if lower_rank_is_open else None
    trial = tt.create_trial(run)
    table = trial.table(reductions="l2")
    with early or tt.Hook(run) as hook:
        hook.save_tensor("x", np.ones(3))
    assert trial.table()["min"].tolist() == [[1]]
    assert table["min"].tolist() == [[2]]


def test_mistaken_steps_and_keys_are_explained(run):
    with tt.Hook(run) as hook:
        hook.save_tensor("x", np.ones(3))
    trial = tt.create_trial(run)
    with pytest.raises(TypeError, match="a range or a list"):
        trial.table(steps=slice(0, 3))
    with pytest.raises(ValueError, match=r"trial.steps\(\)\[-1\]"):
        trial.table(steps=[-1])
    with pytest.raises(ValueError, match=r"table.names.index\('x'\)"):
        trial.table()["x"]
    with pytest.raises(LookupError, match="raw values of one element"):
        trial.table()["value"]
    assert list(trial.table(reductions=["min", "max"])) == ["min", "max"]


def test_a_stray_file_that_is_named_like_a_piece_is_ignored(run):
    with tt.Hook(run) as hook:
        hook.save_tensor("x", np.ones(3))
    (run / "worker_0.000000.tensortap").rename(run / "worker_0.000000.tensortap.0-100000")
    (run / "worker_0.000000.tensortap.9000000000000-9000000000001").write_bytes(b"x")
    (run / "worker_0.000001.tensortap.9000000000000-9000000000001").write_bytes(b"x")
    assert tt.create_trial(run).table()["sum"].tolist() == [[3]]
