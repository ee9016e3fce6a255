"""Runs a phase in this process, or splits it over several when one would not keep up."""

import math
import multiprocessing
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

from sweeps.client.driver import Driver, Opening
from sweeps.client.phase import Phase, Shard, no_collections
from sweeps.client.pool import Pool
from sweeps.client.progress import Progress, Tick, combined
from sweeps.client.records import Recording
from sweeps.client.target import Target

STREAMS_PER_CLIENT = 512
STREAMS_PER_CORE = 2048
SPARE_FILES = 256
START_LEAD_NS = 20_000_000


def cores_for(streams: float) -> int:
    """How many a job should ask for, for the client of that many streams."""
    return max(1, math.ceil(streams / STREAMS_PER_CORE))


def clients_for(streams: float) -> int:
    """At most half of the cores, since the router and the engines need the rest; but enough to open every socket."""
    if sys.platform != "linux":  # forking is not safe there
        return 1
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    for_sockets = math.ceil(streams / max(files - SPARE_FILES, files / 2)) if files > 0 else 1
    return max(1, for_sockets, min(math.ceil(streams / STREAMS_PER_CLIENT), len(os.sched_getaffinity(0)) // 2))


def run_phase(phase: Phase, target: Target, opening: Opening, clients: int, origin_ns: int, tick: Tick) -> Recording:
    def drive(shard: Shard, tick: Tick, start: Callable[[], int]) -> Recording:
        with Pool(target.urls) as pool, no_collections():
            driver = Driver(phase, shard, target, pool, opening, origin_ns, tick)
            driver.get_ready()
            return driver.run(start())

    clients = min(clients, phase.users or clients)
    return drive(Shard(), tick, time.time_ns) if clients == 1 else _in_processes(drive, clients, tick)


_Drive = Callable[[Shard, Tick, Callable[[], int]], Recording]


def _in_processes(drive: _Drive, count: int, tick: Tick) -> Recording:
    """Forked, so that a large trace is shared and not pickled."""
    context = multiprocessing.get_context("fork")
    children: dict[Any, Any] = {}
    try:
        for index in range(count):
            ours, theirs = context.Pipe()
            children[ours] = context.Process(target=_child, args=(drive, Shard(index, count), theirs, os.getpid()))
            children[ours].start()
            theirs.close()
        return _collect(list(children), tick)
    finally:
        for pipe, child in children.items():
            if child.pid:
                child.kill()
                child.join()
            pipe.close()


def _collect(pipes: list[Any], tick: Tick) -> Recording:
    counts, unready = dict.fromkeys(pipes, Progress()), len(pipes)
    recordings: dict[Any, Recording] = {}
    while working := [pipe for pipe in pipes if pipe not in recordings]:
        ready: list[Any] = wait(working, timeout=0.1)
        for pipe in ready:
            try:
                message = pipe.recv()
            except EOFError:
                raise RuntimeError("a client process died") from None
            if isinstance(message, Recording):
                recordings[pipe] = message
            elif message:
                counts[pipe] = message
            elif not (unready := unready - 1):
                start_ns = time.time_ns() + START_LEAD_NS
                for each in pipes:
                    each.send(start_ns)
        tick(combined(list(counts.values())))
    _, merged = recordings.popitem()
    while recordings:
        merged.merge(recordings.popitem()[1])
    return merged


def _child(drive: _Drive, shard: Shard, pipe: Connection, parent: int) -> None:
    """Sends None when it is ready, its counts as it goes, and last its recording."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def exit_if_orphaned() -> None:
        if os.getppid() != parent:
            os._exit(1)

    def tick(progress: Progress) -> None:
        exit_if_orphaned()
        if progress.ended or progress.in_flight:
            pipe.send(progress)

    def start() -> int:
        pipe.send(None)
        while not pipe.poll(0.1):
            exit_if_orphaned()
        return int(pipe.recv())

    pipe.send(drive(shard, tick, start))
