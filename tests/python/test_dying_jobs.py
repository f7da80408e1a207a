"""What a job leaves in its run when it dies of its NaN or of a signal, or loses its folder."""

import shutil
import signal
import subprocess

import pytest
import torch
from support import EVERY_STEP, assert_equal, attach_raw, mlp, run_python, train

import tensortap as tt


@pytest.mark.parametrize("watch", ["light", "full"])
def test_the_finding_is_in_the_files_before_the_user_is_told(run, tmp_path, watch):
    def copy_as_if_killed(_finding):
        shutil.copytree(run, tmp_path / "killed")

    with tt.attach(model := mlp(), run, watch=watch, on_nonfinite=copy_as_if_killed):
        train(model, 20)
        model(torch.full((3, 4), torch.nan)).sum().backward()
    killed, whole = tt.create_trial(tmp_path / "killed"), tt.create_trial(run)
    assert killed.first_nonfinite() == whole.first_nonfinite()
    assert (killed.first_nonfinite().step, killed.first_nonfinite().phase) == (20, "input")
    assert killed.tensor("gradient/0.weight").steps() == [0, 1, 2, 4, 8, *range(13, 20)]
    assert killed.tensor("Sequential_0/input_0").reduction_value(20, "isnan") == 12
    # The rest of the alarm's step follows when it ends, and nothing is written twice.
    assert whole.tensor("gradient/0.weight").steps() == [0, 1, 2, 4, 8, *range(13, 21)]
    assert not whole.to_dataframe().duplicated(["tensor", "step"]).any()


def test_a_gradient_that_grows_after_the_alarm_is_saved_whole(run):
    model, findings = mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with attach_raw(model, run, optimizer=optimizer, on_nonfinite=findings.append) as hook:
        model(torch.randn(3, 4)).sum().backward()
        hook.save_scalar("loss", torch.nan)
        assert findings
        model(torch.randn(3, 4)).sum().backward()
    gradient = tt.create_trial(run).tensor("gradient/0.weight")
    assert_equal(gradient.value(0), model[0].weight.grad)
    assert_equal(gradient.values()[0], model[0].weight.grad)


JOB = """
    import os, signal, sys, time, tensortap as tt
    run, name, handler = sys.argv[1:]
    number = getattr(signal, name)

    def leave(*_):
        print("the handler ran", flush=True)
        if handler == "later":
            sys.exit(7)
        os._exit(7)

    actions = {"earlier": leave, "ignored": signal.SIG_IGN}
    signal.signal(number, actions.get(handler, signal.SIG_DFL))
    hook = tt.Hook(run)
    if handler in ("later", "later and abrupt", "restored"):
        signal.signal(number, leave)
    if handler == "restored":
        signal.signal(number, signal.SIG_DFL)
    for step in range(50):
        hook.save_scalar("loss", step)
        hook.step()
    os.kill(os.getpid(), number)
    print("the job went on", flush=True)
"""


@pytest.mark.parametrize(
    ("name", "handler", "status", "printed"),
    [
        ("SIGTERM", "none", -signal.SIGTERM, ""),
        ("SIGHUP", "none", -signal.SIGHUP, ""),
        ("SIGTERM", "earlier", 7, "the handler ran\n"),
        ("SIGTERM", "later", 7, "the handler ran\n"),
        ("SIGTERM", "later and abrupt", 7, "the handler ran\n"),
        ("SIGTERM", "restored", -signal.SIGTERM, ""),
        ("SIGTERM", "ignored", 0, "the job went on\n"),
    ],
)
def test_a_signal_costs_no_ended_step_and_has_its_usual_effect(run, name, handler, status, printed):
    job = run_python(JOB, run, name, handler)
    assert (job.returncode, job.stdout) == (status, printed), job.stderr
    assert tt.create_trial(run).tensor("loss").steps() == list(range(50))


def test_a_forked_child_still_dies_of_sigterm_and_close_removes_the_handlers(run):
    code = """
        import os, re, signal, sys, time, tensortap as tt
        def is_caught():
            mask = re.search(r"SigCgt:\\s*(\\w+)", open("/proc/self/status").read())[1]
            return bool(int(mask, 16) >> (signal.SIGTERM - 1) & 1)
        with tt.Hook(sys.argv[1]):
            if (child := os.fork()) == 0:
                time.sleep(100)
            os.kill(child, signal.SIGTERM)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), is_caught())
        print(is_caught())
    """
    assert run_python(code, run).stdout.split() == [str(-signal.SIGTERM), "True", "False"]


@pytest.mark.parametrize("how", ["deleted", "moved", "replaced"])
def test_flush_is_false_once_the_folder_is_gone(run, tmp_path, how):
    hook = tt.attach(model := mlp(), run, save_config=EVERY_STEP)
    train(model, 3)
    assert hook.flush()
    run.rename(tmp_path / "moved") if how == "moved" else shutil.rmtree(run)
    if how == "replaced":
        tt.Hook(run).close()
    with pytest.warns(tt.TensortapWarning, match="removed or moved"):  # noqa: PT031
        train(model, 1)
        assert not hook.flush()
    with pytest.raises(tt.TensortapError, match="removed or moved"):
        hook.close()
    if how == "moved":
        assert tt.create_trial(tmp_path / "moved").steps()[:2] == [0, 1]


CLOCK = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <time.h>
long shift;
int clock_gettime(clockid_t id, struct timespec* time) {
  int (*real)(clockid_t, struct timespec*) = dlsym(RTLD_NEXT, "clock_gettime");
  int result = real(id, time);
  if (id == CLOCK_REALTIME) time->tv_sec += shift;
  return result;
}
"""


def test_a_live_run_shows_its_progress_after_the_clock_went_back(run, tmp_path, monkeypatch):
    library = tmp_path / "clock.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=CLOCK, text=True, check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    code = """
        import ctypes, sys, time, tensortap as tt
        with tt.Hook(sys.argv[1], auto_step=False) as hook:
            hook.step()
            ctypes.c_long.in_dll(ctypes.CDLL(sys.argv[2]), "shift").value = -3600
            time.sleep(0.6)
            hook.step()
            tt.create_trial(sys.argv[1]).wait_for_steps([1], timeout=60)
    """
    job = run_python(code, run, library)
    assert job.returncode == 0, job.stderr
