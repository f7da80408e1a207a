"""The report, driven in headless Chromium."""

import sys

import numpy as np
import pytest
import torch
from incident_jobs import record, wrong_targets
from page import SLOW, chromium, lines, search, settled, traces
from playwright.sync_api import expect
from smdebug_files import write_step
from support import EVERY_STEP, PlainHooks, mlp, train
from torch import nn

import tensortap as tt
from tensortap._reporters.report import write_report


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    """Opens a run's report, and fails the test on any script error or request."""
    context = browser.new_context(offline=True, viewport={"width": 1400, "height": 1000})
    context.set_default_timeout(SLOW)
    page, trouble, path = context.new_page(), [], tmp_path / "report.html"
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda sent: sent.url.startswith("http") and trouble.append(sent.url))

    def show(run):
        write_report(tt.create_trial(run), path)
        page.goto(path.as_uri())
        return settled(page)

    yield show
    context.close()
    assert not trouble


def test_a_healthy_run_shows_its_losses_heat_maps_and_tensors(run, show):
    model = mlp()
    plain = PlainHooks(model)
    with tt.attach(model, run, save_config=EVERY_STEP) as hook:
        for step in range(3):
            train(model, 1, torch.optim.SGD(model.parameters(), 0.1))
            hook.save_scalar("loss", 3 - step)
        model.eval()
        for loss in (1, 2):
            model(torch.ones(3, 4))
            hook.save_scalar("loss", loss)
    outputs = [plain.seen[f"1_{step}/output_0"] for step in range(3)]

    page = show(run)
    assert "No finding" in page.inner_text("#findings")
    assert lines(page, "#losses") == {"loss (train)": {0: 3, 1: 2, 2: 1}, "loss (eval)": {2: 1.5}}
    titles = ["Activations", "Gradients of activations", "Gradients of parameters"]
    assert page.locator("#maps h2").all_inner_texts() == titles
    sizes = [np.sqrt(np.mean(np.square(output))) for output in outputs]
    assert traces(page, ".heat-map")[0]["z"][1] == pytest.approx(np.log10(sizes), abs=1e-3)

    cells = page.locator(".heat-map .nsewdrag").first
    box = cells.bounding_box()
    cells.click(position={"x": box["width"] / 2, "y": box["height"] * 3 / 8}, force=True)
    expect(page.locator("#tensor h3")).to_have_text("1_0/output_0", timeout=SLOW)
    maxima = {step: output.max() for step, output in enumerate(outputs)}
    assert lines(settled(page), ".curves")["max"] == pytest.approx(maxima, rel=1e-5)
    assert "Histogram at step 1" in page.inner_text("#tensor")
    page.press("#tensor input", "End")
    [bars] = traces(page, ".histogram")
    edges = [float(text.split()[0]) for text in bars["hovertext"]]
    assert bars["y"] == np.histogram(outputs[2], [*edges, np.inf])[0].tolist()

    search(page, "GRADIENTS 2.w")
    assert page.locator("#matches span:first-child").all_inner_texts() == ["gradient/2.weight"]
    assert page.inner_text("#tensor h3") == "gradient/2.weight"
    expect(page.locator(".heat-map .ytick text")).to_have_text(["2 weight"], timeout=SLOW)

    page.fill("#search", "")
    page.select_option("#mode", "eval")
    expect(page.locator("#maps h2")).to_have_text(["Activations"], timeout=SLOW)


def test_a_broken_run_leads_with_its_fault_and_hostile_names_stay_text(tmp_path, show):
    name = "<img src=x onerror=alert(1)><a href='x'>&lt;%{x}"
    loss = "</script><!--{{library}}<b>$é$ loss"
    run = tmp_path / "<i>&amp;{{title}}"
    model = nn.Sequential()
    model.add_module("first", nn.Linear(4, 4))
    model.add_module(name, nn.Threshold(-1e3, float("nan")))
    model.first.weight.data = torch.eye(4)
    model.requires_grad_(False)
    alarms = []
    with tt.attach(model, run, on_nonfinite=alarms.append) as hook:
        for step in range(21):
            hook.save_scalar(loss, model(torch.full((2, 4), -1e4 if step == 20 else 1.0)).mean())
            hook.save_tensor("__proto__", [1, 2])
            hook.step()

    page = show(run)
    assert page.title() == f"{run} · tensortap"
    assert page.inner_text(".finding h3").startswith("nonfinite")
    assert all(part in page.inner_text(".finding p") for part in ("step 20", name))
    assert page.inner_text("#tensor h3") == f"{name}_0/output_0"
    assert page.locator(".heat-map .ytick text").all_text_contents()[1] == f"…{name[-31:]}"
    assert page.text_content("#losses .legendtext") == f"…{f'{loss} (train)'[-39:]}"
    assert list(lines(page, "#losses")["NaN or Inf"]) == [20]
    _, red = traces(page, ".heat-map")
    assert [row[-2:] for row in red["z"]] == [[None, None], [None, 1], [None, 1]]
    assert search(page, "__proto__").inner_text("#tensor h3") == "__proto__"
    assert page.locator("img, a, i, b").count() == 0


def test_each_spike_is_listed_with_its_effects_and_marked_on_the_loss(run, show):
    record(run, 90, {30: wrong_targets, 70: lambda x, _: x.mul_(1000)})
    page = show(run)
    first, second = page.locator(".finding").all_text_contents()
    assert "spike at train step 30" in first
    assert "spike at train step 70" in second
    assert "exploding_tensor" in second
    marked = page.eval_on_selector("#losses", "(chart) => chart.layout.shapes")
    assert [line["x0"] for line in marked] == [30, 70]


def test_thinning_keeps_spikes_dips_and_nans(run, show):
    model = nn.Sequential(nn.Identity())
    odd = {777: 1e6, 1501: -50.0, 2002: float("nan")}
    with tt.attach(model, run, save_config=EVERY_STEP, watch=False) as hook:
        for step in range(2500):
            value = odd.get(step, 1 + step % 7 / 10)
            model(torch.tensor([value, 1]))
            hook.save_scalar("loss", value)

    page = search(show(run), "0_0/output_0")
    curves, losses = lines(page, ".curves"), lines(page, "#losses")
    assert (curves["max"][777], curves["min"][1501], curves["isnan"][2002]) == (1e6, -50, 1)
    assert (losses["loss (train)"][777], losses["loss (train)"][1501]) == (1e6, -50)
    assert list(curves["NaN or Inf"]) == list(losses["NaN or Inf"]) == [2002]
    assert len(curves["max"]) <= 1002
    page.wait_for_function("() => document.querySelector('.heat-map').data[0].z.length === 1")
    sizes, red = (trace["z"][0] for trace in traces(page, ".heat-map"))
    assert len(sizes) <= 160
    assert max(filter(None, sizes)) == pytest.approx(np.log10(1e6 / np.sqrt(2)), abs=1e-3)
    assert red.count(1) == 1


def test_a_crowded_heat_map_marks_spikes_and_nans(run, show):
    model = nn.Identity()
    values = torch.ones(5, 50, 2)
    values[3, 20], values[4, 30] = 1e3, float("nan")
    with tt.attach(model, run, save_config=EVERY_STEP, watch=False):
        for step in values:
            model(step.unbind())

    page = show(run)
    dots = traces(page, ".heat-map")[-1]
    assert (dots["x"], dots["y"]) == ([3, 4], [20, 30])
    page.locator(".heat-map .point").first.click(force=True)
    expect(page.locator("#tensor h3")).to_have_text("Identity_0/output_20", timeout=SLOW)


def test_of_many_workers_the_one_at_fault_is_shown(run, show, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "6")
    alarms = []
    for rank in range(6):
        monkeypatch.setenv("RANK", str(rank))
        model = nn.Sequential(nn.Identity())
        with tt.attach(model, run, on_nonfinite=alarms.append) as hook:
            model(torch.tensor([float("nan") if rank == 5 else 1.0, 1.0]))
            hook.save_scalar("loss", rank)

    page = show(run)
    assert "4 of 6 workers" in page.inner_text("#summary")
    assert lines(page, "#losses") == {"loss (train)": {0: 5}}
    page.select_option("#worker", "worker_1")
    assert lines(settled(page), "#losses") == {"loss (train)": {0: 1}}


def test_a_mask_is_not_marked_and_a_bare_run_says_what_it_lacks(run, show):
    model = nn.Sequential(nn.Identity())
    with tt.attach(model, run, save_config=EVERY_STEP):
        for _ in range(2):
            model(torch.tensor([-float("inf"), 10.0]))
    page = show(run)
    [sizes] = traces(page, ".heat-map")
    assert sizes["z"] == [[1, 1], [1, 1]]
    assert "No loss was saved" in page.inner_text("main")

    tt.Hook(run, overwrite=True).close()
    assert show(run).inner_text("#match-count") == "0 of 0 tensors"


INF, NAN = float("inf"), float("nan")
NO_ZEROS = tt.ReductionConfig(["max", "isnan", "isinf"])
ONLY_COUNTS = tt.ReductionConfig(["isnan", "isinf"])


@pytest.mark.parametrize(
    ("collection", "steps", "reductions", "faulty"),
    [
        pytest.param("default", [[-INF, 0]], None, [], id="additive mask at one step"),
        pytest.param("default", [[-INF, 3]], None, [], id="one step cannot tell"),
        pytest.param("default", [[-INF, 3], [-INF, 2]], None, [], id="masked scores"),
        pytest.param("default", [[0, 0], [-INF, 0]], None, [], id="padding in one batch"),
        pytest.param("default", [[0, 0], [-INF, 0]], NO_ZEROS, [], id="padding without zeros"),
        pytest.param("default", [[1, 2], [INF, 2]], ONLY_COUNTS, [], id="counts cannot tell"),
        pytest.param("default", [[1, 2], [INF, 2]], None, [1], id="overflow"),
        pytest.param("default", [[1, 2], [INF, 2]], NO_ZEROS, [1], id="overflow without zeros"),
        pytest.param("default", [[INF, INF]], None, [0], id="nothing finite"),
        pytest.param("default", [[-INF, 3], [-INF, 2], [NAN, NAN]], None, [2], id="mask, then NaN"),
        pytest.param("losses", [[INF, 0], [INF, 0]], None, [0, 1], id="a loss has no mask"),
    ],
)
def test_the_report_and_the_rules_agree_on_masks(run, show, collection, steps, reductions, faulty):
    model = nn.Identity()
    with tt.attach(
        model, run, save_config=EVERY_STEP, reduction_config=reductions, watch=False
    ) as hook:
        hook.add_collection(tt.Collection(collection, "output", reductions))
        for values in steps:
            model(torch.tensor(values, dtype=torch.float32))
    findings = tt.create_trial(run).check(tt.rules.Nonfinite(regex="output"))
    assert [finding.step for finding in findings] == faulty[:1]
    marked = search(show(run), "output").evaluate("() => unpacked(view.tensor.details)")
    assert marked["worker_0"]["train"]["nonfinite"] == faulty


@pytest.fixture
def trial(run):
    with tt.Hook(run) as hook:
        hook.save_scalar("loss", 1)
    return tt.create_trial(run)


def test_without_plotly_the_error_names_the_extra(trial, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    with pytest.raises(tt.TensortapError, match=r"pip install 'tensortap\[report\]'"):
        write_report(trial, tmp_path / "report.html")
    assert not (tmp_path / "report.html").exists()


def test_a_report_that_fails_leaves_the_earlier_one(trial, tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    path = tmp_path / "out/report.html"
    calls = []
    write_report(trial, path, lambda *call: calls.append(call))
    assert calls == sorted(calls)
    assert calls[-1] == (2, 2)
    before = path.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        write_report(trial, path, interrupt)
    for wrong in (path.parent, path / "below.html"):
        with pytest.raises(tt.TensortapError, match="cannot write the report"):
            write_report(trial, wrong)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


def test_a_modeless_run_of_smdebug_shows_its_loss_and_loose_reductions(run, show):
    for step in range(3):
        values = {"MSELoss_output_0": 3.0 - step, "smdebug/reductions/std/fc_output_0": 10.0**step}
        write_step(run, 2 * step, values)
    page = show(run)
    assert lines(page, "#losses") == {"MSELoss_output_0 (global)": {0: 3, 2: 2, 4: 1}}
    assert traces(page, ".heat-map")[0]["z"] == [[0, 1, 2]]
    assert lines(search(page, "fc_output"), ".curves") == {"std": {0: 1, 2: 10, 4: 100}}
