"""`pdrun list` and `pdrun rerun`: finding earlier runs, and repeating one."""

import argparse
import contextlib
import os
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engines.problems import BadInput, Problem
from orchestrator import terminal
from orchestrator.exit_status import DONE
from orchestrator.interrupts import Interrupts
from sweeps.store.multirun import info_if_readable, members
from sweeps.store.run_folder import DEFAULT_PARENT, RunFolder
from sweeps.store.run_info import Kind, Status, kind

MAX_DEPTH = 3
MOST_NAMED = 4
LONGEST_ANSWER = 400
RERUN_USAGE = """pdrun rerun DIR [--trust] [key=value ...]

Repeats a run, a multirun, a prediction or a plan from the config saved in DIR, whatever today's YAML says, and names
each version that has changed since. Overrides go on top, and -m sweeps them.
--trust is needed for another user's folder."""
_COMMANDS = {
    Kind.SERVER: "orchestrator.commands.run:serve",
    Kind.PREDICTION: "orchestrator.commands.predict:predict",
    Kind.PLAN: "orchestrator.commands.plan:plan",
}


def rerun(argv: list[str], interrupts: Interrupts) -> int:
    if {"-h", "--help"} & set(argv):
        print(RERUN_USAGE)
        return DONE
    path = next(
        (word for word in argv if not word.startswith("-") and ("=" not in word or os.path.lexists(word))), None
    )
    if path is None:
        raise BadInput(Problem("rerun", "no run folder was given.", "write pdrun rerun DIR; `pdrun list` finds it."))
    info = RunFolder(Path(path).expanduser()).info()
    command = pkgutil.resolve_name(_COMMANDS.get(kind(info), "orchestrator.commands.run:run"))
    return int(command([f"--from={path}", *(word for word in argv if word is not path)], interrupts))


def list_runs(argv: list[str], interrupts: Interrupts) -> int:
    """It only reads, so a status is the one last saved."""
    parser = argparse.ArgumentParser("pdrun list", description="List the runs in a folder, the newest last.")
    parser.add_argument("folder", metavar="DIR", nargs="?", help=f"default: {DEFAULT_PARENT}")
    given = parser.parse_args(argv).folder
    top = Path(given or DEFAULT_PARENT).expanduser()
    if given and not os.path.isdir(top):  # noqa: PTH112  (Path would raise on a name that is too long)
        raise BadInput(Problem(given, "there is no such folder.", "give the folder that holds the runs."))
    found = [(folder, info_if_readable(folder)) for folder in _run_folders(top)]
    for folder, info in sorted(found, key=lambda each: each[1].get("started", "")):
        terminal.say(_printable("  ".join(filter(None, (str(folder.path), str(info.get("name") or ""))))), "bold")
        for line in filter(None, (_summary(folder, info), info.get("note"), _answer(folder, info))):
            terminal.say(f"  {_printable(str(line))}")
    if not found:
        terminal.say(f"There are no runs in {top}.")
    return DONE


def _run_folders(top: Path) -> Iterator[RunFolder]:
    for parent, folders, files in os.walk(top):
        is_deep = len(Path(parent).relative_to(top).parts) >= MAX_DEPTH
        folders[:] = [] if "run.json" in files or is_deep else sorted(name for name in folders if name[0] != ".")
        if "run.json" in files:
            yield RunFolder(Path(parent))


def _summary(folder: RunFolder, info: dict[str, Any]) -> str:
    runs = [info]
    with contextlib.suppress(BadInput):
        runs = [info_if_readable(member) for member in members(folder)] or runs
    model, layout, engine, hardware, source = (
        _values(runs, key) for key in ("model", "topology", "engine", "hardware", "source")
    )
    if source == "measured" and info["status"] in (Status.DRY_RUN, Status.REFUSED):
        source = ""
    what = {Kind.PLAN: "plan", Kind.COMPARISON: "comparison", Kind.SERVER: "server"}.get(kind(info), "")
    count = f"{len(runs)} runs" if len(runs) > 1 else ""
    when = info.get("started", "")[:16].replace("T", " ")
    parts = (when, info["status"], what, count, source, model, layout, engine, hardware)
    return " · ".join(dict.fromkeys(filter(None, parts)))


def _values(runs: list[dict[str, Any]], key: str) -> str:
    values = list(dict.fromkeys(str(run[key]) for run in runs if run.get(key)))
    return ", ".join(values[:MOST_NAMED]) + (
        f" and {len(values) - MOST_NAMED} more" if len(values) > MOST_NAMED else ""
    )


def _answer(folder: RunFolder, info: dict[str, Any]) -> str:
    if error := info.get("error"):
        return str(error).partition("\n")[0][:LONGEST_ANSWER]
    if not (file := folder.path / "answer.txt").is_file():
        return f"For its answer, run pdrun report {folder.path}" if folder.report_file.exists() else ""
    with contextlib.suppress(OSError), file.open(encoding="utf-8", errors="replace") as text:
        return text.readline(LONGEST_ANSWER).strip()
    return ""


def _printable(text: str) -> str:
    """Another user's text must not steer the terminal."""
    return "".join(char if char.isprintable() else " " for char in text)
