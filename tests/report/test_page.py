"""report.html in headless Chromium, used as people use it: by mouse, by keyboard and on a phone."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT, SCENARIOS, scenario

import zsim
from zsim.io.units import format_bytes, format_seconds
from zsim.report.traffic import LINKS

playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright and Chromium")
HOSTILE = "<script>window.ran=1</script><b>x</b>"
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
RANGE = "document.querySelector('.chart').layout.xaxis.range"
WIDTH = f"(([a, b]) => b - a)({RANGE})"
BEYOND_THE_EDGE = """() => [...document.querySelectorAll("td, tbody th, dd, button, h3")]
    .filter((each) => each.checkVisibility() && each.getBoundingClientRect().right > 390)
    .map((each) => each.textContent)"""
BROKEN_WORDS = """() => {
    const broken = [], range = new Range();
    const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        const text = texts.currentNode;
        if (text.parentElement.closest("svg, pre, thead")) continue;
        for (const word of text.data.matchAll(/\\S+/g)) {
            range.setStart(text, word.index);
            range.setEnd(text, word.index + word[0].length);
            const lines = new Set([...range.getClientRects()].map((box) => box.top));
            if (lines.size > 1) broken.push(word[0]);
        }
    }
    return broken;
}"""
CUT_LABELS = """() => [...document.querySelectorAll(".chart")].flatMap((chart) => {
    const frame = chart.getBoundingClientRect();
    return [...chart.querySelectorAll(".infolayer text, .xtick text, .ytick text")]
        .filter((label) => {
            const box = label.getBoundingClientRect();
            return box.width && (box.left < frame.left - 1 || box.right > frame.right + 1);
        }).map((label) => label.textContent);
})"""
CARD_IN_VIEW = """() => {
    const card = document.activeElement.closest("tr").getBoundingClientRect();
    const list = document.activeElement.closest(".wide").getBoundingClientRect();
    return card.top >= Math.max(list.top, 0) - 1
        && card.bottom <= Math.min(list.bottom, innerHeight) + 1;
}"""
COLLIDING_LABELS = """() => [...document.querySelectorAll(".chart")].flatMap((chart) => {
    const labels = [...chart.querySelectorAll(".xtick text, .ytick text, .annotation-text")];
    const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2;
    return labels.flatMap((one, index) => labels.slice(index + 1)
        .filter((other) => meet(one.getBoundingClientRect(), other.getBoundingClientRect()))
        .map((other) => [one.textContent, other.textContent]));
})"""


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
    """Opens a folder's page, and fails on any console error or request for another file."""
    complaints, pages = [], []

    def open_page(folder, **device):
        address = (folder / "report.html").as_uri()
        page = browser.new_page(**{"viewport": {"width": 1000, "height": 900}} | device)
        pages.append(page)
        page.on("console", lambda said: said.type == "error" and complaints.append(said.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("request", lambda sent: sent.url != address and complaints.append(sent.url))
        page.goto(address)
        page.wait_for_selector("body[data-drawn]", timeout=120_000)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert complaints == []


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    result = zsim.simulate(SCENARIOS / "llama-3-8b-zero.yaml")
    result.write(folder)
    return folder, result


def tab_to(page, name):
    focused = "document.activeElement.ariaLabel ?? document.activeElement.textContent"
    for _ in range(40):
        page.keyboard.press("Tab")
        if page.evaluate(focused) == name:
            return
    pytest.fail(f"Tab does not reach {name!r}")


def test_a_phone_shows_the_largest_transfer_its_sender_and_its_cost(opened, demo):
    folder, result = demo
    page = opened(folder, **PHONE)
    embedding = format_bytes(128_256 * 4096 * 2)
    assert embedding in page.inner_text("dl")
    owner = result.ownership.query("parameter == 'model.embed_tokens.weight'")["rank"].item()
    call = result.collectives.query("step == 3 and name == 'model.embed_tokens.weight'").iloc[-1]
    seconds = call.end - call.start  # Nothing computes during a broadcast, so all of it is exposed.
    link = LINKS[
        result.timeline_of(0).query("op == 'broadcast' and phase == 'update'").link.iloc[0]
    ]
    row = page.get_by_role("row").filter(has_text="broadcast of model.embed_tokens.weight")
    assert row.get_by_role("cell").all_text_contents() == [
        *(embedding, f"rank {owner}", link),
        *(format_seconds(seconds), format_seconds(seconds), f"{seconds / result.step_time:.1%}"),
    ]


@pytest.mark.parametrize("device", [PHONE, {}], ids=["phone", "desktop"])
def test_no_word_breaks_and_no_labels_collide(device, opened, demo):
    page = opened(demo[0], **device)
    page.evaluate("document.querySelectorAll('details').forEach((each) => each.open = true)")
    assert page.evaluate(BROKEN_WORDS) == []
    assert page.evaluate(COLLIDING_LABELS) == []
    if device:
        assert page.evaluate(BEYOND_THE_EDGE) == []
        assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_on_a_chart_a_tap_shows_the_span_and_a_swipe_scrolls_the_page(opened, demo):
    page = opened(demo[0], **PHONE)
    area = page.locator(".chart .nsewdrag").first
    area.scroll_into_view_if_needed()
    box, top, shown = area.bounding_box(), page.evaluate("scrollY"), page.evaluate(RANGE)
    page.touchscreen.tap(box["x"] + box["width"] * 0.97, box["y"] + box["height"] * 0.76)
    assert "sent by rank" in page.wait_for_selector(".hovertext").text_content()
    finger = page.context.new_cdp_session(page)
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    for step, kind in enumerate(["touchStart", *["touchMove"] * 8]):
        place = {"x": x + 3 * step, "y": y - 20 * step}
        finger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [place]})
    finger.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function(f"scrollY > {top} + 100", timeout=60_000)
    assert page.evaluate(RANGE) == shown


def test_the_keyboard_works_every_control_and_opens_the_table(opened, demo):
    page = opened(demo[0])
    for figure in page.locator("figure").all():
        assert figure.locator(".controls button").count() >= 5
        assert figure.locator("details tbody tr").count() > 0
    whole = page.evaluate(WIDTH)
    shown = "document.querySelector('.chart').data.filter((trace) => trace.visible).length"
    marks = page.evaluate(shown)
    for name, then in (
        ("broadcast", f"{shown} == {marks - 1}"),
        ("Zoom in", f"Math.abs({WIDTH} / {whole} - 0.5) < 1e-6"),
        ("Move right", f"Math.abs({RANGE}[1] / {whole} - 1) < 1e-6"),
        ("all", f"{RANGE}[0] == 0"),
        ("update", f"{RANGE}[0] > 0.7 * {whole}"),
        ("This chart as a table", "document.querySelector('details table').checkVisibility()"),
    ):
        tab_to(page, name)
        page.keyboard.press("Enter")
        page.wait_for_function(then, timeout=60_000)


def test_page_and_charts_follow_the_dark_preference(opened, demo):
    page = opened(demo[0], color_scheme="dark")
    red = "(colour) => Number(colour.match(/\\d+/)[0])"
    paper = f"({red})(getComputedStyle(document.body).backgroundColor)"
    ink = f"({red})(document.querySelector('.chart .xtick text').style.fill)"
    assert page.evaluate(paper) < 50 and page.evaluate(ink) > 200
    page.emulate_media(color_scheme="light")
    page.wait_for_function(f"{paper} > 200 && {ink} < 50", timeout=60_000)


def test_zoom_and_hover_with_a_hostile_name(opened, tmp_path):
    model = {"params": [{"name": HOSTILE, "shape": [10**8]}]}
    zsim.simulate(scenario(model, 2, sharding="torch-zero")).write(tmp_path)
    page = opened(tmp_path)
    assert page.inner_text("h1") == "unknown"
    assert HOSTILE in page.inner_text("dl")
    area = page.locator(".chart .nsewdrag").first
    area.scroll_into_view_if_needed()
    box, lane = area.bounding_box(), page.locator(".chart .ytick").nth(1).bounding_box()
    y = lane["y"] + lane["height"] / 2
    page.mouse.move(box["x"] + box["width"] * 0.99, y)
    tip = page.wait_for_selector(".hovertext").text_content()
    assert all(fact in tip for fact in ("broadcast", HOSTILE, "MiB, sent by rank 0", "exposed"))
    before = page.evaluate(WIDTH)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.74, y, steps=5)
    page.mouse.up()
    page.wait_for_function(f"{WIDTH} < {before}")
    assert page.evaluate(WIDTH) == pytest.approx(before / 4, rel=0.05)
    assert page.evaluate("window.ran") is None


def test_4096_ranks_stay_small_and_fit_a_phone(opened, tmp_path):
    sharding, training = {"framework": "deepspeed", "stage": 3}, {"accumulation": 2}
    job = scenario(
        "llama-3-8b", 4096, {"stragglers": {9: 1.2}}, sharding=sharding, training=training
    )
    zsim.simulate(job).write(tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 5e6
    page = opened(tmp_path, **PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.evaluate(BROKEN_WORDS) == []
    assert page.evaluate(COLLIDING_LABELS) == []


@pytest.mark.parametrize("command", ["compare", "plan"])
def test_other_pages_end_with_the_scenario_of_their_best_run(command, opened, cli, saved, tmp_path):
    vary = ("--vary", "sharding.framework=ddp,fsdp")
    vary += ("--pin", "parallel", "--top", 1) if command == "plan" else ()
    cli(command, saved(scenario()), *vary, "--jobs", 1, "--out", tmp_path)
    page = opened(tmp_path, **PHONE)
    again = zsim.simulate(saved(page.locator("pre").last.inner_text(), "again.yaml"))
    assert f"{again.to_dict(advice=False)['tokens_per_second']:,.0f} tokens/s" in page.inner_text(
        "body"
    )
    assert page.evaluate(BEYOND_THE_EDGE) == []


@pytest.mark.parametrize("device", [PHONE, {}], ids=["phone", "desktop"])
def test_the_legend_of_a_curve_hides_its_strategy(device, opened, cli, saved, tmp_path):
    vary = ("--vary", "sharding.partition=greedy,slice", "--vary", "cluster.ranks=2,4,8")
    cli("compare", saved(scenario(sharding={"stage": 1})), *vary, "--jobs", 1, "--out", tmp_path)
    page = opened(tmp_path, **device)
    figure = page.locator("figure").filter(has=page.get_by_role("heading", name="Imbalance"))
    assert figure.locator(".xtick").all_text_contents() == ["2", "4", "8"]
    playwright.expect(figure.locator(".point")).to_have_count(6)
    figure.get_by_role("button", name="greedy").click()
    playwright.expect(figure.locator(".point")).to_have_count(3)


def test_any_plan_is_picked_and_copied_by_keyboard_on_a_phone(opened, cli, saved, tmp_path):
    path = saved(scenario(cluster={"price": 2.5}, training={"tokens": 1e9}))
    asked = ("plan", path, "--vary", "sharding.framework=fsdp", "--pin", "parallel", "--top", 2)
    cli(*asked, "--jobs", 1, "--pick", 2, "--out", tmp_path)
    page = opened(tmp_path, **PHONE, permissions=["clipboard-read", "clipboard-write"])
    assert "on 4 x h100-80gb" in page.inner_text("header")
    assert "2.5 for one h100-80gb for an hour" in page.inner_text(".picker caption")
    page.get_by_role("radio", name="plan 1 winner").focus()
    page.keyboard.press("ArrowDown")
    assert page.locator(".picked:visible h3").inner_text().startswith("Plan 2,")
    tab_to(page, "Copy plan.yaml")
    page.keyboard.press("Enter")
    page.get_by_text("Copied.").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == (tmp_path / "plan.yaml").read_text()
    assert page.evaluate(BEYOND_THE_EDGE) == []


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    """A folder with the plans of a job that names a ds_config, written with `--pick 3`."""
    home = tmp_path_factory.mktemp("plans")
    config = {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}
    (home / "ds.json").write_text(json.dumps(config))
    sharding = {"framework": "deepspeed", "options": "ds.json"}
    job = scenario("gpt2", 4, {"device": {"memory": "8 GiB"}}, sharding=sharding)
    (home / "run.yaml").write_text(json.dumps(job))
    pins = ("--pin", "parallel", "--pin", "sharding.framework", "--global-batch", "32")
    asked = ("plan", "run.yaml", *pins, "--jobs", "1", "--pick", "3", "--out", "out")
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-m", "zsim", *asked], cwd=home, check=True, env=env)
    return home / "out"


def ticked_and_shown(page):
    ticked = page.locator(".picker input:checked").get_attribute("aria-label").split()[1]
    shown = page.locator(".picked:visible h3").inner_text().split()[1]
    return int(ticked.strip(":")), int(shown.strip(","))


def test_the_tick_and_the_settings_agree_after_back_and_reload(opened, plans):
    page = opened(plans)
    assert ticked_and_shown(page) == (3, 3)
    page.get_by_role("radio").nth(3).check()
    page.goto("about:blank")
    page.go_back()
    page.wait_for_selector("body[data-drawn]")
    assert ticked_and_shown(page) == (4, 4)
    page.get_by_role("link", name="Time and memory").click()
    page.reload()
    page.wait_for_selector("body[data-drawn]")
    assert ticked_and_shown(page) == (4, 4)


def test_a_phone_shows_whole_cards_and_labels_and_copied_clears(opened, plans):
    page = opened(plans, **PHONE, permissions=["clipboard-read", "clipboard-write"])
    assert page.evaluate(CUT_LABELS) == []
    page.locator(".picker input:checked").focus()
    for key in ["ArrowDown"] * 4 + ["ArrowUp"] * 6:
        page.keyboard.press(key)
        page.wait_for_function(CARD_IN_VIEW, timeout=20_000)
    copied = page.get_by_text("Copied.")
    for then in (lambda: page.get_by_role("radio").nth(1).check(), lambda: None):
        page.get_by_role("button", name="Copy plan.yaml").click()
        playwright.expect(copied).to_have_count(1)
        then()
        playwright.expect(copied).to_have_count(0, timeout=20_000)


def test_a_pages_scenario_runs_from_the_pages_folder(opened, plans):
    zsim.simulate(plans.parent / "run.yaml").write(folder := plans.parent / "deep/run")
    (folder / "again.yaml").write_text(opened(folder).locator("pre").last.inner_text())
    assert zsim.simulate(folder / "again.yaml").to_dict(advice=False)["framework"] == "deepspeed"
    picked = opened(plans).locator(".picked:visible pre").last.text_content()
    assert picked == (plans / "plan.yaml").read_text()
