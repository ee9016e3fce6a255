"""One run of a client against a fresh metronome, compared with what the server really did."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rigs import clients, servers
from rigs.clients import Latency, Load
from rigs.tree import SERVER_CORE, Failed, Tree

TTFT_MS, TPOT_MS = 50, 10


@dataclass(frozen=True)
class Trial:
    error: Latency
    """The client's figure less the true one."""
    delivered: float
    """Tokens per second, as a share of what a client that never pauses would get."""
    cpu_us_per_token: float
    """From the first request's arrival to the last token, so without start-up and the final report."""
    peak_rss_mib: float


def median(trials: list[Trial]) -> Trial:
    """Of each figure."""
    rows = [(*seen.error, seen.delivered, seen.cpu_us_per_token, seen.peak_rss_mib) for seen in trials]
    figures = np.median(rows, axis=0).tolist()
    return Trial(Latency(*figures[:3]), *figures[3:])


def of_client(name: str, load: Load) -> Trial:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = stack.enter_context(servers.metronome(folder, TTFT_MS, TPOT_MS, load.limit_s))
        return compare(name, load, folder, url, clients.run(name, url, load, folder))


def of_proxy(name: str, load: Load) -> Trial:
    """The proxy has a core to itself. pdrun is the client, and shares the server's."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = stack.enter_context(servers.metronome(folder, TTFT_MS, TPOT_MS, load.limit_s))
        front, proxy = stack.enter_context(servers.proxy(name, folder, url, load.limit_s))
        clients.run("pdrun", front, load, folder, SERVER_CORE)
        return compare("pdrun", load, folder, url, proxy)


def compare(client: str, load: Load, folder: Path, url: str, measured: Tree) -> Trial:
    truth = servers.truth(url)
    # Probes are short, but for a full-length trial request that some clients send first.
    requests = [request for request in truth["requests"] if request["max_tokens"] == load.osl][-load.requests :]
    if (complete := sum(request["complete"] for request in requests)) < load.requests:
        raise measured.failure(f"the server finished {complete} of {load.requests} requests")
    if any(request["blocked_writes"] for request in requests):
        raise Failed("the server's writes blocked, so it does not know when its tokens left")
    try:
        reported = clients.CLIENTS[client].latency(folder)
    except (OSError, LookupError, ValueError) as error:
        raise measured.failure(f"no figures from {client} ({error!r})") from None
    ttft, tpot = ([request[key] for request in requests] for key in ("ttft_ms", "tpot_ms"))
    true = (*np.percentile(ttft, [50, 99]), np.median(tpot))
    start, end = min(request["arrival"] for request in requests), max(request["last"] for request in requests)
    tokens, ideal_s = load.requests * load.osl, load.rounds * (TTFT_MS + (load.osl - 1) * TPOT_MS) / 1e3
    return Trial(
        error=Latency(*(float(said - real) for said, real in zip(reported, true, strict=True))),
        delivered=ideal_s / (end - start),
        cpu_us_per_token=measured.cpu_s(start, end) / tokens * 1e6,
        peak_rss_mib=measured.peak_rss_mib,
    )
