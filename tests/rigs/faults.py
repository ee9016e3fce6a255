"""The fault matrix: each fault, in each phase of a run, under each launcher.

As root, `python -m tests.rigs.faults [WORD ...]` runs the cases whose names hold every word, and prints their table.
"""

import contextlib
import os
import re
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import psutil

from tests.rigs.command import Pdrun, wait_until
from tests.rigs.slurm import running_cluster
from tests.rigs.small_disk import fill

LIMIT_S, STALL_S = 30, 8
PHASES = ("start-up", "sweep", "teardown")
TARGETS = ("pdrun", "the agent", "another node's agent", "a worker", "the router")
FAULTS = (
    *(f"{name} of {target}" for target in TARGETS for name in ("SIGINT", "SIGTERM", "SIGKILL")),
    *(
        "SIGHUP of pdrun",
        "SIGKILL of the supervisor",
        "a frozen worker",
        "pdrun stop",
        "scancel",
        "time limit",
        "full disk",
    ),
)
# Loaded into every Python of a run. It holds the decode worker back, or makes the engines slow to stop.
HOOK = """
import os, pathlib, signal, sys, time
here, command = pathlib.Path(__file__).parent, " ".join(sys.orig_argv)
if "engines.sim.server" in command or "engines.proxy.server" in command:
    if (here / "linger").exists():
        signal.signal(signal.SIGTERM, lambda *_: (here / "tearing-down").touch())
    while os.environ.get("HELD_BACK") and (here / "gate").exists():
        time.sleep(0.1)
"""


@dataclass(frozen=True)
class Case:
    launcher: str
    fault: str
    phase: str

    def __str__(self):
        return f"{self.launcher}: {self.fault} in {self.phase}"

    @property
    def outlives_pdrun(self):
        return self.launcher == "slurm" and self.fault in ("SIGKILL of pdrun", "SIGHUP of pdrun")

    def expected(self):
        """The run's status, a pattern in its cause, and the command's possible exit statuses."""
        name, _, target = self.fault.partition(" of ")
        exits = {1}
        if target == "pdrun":
            exits = {-9 if name == "SIGKILL" else 128 + signal.Signals[name]}
        if self.phase == "teardown" or self.outlives_pdrun:
            return "done", "^$", exits if target == "pdrun" else {0, 3}  # a busy machine may fail an audit
        if target == "pdrun":
            return "interrupted", "was killed" if name == "SIGKILL" else "on request", exits
        if "agent" in target and name != "SIGKILL":
            return "interrupted", "A node agent got", exits
        failed = {
            "the agent": "The node agent died",
            "another node's agent": r"The node agent on node\d died",
            "the supervisor": "supervisor on .* was killed by signal 9",
            "a worker": "^decode-0 (on .* )?(was killed by signal|exited with status)",
            "the router": "^router (on .* )?(was killed by signal|exited with status)",
            "a frozen worker": f"^decode-0 (on .* )?stalled.*launcher.stall_timeout_s={STALL_S}",
            "full disk": "The disk that holds .* is full",
        }
        stopped = {"pdrun stop": "on request", "scancel": "was cancelled", "time limit": "time limit"}
        return ("interrupted", stopped[name], exits) if name in stopped else ("failed", failed[target or name], exits)


CASES = [
    Case(launcher, fault, phase)
    for launcher in ("local", "slurm")
    for fault in FAULTS
    for phase in PHASES
    if launcher == "slurm" or not re.search("another node|scancel", fault)
]


def check(case, folder, cluster):
    """Returns how many seconds after its fault, or after its stall limit, nothing of the run was left."""
    on_slurm = case.launcher == "slurm"
    (folder / "sitecustomize.py").write_text(HOOK)
    (folder / {"start-up": "gate", "sweep": "nothing", "teardown": "linger"}[case.phase]).touch()
    disk = cluster.disks.borrow() if case.fault == "full disk" else contextlib.nullcontext(folder)
    with disk as parent, Pdrun(folder, prefix=cluster.login if on_slurm else ()) as pdrun:
        run = pdrun.start(*_overrides(case), f"out={parent / 'run'}", env={"PYTHONPATH": str(folder)})
        job = run.wait_for(r"Slurm job (\d+)")[1] if on_slurm else None
        try:
            if case.phase == "teardown":
                wait_until((folder / "tearing-down").exists, 120)
            else:
                run.wait_for({"start-up": "router: healthy", "sweep": "requests/s: "}[case.phase], 120)
            struck_at = _strike(case, run, pdrun, cluster, job)
            run.finish(150)
            wait_until(lambda: not run.leftovers() and not (job and job in cluster.jobs()), 150)
        finally:
            if job and job in cluster.jobs():
                cluster.run("scancel", job)
        seconds = max(0, time.time() - struck_at)

        status, cause, exits = case.expected()
        info = run.json("run.json")
        said = info["error"] or info.get("stopped_by") or ""
        assert (info["status"], bool(re.search(cause, said))) == (status, True), f"{info['status']}: {said}"
        assert run.status in exits, run.stdout + run.stderr
        assert run.status < 0 or said.partition("\n")[0] in run.stderr
        points = 0 if case.phase == "start-up" and not case.outlives_pdrun else 1
        assert len(run.summary()) == points + (case.outlives_pdrun and case.phase != "teardown")
        assert not points or len(pd.read_parquet(run.folder / "requests.parquet").query("point == 0 and ~warmup")) == 4
        assert (run.folder / "report.html").stat().st_size
        assert seconds < LIMIT_S or case.outlives_pdrun, seconds
        return seconds


def _overrides(case):
    # A quick point, and then one that is slow but sends next to nothing.
    rates = [20] if case.phase == "teardown" else [20, 0.5 if case.outlives_pdrun else 0.02]
    words = ["engine=sim", "workload.isl=32", "workload.osl=2", "load.arrival=constant", "load.requests=4"]
    words += [f"load.rate={rates}".replace(" ", ""), "topology.decode.env.HELD_BACK=1", f"launcher={case.launcher}"]
    if case.launcher == "slurm":
        words.append("hardware.gpus_per_node=1")
    if case.fault == "time limit":
        words.append(f"launcher.time_min={1 if case.launcher == 'slurm' else 0.5}")
    return words + [f"launcher.stall_timeout_s={STALL_S}"] * (case.fault == "a frozen worker")


def _strike(case, run, pdrun, cluster, job):
    """Returns when the fault took, or will take, effect."""
    name, _, target = case.fault.partition(" of ")
    worker, router = (psutil.Process(run.planned(each)["pid"]) for each in ("decode-0", "router"))
    agent = router.parent().parent()
    if target:
        victims = [psutil.Process(run.process.pid), agent, worker.parent().parent(), worker, router]
        dict(zip(TARGETS, victims, strict=True)).get(target, router.parent()).send_signal(signal.Signals[name])
        if case.outlives_pdrun:
            (run.cwd / "gate").unlink(missing_ok=True)
    elif name == "a frozen worker":
        worker.suspend()
        return time.time() + STALL_S * (case.phase != "teardown")
    elif name == "pdrun stop":
        pdrun.start("stop", run.folder)
    elif name == "scancel":
        cluster.run("scancel", job)
    elif name == "full disk":
        fill(run.folder.parent)
    elif case.phase != "teardown":
        return agent.create_time() + (45 if job else 30)  # on Slurm it stops a quarter early, to report
    else:  # the agent is held in its teardown until the limit has passed
        wait_until(lambda: run.json("run.json")["status"] == "done")
        agent.suspend()
        if job:
            wait_until(lambda: cluster.job(job, "State") != "RUNNING" or time.sleep(1), 150)
        else:
            time.sleep(max(0, agent.create_time() + 32 - time.time()))
            agent.resume()
    return time.time()


def main():
    def attempt(case):
        with tempfile.TemporaryDirectory() as folder:
            try:
                seconds = check(case, Path(folder), cluster)
                cell = f"{case.expected()[0]}, {seconds:.0f} s"
            except Exception:
                cell = "FAILED"
                traceback.print_exc()
        print(f"{case}: {cell}", file=sys.stderr, flush=True)
        return cell

    cases = [case for case in CASES if all(re.search(word, str(case)) for word in sys.argv[1:])]
    with running_cluster() as cluster, ThreadPoolExecutor(len(os.sched_getaffinity(0)) + 1) as threads:
        cells = dict(zip(cases, threads.map(attempt, cases), strict=True))
    columns = [(launcher, phase) for launcher in ("local", "slurm") for phase in PHASES]
    print(f"| fault | {' | '.join(map(', '.join, columns))} |\n|---|{'---|' * len(columns)}")
    for fault in dict.fromkeys(case.fault for case in cases):
        print(f"| {fault} | {' | '.join(cells.get(Case(where, fault, phase), '') for where, phase in columns)} |")
    sys.exit("FAILED" in cells.values())


if __name__ == "__main__":
    main()
