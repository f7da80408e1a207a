"""How fast `tensortap view` is on a large live run, in headless Chromium, and the report's size."""

import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from commands import STEPS, TENSORS
from playwright.sync_api import Page, sync_playwright

COMMAND = [sys.executable, "-m", "tensortap"]
_CLICK = """async (button) => {
  const start = performance.now();
  button.click();
  await tensorDrawn;
  await new Promise(requestAnimationFrame);
  return performance.now() - start;
}"""


def _open(page: Page, url: str) -> None:
    start = time.perf_counter()
    page.goto(url, wait_until="commit")
    for what, selector in (
        ("the tensor's curves", "#tensor .scatterlayer .trace"),
        ("the whole first screen", ".heat-map .hm"),
        ("the findings of the rules", "#findings :is(.clean, .finding)"),
    ):
        page.wait_for_selector(selector, state="attached")
        print(f"{what}: {time.perf_counter() - start:.2f} s")


def _click(page: Page) -> None:
    times = []
    for number in range(5, 200, 10):
        page.wait_for_selector("body[aria-busy=false]")
        times.append(page.locator("#matches button").nth(number).evaluate(_CLICK))
    print(f"a clicked tensor: {statistics.median(times):.0f} ms, and at most {max(times):.0f} ms")


def _follow(page: Page, job: "subprocess.Popen[bytes]") -> None:
    assert job.stdin
    assert job.stdout
    times = []
    for step in range(STEPS, STEPS + 10):
        job.stdin.write(b"1\n")
        job.stdin.flush()
        job.stdout.readline()
        start = time.perf_counter()
        page.wait_for_function(f"() => runs[0].last_steps.train === {step}")
        page.wait_for_selector("body[aria-busy=false]")
        times.append(time.perf_counter() - start)
    print(f"a live step: {statistics.median(times):.2f} s, and at most {max(times):.2f} s")


def view(writer: Path, folder: Path) -> None:
    run, pipe = folder / "run", subprocess.PIPE
    write = [str(writer), str(run), "1", str(TENSORS), str(STEPS), "live"]
    with subprocess.Popen(write, stdin=pipe, stdout=pipe) as job, sync_playwright() as playwright:
        assert job.stdout
        job.stdout.readline()
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        start = time.perf_counter()
        with subprocess.Popen([*COMMAND, "view", run, "--port=0", "--json"], stdout=pipe) as server:
            assert server.stdout
            try:
                url = json.loads(server.stdout.readline())["url"]
                print(f"the server starts in {time.perf_counter() - start:.2f} s; from then on:")
                _open(page, url)
                _click(page)
                _follow(page, job)
            finally:
                server.terminate()
        browser.close()
    subprocess.run([*COMMAND, "report", run], check=True, stdout=subprocess.DEVNULL)
    print(f"the report: {(run / 'report.html').stat().st_size / 1e6:.1f} MB")
