"""The saved page and the notebook's frame, in a real browser."""

import dataclasses
import os
import shutil

import jax
import jax.numpy as jnp
import pytest
from playwright.sync_api import sync_playwright

import jaxckpt
from jaxckpt.buffers.memory import StepMemory

pytestmark = pytest.mark.slow

HOSTILE = "</script><script>window.hit=1</script><img src=x onerror=window.hit=1>{{data}}"
QUIET = ("background-networking", "component-update", "sync", "quic", "gpu")


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on the PATH")
    with sync_playwright() as playwright:
        flags = [f"--disable-{name}" for name in QUIET]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def page(browser):
    """A tab with no network, whose page must raise no error and ask for nothing but itself."""
    tab, faults = browser.new_page(viewport={"width": 1200, "height": 800}, offline=True), []
    tab.on("pageerror", faults.append)
    tab.on("console", lambda message: faults.append(message.text))
    tab.on("request", lambda x: x.is_navigation_request() or faults.append(x.url))
    yield tab
    tab.close()
    assert faults == []


@pytest.fixture(scope="module")
def report():
    def fn(given):
        with jax.named_scope("<script>window.hit=1"):
            return jnp.sort(given[HOSTILE] @ given[HOSTILE].T)[0]  # <b>not bold</b>

    fn.__name__ = "<img src=x onerror=window.hit=1>"
    return jaxckpt.profile(fn, {HOSTILE: jax.ShapeDtypeStruct((256, 2), jnp.float32)})


def opened(page, report, folder):
    report.save(folder / "memory.html")
    page.goto((folder / "memory.html").as_uri())
    page.wait_for_function("() => views.every((view) => view.columns)")


def point_at_peak(page, chart, share):
    """Moves the pointer to a share of the peak's height, and returns the tooltip's text."""
    x, y = page.evaluate(
        "([i, share]) => [views[i].x(views[i].peakTime + 0.5), views[i].y(share * views[i].peak)]",
        [chart, share],
    )
    page.locator(".chart").nth(chart).hover(position={"x": x, "y": y})
    return page.locator("#tip").inner_text()


def test_pointing_gives_the_line_and_names_stay_text(page, report, tmp_path):
    opened(page, report, tmp_path)
    tip = point_at_peak(page, 0, 0.3)
    assert "256 KiB float32[256,256]" in tip.replace(".0 ", " ")
    assert f"test_page.py:{report.at_peak[0].source.line}" in tip
    assert "<script>window.hit=1" in tip and "# <b>not bold</b>" in tip
    assert "<img src=x" in page.locator("h1").inner_text()
    assert HOSTILE in page.locator("table").inner_text()
    assert page.evaluate("window.hit") is None and page.locator("img").count() == 0
    page.mouse.move(0, 0)
    assert page.locator("#tip").is_hidden()


def test_before_beside_after_with_thousands_of_buffers(page, report, tmp_path):
    count, like = 5000, report.at_peak[0]
    buffers = [
        dataclasses.replace(like, module=f"layer_{i}", start=i, stop=2 * count - i)
        for i in range(count)
    ]
    before = StepMemory(tuple(buffers), 2 * count, count * like.nbytes)
    opened(page, dataclasses.replace(report, before=before), tmp_path)
    left, right = (chart.bounding_box() for chart in page.locator(".chart").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]
    assert page.locator("h2").all_inner_texts()[0] == "Before the plan: 1.22 GiB"
    layer = int(point_at_peak(page, 0, 0.5).split("layer_")[1].split()[0])
    assert layer == pytest.approx(count / 2, rel=0.02)
    assert "5000 × float32[256,256]" in page.locator("table").first.inner_text()

    page.mouse.down()
    page.mouse.move(left["x"] + left["width"] - 20, left["y"] + 100)
    page.mouse.up()
    assert page.evaluate("views[0].range[0]") == pytest.approx(count, rel=0.02)
    page.locator(".chart").first.dblclick()
    assert page.evaluate("views[0].range") == [0, 2 * count]
    page.locator("#shared").uncheck()
    assert "float32[256,256]" in point_at_peak(page, 1, 0.3)


def test_a_notebook_shows_it_in_a_frame(page, report):
    page.set_content(report._repr_html_())
    assert "float32[256,256]" in page.frame_locator("iframe").locator("table").inner_text()
    assert page.locator("script, img").count() == 0
