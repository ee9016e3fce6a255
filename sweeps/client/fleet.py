"""Runs a phase in this process, or splits it over several when one would not keep up."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

from sweeps.client.driver import Driver, Tick
from sweeps.client.phase import Phase, Shard, no_collections
from sweeps.client.pool import Pool
from sweeps.client.records import Recording
from sweeps.client.target import Target
from sweeps.traffic.request_spec import Session

STREAMS_PER_CLIENT = 512
START_LEAD_NS = 20_000_000


def clients_for(streams: float) -> int:
    """At most half of the cores: the router, and perhaps the engines, need the rest."""
    if sys.platform != "linux":  # forking is not safe there
        return 1
    return max(1, min(-int(-streams // STREAMS_PER_CLIENT), len(os.sched_getaffinity(0)) // 2))


def run_phase(
    phase: Phase, target: Target, sessions: Callable[[int], Session], clients: int, origin_ns: int, tick: Tick
) -> Recording:
    def drive(shard: Shard, tick: Tick, start: Callable[[], int]) -> Recording:
        with Pool(target.url) as pool, no_collections():
            driver = Driver(phase, shard, target, pool, sessions, origin_ns, tick)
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
    counts, unready = dict.fromkeys(pipes, (0, 0)), len(pipes)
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
        tick(*map(sum, zip(*counts.values(), strict=True)))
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

    def tick(ended: int, failed: int) -> None:
        exit_if_orphaned()
        if ended:
            pipe.send((ended, failed))

    def start() -> int:
        pipe.send(None)
        while not pipe.poll(0.1):
            exit_if_orphaned()
        return int(pipe.recv())

    pipe.send(drive(shard, tick, start))
