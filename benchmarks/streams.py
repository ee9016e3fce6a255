"""pdrun beside vLLM's Rust bench at the scale of the largest published recipes: 21,504 streams of 8,192-token prompts.

Usage: python benchmarks/streams.py [--streams 21504] [--clients pdrun vllm-rs]

Where one process may not open that many sockets, the server and vLLM's bench each run as several processes on their one
core, and pdrun splits itself. The exit status is 1 if a run gave no result.
"""

import argparse
import json
import math
import resource
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rigs import clients, peers, servers
from rigs.clients import Load
from rigs.tree import Failed, Tree, claim_cores
from tables import ratio, row, table

from engines.words import WORDS

ISL, OSL, CHUNK_TOKENS = 8192, 1000, 50
TTFT_MS, TPOT_MS = 10_000, 20  # every stream is open before the first one ends, at a pace that the server can hold
USABLE_SHARE_OF_FILES = 0.9


class Result(NamedTuple):
    streams: int
    ttft_p50_error: float
    ttft_p99_error: float
    tpot_error: float
    cpu_us: float
    """A request's share of the whole command, with start-up and the report."""
    loaded_cpu_us: float
    """The same from the first request's arrival to the last token."""
    rss_mib: float


def write_prompts(file: Path) -> Path:
    """Repeating a few is the cheapest way of vLLM's bench, whereas pdrun makes a new prompt for each request.

    The bench's random text takes over 15 ms of CPU a prompt to make, and its token ids over 1 MiB a stream to hold.
    """
    prompts = (" ".join(np.random.default_rng(seed).choice(WORDS, ISL)) for seed in range(16))
    file.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return file


def run_client(name: str, url: str, load: Load, parts: int, folder: Path) -> tuple[list[Tree], list[float]]:
    """Its processes; and the p50 and p99 of TTFT and the median TPOT that it reported."""
    if name == "pdrun":
        return [clients.run(name, url, load, folder)], list(clients.pdrun_latency(folder))
    folders = [Path(tempfile.mkdtemp(dir=folder)) for _ in range(parts)]
    prompts = write_prompts(folder / "prompts.jsonl")
    shares = [replace(load, streams=len(range(part, load.streams, parts)), prompts=prompts) for part in range(parts)]
    with ThreadPoolExecutor(parts) as threads:
        trees = list(threads.map(lambda share, own: clients.run(name, url, share, own), shares, folders))
    results = [json.loads((own / "result.json").read_text()) for own in folders]
    ttft_ms = np.percentile([ttft_s * 1e3 for result in results for ttft_s in result["ttfts"]], [50, 99])
    return trees, [*ttft_ms, float(np.mean([result["median_tpot_ms"] for result in results]))]


def most_at_once(requests: list[dict[str, Any]]) -> int:
    starts, ends = (np.sort([request[key] for request in requests]) for key in ("arrival", "last"))
    return int((np.arange(1, len(starts) + 1) - np.searchsorted(ends, starts)).max())


def measure(name: str, load: Load) -> Result:
    parts = math.ceil(load.streams / (USABLE_SHARE_OF_FILES * resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with ExitStack() as stack:
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), servers.free_port()
        settings = folder, TTFT_MS, TPOT_MS, load.limit_s, f"--chunk-tokens={CHUNK_TOKENS}", f"--shared-port={port}"
        urls = [stack.enter_context(servers.metronome(*settings)) for _ in range(parts)]
        trees, reported = run_client(name, f"http://{servers.HOST}:{port}", load, parts, folder)
        served = [request for url in urls for request in servers.truth(url)["requests"] if request["max_tokens"] == OSL]
        requests = sorted(served, key=lambda request: request["arrival"])[-load.requests :]
        if (whole := sum(each["complete"] and each["prompt_tokens"] == ISL for each in requests)) < load.requests:
            raise trees[0].failure(f"the server finished {whole} of {load.requests} requests")
    ttft, tpot = ([request[key] for request in requests] for key in ("ttft_ms", "tpot_ms"))
    errors = np.subtract(reported, [*np.percentile(ttft, [50, 99]), np.median(tpot)]).tolist()
    window = requests[0]["arrival"], max(request["last"] for request in requests)
    cpu_us = [sum(tree.cpu_s(*span) for tree in trees) / load.requests * 1e6 for span in ((), window)]
    return Result(most_at_once(requests), *errors, *cpu_us, sum(tree.peak_rss_mib for tree in trees))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, default=21_504, help="default: 21504")
    parser.add_argument("--rounds", type=int, default=1, help="requests per stream, 29 s each; default: 1")
    parser.add_argument("--clients", nargs="+", choices=("pdrun", "vllm-rs"), default=["pdrun", "vllm-rs"])
    args = parser.parse_args()
    if "vllm-rs" in args.clients:
        peers.program("vllm-rs")
        peers.tokenizer()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    claim_cores()
    load = Load(args.streams, args.rounds, ISL, OSL, limit_s=200 + 40 * args.rounds)
    print(f"{ISL:,} tokens in and {OSL:,} out, in chunks of {CHUNK_TOKENS}. TTFT {TTFT_MS:,} ms, TPOT {TPOT_MS} ms.")
    errors = ("TTFT p50 error, ms", "TTFT p99 error, ms", "TPOT p50 error, ms")
    costs = ("CPU µs/request, whole command", "CPU µs/request, under load", "peak RSS, MiB")
    table(f"{load.streams:,} streams", "client", "open at once", *errors, *costs)
    results = {}
    for name in args.clients:
        try:
            results[name] = seen = measure(name, load)
        except Failed as error:
            sys.exit(f"{name}: {error}")
        row(name, f"{seen.streams:,}", *(f"{ms:+.3f}" for ms in seen[1:4]), *(f"{cost:,.0f}" for cost in seen[4:]))
    if len(results) == 2:
        row("ratio", "", "", "", "", *map(ratio, results["pdrun"][4:], results["vllm-rs"][4:]))


if __name__ == "__main__":
    main()
