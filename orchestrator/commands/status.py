"""`pdrun status`, `logs` and `stop`: looking after a run from any shell, by its folder alone."""

import argparse
import os
import re
import time
from pathlib import Path

from engines.plurals import counted
from engines.problems import BadInput, Problem, suggest
from orchestrator import display
from orchestrator.exit_status import DONE, FAILED
from orchestrator.interrupts import Interrupts
from orchestrator.job.channel import SERVING, jobs_folder
from orchestrator.launch.finalize import finalize
from orchestrator.launch.live import activity
from orchestrator.launch.submission import Submission
from orchestrator.masking import masked
from orchestrator.node.logs import tail
from sweeps.store.journal import saved_points
from sweeps.store.multirun import info_if_readable, members
from sweeps.store.run_folder import RunFolder
from sweeps.store.run_info import Kind, Status, kind

POLL_S = 0.2
STOP_WAIT_S = 180
LINES_OF_EACH, LINES_OF_ONE = 10, 200
BYTES_PER_LINE = 2000


def status(argv: list[str], interrupts: Interrupts) -> int:
    """Exits 1 if a run has failed."""
    folder = _folder(_parser("status", "Say how far a run is.").parse_args(argv).folder)
    submissions, infos = live_submissions(folder), [(run, info_if_readable(run)) for run in members(folder)]
    for run, info in infos:
        has_points = run.points_file.exists() and info["status"] != Status.UNREADABLE
        points = len(saved_points(run)) if has_points else 0
        job = f", Slurm job {info['slurm_job']} on {', '.join(info.get('hosts', []))}" if "slurm_job" in info else ""
        source = f", {info['source']}" if info.get("source", "measured") != "measured" else ""
        finished = "" if kind(info) == Kind.SERVER else f", {counted(points, 'finished point')}"
        display.say(f"{run.path.name}: {info['status']}{finished}{source}{job}", "bold")
        if cause := info.get("error") or info.get("stopped_by"):
            display.say(f"  {cause}")
        for submission in submissions:
            if submission.folders[submission.progress.run].path.resolve() == run.path.resolve():
                _show_progress(submission)
    if not submissions and folder.report_file.exists():
        display.say(str(folder.report_file))
    return FAILED if any(info["status"] in (Status.FAILED, Status.UNREADABLE) for _, info in infos) else DONE


def stop(argv: list[str], interrupts: Interrupts) -> int:
    """Returns once nothing of the run is left."""
    parser = _parser("stop", "End a run, keep its finished points, and write its report.")
    folder = _folder(parser.parse_args(argv).folder)
    if _root_of(folder) != folder and live_submissions(folder):
        cause = "it is one run of a multirun, whose runs are stopped together."
        raise BadInput(Problem(str(folder.path), cause, f"run pdrun stop {folder.path.parent}"))
    submissions, deadline = live_submissions(folder), time.monotonic() + STOP_WAIT_S
    display.say("Stopping." if submissions else "It is not running.")
    for submission in reversed(submissions):  # the last first, or each would start as the one before it ends
        submission.stop()
    for submission in submissions:
        while submission.is_alive():
            if time.monotonic() > deadline:
                display.failure(f"Error: it is still running after {STOP_WAIT_S} s. See `pdrun logs`, and squeue.")
                return FAILED
            submission.stop()
            time.sleep(POLL_S)
        with interrupts.deferred():
            finalize(submission)
    status([str(folder.path)], interrupts)
    return DONE


def logs(argv: list[str], interrupts: Interrupts) -> int:
    parser = _parser("logs", "Show the end of each process's log.")
    parser.add_argument("names", metavar="PROCESS", nargs="*", help="such as decode-0, or decode for all of a role")
    parser.add_argument("-n", "--lines", type=int, help=f"default: {LINES_OF_EACH}, or {LINES_OF_ONE} of a single log")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the run ends")
    args = parser.parse_intermixed_args(argv)
    folder = _folder(args.folder)
    files, submissions = _log_files(folder, args.names), live_submissions(folder)
    if not files and not (args.follow and submissions):
        if args.names and (known := [file.stem for file in _log_files(folder, [])]):
            name = args.names[0]
            raise BadInput(Problem(name, "no process has that name.", suggest(name, dict.fromkeys(known))))
        display.say(f"There are no logs yet. {' '.join(map(activity, submissions))}".strip())
    count = max(0, (LINES_OF_ONE if len(files) == 1 else LINES_OF_EACH) if args.lines is None else args.lines)
    shown = {file: file.stat().st_size for file in files}
    for file in files:
        lines = tail(file, count * BYTES_PER_LINE)
        display.say(f"==> {_label(file, folder)} <==", "bold")
        for line in lines[max(0, len(lines) - count) :]:
            display.say(line)
    alive = args.follow
    while alive:
        time.sleep(POLL_S)
        alive = any(submission.is_alive() for submission in submissions)
        for file in _log_files(folder, args.names):
            shown[file] = _show_new_lines(file, shown.get(file, 0), _label(file, folder))
    return DONE


def live_submissions(folder: RunFolder) -> list[Submission]:
    """Settles those that have ended unobserved, so that no status is left saying `running`."""
    alive: list[Submission] = []
    root = _root_of(folder)
    if kind(root.info()) == Kind.COMPARISON or not jobs_folder(root).exists():
        return []
    root.refuse_outside_links()
    for submission in Submission.find(root):
        if submission.is_alive():
            alive.append(submission)
        elif os.access(submission.channel.path, os.W_OK):
            finalize(submission)
    return alive


def _parser(name: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"pdrun {name}", description=description)
    parser.add_argument("folder", metavar="DIR")
    return parser


def _folder(path: str) -> RunFolder:
    folder = RunFolder(Path(path).expanduser().resolve())
    if not folder.info_file.exists() and any(folder.path.glob("*/run.json")):
        raise BadInput(
            Problem(str(folder.path), "it is a folder of runs.", f"choose one of those in `pdrun list {path}`.")
        )
    folder.info()
    return folder


def _root_of(folder: RunFolder) -> RunFolder:
    parent = RunFolder(folder.path.parent)
    return parent if jobs_folder(parent).exists() and folder in members(parent) else folder


def _show_progress(submission: Submission) -> None:
    progress = submission.progress
    display.say(f"  {activity(submission)}")
    if progress.states:
        display.say("  " + ", ".join(f"{name} {state}" for name, state in progress.states.items()))
    if progress.stage == SERVING:
        display.say(f"{progress.url}/v1")


def _log_files(folder: RunFolder, names: list[str]) -> list[Path]:
    owners = [
        RunFolder((run.path / info_if_readable(run).get("deployment_of", ".")).resolve()) for run in members(folder)
    ]
    files = [file for run in dict.fromkeys(owners) for file in sorted(run.log_file("agent").parent.glob("*.log"))]
    return [
        file for file in files if not names or any(re.match(rf"{re.escape(name)}[-.]", file.name) for name in names)
    ]


def _label(file: Path, folder: RunFolder) -> str:
    return file.stem if file.parent.parent == folder.path else f"{file.parent.parent.name}/{file.stem}"


def _show_new_lines(file: Path, start: int, label: str) -> int:
    """Returns where the next ones will begin."""
    with file.open("rb") as log:
        start = start if start <= log.seek(0, os.SEEK_END) else 0  # a new attempt's
        log.seek(start)
        whole, newline, _ = log.read().rpartition(b"\n")
    for line in masked(whole.decode(errors="replace")).splitlines():
        display.say(f"{label} | {line}")
    return start + len(whole + newline)
