"""`pdrun report` in the test's own process."""

import csv
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from orchestrator import display
from orchestrator.commands.report import report
from reports.comparison import Comparison
from sweeps.sizing import Sizing
from sweeps.store.results import load_runs


@dataclass
class Reported:
    status: int
    text: str
    folder: Path

    def summary(self):
        with (self.folder / "summary.csv").open(encoding="utf-8") as file:
            return list(csv.DictReader(file))

    @property
    def page(self):
        return (self.folder / "report.html").read_text(encoding="utf-8")


def compared(*folders, **sizing):
    return Comparison([run for folder in folders for run in load_runs(folder.path)], sizing=Sizing(**sizing))


def pdrun_report(*words):
    """Without the figures, which take most of the time."""
    from reports.figures.gallery import Gallery

    with mock.patch.object(Gallery, "of", lambda *_: Gallery()), display.console().capture() as output:
        status = report([str(getattr(word, "path", word)) for word in words], None)
    return Reported(status, output.get(), Path(output.get().splitlines()[-1]).parent)
