"""Reports that the real pipeline made, opened in headless Chromium."""

import gzip
import os
import re
import shutil
import threading
from collections.abc import Iterator
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import polars as pl
import pytest

from ehrpipe.errors import DataError
from ehrpipe.report.page import render_report
from tests.deliveries import run
from tests.report.browser import Browser, find_chromium, launched
from tests.report.summaries import decided, validated

pytestmark = pytest.mark.slow

HOSTILE_CODE = "<IMG/SRC=X/ONERROR=ALERT(1)>"
_A4_TEXT_WIDTH_PIXELS = 688
# Tables may scroll on a screen, but on paper whatever sticks out is lost.
_OVERFLOWING = """[document.documentElement, ...document.querySelectorAll(".wide")]
    .filter(box => box.scrollWidth > box.clientWidth + 1).map(box => box.innerText.slice(0, 60))"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Browser]:
    program = find_chromium()
    if program is None:
        reason = "Chromium is not on PATH. On Debian: apt-get install chromium"
        if os.environ.get("CI") == "true":
            pytest.fail(reason)
        pytest.skip(reason)
    with launched(program, tmp_path_factory.mktemp("profile")) as started:
        yield started


@pytest.fixture(scope="module")
def reports(
    browser: Browser, simulated: Path, tmp_path_factory: pytest.TempPathFactory
) -> dict[str, Path]:
    """A trained run, then a second delivery that lost half its diagnoses and gained a code."""
    root = tmp_path_factory.mktemp("reports")
    data, out = root / "data", root / "out"
    shutil.copytree(simulated, data)
    settings = ("model.kind=linear", "splits.held_out=0.5")
    run("run", data, out, *settings)
    passing = shutil.copy(out / "report.html", root / "passing.html")

    file = data / "hosp" / "diagnoses_icd.csv.gz"
    rows = pl.read_csv(file, infer_schema=False).gather_every(2)
    code = pl.when(pl.int_range(pl.len()) < 500).then(pl.lit(HOSTILE_CODE)).otherwise("icd_code")
    file.write_bytes(gzip.compress(rows.with_columns(icd_code=code).write_csv().encode()))
    with pytest.raises(DataError):
        run("validate", data, out, *settings)
    return {"passing": Path(passing), "failing": out / "report.html"}


@pytest.fixture
def picture_address(tmp_path: Path) -> Iterator[str]:
    (tmp_path / "dot.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg"/>')
    handler = partial(SimpleHTTPRequestHandler, directory=str(tmp_path))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/dot.svg"
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        (
            "passing",
            ["data passed validation", "Calibration at 365 days", "not validated for care"],
        ),
        ("failing", ["data failed validation", "rows_lost:diagnoses", HOSTILE_CODE]),
    ],
)
def test_a_report_opens_with_no_console_error_and_no_request(
    browser: Browser, reports: dict[str, Path], name: str, phrases: list[str]
) -> None:
    visit = browser.open(reports[name])
    assert visit.complaints == [] and visit.requests == []
    text = browser.evaluate("document.body.innerText")
    assert [phrase for phrase in phrases if phrase not in text] == []
    assert browser.evaluate("document.querySelectorAll('script, img').length") == 0
    assert browser.evaluate("getComputedStyle(document.querySelector('nav')).display") == "flex"


@pytest.mark.parametrize("name", ["passing", "failing"])
def test_a_report_fits_the_width_of_a_laptop_and_of_paper(
    browser: Browser, reports: dict[str, Path], name: str
) -> None:
    browser.open(reports[name])
    screen = {"height": 800, "deviceScaleFactor": 1, "mobile": False}
    for media, width in (("print", _A4_TEXT_WIDTH_PIXELS), ("", 1280)):
        browser.call("Emulation.setEmulatedMedia", media=media)
        browser.call("Emulation.setDeviceMetricsOverride", width=width, **screen)
        assert browser.evaluate(_OVERFLOWING) == []


@pytest.mark.parametrize("width", [390, 1280])
def test_the_verdict_fills_no_more_than_the_first_screen_and_only_tables_scroll_sideways(
    browser: Browser, reports: dict[str, Path], tmp_path: Path, width: int
) -> None:
    shared = tmp_path / "shared.html"
    shared.write_text(render_report(decided(min_count=11)), encoding="utf-8")
    screen = {"height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.call("Emulation.setDeviceMetricsOverride", width=width, **screen)
    for report in (*reports.values(), shared):
        browser.open(report)
        bottom = "document.querySelector('.verdicts').getBoundingClientRect().bottom"
        assert browser.evaluate(bottom) < 800
        assert browser.evaluate("document.documentElement.scrollWidth") <= width
        rows = "[...document.querySelectorAll('tr')].map(row => row.offsetHeight)"
        assert max(browser.evaluate(rows)) < 800  # no column is squeezed to a letter's width


def test_a_request_and_a_console_error_would_be_noticed_and_the_policy_refuses_both(
    browser: Browser, picture_address: str, tmp_path: Path
) -> None:
    planted = f'<img src="{picture_address}"><script>console.error("planted")</script><main>'
    guarded = render_report(validated()).replace("<main>", planted)
    file = tmp_path / "planted.html"

    file.write_text(re.sub("<meta http-equiv.*", "", guarded), encoding="utf-8")
    visit = browser.open(file)
    assert visit.requests == [picture_address]
    assert any('"value": "planted"' in complaint for complaint in visit.complaints)

    file.write_text(guarded, encoding="utf-8")
    complaints = browser.open(file).complaints
    assert len(complaints) == 2
    assert all("Content Security Policy" in complaint for complaint in complaints)
