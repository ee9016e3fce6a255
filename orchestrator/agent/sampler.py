"""Samples the workers and their GPUs during a point.

The client may run in this process, and cannot send while another thread holds the interpreter. So the workers take
turns, a thread only fetches and keeps the wanted lines, and all parsing waits until the point has ended.
"""

import contextlib
import re
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from engines.process import Process
from orchestrator.agent.deployment import Deployment
from orchestrator.agent.scrape import fetch_metrics, parse_metrics, read_counters, read_kv_usage
from sweeps.store.telemetry_file import Reading
from sweeps.telemetry.readings import COUNTERS, timeline
from sweeps.telemetry.settings import MIN_INTERVAL_S

MAX_SAMPLES = 2048
"""Of one source in one point. When they are reached every other one is dropped, and the interval doubles."""


class Poller:
    """Calls read in a thread of its own, so that a source which hangs delays no other."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read
        self.samples: list[tuple[float, Any]] = []

    def run(self, origin: float, offset_s: float, interval_s: float, stop: threading.Event) -> None:
        while not stop.wait(interval_s - (time.monotonic() - origin - offset_s) % interval_s):
            value = self._read()
            if not stop.is_set():
                self.samples.append((time.monotonic() - origin, value))
            if len(self.samples) >= MAX_SAMPLES:
                self.samples, interval_s = self.samples[1::2], 2 * interval_s


class Sampler(contextlib.AbstractContextManager["Sampler"]):
    def __init__(self, deployment: Deployment, interval_s: float) -> None:
        """With an interval of 0 it samples nothing."""
        engine, plan = deployment.engine, deployment.plan
        self._engine, self._plan = engine, plan
        self._interval_s = interval_s and max(interval_s, MIN_INTERVAL_S)
        self._series = {name: engine.counters[name] for name in COUNTERS & engine.counters.keys()} | {**engine.gauges}
        names = {series.name for series in self._series.values()} | set(filter(None, [engine.kv_usage]))
        wanted = re.compile(rf"\n(?:{'|'.join(map(re.escape, names))})[{{ ].*")

        def scrape(worker: Process) -> str:
            return "".join(wanted.findall("\n" + fetch_metrics(worker)))

        self._workers = {worker.name: Poller(partial(scrape, worker)) for worker in plan.workers if names}
        self._cpu = Poller(partial(deployment.cpu_s, [plan.router]))
        # A simulated worker's GPUs are only numbers, and the real ones of that number do someone else's work.
        self._gpus = Poller(dict if engine.simulated else deployment.gpu_samples)
        self._stop = threading.Event()

    def __enter__(self) -> "Sampler":
        pollers, origin = [*self._workers.values(), self._cpu, self._gpus], time.monotonic()
        for turn, poller in enumerate(pollers if self._interval_s else (), start=1):
            # None begins at once: the client may be about to fork.
            offset_s = MIN_INTERVAL_S + self._interval_s * turn / (len(pollers) + 1) / 2
            arguments = (origin, offset_s, self._interval_s, self._stop)
            threading.Thread(target=poller.run, args=arguments, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()

    def readings(self) -> Iterator[Reading]:
        roles = {process.name: process.role for process in self._plan.processes}
        for name, poller in self._workers.items():
            yield from timeline(name, roles[name], ((at, self._values(text)) for at, text in poller.samples if text))
        router = self._plan.router.name
        yield from timeline(router, "router", ((at, {"cpu_s": cpu[router]}) for at, cpu in self._cpu.samples if cpu))
        for at, by_worker in self._gpus.samples:
            for name, gpu in ((name, gpu) for name, gpus in by_worker.items() for gpu in gpus):
                # The share of a worker on another node is "decode-0.1", and its GPUs have that node's numbers.
                worker, _, share = name.partition(".")
                label = f"{share}:{gpu['gpu']}" if share else str(gpu["gpu"])
                for figure in ("utilisation", "power_w", "memory_gib"):
                    if gpu.get(figure) is not None:
                        yield Reading(at, worker, roles[name], f"gpu_{figure}", gpu[figure], label)

    def _values(self, text: str) -> dict[str, float]:
        samples = parse_metrics(text)
        share = read_kv_usage(samples, self._engine)
        return read_counters(samples, self._series) | ({} if share is None else {"kv_usage": share})
