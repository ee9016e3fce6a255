"""guidellm's benchmarks.json, which has a benchmark for each load."""

import itertools
from datetime import datetime
from pathlib import Path
from typing import Any

import pandas as pd

from sweeps.audits.evidence import FAILED, WARNING, Audit
from sweeps.datasets.text import bad_file
from sweeps.importers.result import Result, error_text, figure, request_frame
from sweeps.settings import Figures, Level
from sweeps.stats.metrics import STATISTICS

TOOL = "guidellm"
MARKS = ("benchmarks",)
FOR_REQUESTS = "Let it keep every request, with no sample size,"
MOST_INCOMPLETE = 0.25
# Its inter-token latency is what pdrun calls TPOT. Its time per output token includes the first token's.
_LATENCIES = {
    "ttft": ("time_to_first_token_ms", 1),
    "tpot": ("inter_token_latency_ms", 1),
    "e2e": ("request_latency", 1000),
}
_PLANNED_ENDS = ("max_requests", "max_number", "max_duration", "max_seconds", "requests_exhausted")


def read(path: Path, content: dict[str, Any]) -> list[Result]:
    version = str((content.get("metadata") or {}).get("guidellm_version") or "")
    return [_result(path, benchmark, version) for benchmark in content["benchmarks"]]


def _result(path: Path, benchmark: dict[str, Any], version: str) -> Result:
    # Releases before 0.5 keep these under other names.
    config = benchmark.get("config") or benchmark.get("scheduler") or benchmark["args"]
    totals = benchmark["metrics"].get("request_totals") or benchmark["request_totals"]
    model = (config.get("backend") or {}).get("model") or (benchmark.get("worker") or {}).get("backend_model") or ""
    figures = _figures(benchmark, totals)
    if totals["successful"] and not figures["ttft_ms_mean"]:
        raise bad_file(path, "it has no time to the first token.", "run guidellm with streaming.")
    return Result(
        *(TOOL, path, str(model), _level(config["strategy"], figures)),
        requests=_requests(benchmark.get("requests") or {}, totals),
        figures=figures,
        started=datetime.fromtimestamp(benchmark["start_time"]).isoformat(timespec="seconds"),
        versions={TOOL: version} if version else {},
        audits=_audits(benchmark, config["strategy"], totals),
    )


def _figures(benchmark: dict[str, Any], totals: dict[str, int]) -> Figures:
    def statistic(name: str, which: str = "mean") -> float | None:
        values = benchmark["metrics"][name]["successful"]
        return (
            figure(values["mean"] if which == "mean" else values["percentiles"].get(which))
            if totals["successful"]
            else None
        )

    figures: Figures = {"requests": int(totals["successful"] + totals["errored"]), "errors": int(totals["errored"])}
    if not figures["requests"]:
        raise ValueError("it has no requests")
    figures |= {"duration_s": figure(benchmark["duration"]), "req_s": statistic("requests_per_second")}
    figures |= {"output_tok_s": statistic("output_tokens_per_second")}
    figures |= {
        "input_tokens_mean": statistic("prompt_token_count"),
        "output_tokens_mean": statistic("output_token_count"),
    }
    for (ours, (theirs, to_ms)), which in itertools.product(_LATENCIES.items(), STATISTICS):
        figures[f"{ours}_ms_{which}"] = None if (value := statistic(theirs, which)) is None else value * to_ms
    return figures


def _level(strategy: dict[str, Any], figures: Figures) -> Level:
    if rate := figure(strategy.get("rate")):
        return Level(rate=round(rate, 3))
    if strategy["type_"] in ("synchronous", "concurrent", "throughput"):
        most = strategy.get("streams") or strategy.get("max_concurrency") or figures["requests"]
        return Level(1 if strategy["type_"] == "synchronous" else int(most))
    return Level(rate=figures["requests"] / figures["duration_s"])  # a replay's is its mean


def _requests(saved: dict[str, Any], totals: dict[str, int]) -> pd.DataFrame | None:
    """None if it kept only a sample."""
    if any(len(saved.get(kind) or ()) != totals[kind] for kind in ("successful", "errored")):
        return None
    rows = [_request(each, kind == "errored") for kind in ("successful", "errored") for each in saved.get(kind) or ()]
    return request_frame({name: [row[name] for row in rows] for name in rows[0]})


def _request(request: dict[str, Any], failed: bool) -> dict[str, Any]:
    info = request.get("info") or request.get("scheduler_info") or {}
    timings = info.get("timings") or {}
    ttft_ms, tokens = request.get("time_to_first_token_ms"), request.get("output_tokens")
    if failed or ttft_ms is None or tokens is None:
        e2e_ms = 1000 * (request.get("request_latency") or 0)
        error = error_text(info.get("error") or request.get("error") or "the reply had no streamed token")
    else:  # its request latency runs on to the end of the connection
        e2e_ms, error = ttft_ms + (request.get("inter_token_latency_ms") or 0) * max(0, tokens - 1), None
    return {
        "start_s": request.get("request_start_time") or request.get("start_time") or timings["targeted_start"],
        "ttft_ms": ttft_ms,
        "e2e_ms": e2e_ms,
        "chunks": timings.get("token_iterations"),
        "input_tokens": request.get("prompt_tokens"),
        "output_tokens": tokens,
        "error": error,
    }


def _audits(benchmark: dict[str, Any], strategy: dict[str, Any], totals: dict[str, int]) -> list[Audit]:
    audits = []
    if cut := int(totals.get("incomplete") or 0):
        outcome = FAILED if cut > MOST_INCOMPLETE * (cut + totals["successful"]) else WARNING
        audits.append(Audit("incomplete", outcome, f"{cut:,} requests were cut off at its end, and are left out."))
    ends = (benchmark.get("scheduler_state") or {}).get("end_processing_constraints") or {}
    if early := [name for name in ends if not name.startswith(_PLANNED_ENDS)]:
        audits.append(Audit("stopped", FAILED, f"guidellm stopped it early, by {', '.join(early)}."))
    if ramp_s := figure(strategy.get("rampup_duration")):
        audits.append(Audit("ramp", WARNING, f"Its load ramped up over the first {ramp_s:g} s."))
    return audits
