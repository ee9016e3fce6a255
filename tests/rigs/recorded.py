"""Generated text against its recorded copy."""

import os

from tests.rigs.command import ROOT


def assert_as_recorded(name, text):
    copy = ROOT / "tests/data/recorded" / name
    if os.environ.get("PDRUN_RECORD"):
        copy.parent.mkdir(exist_ok=True)
        copy.write_text(text)
    assert text == copy.read_text(), "if the change is meant, record it again: PDRUN_RECORD=1 pytest"
