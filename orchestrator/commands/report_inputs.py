"""From the paths given to `pdrun report` to runs: pdrun's own folders, and other tools' results made into such."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from engines.problems import BadInput, Problem
from reports.wording import listed
from sweeps.importers.importing import TOOLS, is_result_file, passed_over, read_results, sweeps_of, write_run
from sweeps.importers.result import Result
from sweeps.settings import Slo
from sweeps.store.results import Run, load_run, load_runs
from sweeps.store.run_folder import file_name
from sweeps.store.run_info import Status

MAX_DEPTH = 4
_OF_A_RUN = ("run.json", "points.json", "requests.parquet")


@dataclass
class Inputs:
    runs: list[Run] = field(default_factory=list)
    results: dict[Path, list[Result]] = field(default_factory=dict)
    """By the folder that they were found in. Only those of one folder can be points of one sweep."""
    unread: list[Path] = field(default_factory=list)
    """Files that look like results, of no tool that pdrun reads. Each path starts at the folder that was given."""

    @classmethod
    def at(cls, paths: list[Path]) -> "Inputs":
        inputs = cls()
        for path in paths:
            if not path.exists():
                raise BadInput(Problem(str(path), "there is no such folder or file.", "check the path."))
            if is_run_folder(path):
                inputs.runs += load_runs(path, tolerant=True)
            elif path.is_dir():
                inputs._search(path.resolve())
            elif is_run_folder(path.parent) and path.name in (*_OF_A_RUN, "summary.csv", "report.html"):
                inputs.runs += load_runs(path.parent, tolerant=True)
            else:
                inputs._add(path.resolve().parent, read_results(path.resolve()))
        return inputs

    def _search(self, top: Path) -> None:
        found = False
        for parent, folders, files in os.walk(top):
            here = Path(parent)
            if is_run_folder(here):
                self.runs += [run for run in load_runs(here, tolerant=True) if run.info["status"] != Status.DRY_RUN]
                found, folders[:] = True, []
                continue
            deep = len(here.relative_to(top).parts) >= MAX_DEPTH
            folders[:] = [] if deep else sorted(name for name in folders if not name.startswith("."))
            results = [file for name in sorted(files) if is_result_file(file := here / name)]
            for file in results:
                # aiperf gives each load a folder of its own.
                self._add(here.parent if here != top and len(results) == 1 else here, read_results(file))
            found |= bool(results)
            unread = passed_over([here / name for name in sorted(files)], results)
            self.unread += [file.relative_to(top.parent) for file in unread]
        if not found:
            cause = "not a run folder: it has no run.json, and no run or result of another tool inside."
            fix = f"give a folder that pdrun wrote, or one with results of {TOOLS}."
            raise BadInput(Problem(str(top), " ".join([cause, *self.warnings]), fix))

    @property
    def warnings(self) -> list[str]:
        names = listed(map(str, self.unread), len(self.unread))
        return [f"These files were passed over, since they are not results of {TOOLS}: {names}."] if names else []

    def _add(self, folder: Path, results: list[Result]) -> None:
        if not any(known.file == results[0].file for each in self.results.values() for known in each):
            self.results.setdefault(folder, []).extend(results)

    def imported(self, parent: Path, slo: Slo, gpus: int | None) -> list[Run]:
        """Writes the results as run folders in parent, after any that it holds."""
        runs = []
        for folder, results in self.results.items():
            for sweep in (sweeps := sweeps_of(results)):
                name = folder.name if len(sweep) > 1 and len(sweeps) == 1 else _name_of(sweep[0].file)
                path = parent / file_name(f"{len(list(parent.iterdir()))}_{name}")
                runs.append(load_run(write_run(path, name, sweep, slo, gpus)))
        return runs


def is_run_folder(path: Path) -> bool:
    """Also one that has lost its run.json, so that the loss is named."""
    return any((path / name).is_file() for name in _OF_A_RUN)


def _name_of(file: Path) -> str:
    return file.parent.name if file.name.startswith("profile_export") else file.name.partition(".json")[0]
