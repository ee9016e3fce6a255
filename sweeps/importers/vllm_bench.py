"""What `vllm bench serve --save-result` writes. With --save-detailed it has every request."""

import contextlib
import itertools
import math
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sweeps.importers.result import Result, error_text, figure, gap_figures, request_frame
from sweeps.settings import Figures, Level
from sweeps.stats.metrics import STATISTICS

TOOL = "vllm bench serve"
MARKS = ("num_prompts", "request_throughput")
_LATENCIES = {"ttft": "ttft", "tpot": "tpot", "itl": "itl", "e2e": "e2el"}


def read(path: Path, content: dict[str, Any]) -> Result:
    rate, cap = figure(content.get("request_rate")) or None, int(content.get("max_concurrency") or 0) or None
    figures, detailed = _figures(content), "ttfts" in content and "start_times" in content
    if not figures["requests"]:
        raise ValueError("it has no requests")
    if detailed:
        figures |= gap_figures(np.fromiter(itertools.chain.from_iterable(content["itls"]), float) * 1000)
    started = ""
    with contextlib.suppress(ValueError):
        started = datetime.strptime(str(content.get("date")), "%Y%m%d-%H%M%S").isoformat()
    name = content.get("topology") or content.get("label")  # the first is for --metadata, as gpus is
    return Result(
        *(TOOL, path, str(content.get("model_id") or "")),
        level=Level(cap, rate) if rate else Level(cap or figures["requests"]),  # with neither, all are sent at once
        requests=_requests(content) if detailed else None,
        figures=figures,
        started=started,
        name=str(name) if name else None,
        gpus=int(figure(content.get("gpus")) or 0) or None,
    )


def _figures(content: dict[str, Any]) -> Figures:
    completed = int(content["completed"])
    errors = int(content.get("failed", int(content["num_prompts"]) - completed))
    figures: Figures = {"requests": completed + errors, "errors": errors, "duration_s": figure(content["duration"])}
    figures |= {"req_s": figure(content["request_throughput"]), "output_tok_s": figure(content["output_throughput"])}
    for side in ("input", "output"):
        total = figure(content[f"total_{side}_tokens"])
        figures[f"{side}_tokens_mean"] = total / completed if total and completed else None
    for (ours, theirs), statistic in itertools.product(_LATENCIES.items(), STATISTICS):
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
