"""What a person sees, in a real pseudo-terminal."""

import json
import os
import signal
import subprocess
from pathlib import Path

from tests.rigs.command import PDRUN
from tests.rigs.launching.terminal import Terminal

WARNING = "WARNING 12-25 10:00:00 [system_utils.py:301] Found ulimit of 1024: OSError: [Errno 24] Too many open files"
CAUSE = "ERROR 12-25 10:00:09 [core.py:1104] ValueError: the kernel is not built for this GPU"


def kill_worker():
    with Path("run/logs/agg-0.log").open("a") as log:
        print(WARNING, CAUSE, sep="\n", file=log)
    os.kill(json.loads(Path("run/plan.json").read_text())["processes"][0]["pid"], signal.SIGKILL)


def test_the_live_figures_show_and_the_cause_of_a_workers_death_is_on_the_final_screen():
    sweep = ("workload.isl=64", "workload.osl=16", "load.concurrency=[2,2,2,2,2,2,2,2,2]", "load.duration_s=2")
    with Terminal("engine=sim", "topology=agg", *sweep, "out=run") as terminal:
        terminal.wait_for(r"^Now: TTFT [\d.,]+ ms, TPOT [\d.]+ ms, [\d.,]+ tok/s, \d in flight \(simulated\)")
        terminal.wait_for(r"running +waiting +KV used\n.*\nagg-0 +ready +\d +\d +\d+%")
        terminal.wait_for(r"about 0:\d\d left")
        terminal.wait_for(r"concurrency 2: \d+ requests, 0 errors.*; TTFT p50 [\d.]+ ms")
        kill_worker()
        screen = terminal.final_text()
    error, cause, log, *_ = screen[screen.rindex("Error: agg-0") :].splitlines()
    assert error.startswith("Error: agg-0 was killed by signal 9")
    assert (cause, log[:7]) == ("  | ValueError: the kernel is not built for this GPU", "  Log: ")
    assert "running" not in screen, "the live view is left behind"
    assert terminal.process.returncode == 1


def test_a_death_before_the_first_point_is_on_the_final_screen_too():
    """No table of results follows here, so the error is printed only once, above the live view."""
    with Terminal("engine=sim", "topology=agg", "load.concurrency=[1]", "load.duration_s=600", "out=run") as terminal:
        terminal.wait_for(r"^agg-0 +ready")
        kill_worker()
        screen = terminal.final_text()
    assert "Error: agg-0 was killed by signal 9" in screen and "  | ValueError: the kernel is not built" in screen
    assert "process " not in screen, "the live view is left behind"


def test_a_closed_standard_output_costs_nothing():
    done = subprocess.run(["sh", "-c", '"$0" dry_run=true out=run >&-', PDRUN], capture_output=True, text=True)
    assert (done.returncode, done.stderr, Path("run/plan.json").exists()) == (0, "", True)
