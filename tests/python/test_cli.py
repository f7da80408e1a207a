"""The command's ls, show, check, diff and report."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from command import COMMAND, as_json, strict_json, tensortap
from support import EVERY_STEP, run_python
from training import dense, fit

import tensortap as tt


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A healthy run, and its twin whose second ReLU is killed at step 20."""
    folder = tmp_path_factory.mktemp("runs")
    for name, fatal_step in (("healthy", None), ("dead", 20)):
        torch.manual_seed(0)
        model = dense()

        def kill(step, model=model, fatal_step=fatal_step):
            if step == fatal_step:
                model.fc2.bias.fill_(-100)

        fit(
            model,
            folder / name,
            steps=45,
            before_step=kill,
            save_config=tt.SaveConfig(save_interval=10),
        )
    return folder


def test_the_installed_script_runs():
    script = Path(sys.executable).with_name("tensortap")
    result = subprocess.run([script, "--version"], capture_output=True, text=True, check=True)
    assert result.stdout == f"tensortap {tt.__version__}\n"


def test_the_command_imports_nothing_heavy(runs):
    code = """
        import sys
        from tensortap._cli import main
        main(["ls", sys.argv[1]])
        assert "numpy" not in sys.modules
        main(["check", sys.argv[1]])
        assert not {"torch", "pandas", "plotly"} & set(sys.modules)
    """
    result = run_python(code, runs / "healthy")
    assert result.returncode == 0, result.stderr


def test_ls(runs):
    lines = [line.split() for line in tensortap("ls", runs / "healthy").stdout.splitlines()]
    assert ["head.weight", "parameter", "Linear", "10x32", "float32", "6", "summary"] in lines
    listed = as_json("ls", runs / "healthy", "--collection", "weights", "--regex", "fc")
    assert [tensor["name"] for tensor in listed["tensors"]] == ["fc1.weight", "fc2.weight"]
    assert listed["steps"]["train"] == {"saved": 45, "first": 0, "last": 44}


def test_show(runs):
    dead = runs / "dead"
    curve = as_json("show", dead, "fc2.bias")["steps"]
    assert [row["step"] for row in curve] == [0, 10, 20, 30, 40]
    assert curve[2]["mean"] == -100
    one = as_json("show", dead, "act2_0/output_0", "--step", 30)
    assert (one["zeros"], one["histogram"]["counts"]) == (32 * 32, [32 * 32])
    assert "20 of 45 steps" in tensortap("show", dead, "loss").stdout
    assert "#" * 40 in tensortap("show", dead, "fc1.weight", "--step", 0).stdout
    overview = tensortap("show", dead).stdout
    assert "at train step 40" in overview
    assert "gradient/head.weight" in overview


def test_show_explains_a_step_that_is_too_large(runs):
    result = tensortap("show", runs / "dead", "loss", "--step", 2**63, status=2)
    assert "step must be below 2**63" in result.stderr


def test_check_groups_the_findings_of_one_cause(runs):
    assert "No findings" in tensortap("check", runs / "healthy").stdout
    text = tensortap("check", runs / "dead", status=1).stdout
    assert text.startswith("dead_relu\n  act2_0/output_0 has been dead since train step 20")
    assert "in 1 group" in text
    assert "Not checked: weight_update_ratio needs" in text
    findings = as_json("check", runs / "dead", status=1)["findings"]
    assert {finding["rule"] for finding in findings} >= {"dead_relu", "all_zero"}
    assert {finding["group"] for finding in findings} == {0}


def test_check_takes_rules_and_their_arguments(runs):
    healthy = runs / "healthy"
    lowered = as_json(
        "check", healthy, "--rule=all_zero", "--set=all_zero.threshold=0.01", status=1
    )
    assert {finding["layer"] for finding in lowered["findings"]} >= {"act1", "act2"}
    assert lowered["ran"] == ["all_zero"]
    twin = as_json("check", healthy, "--other", healthy, "--skip", "overfit", status=1)
    assert twin["findings"][0]["rule"] == "similar_across_runs"
    assert "overfit" not in twin["ran"]


def test_follow_reports_a_fault_while_the_run_is_live_and_only_once(run):
    model = dense(depth=1)
    torch.nn.init.constant_(model.fc1.bias, -100)
    command = [*COMMAND, "check", run, "--follow", "--json", "--rule", "dead_relu"]
    hook = tt.attach(model, run, save_config=EVERY_STEP, include_collections="outputs")
    assert hook.flush()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
        with hook:
            model(torch.rand(16, 64))
            hook.step()
            assert strict_json(follower.stdout.readline())["tensor"] == "act1_0/output_0"
            assert follower.poll() is None
            model(torch.rand(16, 64))
        assert follower.stdout.read() == ""
    assert follower.returncode == 1


def test_diff(runs):
    assert "agree" in tensortap("diff", runs / "dead", runs / "dead").stdout
    found = as_json("diff", runs / "healthy", runs / "dead", status=1)["difference"]
    assert (found["mode"], found["step"], found["tensor"]) == ("train", 20, "fc2.bias")


def test_report_needs_no_argument_and_replaces_only_its_own_file(runs, tmp_path):
    (runs / "dead" / "report.html").write_text("an earlier report")
    tensortap("report", runs / "dead")
    assert "dead_relu" in (runs / "dead" / "report.html").read_text()
    mine = tmp_path / "mine.html"
    mine.write_text("mine")
    assert "--force" in tensortap("report", runs / "dead", "-o", mine, status=2).stderr
    assert mine.read_text() == "mine"


def test_names_cannot_drive_the_terminal(run):
    name = "loss \x1b[2J\x9b1m\u202e\nforged line"
    with tt.Hook(run) as hook:
        for _ in range(60):
            hook.save_scalar(name, 1.0)
            hook.step()
    outputs = [
        tensortap("ls", run).stdout,
        tensortap("show", run).stdout,
        tensortap("show", run, name).stdout,
        tensortap("check", run, status=1).stdout,
        tensortap("show", run, name + "x", status=2).stderr,
    ]
    for output in outputs:
        assert r"\x1b[2J\x9b1m\u202e" in output
        assert all(
            line.isprintable() and not line.startswith("forged") for line in output.split("\n")
        )
    assert as_json("ls", run)["tensors"][0]["name"] == name


def test_json_spells_out_nan_and_inf(run):
    with tt.Hook(run) as hook:
        hook.save_tensor("x", [float("nan"), float("-inf")])
    assert as_json("show", run, "x", "--step", 0)["value"] == ["NaN", "-Infinity"]


def test_a_closed_pipe_is_no_error(runs):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "ls", runs / "dead"], **pipes) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_a_run_with_no_step_is_not_called_clean(run):
    tt.Hook(run).close()
    assert "nothing to check" in tensortap("check", run, status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "usage"),
        ("ls {runs}", "There are runs in its folders"),
        ("ls {runs}/daed", "Did you mean 'dead'"),
        ("ls {run} --regex (", "regular expression"),
        ("ls {run} --regex absent", "no tensor matches --regex absent"),
        ("show {run} fc1.wieght", "Did you mean 'fc1.weight'"),
        ("show {run} absent", "`tensortap ls` lists them all"),
        ("ls {run} --collection wieghts", "Did you mean 'weights'? `tensortap ls` lists"),
        ("show {run} fc1.weight --step 15", "10 and 20"),
        ("show {run} --step 99", "Nearest: 44"),
        ("show {run} --mode predict", "no predict step"),
        ("show {run} loss --worker 3", "It has worker_0"),
        ("check {run} --rule dead", "The rules are"),
        ("check {run} --rule weight_update_ratio", '"updates"'),
        ("check {run} --set dead_relu.treshold=1", "Did you mean 'threshold'"),
        ("check {run} --set dead_relu.threshold=high", "must be a number"),
        ("diff {run} {run} --rtol nan", "rtol must be finite"),
        ("export {run}", "choose a format"),
        ("export {run} --csv {runs}/absent/a.csv", "Make it first"),
        ("export {run} --force --csv {run}/worker_0.000000.tensortap", "file of a run"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(runs, arguments, message):
    words = [word.format(runs=runs, run=runs / "healthy") for word in arguments.split()]
    assert message in tensortap(*words, status=2).stderr


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full", ">&- 2>&-"])
def test_an_error_is_status_2_also_if_it_cannot_be_printed(tmp_path, redirection):
    command = f"{shlex.join([*COMMAND, 'check', str(tmp_path / 'none')])} {redirection}"
    assert subprocess.run(command, shell=True, capture_output=True, check=False).returncode == 2
