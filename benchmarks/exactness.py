"""How exact and how cheap pdrun's client and proxy are, beside their peers, against a server of known timing.

Usage: python benchmarks/exactness.py
       python benchmarks/exactness.py --only clients --clients pdrun vllm-rs --streams 64 256

The first run installs the peers. The exit status is 1 if a run gave no result.
"""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

from rigs import peers, trial
from rigs.clients import CLIENTS, Load, add_version
from rigs.servers import PROXIES
from rigs.tree import Failed, claim_cores
from rigs.trial import Trial
from tables import ratio, row, table

BUSY = 256
BASELINE = "baseline"
SLOW_CLIENTS, SLOW_ROUNDS = ("aiperf", "guidellm"), 3  # on one core they take minutes over a busy point
Results = dict[tuple[str, int], Trial | None]
"""By tool and streams. None is a run that failed."""


def attempt(measure: Callable[[str, Load], Trial], name: str, load: Load) -> Trial | None:
    try:
        return measure(name, load)
    except Failed as error:
        print(f"{name} at {load.streams} streams: {error}", file=sys.stderr)
        return None


def alternate(measure: Callable[[str, Load], Trial], loads: dict[str, Load], repeats: int) -> dict[str, Trial | None]:
    """The tools take turns, because a shared machine's speed drifts by more than they differ."""
    runs: dict[str, list[Trial | None]] = {name: [] for name in loads}
    for repeat in range(repeats):
        for name, load in loads.items():
            if not repeat or (name not in SLOW_CLIENTS and load.streams > 1):
                runs[name].append(attempt(measure, name, load))
    return {name: None if None in seen else trial.median(list(filter(None, seen))) for name, seen in runs.items()}


def label(name: str) -> str:
    return f"{name} {peers.VERSIONS.get(name, '')}".strip()


def client_table(names: list[str], streams: list[int], rounds: int, repeats: int) -> Results:
    results: Results = {}
    columns = ("client", "streams", "TTFT p50 error, ms", "TTFT p99 error, ms", "TPOT p50 error, ms")
    table("Clients", *columns, "delivered", "CPU µs/token", "peak RSS, MiB")
    for count in streams:
        few = min(rounds, SLOW_ROUNDS) if count >= BUSY else rounds
        loads = {name: Load(count, few if name in SLOW_CLIENTS else rounds) for name in names}
        for name, seen in alternate(trial.of_client, loads, repeats).items():
            results[name, count] = seen
            if not seen:
                row(label(name), count, "failed")
                continue
            cells = [f"{seen.delivered:.1%}", f"{seen.cpu_us_per_token:.1f}", f"{seen.peak_rss_mib:.0f}"]
            row(label(name), count, *(f"{ms:+.3f}" for ms in seen.error), *cells)
    return results


def proxy_table(names: list[str], streams: list[int], rounds: int, repeats: int) -> Results:
    results: Results = {}
    columns = ("added TTFT p50, ms", "added TTFT p99, ms", "delivered", "CPU µs/token", "peak RSS, MiB")
    table("Proxies (added TTFT includes the error of the client, pdrun)", "proxy", "streams", *columns)
    for count in streams:
        for name, seen in alternate(trial.of_proxy, dict.fromkeys(names, Load(count, rounds)), repeats).items():
            results[name, count] = seen
            if not seen:
                row(label(name), count, "failed")
                continue
            cells = [f"{seen.error.ttft_p50:.2f}", f"{seen.error.ttft_p99:.2f}", f"{seen.delivered:.1%}"]
            row(label(name), count, *cells, f"{seen.cpu_us_per_token:.1f}", f"{seen.peak_rss_mib:.0f}")
    return results


def ratio_table(title: str, results: Results) -> None:
    if pairs := [(name, count) for name, count in results if name != "pdrun"]:
        table(title, "peer", "streams", "TTFT p99 error", "CPU per token", "peak RSS")
    for name, count in pairs:
        if (ours := results.get(("pdrun", count))) and (theirs := results[name, count]):
            figures = [(abs(seen.error.ttft_p99), seen.cpu_us_per_token, seen.peak_rss_mib) for seen in (ours, theirs)]
            row(label(name), count, *(ratio(*pair) for pair in zip(*figures, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=("clients", "proxies"), help="run one part")
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    parser.add_argument("--proxies", nargs="+", choices=PROXIES, default=list(PROXIES))
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 64, BUSY], help="default: 1 64 256")
    parser.add_argument("--rounds", type=int, default=6, help="requests per stream, 1.32 s each; default: 6")
    parser.add_argument("--repeats", type=int, default=3, help="of the fast tools under load; default: 3")
    parser.add_argument("--baseline", type=Path, metavar="PYTHON", help="of another install of pdrun, to measure too")
    args = parser.parse_args()
    if min(args.streams) < 1 or args.repeats < 1 or not 1 <= args.rounds <= 200:
        parser.error("--streams and --repeats must be at least 1, and --rounds 1 to 200")
    client_names = [] if args.only == "proxies" else args.clients
    proxy_names = [] if args.only == "clients" else args.proxies
    for name in client_names + proxy_names:
        if name != "pdrun":
            peers.program(name)
    if set(client_names) - {"pdrun"}:
        peers.tokenizer()
    if args.baseline:
        add_version(BASELINE, args.baseline)
        client_names, proxy_names = (names and [*names, BASELINE] for names in (client_names, proxy_names))
    claim_cores()

    print(f"TTFT {trial.TTFT_MS} ms, TPOT {trial.TPOT_MS} ms, {Load.isl} tokens in and {Load.osl} out, closed loop.")
    print("The server has one core and the measured tool another. An error is the tool's figure less the server's.")
    print("CPU is counted from the first request to the last token. CPU and RSS are summed over a tool's processes.")
    print(f"Under load, the figures of pdrun and vLLM's tools are medians of {args.repeats} alternating runs.")
    print(f"Load average at the start: {os.getloadavg()[0]:.1f}.")
    clients = client_table(client_names, args.streams, args.rounds, args.repeats) if client_names else {}
    proxies = proxy_table(proxy_names, args.streams, args.rounds, args.repeats) if proxy_names else {}
    ratio_table("pdrun's client as a ratio to each peer", clients)
    ratio_table("pdrun's proxy as a ratio to its peer", proxies)
    sys.exit(None in (*clients.values(), *proxies.values()))


if __name__ == "__main__":
    main()
