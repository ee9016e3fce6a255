"""The manual's links and paths lead somewhere, and its layout is that of the source."""

import re

import pytest

from tests.rigs.command import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_has_its_file_and_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_path_of_the_repository_that_a_page_names_exists(page):
    folders = "benchmarks|engines|orchestrator|reports|sweeps|tests"
    paths = re.findall(rf"(?<![\w/(.-])(?:{folders})/[\w/.*-]*[\w/*]", page.read_text())
    assert [path for path in paths if not any(ROOT.glob(path))] == []


@pytest.mark.parametrize("package", ["engines", "orchestrator", "reports", "sweeps"])
def test_the_layout_names_every_folder_of_the_source(package):
    section = (ROOT / "docs/development.md").read_text().split(f"### {package}\n")[1].split("\n#")[0]
    folders = [file.parent.name for file in (ROOT / package).glob("*/__init__.py")]
    assert [name for name in folders if f"`{name}/`" not in section] == []
