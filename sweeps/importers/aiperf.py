"""What aiperf writes: profile_export_aiperf.json, and beside it every request in profile_export.jsonl."""

import contextlib
import itertools
import re
from pathlib import Path
from typing import Any

import orjson
import pandas as pd

from sweeps.audits.evidence import FAILED, WARNING, Audit
from sweeps.datasets.text import MIB, bad_file, read_chunks, split
from sweeps.importers.result import Result, error_text, figure, reading, request_frame
from sweeps.settings import Figures, Level
from sweeps.stats.metrics import STATISTICS

TOOL = "aiperf"
MARKS = ("aiperf_version", "input_config")
FOR_REQUESTS = "Keep its profile_export.jsonl beside the summary"
MAX_RECORDS = 64 * 1024 * MIB
# Its inter-token latency is what pdrun and vLLM call TPOT.
_LATENCIES = {
    "ttft": "time_to_first_token",
    "tpot": "inter_token_latency",
    "itl": "inter_chunk_latency",
    "e2e": "request_latency",
}
_IN_MS = {"ms": 1.0, "sec": 1e3, "us": 1e-3, "ns": 1e-6}
_ENDING = re.compile(r"(_aiperf)?\.(jsonl?|csv)(\.gz)?$", re.I)


def summary_beside(path: Path) -> Path | None:
    """For one of its other exports."""
    return _beside(path, "_aiperf.json", "_aiperf.json.gz", ".json", ".json.gz")


def _beside(path: Path, *endings: str) -> Path | None:
    stem = _ENDING.sub("", path.name)
    return next((file for ending in endings if (file := path.with_name(stem + ending)).is_file()), None)


def read(path: Path, content: dict[str, Any]) -> list[Result]:
    figures, config, records = _figures(content), content["input_config"], _beside(path, ".jsonl", ".jsonl.gz")
    if figures["requests"] > figures["errors"] and figures["ttft_ms_mean"] is None:
        raise bad_file(path, "it has no time to the first token.", "run aiperf with --streaming.")
    requests = _requests(records) if records else None
    if records and requests is not None and (count := int((~requests.warmup).sum())) != figures["requests"]:
        cause = f"it has {count:,} requests, and {path.name} says {figures['requests']:,}."
        fix = "copy both files from the same aiperf run, or move this one away to read the summary alone."
        raise bad_file(records, cause, fix)
    if "loadgen" in config:  # up to 0.8
        load = config["loadgen"] | {"rate": config["loadgen"].get("request_rate")}
        config = {"phases": [load], "models": {"items": [{"name": name} for name in config["endpoint"]["model_names"]]}}
    phases = [phase for phase in config["phases"] if phase.get("kind", phase.get("name")) != "warmup"]
    if len(phases) != 1:
        raise bad_file(path, f"it has {len(phases)} measured phases.", "run aiperf once for each load.")
    cap, rate = int(phases[0].get("concurrency") or 0) or None, figure(phases[0].get("rate"))
    if not (cap or rate):  # a replay's is its mean
        rate = figures["requests"] / figures["duration_s"]
    audits = [Audit("stopped", FAILED, "It was cancelled before its end.")] if content.get("was_cancelled") else []
    if ramps := [key for key, value in phases[0].items() if "ramp" in key and value]:
        audits.append(Audit("ramp", WARNING, f"Its load was ramped up, by {', '.join(ramps)}."))
    result = Result(
        *(TOOL, path, ", ".join(str(model["name"]) for model in config["models"]["items"])),
        level=Level(cap, rate or None),
        requests=requests,
        figures=figures,
        started=str(content.get("start_time", "")).partition(".")[0],
        versions={TOOL: str(content["aiperf_version"])},
        audits=audits,
    )
    return [result]


def _figures(content: dict[str, Any]) -> Figures:
    def mean(name: str) -> float | None:
        return figure((content.get(name) or {}).get("avg"))

    errors = round(mean("error_request_count") or 0)
    figures: Figures = {"requests": round(mean("request_count") or 0) + errors, "errors": errors}
    if not figures["requests"]:
        raise ValueError("it has no requests")
    figures |= {"duration_s": mean("benchmark_duration"), "req_s": mean("request_throughput")}
    figures["output_tok_s"] = mean("output_token_throughput")
    figures |= {f"{side}_tokens_mean": mean(f"{side}_sequence_length") for side in ("input", "output")}
    for (ours, theirs), statistic in itertools.product(_LATENCIES.items(), STATISTICS):
        figures[f"{ours}_ms_{statistic}"] = _ms(content.get(theirs), "avg" if statistic == "mean" else statistic)
    return figures


def _ms(metric: dict[str, Any] | None, key: str = "value") -> float | None:
    return None if not metric or (value := figure(metric.get(key))) is None else value * _IN_MS[metric["unit"]]


def _requests(path: Path) -> pd.DataFrame:
    rows = []
    for number, line in enumerate(split(read_chunks(path, MAX_RECORDS, legacy=True), "\n"), 1):
        if line := line.strip():
            with reading(path, TOOL, number):
                rows.append(_request(orjson.loads(line)))
    with reading(path, TOOL):
        return request_frame({name: [row[name] for row in rows] for name in rows[0]})


def _request(record: dict[str, Any]) -> dict[str, Any]:
    about, metrics = record["metadata"], record["metrics"]
    start_ns, end_ns = about["request_start_ns"], about["request_end_ns"]
    ttft_ms, error = _ms(metrics.get("time_to_first_token")), record.get("error")

    def value(name: str) -> Any:
        return (metrics.get(name) or {}).get("value")

    return {
        "warmup": about.get("benchmark_phase") == "warmup",
        "start_s": start_ns / 1e9,
        "ttft_ms": ttft_ms,
        "e2e_ms": _ms(metrics.get("request_latency")) or (end_ns - start_ns) / 1e6,
        "first_gap_ms": _ms(metrics.get("time_to_second_token")),
        "chunks": len(value("inter_chunk_latency") or []) + 1,
        "input_tokens": value("input_sequence_length"),
        "output_tokens": value("output_sequence_length"),
        "error": _error(error) if error else "the reply had no streamed token" if ttft_ms is None else None,
    }


def _error(error: dict[str, Any]) -> str:
    message = error.get("message")
    with contextlib.suppress(KeyError, TypeError, ValueError):
        message = orjson.loads(message or "")["error"]["message"]
    return error_text(f"HTTP {error['code']}: {message}" if error.get("code") else f"{error.get('type')}: {message}")
