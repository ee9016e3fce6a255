"""What `vllm bench serve --save-result` writes. With --save-detailed it has every request."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sweeps.audits.evidence import FAILED, WARNING, Audit
from sweeps.importers.result import Result, error_text, figure, gap_figures, request_frame
from sweeps.settings import Figures, Level
from sweeps.stats.metrics import STATISTICS

TOOL = "vllm bench serve"
MARKS = ("num_prompts", "request_throughput")
FOR_REQUESTS = "Run it with --save-detailed"


def read(path: Path, content: dict[str, Any]) -> list[Result]:
    figures, detailed = summary_figures(content, e2e="e2el"), "ttfts" in content and "start_times" in content
    if length := figure(content.get("spec_decode_acceptance_length")):
        figures["accept_length"] = length
    if detailed:
        figures |= gap_figures(np.fromiter(itertools.chain.from_iterable(content["itls"]), float) * 1000)
    started = ""
    with contextlib.suppress(ValueError):
        started = datetime.strptime(str(content.get("date")), "%Y%m%d-%H%M%S").isoformat()
    name = content.get("topology") or content.get("label")  # the first is for --metadata, as gpus is
    result = Result(
        *(TOOL, path, str(content.get("model_id") or ""), asked_level(content, figures)),
        requests=_requests(content) if detailed else None,
        figures=figures,
        started=started,
        name=str(name) if name else None,
        gpus=int(figure(content.get("gpus")) or 0) or None,
        audits=list(_audits(content)),
    )
    return [result]


def asked_level(content: dict[str, Any], figures: Figures) -> Level:
    """That of a ramp or a replay is its mean rate. With no rate and no cap, all requests are sent at once."""
    cap = int(content.get("max_concurrency") or 0) or None
    if content.get("ramp_up_strategy") or content.get("self_timed") or content.get("request_rate") == "trace":
        return Level(cap, round(figures["requests"] / figures["duration_s"], 3))
    rate = figure(content.get("request_rate"))
    return Level(cap, rate) if rate else Level(cap or figures["requests"])


def _audits(content: dict[str, Any]) -> Iterator[Audit]:
    if content.get("ramp_up_strategy"):
        low, high = (figure(content[f"ramp_up_{end}_rps"]) for end in ("start", "end"))
        yield Audit(
            "ramp",
            FAILED,
            f"Its load was a ramp from {low:g} to {high:g} requests/s, so its figures hold for no one rate.",
        )
    burstiness = content.get("burstiness")
    if burstiness is not None and float(burstiness) != 1 and figure(content.get("request_rate")):
        yield Audit(
            "arrivals", WARNING, f"Its arrivals had a burstiness of {float(burstiness):g}, where Poisson's is 1."
        )


def summary_figures(content: dict[str, Any], e2e: str) -> Figures:
    """e2e is the tool's name for the end-to-end latency."""
    completed = int(content["completed"])
    errors = int(content.get("failed", int(content["num_prompts"]) - completed))
    if completed + errors <= 0 or errors < 0:
        raise ValueError("it has no requests")
    figures: Figures = {"requests": completed + errors, "errors": errors, "duration_s": figure(content["duration"])}
    figures |= {"req_s": figure(content["request_throughput"]), "output_tok_s": figure(content["output_throughput"])}
    for side in ("input", "output"):
        total = figure(content[f"total_{side}_tokens"])
        figures[f"{side}_tokens_mean"] = total / completed if total and completed else None
    for ours, statistic in itertools.product(("ttft", "tpot", "itl", "e2e"), STATISTICS):
        theirs = e2e if ours == "e2e" else ours
        value = content.get(f"{'median' if statistic == 'p50' else statistic}_{theirs}_ms")
        figures[f"{ours}_ms_{statistic}"] = figure(value) if completed else None  # it writes 0 for none
    return figures


def _requests(content: dict[str, Any]) -> pd.DataFrame:
    ttft_s, gaps_s, tokens = np.array(content["ttfts"], float), content["itls"], content["output_lens"]
    e2e_s = content.get("latencies") or ttft_s + [sum(gaps) for gaps in gaps_s]
    # A failed request has no output tokens, though it may have no message either.
    errors = [
        None if count else error_text(str(message).strip().rpartition("\n")[2]) or "failed with no message"
        for count, message in zip(tokens, content["errors"], strict=True)
    ]
    starts_s = np.array(content["start_times"], float)
    return request_frame(
        {
            "start_s": np.where(starts_s == 0, starts_s[starts_s > 0].min(initial=starts_s.max()), starts_s),
            "ttft_ms": ttft_s * 1000,
            "e2e_ms": np.array(e2e_s, float) * 1000,
            "first_gap_ms": [gaps[0] * 1000 if gaps else math.nan for gaps in gaps_s],
            "chunks": [len(gaps) + 1 for gaps in gaps_s],
            "input_tokens": content["input_lens"],
            "output_tokens": tokens,
            "error": errors,
        }
    )
