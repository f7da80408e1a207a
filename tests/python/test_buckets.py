"""Records to a bucket and reads from it, on a real S3 server on loopback."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from command import COMMAND, as_json, serving, tensortap
from s3_server import KEY, SECRET, TOKEN, S3Server
from support import EVERY_STEP, assert_statistics, mlp, run_python, train

import tensortap as tt
import tensortap.smdebug.pytorch as smd
from tensortap._arguments import Url
from tensortap._bucket.client import Bucket
from tensortap._bucket.upload import Uploader

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture(scope="module")
def server():
    server = S3Server()
    yield server
    server.stop()


@pytest.fixture
def s3(server, spools, monkeypatch):
    server.reset()
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    yield server
    kill_uploaders(spools)


@pytest.fixture
def spools(tmp_path, monkeypatch):
    (folder := tmp_path / "spools").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def uploaders(spools):
    """The processes that upload this test's spools."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if os.fsencode(spools / "tensortap-spool-") in path.read_bytes():
                found.append(int(path.parent.name))
    return found


def kill_uploaders(spools):
    for pid in uploaders(spools):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def spool_files(spools):
    return [path for path in spools.glob("tensortap-spool-*/*")]


def wait_until(condition, seconds=40):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def save(hook, steps, size=16, flush=False):
    for step in steps:
        hook.save_scalar("count", step)
        hook.save_tensor("x", np.full(size, step, np.float32))
        hook.step()
        assert not flush or hook.flush()


def assert_holds(place, steps, size=16):
    trial = tt.create_trial(place)
    assert trial.tensor("count").values() == {step: step for step in steps}
    values = trial.tensor("x").values()
    assert list(values) == list(steps)
    assert all(np.array_equal(value, np.full(size, step)) for step, value in values.items())


def test_a_run_reads_back_as_from_a_folder(s3, spools, run):
    url = s3.url("läufe/run #1")
    for place in (run, url):
        torch.manual_seed(0)
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with tt.attach(model, place, optimizer=optimizer, save_config=EVERY_STEP):
            train(model, 4, optimizer)
    remote, local = tt.create_trial(url + "/"), tt.create_trial(run)
    assert (remote.path, remote._run.state()) == (url, "finished")
    assert tt.diff(local, url, rtol=0, atol=0) is None
    assert remote.tensor_names() == local.tensor_names()
    np.testing.assert_array_equal(remote.table()["l2"], local.table()["l2"])
    for ours, theirs in zip(
        *(t.tensor("0.weight").histogram(3) for t in (remote, local)), strict=True
    ):
        np.testing.assert_array_equal(ours, theirs)
    assert tt.create_trial(Path(url)).steps() == [0, 1, 2, 3]  # pathlib drops one slash.
    wait_until(lambda: not uploaders(spools))
    assert not list(spools.glob("tensortap-*"))


def test_every_command_takes_a_url(s3, tmp_path, monkeypatch):
    url = s3.url("runs/a")
    with tt.Hook(url) as hook:
        save(hook, range(3))
    monkeypatch.chdir(tmp_path)
    before = s3.objects()
    assert [one["steps"] for one in as_json("ls", url)["tensors"]] == [3, 3]
    assert as_json("show", url, "count")["steps"][2]["value"] == 2
    assert as_json("check", url)["findings"] == []
    assert as_json("diff", url, url)["difference"] is None
    assert as_json("report", url)["written"] == ["a-report.html"]
    with serving(url) as address:
        connection = http.client.HTTPConnection(urlsplit(address).netloc)
        connection.request("GET", "/runs/0/details?name=count")
        details = json.load(connection.getresponse())
        connection.close()
    assert details["worker_0"]["train"]["curves"]["value"]["steps"] == [0, 1, 2]
    tensortap("export", url, "--parquet", "--tensorboard", "--npz")
    assert pq.read_table("a-export.parquet").num_rows == 6
    assert list(Path("a-tensorboard").rglob("*tfevents*"))
    assert s3.objects() == before

    tensortap("export", url, "--csv", s3.url("a.csv"), "--dataset", s3.url("set"))
    assert len(s3.get("a.csv").splitlines()) == 7
    assert pq.read_table(s3.download("set", tmp_path / "set")).num_rows == 6
    assert "add --force" in tensortap("export", url, "--csv", s3.url("a.csv"), status=2).stderr
    assert "runs in its folders 'a'" in tensortap("ls", s3.url("runs"), status=2).stderr


def test_flush_is_true_once_the_bucket_has_the_steps(s3, tmp_path):
    with tt.Hook(s3.url("a")) as hook:
        trial = tt.create_trial(s3.url("a"))
        count = None
        for step in range(40):
            save(hook, [step], flush=True)
            assert trial.steps() == list(range(step + 1))
            count = count or trial.tensor("count")
            assert count.value(step) == step
        assert trial._run.state() == "live"
        # Small pieces have been merged, and a copy of the pieces reads as the bucket does.
        assert len(s3.objects()) < 30
        assert_holds(s3.download("a", tmp_path / "copy"), range(40))
    assert trial.tensor("x").value(3)[0] == 3  # The pieces that this reader knew are gone.
    assert len(s3.objects()) == 4
    assert_holds(s3.url("a"), range(40))


def test_steps_arrive_without_a_flush_and_an_incident_at_once(s3):
    with tt.Hook(s3.url("a"), on_nonfinite="raise") as hook:
        save(hook, range(2))
        trial = tt.create_trial(s3.url("a"))
        trial.wait_for_steps([1], timeout=30)
        with pytest.raises(tt.NonFiniteError):  # noqa: PT012
            hook.save_scalar("loss", float("nan"))
            hook.step()
        assert trial.first_nonfinite().step == 2


def test_a_curve_takes_a_few_range_reads(s3):
    values = np.random.default_rng(0).normal(size=(300, 100)).astype(np.float32)
    with tt.Hook(s3.url("a")) as hook:
        for row in values:
            for number, value in enumerate(row):
                hook.save_scalar(f"s{number}", value)
            hook.step()
    s3.requests.clear()
    tensor = tt.create_trial(s3.url("a")).tensor("s50")
    assert [tensor.reduction_value(step, "max") for step in tensor.steps()] == values[
        :, 50
    ].tolist()
    assert len([path for _, path in s3.requests if path.endswith(".tensortap")]) <= 4
    assert len(s3.requests) <= 6


JOB = """
import sys, time, torch, tensortap as tt
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
torch.nn.init.constant_(model[0].bias, -100)
hook = tt.attach(model, sys.argv[1], save_config=tt.SaveConfig(save_interval=1))
for step in range(20):
    model(torch.randn(16, 4)).sum().backward()
    hook.step()
    if step == 9:
        assert hook.flush()
time.sleep(1)
print("trained", flush=True)
time.sleep(300)
"""


@contextlib.contextmanager
def job_in(url):
    with subprocess.Popen(
        [sys.executable, "-c", JOB, url], stdout=subprocess.PIPE, text=True
    ) as job:
        try:
            assert job.stdout.readline() == "trained\n"
            yield job
        finally:
            job.kill()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_job_is_checked_from_another_folder(s3, spools, tmp_path, monkeypatch, number):
    with job_in(s3.url("a")) as job:
        job.send_signal(number)
        job.wait()
        if number == signal.SIGTERM:  # A container's other processes end with its first one.
            assert tt.create_trial(s3.url("a")).steps() == list(range(20))
    wait_until(lambda: not uploaders(spools))
    assert not spool_files(spools)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    findings = {one["rule"]: one for one in as_json("check", s3.url("a"), status=1)["findings"]}
    assert findings["dead_relu"]["tensor"] == "1_0/output_0"
    assert findings["stalled_training"]["step"] == 19
    assert not list(elsewhere.iterdir())


def test_a_lost_machine_is_found_dead_and_resumed_from_another(s3, spools, monkeypatch):
    with job_in(s3.url("a")):
        kill_uploaders(spools)
    for spool in spools.glob("tensortap-*"):
        shutil.rmtree(spool)
    trial = tt.create_trial(s3.url("a"))
    assert trial.steps()[:10] == list(range(10))
    assert trial._run.state() == "live"
    with monkeypatch.context() as later:
        now = time.time()
        later.setattr(time, "time", lambda: now + 61)
        assert trial._run.state() == "dead"

    with tt.Hook(s3.url("a"), resume_from_step=8) as hook:
        save(hook, range(8, 12))
    assert (trial.steps(), trial._run.state()) == (list(range(12)), "finished")
    assert trial.tensor("0.weight").steps() == list(range(8))
    assert_holds(s3.url("a"), range(8, 12))


def test_an_earlier_run_is_refused_or_overwritten(s3, spools):
    url = s3.url("a")
    s3.put("a/notes.txt", b"mine")
    for options in ({}, {"resume_from_step": 3}):
        with tt.Hook(url, **options) as hook:
            save(hook, range(3))
    before = s3.objects()
    with pytest.raises(FileExistsError, match=f"'{url}' already holds a run"):
        tt.Hook(url)
    with pytest.raises(ValueError, match="no such"):
        tt.attach(mlp(), url, overwrite=True, include_regex="(?P=no such)")
    tt.Hook(url, overwrite=True, dry_run=True).close()
    assert s3.objects() == before
    with tt.Hook(url, overwrite=True) as hook:
        save(hook, range(2))
    assert_holds(url, range(2))
    assert s3.get("a/notes.txt") == b"mine"
    wait_until(lambda: not uploaders(spools))
    assert not list(spools.glob("tensortap-*"))


def test_a_second_writer_is_refused_while_the_heartbeat_goes_on(s3):
    with tt.Hook(s3.url("a")) as hook:
        with pytest.raises(FileExistsError, match="another hook is writing worker_0"):
            tt.Hook(s3.url("a"), overwrite=True)
        save(hook, range(2))
    assert_holds(s3.url("a"), range(2))


@pytest.mark.parametrize("fault", ["throttle", "error", "drop", "cut"])
def test_failing_requests_are_repeated(s3, fault):
    s3.fail_every_third_request(fault)
    with tt.Hook(s3.url("a")) as hook:
        save(hook, range(6), flush=True)
    assert_holds(s3.url("a"), range(6))
    assert s3.faults > 3


def test_an_outage_gives_one_warning_and_the_uploads_catch_up(s3, recwarn):
    with tt.Hook(s3.url("a")) as hook:
        s3.fault = lambda method, path: "drop"
        for first in (0, 50):
            save(hook, range(first, first + 50))
            assert not hook.flush()
        s3.fault = lambda method, path: None
        wait_until(hook.flush)
        save(hook, range(100, 110))
    assert_holds(s3.url("a"), range(110))
    (warning,) = [str(one.message) for one in recwarn if "tensortap" in str(one.message)]
    assert "cannot be reached" in warning
    assert "Training goes on" in warning


def test_a_full_spool_drops_whole_steps_and_never_holds_up_training(s3, spools, recwarn):
    size, bound = 25_000, 4 << 20
    with tt.Hook(s3.url("a"), max_queue_bytes=bound // 4) as hook:
        s3.fault = lambda method, path: "error"
        save(hook, range(200), size)  # 20 MB. This would not return if it waited for the bucket.
        assert not hook.flush()
        assert sum(path.stat().st_size for path in spool_files(spools)) < bound + 8 * size
        s3.fault = lambda method, path: None
        wait_until(lambda: sum(s3.objects().values()) > bound // 2)
        wait_until(lambda: "count" in tt.create_trial(s3.url("a")).tensor_names())
        assert not hook.flush()  # The bucket is back, but it lacks the steps that were left out.
        wait_until(hook.flush)
        save(hook, range(200, 205), size)
    steps = tt.create_trial(s3.url("a")).steps()
    kept = len(steps) - 5
    assert 30 < kept < 50
    assert_holds(s3.url("a"), [*range(kept), *range(200, 205)], size)
    assert any(f"used up at TRAIN step {kept}." in str(one.message) for one in recwarn)


def test_what_a_dead_uploader_leaves_can_be_uploaded_with_sync(s3, spools):
    hook = tt.Hook(s3.url("a"))
    save(hook, range(3), flush=True)
    with pytest.warns(tt.TensortapWarning, match="has ended.*run: tensortap sync") as caught:  # noqa: PT031
        kill_uploaders(spools)
        wait_until(lambda: not hook.flush())
        with pytest.raises(tt.TensortapError):
            hook.close()
    subprocess.run(
        [*COMMAND, *str(caught[0].message).split("run: tensortap ")[1].split()[:3]], check=True
    )
    assert_holds(s3.url("a"), range(3))


def test_no_credential_reaches_a_file_or_a_message(s3, spools):
    with tt.Hook(s3.url("a")) as hook:
        save(hook, range(2), flush=True)
        texts = [path.read_bytes().decode("latin-1") for path in spool_files(spools)]
        texts += [Path(f"/proc/{pid}/cmdline").read_text() for pid in uploaders(spools)]
    texts += [s3.get(key).decode("latin-1") for key in s3.objects()]
    s3.fault = lambda method, path: "deny" if method == "PUT" else None
    with pytest.raises(
        OSError, match=r"403 Forbidden \(AccessDenied\).*AWS_ACCESS_KEY_ID"
    ) as denied:
        tt.Hook(s3.url("b"))
    s3.fault = lambda method, path: "deny"
    with pytest.raises(OSError, match="cannot list") as unlisted:
        tt.create_trial(s3.url("a"))
    assert unlisted.value.__context__ is None
    texts += [str(denied.value), str(unlisted.value)]
    for url in (
        f"s3://{KEY}:{SECRET}@bucket/a",
        f"az://box/a?sig={SECRET}",
        f"https://{SECRET}@host/a",
    ):
        texts.append(tensortap("ls", url, status=2).stderr)
    assert not [text for text in texts if any(secret in text for secret in (KEY, SECRET, TOKEN))]
    assert not s3.objects("b/")


def test_mistakes_are_explained(s3, tmp_path, monkeypatch):
    with pytest.raises(OSError, match=r"NoSuchBucket.*Check the bucket's name"):
        tt.Hook("s3://absent/a")
    with pytest.raises(LookupError, match="holds no tensortap run"):
        tt.create_trial(s3.url("absent"))
    with pytest.raises(ValueError, match="local folder in tensorboard_dir"):
        tt.Hook(s3.url("a"), export_tensorboard=True)
    with tt.Hook(s3.url("a"), tensorboard_dir=tmp_path / "events") as hook:
        save(hook, range(2))
    assert list((tmp_path / "events").rglob("*tfevents*"))
    assert "is a folder" in tensortap("export", s3.url("a"), "--csv", s3.url("b/"), status=2).stderr
    assert "is a folder" in tensortap("report", s3.url("a"), "-o", s3.url("a"), status=2).stderr
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint.removeprefix("http://"))
    for use in (tt.Hook, tt.create_trial):
        with pytest.raises(OSError, match="AWS_ENDPOINT_URL must look like https://host"):
            use(s3.url("b"))
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(ImportError, match=r"pip install 'tensortap\[cloud\]'"):
        tt.create_trial(s3.url("a"))


def test_an_aws_profile_gives_the_credentials(s3, tmp_path, monkeypatch):
    (file := tmp_path / "credentials").write_text(
        f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    )
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", s3.endpoint)
    with tt.Hook(s3.url("a")) as hook:
        save(hook, range(2))
    assert_holds(s3.url("a"), range(2))


def test_the_job_itself_never_loads_obstore_and_a_forked_reader_does_not_hang(s3):
    code = """
    import os, sys, tensortap as tt
    with tt.Hook(sys.argv[1]) as hook:
        hook.save_scalar("x", 1)
    assert "obstore" not in sys.modules
    tt.create_trial(sys.argv[1])
    if os.fork() == 0:
        tt.create_trial(sys.argv[1])
    os.wait()
    """
    assert "multiprocessing's 'spawn'" in run_python(code, s3.url("a")).stderr


def test_64_ranks_among_over_1000_objects(s3, run, monkeypatch):
    for number in range(1000):  # These are listed before the run's files.
        s3.put(f"a/checkpoint-{number}", b"")
    monkeypatch.setenv("WORLD_SIZE", "64")
    shards = np.random.default_rng(0).normal(size=(64, 16)).astype(np.float32)
    with contextlib.ExitStack() as hooks:
        for rank, shard in enumerate(shards):
            monkeypatch.setenv("RANK", str(rank))
            # Some ranks record to the bucket at once, and `sync` uploads the others.
            hook = hooks.enter_context(tt.Hook(s3.url("a") if rank % 16 == 0 else run))
            hook.save_tensor("x", shard)
            hook.step()
    tensortap("sync", run, s3.url("a"))
    trial = tt.create_trial(s3.url("a"))
    assert (len(trial.workers()), trial._run.state()) == (64, "finished")
    table = trial.table(worker="all")
    assert_statistics({name: table[name].item() for name in table.reductions}, shards)


def test_sync_follows_a_live_run_and_uploads_its_incident_at_once(s3, run):
    command = [*COMMAND, "sync", run, s3.url("a"), "--follow"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as sync:
        assert "waiting for a run" in sync.stderr.readline()
        with tt.Hook(run, on_nonfinite=lambda finding: None) as hook:
            save(hook, range(3))
            wait_until(lambda: any(".tensortap." in key for key in s3.objects()))
            trial = tt.create_trial(s3.url("a"))
            hook.save_scalar("loss", float("nan"))
            hook.step()
            wait_until(trial.first_nonfinite)
            assert trial._run.state() == "live"
        assert sync.wait(timeout=60) == 0
    assert trial._run.state() == "finished"
    assert_holds(s3.url("a"), range(3))


def test_sync_uploads_only_what_is_new_and_replaces_no_other_run(s3, run, tmp_path):
    url = s3.url("a")
    with tt.Hook(run) as hook:
        save(hook, range(3), size=10_000, flush=True)
        assert as_json("sync", run, url)["is_live"]
        assert_holds(url, range(3), size=10_000)
        save(hook, [3], size=10_000, flush=True)
        assert 40_000 < as_json("sync", run, url)["uploaded_bytes"] < 50_000
    tensortap("sync", run, url)
    assert as_json("sync", run, url)["uploaded_bytes"] == 0
    assert_holds(url, range(4), size=10_000)

    with tt.Hook(other := tmp_path / "other") as hook:
        save(hook, range(2))
    assert "add --force" in tensortap("sync", other, url, status=2).stderr
    assert_holds(url, range(4), size=10_000)
    tensortap("sync", other, url, "--force")
    assert_holds(url, range(2))
    assert "is no URL" in tensortap("sync", run, tmp_path, status=2).stderr
    assert "holds no tensortap run" in tensortap("sync", tmp_path, url, status=2).stderr


def test_runs_of_format_1_and_of_smdebug_read_from_a_bucket(s3):
    tensortap("sync", DATA / "format-1", s3.url("format-1"))
    for path in (DATA / "smdebug-run").rglob("*"):
        if path.is_file():
            s3.put(str(path.relative_to(DATA)), path.read_bytes())
    for name in ("format-1", "smdebug-run"):
        local, remote = (tt.create_trial(place) for place in (DATA / name, s3.url(name)))
        everything = {"mode": "global", "worker": "all"}
        assert remote.to_dataframe(**everything).equals(local.to_dataframe(**everything))
        assert remote._run.state() == local._run.state()


def test_a_script_of_smdebug_records_to_a_bucket(s3):
    model = mlp()
    hook = smd.Hook(s3.url("a"), save_config=smd.SaveConfig(save_interval=1), save_all=True)
    hook.register_module(model)
    train(model, 3)
    hook.close()
    assert smd.create_trial(s3.url("a")).steps() == [0, 1, 2]
    with pytest.raises(RuntimeError, match="holds a finished run"):
        smd.Hook(s3.url("a")).register_module(mlp())


def lose_the_uploader(hook, spools, tmp_path):
    """Ends the hook as a lost machine would, and returns its spool."""
    with pytest.warns(tt.TensortapWarning, match="has ended"):  # noqa: PT031
        kill_uploaders(spools)
        wait_until(lambda: not hook.flush())
        with pytest.raises(tt.TensortapError):
            hook.close()
    (spool,) = spools.glob("tensortap-spool-*")
    return spool.rename(tmp_path / "old-spool")


def test_syncing_an_old_spool_leaves_the_resumed_job_alone(s3, spools, tmp_path):
    url = s3.url("a")
    save(hook := tt.Hook(url), range(5), flush=True)
    spool = lose_the_uploader(hook, spools, tmp_path)
    s3.put("a/worker_0.tensortap-lock", b"")  # This saves the wait for its heartbeat.
    with tt.Hook(url, resume_from_step=3) as hook:
        heartbeat = s3.get("a/worker_0.tensortap-lock")
        tensortap("sync", spool, url)
        assert s3.get("a/worker_0.tensortap-lock") == heartbeat != b""
        save(hook, range(3, 8))
    assert_holds(url, range(8))


def test_a_spool_is_only_added_to_its_own_run(s3, spools, tmp_path):
    for name in "ab":
        with tt.Hook(s3.url(name)) as hook:
            save(hook, range(10))
    wait_until(lambda: not uploaders(spools))
    save(hook := tt.Hook(s3.url("a"), resume_from_step=5), range(5, 7), flush=True)
    spool = lose_the_uploader(hook, spools, tmp_path)
    for key in s3.objects("a/"):  # As if nothing of that attempt had arrived.
        if ".000001." in key or key.endswith("-lock"):
            s3.client.delete_object(Bucket=s3.bucket, Key=key)
    for force in ([], ["--force"]):
        assert "only the end" in tensortap("sync", spool, s3.url("b"), *force, status=2).stderr
    assert_holds(s3.url("b"), range(10))

    with tt.Hook(s3.url("a"), resume_from_step=10) as hook:
        save(hook, range(10, 12))
    for force in ([], ["--force"]):
        message = tensortap("sync", spool, s3.url("a"), *force, status=2).stderr
        assert "has continued" in message
        assert "--force" not in message
    assert_holds(s3.url("a"), range(12))


@pytest.mark.parametrize("has_ended", [False, True])
def test_syncing_an_older_copy_loses_nothing(s3, run, tmp_path, has_ended):
    with tt.Hook(run) as hook:
        save(hook, range(5), flush=True)
        shutil.copytree(run, tmp_path / "copy")
        save(hook, range(5, 10), flush=True)
        if has_ended:
            hook.close()
        tensortap("sync", run, s3.url("a"))
        assert "is up to date" in tensortap("sync", tmp_path / "copy", s3.url("a")).stdout
        assert_holds(s3.url("a"), range(10))


def test_sync_with_force_also_removes_the_ranks_that_the_new_run_lacks(s3, run):
    tensortap("sync", DATA / "format-1", s3.url("a"))
    assert len(tt.create_trial(s3.url("a")).workers()) == 2
    with tt.Hook(run) as hook:
        save(hook, range(2))
    assert "had already ended" in tensortap("sync", run, s3.url("a"), "--force", "--follow").stderr
    assert tt.create_trial(s3.url("a")).workers() == ["worker_0"]
    assert_holds(s3.url("a"), range(2))


@pytest.mark.filterwarnings("ignore::tensortap.TensortapWarning")
def test_a_refusal_after_an_outage_at_the_start_loses_nothing(s3):
    s3.fault = lambda method, path: "error" if method == "PUT" else None
    with tt.Hook(s3.url("a")) as hook:
        save(hook, range(5))
        s3.fault = lambda method, path: "deny"
        s3.requests.clear()
        wait_until(lambda: len(s3.requests) > 2)
        s3.fault = lambda method, path: None
        wait_until(hook.flush)
    assert_holds(s3.url("a"), range(5))


def test_check_follows_a_run_through_an_outage(s3):
    with tt.Hook(s3.url("a"), on_nonfinite=lambda finding: None) as hook:
        save(hook, range(2), flush=True)
        command = [*COMMAND, "check", s3.url("a"), "--follow"]
        check = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        assert "following" in check.stderr.readline()
        s3.fault = lambda method, path: "throttle" if "worker_" not in path else None
        assert "warning: cannot list" in check.stderr.readline()
        hook.save_scalar("loss", float("nan"))
        hook.step()
        s3.fault = lambda method, path: None
    assert "nonfinite" in check.communicate(timeout=60)[0]
    assert check.returncode == 1


def test_a_table_outlives_a_refresh_that_failed(s3):
    values = np.random.default_rng(0).normal(size=(100, 100, 4)).astype(np.float32)
    with tt.Hook(s3.url("a")) as hook:
        for row in values:
            for number, value in enumerate(row):
                hook.save_tensor(f"t{number}", value)
            hook.step()
        assert hook.flush()
        trial = tt.create_trial(s3.url("a"))
        table = trial.table(reductions="l2")
    # The segment is now sorted. Its header can be read, but not what follows.
    s3.requests.clear()
    reads = lambda: sum(path.endswith(".tensortap") for _, path in s3.requests)  # noqa: E731
    s3.fault = lambda method, path: "deny" if reads() > 1 else None
    with contextlib.suppress(OSError):
        trial.steps()
    s3.fault = lambda method, path: None
    np.testing.assert_array_equal(table["min"], values.min(axis=2).T)


def test_a_pass_with_nothing_to_upload_does_not_hide_a_refusal(s3, run):
    url = Url(s3.url("a"))
    uploader = Uploader(run, url, Bucket(url), replaces=False)
    uploader.stop()
    uploader.upload()
    s3.fault = lambda method, path: "deny" if method == "PUT" else None
    with tt.Hook(run), pytest.raises(OSError, match="403") as denied:
        uploader.upload()
    assert uploader.is_refusal(denied.value)
