"""The launcher's cost: what it adds to a start and a stop, how planning grows, and launches in a row.

Usage: python benchmarks/launcher.py [overhead] [planning] [endurance]
"""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
from tables import row, table, verdict

PDRUN = str(Path(sys.executable).with_name("pdrun"))
SERVE = ("serve", "engine=sim", "topology=2p1d")
ROUNDS = 9
LAUNCHES, AT_ONCE = 200, 4
MARK = "PDRUN_BENCHMARK_MARK"
client = httpx.Client(trust_env=False)


def served(out: Path, mark: str = "") -> tuple[float, float]:
    """Seconds from the command to its URL, and from Ctrl-C to its exit."""
    began = time.perf_counter()
    with subprocess.Popen(
        [PDRUN, *SERVE, f"out={out}"], stdout=subprocess.PIPE, text=True, env=os.environ | {MARK: mark}
    ) as run:
        assert run.stdout
        url = next(line.strip() for line in run.stdout if line.startswith("http://"))
        ready = time.perf_counter()
        try:
            client.post(f"{url}/completions", json={"prompt": "one two", "max_tokens": 2}).raise_for_status()
        finally:
            stopping = time.perf_counter()
            run.send_signal(signal.SIGINT)
            run.communicate()
    if run.returncode != 128 + signal.SIGINT or json.loads((out / "run.json").read_text())["error"]:
        raise RuntimeError(f"{out} exited with {run.returncode}")
    return ready - began, time.perf_counter() - stopping


def by_hand(plan: Path) -> tuple[float, float]:
    """The same commands, started at once and polled until each is healthy."""
    processes, began = json.loads(plan.read_text())["processes"], time.perf_counter()
    children = [subprocess.Popen(process["argv"], stdout=subprocess.DEVNULL) for process in processes]
    for process in processes:
        while True:
            with contextlib.suppress(httpx.HTTPError):
                client.get(f"{process['url']}/health").raise_for_status()
                break
            time.sleep(0.01)
    ready = time.perf_counter()
    for child in children:
        child.terminate()
    for child in children:
        child.wait()
    return ready - began, time.perf_counter() - ready


def overhead(folder: Path) -> None:
    rounds = [(*served(folder / f"{i}"), *by_hand(folder / f"{i}/plan.json")) for i in range(ROUNDS)]
    start, stop, bare_start, bare_stop = map(statistics.median, zip(*rounds, strict=True))
    added, ratio = start + stop - bare_start - bare_stop, (start + stop) / (bare_start + bare_stop)
    table(f"Start and stop of a simulated 2p1d, median of {ROUNDS}", "", "start", "stop", "to the bare commands")
    row("the bare commands", f"{bare_start:.2f} s", f"{bare_stop:.2f} s", "1.00")
    row("pdrun serve", f"{start:.2f} s", f"{stop:.2f} s", f"{ratio:.2f}")
    verdict(added < 3, "pdrun adds under 3 s", f"{added:.2f} s")


def planning(folder: Path) -> None:
    def seconds(gpus: int) -> float:
        topology = f"topology={gpus // 2}p{gpus // 2}d"  # the most workers, and the most pairs
        began = time.perf_counter()
        argv = [PDRUN, topology, "launcher=slurm", "hardware=h100", "dry_run=true"]
        subprocess.run(argv, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - began

    medians = {gpus: statistics.median(seconds(gpus) for _ in range(ROUNDS)) for gpus in (2, 1024, 10240)}
    table(f"A dry run for Slurm, median of {ROUNDS}", "GPUs, a worker on each", "the whole command", "to 1,024")
    for gpus, median in medians.items():
        row(f"{gpus:,}", f"{median:.2f} s", f"{median / medians[1024]:.2f}")
    verdict(medians[1024] < 1, "1,024 GPUs take under 1 s", "")
    verdict(medians[10240] < 10 * medians[1024], "ten times as many take under ten times that", "")


def endurance(folder: Path) -> None:
    mark, scratch_before = uuid.uuid4().hex, set(Path("/tmp").glob("pdrun-*"))

    def fails(index: int) -> bool:
        try:
            served(folder / f"launch-{index}", mark)
        except (RuntimeError, StopIteration, httpx.HTTPError) as error:
            print(f"Launch {index} failed: {error!r}", file=sys.stderr)
            return True
        return False

    with ThreadPoolExecutor(AT_ONCE) as threads:
        failures = sum(threads.map(fails, range(LAUNCHES)))
    left = [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get(MARK) == mark]
    folders = (set(Path("/tmp").glob("pdrun-*")) - scratch_before) | set(folder.glob("*/.job"))
    table("Launches in a row", "launches", "at a time", "failures", "processes left", "folders left")
    row(LAUNCHES, AT_ONCE, failures, len(left), len(folders))


def main() -> None:
    parts = {part.__name__: part for part in (overhead, planning, endurance)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
