"""The option `log` with the real wandb, MLflow and trackio. Each writes to a local folder."""

import json
import struct

import pytest
import torch
from incident_jobs import fit, gradient_norm, huge_inputs, nan_input, regressor

import tensortap as tt

STEPS = 45
pytestmark = pytest.mark.filterwarnings("ignore", "error:tensortap. log")


def train(run, log, after_step=lambda _step, _loss: None):
    """Returns the gradient norm of each step."""
    model, norms = regressor(), []
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with tt.attach(model, run, optimizer=optimizer, log=log, on_nonfinite="skip") as hook:
        for step in range(STEPS):
            (loss,) = fit(model, optimizer, hook, [step], {30: huge_inputs, 40: nan_input})
            norms.append(gradient_norm(model))
            after_step(step, loss)
    return norms


def assert_logged(rows, norms):
    """`rows` has the metrics by step."""
    logged = [float(rows[step]["vitals/grad_norm"]) for step in range(STEPS)]
    assert logged == pytest.approx(norms, rel=1e-5, nan_ok=True)
    assert (rows[30]["incidents/spike"], rows[40]["incidents/nonfinite"]) == (30, 40)


def read_wandb(path):
    """An offline run is a LevelDB log: a header, then records in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces, rows = path.read_bytes(), 7, b"", {}
    while at + 7 <= len(data):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
            continue
        _checksum, size, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # A whole record, or the last piece of one.
            items, pieces = Record.FromString(pieces).history.item, b""
            row = {one.key or one.nested_key[0]: json.loads(one.value_json) for one in items}
            rows |= {row["_step"]: row} if row else {}
    return rows


@pytest.mark.parametrize("offset", [None, 0, 1], ids=["no step", "the same step", "from 1"])
def test_wandb_drops_neither_our_metrics_nor_the_users(run, tmp_path, monkeypatch, offset):
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    def log_own(step, loss):
        wandb.log({"own": loss}, step=None if offset is None else step + offset)

    with wandb.init(dir=tmp_path):
        norms = train(run, wandb.log, log_own)
    rows = read_wandb(next(tmp_path.glob("wandb/offline-run-*/*.wandb")))
    assert_logged(rows, norms)
    assert sum("own" in row for row in rows.values()) == STEPS


def test_mlflow(run, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/mlflow.db")
    with mlflow.start_run() as started:
        norms = train(run, mlflow.log_metrics)
    rows = {step: {} for step in range(STEPS)}
    for name in ("vitals/grad_norm", "incidents/spike", "incidents/nonfinite"):
        for metric in mlflow.MlflowClient().get_metric_history(started.info.run_id, name):
            assert name not in rows[metric.step]
            rows[metric.step][name] = metric.value
    assert_logged(rows, norms)


def test_trackio(run, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKIO_DIR", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import trackio
    from trackio.sqlite_storage import SQLiteStorage

    trackio.init("test", name="run")
    norms = train(run, trackio.log)
    trackio.finish()
    rows = SQLiteStorage.get_logs("test", "run")
    assert [row["step"] for row in rows] == list(range(STEPS))
    assert_logged(rows, norms)
