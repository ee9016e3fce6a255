"""Samples the workers and their GPUs during a point.

The client may run in this process, and cannot send while another thread holds the interpreter. So the workers take
turns, a thread only fetches and keeps the wanted lines, and parsing waits until the point has ended, but for the
terminal's few gauges.
"""

import contextlib
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from engines.adapter import Counter
from orchestrator.agent.scrape import parse_metrics, read_counters, read_kv_usage
from orchestrator.agent.view import Source, View
from sweeps.store.telemetry_file import Reading
from sweeps.telemetry.readings import COUNTERS, timeline
from sweeps.telemetry.settings import MIN_INTERVAL_S

SHOW_S = 1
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
    def __init__(self, view: View, interval_s: float, show: Callable[[str, dict[str, float]], None]) -> None:
        """With an interval of 0 it samples nothing. show is given a worker's name and its queue, for the terminal."""
        series, self._view, self._show = view.series, view, show
        self._interval_s = interval_s and max(interval_s, MIN_INTERVAL_S) if view.sources else 0
        self._series = {name: series.counters[name] for name in COUNTERS & series.counters.keys()} | {**series.gauges}
        self._live = {name: series.gauges[name] for name in ("running", "waiting") if name in series.gauges}
        self._wanted, self._wanted_live = (_lines_of(own, series.kv_usage) for own in (self._series, self._live))
        self._shown_at: dict[str, float] = {}
        self._workers = {source.name: Poller(partial(self._scrape, source)) for source in view.workers}
        self._cpu, self._gpus = Poller(view.cpu_s), Poller(view.gpu_samples)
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
        roles = {source.name: source.role for source in self._view.workers}
        for name, poller in self._workers.items():
            moments = ((at, self._values(text, self._series)) for at, text in poller.samples if text)
            yield from timeline(name, roles[name], moments)
        routers = [(at, cpu.get("router", {})) for at, cpu in self._cpu.samples]
        for name in dict.fromkeys(name for _, cpu in routers for name in cpu):
            yield from timeline(name, "router", ((at, {"cpu_s": cpu[name]}) for at, cpu in routers if name in cpu))
        for at, by_worker in self._gpus.samples:
            for name, gpu in ((name, gpu) for name, gpus in by_worker.items() for gpu in gpus):
                # The share of a worker on another node is "decode-0.1", and its GPUs have that node's numbers.
                worker, _, share = name.partition(".")
                label = f"{share}:{gpu['gpu']}" if share else str(gpu["gpu"])
                for figure in ("utilisation", "power_w", "memory_gib"):
                    if gpu.get(figure) is not None:
                        yield Reading(at, worker, roles[worker], f"gpu_{figure}", gpu[figure], label)

    def _scrape(self, worker: Source) -> str:
        text = "".join(self._wanted.findall("\n" + "\n".join(self._view.pages(worker))))
        if time.monotonic() - self._shown_at.get(worker.name, 0) > 0.9 * SHOW_S and not self._stop.is_set():
            self._shown_at[worker.name] = time.monotonic()
            self._show(worker.name, self._values("".join(self._wanted_live.findall(text)), self._live))
        return text

    def _values(self, text: str, series: Mapping[str, Counter]) -> dict[str, float]:
        samples = parse_metrics(text)
        share = read_kv_usage(samples, self._view.series.kv_usage)
        return read_counters(samples, series) | ({} if share is None else {"kv_usage": share})


def _lines_of(series: Mapping[str, Counter], kv_usage: str | None) -> re.Pattern[str]:
    names = {counter.name for counter in series.values()} | set(filter(None, [kv_usage]))
    return re.compile(rf"\n(?:{'|'.join(map(re.escape, names))})[{{ ].*")
