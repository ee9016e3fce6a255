"""The page in a real browser, with no network, and the files beside it."""

import csv
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect, sync_playwright

from reports.publish import write_views
from sweeps.store.run_folder import RunFolder
from tests.rigs.results.studies import FAST, SLOW, study

MARKUP = '=</script></svg><img src=x onerror=alert(1)>"&amp; {{{{7*7}}}} $x^{{$'
SHOWN = MARKUP.format()
LONG = "a_name_with_no_place_to_break_" * 5
A4_WIDTH, A4_HEIGHT = 703, 1016
"""In CSS pixels, within the margins."""


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    """Fourteen runs. The best has markup in its label and in its server's errors, and all in their model's name."""
    parent = tmp_path_factory.mktemp("comparison")
    common = {"requests": 30, "samples": 3, "command": "pdrun topology=1p1d", "model": f"{SHOWN}\x01"}
    best = {6: FAST, 90: FAST, 91: SLOW, 99: SLOW}
    folders = [study(parent / "best", "1p1d", best, error=f"HTTP 500: {MARKUP} {{}}", name=SHOWN, **common)]
    for name in ("4agg", *(f"1p{n}d" for n in range(2, 14))):
        flags = {f"topology.decode.args.{'long-' * 8}{n}": f"{name}_{'x' * 40}" for n in range(8)}
        folders.append(study(parent / name, name, {6: FAST}, settings=flags, name=LONG * (name == "1p2d"), **common))
    folder = RunFolder.create(
        parent, "", {"status": "done", "runs": [each.path.name for each in folders], "command": SHOWN}
    )
    write_views(folder)
    return folder


@pytest.fixture(scope="module")
def browser(chromium):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, comparison):
    """Fails on any request, dialog or console message, also those that the controls cause."""
    events, url = [], comparison.report_file.as_uri()

    def open_report(width=1280, **options):
        page = browser.new_page(offline=True, viewport={"width": width, "height": 800}, **options)
        for event in ("console", "pageerror", "dialog", "request"):
            page.on(event, lambda what: events.append(getattr(what, "url", what)))
        page.goto(url)
        return page

    yield open_report
    assert events == [url]


def point_at_first_mark(page, figure):
    mark = page.locator(f"{figure} [data-keys='run-0'] g > path").first
    mark.scroll_into_view_if_needed()
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    box = mark.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_the_controls(visit, comparison):
    page = visit()
    assert page.locator(".headline").bounding_box()["y"] < 300
    assert all("simulated" in text for text in page.locator("figure > svg").all_text_contents())

    ranked = page.locator("table.ranking tbody tr:visible td:first-child button")
    assert ranked.count() == 10
    page.get_by_text("Show all 14 runs").first.click()
    page.locator("table.ranking th", has_text="Goodput").click()
    values = [float(text) for text in page.locator("table.ranking td:nth-child(2) b").all_inner_texts()]
    assert values == sorted(values)
    assert ranked.first.inner_text() == "1p13d"
    page.locator(".stages th").nth(1).click()
    assert page.locator(".stages tr").last.inner_text().startswith("TTFT")

    with comparison.summary_file.open(encoding="utf-8") as file:
        first = next(csv.DictReader(file))
    page.mouse.move(*point_at_first_mark(page, "#figure-goodput"))
    expect(page.locator("#tip")).to_contain_text(f"{float(first['goodput_req_s_per_gpu']):.6g} requests/s per GPU")
    expect(page.locator("#tip")).to_contain_text("95% interval")

    assert not page.locator("#figure-ttft-p99").is_visible()
    page.locator("#latency .tabs").get_by_text("p99").click()
    assert "too few requests" in page.inner_text("#figure-ttft-p99")
    assert not page.locator("#figure-ttft-p90").is_visible()

    page.click("#run-0 > summary")
    page.check("#intervals")
    assert " to " in page.locator("#run-0 .points .interval:visible").first.inner_text()

    page.locator("#latency .tabs").get_by_text("p90").click()
    page.mouse.move(*point_at_first_mark(page, "#figure-tpot-p90"))
    expect(page.locator("#tip")).to_contain_text("and 9 more")


def shown_runs(page):
    """By the lines and bars in any figure, and by the figures of one run's workers."""
    return set(
        page.evaluate("""[...document.querySelectorAll('figure [data-keys], figure[data-run]')]
            .filter((part) => part.checkVisibility() && getComputedStyle(part).display !== 'none')
            .flatMap((part) => (part.dataset.run ?? part.dataset.keys).match(/run-\\d+/g) ?? [])""")
    )


def test_a_run_is_hidden_or_shown_alone_in_every_figure(visit):
    page = visit()
    assert len(shown_runs(page)) == 14
    page.locator("#figure-goodput button[data-key='run-0']").click()
    assert shown_runs(page) == {f"run-{index}" for index in range(1, 14)}
    page.select_option("#alone", label="1p13d")
    assert shown_runs(page) == {"run-13"}
    page.select_option("#alone", label="every run")
    assert len(shown_runs(page)) == 14


def test_the_keyboard_copies_a_command_and_reads_a_figure_and_every_stop_has_a_name(visit):
    page = visit(permissions=["clipboard-read", "clipboard-write"])
    page.keyboard.press("Tab")
    while "copy" not in page.evaluate("document.activeElement.className"):
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(":focus")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()").startswith("pdrun ")

    figure = page.locator("#figure-goodput > svg")
    figure.scroll_into_view_if_needed()
    tips = []
    for _ in range(3):
        figure.press("ArrowRight")
        tips.append(page.text_content("#tip"))
    assert len(set(tips)) == 3
    stops = "[...document.querySelectorAll('a, button, summary, [tabindex]')]"
    assert page.evaluate(f"{stops}.filter((stop) => !(stop.ariaLabel ?? stop.textContent).trim()).length") == 0


@pytest.mark.parametrize(("width", "media"), [(1280, "screen"), (A4_WIDTH, "print")])
def test_long_names_and_many_settings_push_nothing_off_the_screen_or_the_paper(visit, width, media):
    page = visit(width)
    page.emulate_media(media=media)
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    clipped = "[...document.querySelectorAll('html, .scroll')].filter((box) => box.scrollWidth > box.clientWidth + 1)"
    assert page.evaluate(f"{clipped}.map((box) => box.closest('section')?.id)") == []
    if media == "print":
        assert page.locator("#answer").bounding_box()["height"] < A4_HEIGHT
        assert page.locator("figure:visible").count() == page.locator("figure").count()


def test_on_a_phone_nothing_overflows_and_markup_stays_text(visit):
    page = visit(360, has_touch=True)
    page.touchscreen.tap(*point_at_first_mark(page, "#figure-goodput"))
    expect(page.locator("#tip")).to_contain_text(SHOWN)
    page.evaluate("document.querySelectorAll('details').forEach((details) => (details.open = true))")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    for where in ("h1", ".margin", ".banner.bad", "#errors", "#command", "#figure-pareto .legend"):
        assert SHOWN in page.inner_text(where), where
    assert page.locator("#errors tbody td").all_inner_texts()[1] == "3"
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    ids = page.evaluate("[...document.querySelectorAll('[id]')].map((element) => element.id)")
    assert len(ids) == len(set(ids))


def test_without_scripts_everything_shows(visit):
    page = visit(java_script_enabled=False)
    assert page.locator("table.ranking tbody tr:visible").count() == 2 * 14
    assert page.locator("figure:visible").count() == page.locator("figure").count()


def test_every_figure_is_also_a_file_and_a_formula_stays_text(comparison):
    names = {"pareto", "goodput", "ttft-p90", "tpot-distribution", "ttft-breakdown", "timeline-waiting-2"}
    files = comparison.path / "figures"
    assert names < {file.stem for file in files.glob("*.svg")} == {file.stem for file in files.glob("*.png")}
    assert comparison.report_file.read_text().count("<figure") == len(list(files.glob("*.png")))
    assert (files / "pareto.png").read_bytes().startswith(b"\x89PNG")
    texts = set(ElementTree.parse(files / "pareto.svg").getroot().itertext())
    assert {"Throughput per GPU against speed per user", "simulated", "4agg", "8 other runs"} <= texts
    with comparison.summary_file.open(encoding="utf-8") as file:
        assert all(row["model"].startswith("'=") for row in csv.DictReader(file))
