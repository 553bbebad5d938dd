"""report.html in headless Chromium."""

import os
import shutil

import pytest
from support import scenario

import zsim

playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright and Chromium")
HOSTILE = "<script>window.ran=1</script><b>x</b>"


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        system = shutil.which("chromium") or shutil.which("google-chrome")
        found = system or shutil.which(driver.chromium.executable_path)
        if not found and not os.environ.get("ZSIM_TEST_CHROMIUM"):
            pytest.skip("needs Chromium")
        yield driver.chromium.launch(executable_path=system)


@pytest.fixture
def opened(browser):
    """Opens a page, and fails the test on any console error or request for another file."""
    complaints = []

    def open_page(path, width=1000):
        page = browser.new_page(viewport={"width": width, "height": 900})
        page.on(
            "console", lambda message: message.type == "error" and complaints.append(message.text)
        )
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("request", lambda sent: sent.url != path.as_uri() and complaints.append(sent.url))
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-drawn]")
        return page

    yield open_page
    assert complaints == []


def test_zoom_and_hover_with_a_hostile_name(opened, tmp_path):
    model = {"params": [{"name": HOSTILE, "shape": [10**8]}]}
    zsim.simulate(scenario(model, 2, sharding="torch-zero")).write(tmp_path)
    page = opened(tmp_path / "report.html")
    assert page.inner_text("h1") == "unknown"
    assert HOSTILE in page.inner_text("dl")
    area = page.locator(".chart .nsewdrag").first
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    lanes = page.locator(".chart").first.locator(".ytick").count()
    y = box["y"] + box["height"] * 1.5 / lanes
    page.mouse.move(box["x"] + box["width"] * 0.99, y)
    assert f"broadcast {HOSTILE}" in page.wait_for_selector(".hovertext").text_content()
    width = "(([a, b]) => b - a)(document.querySelector('.chart').layout.xaxis.range)"
    before = page.evaluate(width)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.74, y, steps=5)
    page.mouse.up()
    page.wait_for_function(f"{width} < {before}")
    assert page.evaluate(width) == pytest.approx(before / 4, rel=0.05)
    assert page.evaluate("window.ran") is None


def test_4096_ranks_stay_small_and_fit_a_phone(opened, tmp_path):
    sharding = {"framework": "deepspeed", "stage": 3}
    zsim.simulate(
        scenario(
            "llama-3-8b",
            4096,
            {"stragglers": {9: 1.2}},
            sharding=sharding,
            training={"accumulation": 8},
        )
    ).write(tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 5e6
    page = opened(tmp_path / "report.html", width=390)
    assert page.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.parametrize("command", ["compare", "plan"])
def test_other_pages_end_with_the_scenario_of_their_best_run(command, opened, cli, saved, tmp_path):
    cli(
        command,
        saved(scenario()),
        "--vary",
        "sharding.framework=ddp,fsdp",
        "--jobs",
        1,
        "--out",
        tmp_path,
    )
    page = opened(tmp_path / "report.html")
    again = zsim.simulate(saved(page.inner_text("pre"), "again.yaml"))
    assert f"{again.to_dict()['tokens_per_second']:,.0f} tokens/s" in page.inner_text("body")
