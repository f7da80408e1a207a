"""`tensortap view`, and the parts of the page that it shares with the report, in Chromium."""

import contextlib
import http.client
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch
from command import serving, tensortap
from page import SLOW, chromium, lines, search, settled, traces
from playwright.sync_api import expect
from support import EVERY_STEP, SKETCH
from torch import nn

import tensortap as tt
from tensortap._reporters.view._run import ViewedRun

expect.set_options(timeout=SLOW)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """It fails the test on a script error, or on a request to another machine."""
    context = browser.new_context(viewport={"width": 1400, "height": 1000})
    context.set_default_timeout(SLOW)
    page, trouble = context.new_page(), []
    page.on("pageerror", trouble.append)
    page.on("request", lambda sent: trouble.append(urlsplit(sent.url).hostname))
    yield page
    context.close()
    assert set(trouble) <= {None, "127.0.0.1"}


@pytest.fixture(params=["view", "report"])
def show(request, page, tmp_path):
    with contextlib.ExitStack() as stack:

        def show(*runs):
            if request.param == "view":
                page.goto(stack.enter_context(serving(*runs)))
            else:
                tensortap("report", *runs, "-o", tmp_path / "report.html")
                page.goto((tmp_path / "report.html").as_uri())
            return settled(page)

        yield show
        expect(page.locator("#trouble")).to_be_hidden()
        page.goto("about:blank")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)))


def blocks():
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("layers", nn.Sequential(*(Block() for _ in range(12))))
    return model


def train(model, hook, steps, optimizer=None):
    for _ in range(steps):
        loss = model(torch.randn(6, 8)).square().mean()
        loss.backward()
        if optimizer:
            optimizer.step()
        model.zero_grad()
        hook.save_scalar("loss", loss)
        hook.step()


def ranges(page):
    charts = "#losses, .vital, .curves, #maps section:first-child .heat-map"
    return page.eval_on_selector_all(charts, "(all) => all.map((one) => one.layout.xaxis.range)")


def test_blocks_fold_into_a_grid_and_a_link_restores_the_view(run, show):
    model, sizes = blocks(), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for number, block in enumerate(model.layers):
        block.up.register_forward_hook(
            lambda _m, _i, y, number=number: sizes.update({number: y.square().mean().sqrt().item()})
        )
    with tt.attach(model, run, optimizer=optimizer) as hook:
        train(model, hook, 12, optimizer)

    page = show(run)
    expect(page.locator("#changed")).to_contain_text("activations that changed most")
    first = page.locator("#maps section").first
    labels = first.locator(".heat-map .ytick text").all_text_contents()
    assert labels[:12] == [str(number) for number in range(12)]
    assert first.locator(".grid .ytick text").all_text_contents() == [
        "norm",
        "up",
        "down",
        "(block)",
    ]
    search(page, "layers.5.up_0/output")
    page.fill("#search", "")
    page.press("#search", "Escape")
    expected = [sizes[number] for number in range(12)]
    assert traces(settled(page), ".grid")[0]["z"][1] == pytest.approx(np.log10(expected), abs=1e-3)
    assert traces(page, ".depth")[0]["y"] == pytest.approx(expected, rel=1e-3)

    first.locator(".heat-map").press("ArrowDown")
    assert page.inner_text("#tensor h3").startswith("layers.")
    page.keyboard.press("[")
    settled(page).keyboard.press("+")
    page.select_option("#color", "change")
    page.select_option("#theme", "dark")
    page.uncheck("#fold")
    title, zoom = settled(page).inner_text("#tensor h3"), ranges(page)
    assert title.startswith("layers.6")
    assert len(zoom) >= 5
    assert zoom == [zoom[0]] * len(zoom) != [[-0.5, 11.5]] * len(zoom)
    for row in traces(page, ".heat-map")[0]["z"]:
        assert sorted(row)[len(row) // 2] == 0

    page.reload()
    assert (settled(page).inner_text("#tensor h3"), ranges(page)) == (title, zoom)
    assert page.locator(".grid").count() == 0
    assert page.get_attribute("html", "data-theme") == "dark"
    page.click("#whole")
    assert ranges(settled(page))[0] == [-0.5, 11.5]


def test_dragging_in_one_chart_zooms_them_all(run, show):
    model = blocks()
    with tt.attach(model, run) as hook:
        train(model, hook, 15, torch.optim.SGD(model.parameters(), 0.01))
    page = show(run)
    expect(page.locator(".clean")).to_be_attached()
    box = settled(page).locator("#losses .nsewdrag").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 4 / 15, box["y"] + 30)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 10 / 15, box["y"] + 30, steps=4)
    page.mouse.up()
    expect(page.locator("#whole")).to_be_visible()
    assert {tuple(one) for one in ranges(settled(page))} == {(3.5, 9.5)}


def test_it_opens_on_the_incident_with_its_culprit_and_its_replay(run, show):
    model = blocks()
    with tt.attach(model, run, snapshot=True, on_nonfinite=lambda _: None) as hook:
        train(model, hook, 3)
        model.layers[7].up.weight.data[0] = 3e38
        train(model, hook, 1)
    result = tt.replay(model, run)
    page = show(run)
    assert page.get_attribute(".replay", "title") == result.message
    assert f"come from {result.op} at" in page.inner_text(".replay")
    assert page.inner_text("#tensor h3") == "layers.7.up_0/output_0"
    (label,) = page.eval_on_selector(".heat-map", "(chart) => chart.layout.annotations")
    assert (label["x"], label["y"]) == (3, 7)


def test_a_histogram_labels_its_outliers(run, show):
    values = torch.rand(5000)
    values[[1, 2]] = torch.tensor([900.0, 2470.0])
    with tt.Hook(run) as hook:
        hook.observe("x", values)
    assert "2 outliersup to 2470" in show(run).text_content(".histogram")


def test_two_runs_are_overlaid_and_their_errors_are_charted(tmp_path, show):
    for name in "ab":
        model = blocks()
        if name == "b":
            model.layers[4].up.register_forward_hook(lambda _m, _i, y: y.flip(0))
        with tt.attach(
            model, tmp_path / name, reduction_config=SKETCH, save_config=EVERY_STEP
        ) as hook:
            train(model, hook, 3)
    page = show(tmp_path / "a", tmp_path / "b")
    expect(page.locator("#tensor h3")).to_have_text("layers.4.up_0/output_0")
    assert "first jumps at train step 0, in layers.4.up_0" in settled(page).inner_text("#profiles")
    for name in "ab":
        losses = dict(enumerate(tt.create_trial(tmp_path / name).table(regex="^loss")["value"][0]))
        assert lines(page, "#losses")[f"{name}: loss (train)"] == pytest.approx(losses, rel=1e-5)
    assert "max of b" in lines(page, ".curves")
    (outputs,) = (one for one in traces(page, ".profile") if one["name"] == "output")
    errors = tt.compare(tmp_path / "a", tmp_path / "b").errors
    expected = [one.error for one in errors if one.kind == "output" and one.error]
    assert list(filter(None, outputs["y"])) == pytest.approx(expected, rel=1e-2)


def test_it_follows_a_live_run_and_loads_only_what_is_on_screen(run, page):
    model, asked = blocks(), []
    page.on("request", lambda sent: asked.append(sent.url))
    hook = tt.attach(model, run, save_config=EVERY_STEP, on_nonfinite=lambda _: None)
    hook.flush()
    with serving(run) as url:
        page.goto(url)
        expect(page.locator("#summary")).to_contain_text("still running")
        train(model, hook, 3)
        expect(page.locator("#summary")).to_contain_text("train to step 2")
        train(model, hook, 2)
        expect(page.locator("#summary")).to_contain_text("train to step 4")
        assert list(lines(settled(page), "#losses")["loss (train)"]) == [0, 1, 2, 3, 4]
        assert len(traces(page, ".heat-map")[0]["z"][0]) == 5
        assert not any("kind=gradient" in one for one in asked)
        page.locator("#maps section").last.scroll_into_view_if_needed()
        expect(page.locator("#maps section:last-child .heat-map")).to_be_visible()

        model.layers[2].down.bias.data[0] = torch.nan
        train(model, hook, 1)
        hook.close()
        expect(page.locator(".finding.nonfinite")).to_contain_text("layers.2.down.bias")
        expect(page.locator("#summary")).to_contain_text("finished")
    expect(page.locator("#trouble")).to_contain_text("does not answer")


def test_a_growing_heat_map_stays_small_and_keeps_its_spike(run):
    model = nn.Identity()
    with tt.attach(model, run, save_config=EVERY_STEP, watch=False) as hook:
        hook.flush()
        viewed = ViewedRun(tt.create_trial(run))
        for step in range(1500):
            model(torch.full((2,), 1e5 if step == 333 else 1.0))
            hook.step()
            if step % 50 == 49:
                hook.flush()
                shown = viewed.heat_map("output", tt.modes.TRAIN, "worker_0", 0, 2**63 - 1)
    ((_, whole),) = viewed._maps.values()
    assert len(shown["firsts"]) <= 320
    assert shown["firsts"] == [0, *(last + 1 for last in shown["lasts"][:-1])]
    spans = zip(shown["firsts"], shown["lasts"], strict=True)
    assert whole._rows["Identity_0/output_0"] == pytest.approx(
        [5 * (a <= 333 <= b) for a, b in spans]
    )


def test_the_server_answers_only_for_its_own_name_and_runs(run):
    with tt.Hook(run) as hook:
        hook.save_scalar("loss", 1)
    with serving(run) as url:
        port = urlsplit(url).port

        def status(path, host=f"localhost:{port}"):
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("GET", path, headers={"Host": host})
                return connection.getresponse().status

        assert url.startswith("http://127.0.0.1:")
        assert status("/") == status("/runs/0/summary", f"[::1]:{port}") == 200
        assert status("/", "other.example") == status("/runs/0/summary", "localhost.example") == 400
        assert status("/runs/1/summary") == status("/runs/0/worker_0.000000.tensortap") == 404
        assert status("/runs/0/curves?first=x") == 400
        assert (
            "Choose another with --port" in tensortap("view", run, "--port", port, status=2).stderr
        )
    assert "nothing" in tensortap("view", run / "nothing", status=2).stderr
