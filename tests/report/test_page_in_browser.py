"""The report of the recorded runs in headless Chromium, at the widths of a desktop and a phone."""

import shutil

import pytest
from support import ROOT

from labkit.report.page import write_page

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium")


def test_the_page_fits_the_window_and_leads_back_to_its_contents(tmp_path):
    api = pytest.importorskip("playwright.sync_api")
    runs = sorted(file.parent for file in ROOT.glob("figures/*/*/run.json"))
    file = write_page(runs, tmp_path / "report.html")
    with api.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(file.as_uri())
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        page.evaluate("document.querySelectorAll('details').forEach(x => x.open = true)")
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 740})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            check_navigation(page, api.expect)
            page.screenshot(path=tmp_path / f"{width}.png")
        check_that_a_table_scrolls(page, api.expect)
    assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
    assert complaints == []


def check_navigation(page, expect):
    section = page.locator("section").nth(3)
    page.locator("#contents a").nth(3).click()
    expect(section.locator("h2")).to_be_in_viewport(ratio=1)
    section.get_by_role("link", name="Tables").click()
    heading, bar = section.get_by_role("heading", name="Tables"), section.locator("nav")
    expect(heading).to_be_in_viewport(ratio=1)
    for link in bar.get_by_role("link").all():
        expect(link).to_be_in_viewport(ratio=0.9)
    assert heading.bounding_box()["y"] >= bar.bounding_box()["height"]  # not under the bar
    bar.get_by_role("link", name="Contents").click()
    expect(page.get_by_role("heading", name="Contents")).to_be_in_viewport(ratio=1)


def check_that_a_table_scrolls(page, expect):
    widths = page.locator("table").evaluate_all("tables => tables.map(x => x.offsetWidth)")
    headings = page.locator("table").nth(widths.index(max(widths))).locator("th")
    headings.first.hover()
    expect(headings.last).not_to_be_in_viewport()
    page.mouse.wheel(max(widths), 0)
    expect(headings.last).to_be_in_viewport()
    assert page.evaluate("scrollX") == 0
