"""One load point as another tool recorded it, and the reading of its JSON."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sweeps.audits.evidence import Audit
from sweeps.client.records import NUMBERS
from sweeps.client.stream import MAX_ERROR_CHARS
from sweeps.datasets.text import MIB, bad_file, bad_line, read_chunks, shown
from sweeps.settings import Figures, Level
from sweeps.stats.metrics import PERCENTILES

MAX_DOCUMENT = 1024 * MIB
LENGTH_TOLERANCE = 0.05
_GAP = re.compile(r"[\s\ufeff]*")


@dataclass(frozen=True)
class Result:
    tool: str
    file: Path
    model: str
    level: Level
    requests: pd.DataFrame | None
    """As request_frame makes them; None if the tool saved only its summary."""
    figures: Figures
    """The tool's own, under pdrun's names. Where there are requests, all but ITL is computed from those instead."""
    started: str = ""
    name: str | None = None
    """What the user called the deployment."""
    gpus: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    audits: list[Audit] = field(default_factory=list)
    """What the file says of how its run went."""


def request_frame(columns: dict[str, Any]) -> pd.DataFrame:
    """From start_s on any clock, ttft_ms, e2e_ms, the token counts, chunks, first_gap_ms, error and warmup."""
    frame = pd.DataFrame({"warmup": False} | columns).sort_values("start_s", kind="stable", ignore_index=True)
    numbers = frame.reindex(columns=NUMBERS).astype(float)
    failed = frame.error.notna()
    if (numbers < 0).any(axis=None) or np.isinf(numbers).any(axis=None) or numbers.start_s.isna().any():
        raise ValueError("a time or a count is negative, infinite or missing")
    if numbers[~failed][["ttft_ms", "e2e_ms", "output_tokens"]].isna().any(axis=None):
        raise ValueError("a request has neither an error nor its times")
    counts = ["input_tokens", "output_tokens", "chunks"]
    numbers[counts] = numbers[counts].round()
    numbers["start_s"] -= numbers.start_s.min()
    numbers["duration_s"] = numbers.e2e_ms.fillna(0) / 1000
    numbers["tpot_ms"] = ((numbers.e2e_ms - numbers.ttft_ms) / (numbers.output_tokens - 1)).where(
        numbers.output_tokens > 1
    )
    numbers["send_delay_ms"] = 0.0
    numbers.loc[failed, ["ttft_ms", "tpot_ms", "e2e_ms", "first_gap_ms"]] = math.nan
    return numbers.assign(warmup=frame.warmup.astype(bool), error=frame.error)


def same_lengths(one: Figures, other: Figures) -> bool:
    pairs = [(one.get(name) or 0, other.get(name) or 0) for name in ("input_tokens_mean", "output_tokens_mean")]
    return all(abs(first - second) <= LENGTH_TOLERANCE * max(first, second) for first, second in pairs)


def error_text(message: object) -> str:
    return " ".join(str(message).split())[:MAX_ERROR_CHARS]


def gap_figures(gaps_ms: Any) -> Figures:
    if not len(gaps_ms):
        return {}
    percentiles = zip(PERCENTILES, np.percentile(gaps_ms, PERCENTILES), strict=True)
    return {"itl_ms_mean": float(np.mean(gaps_ms))} | {f"itl_ms_p{level}": float(ms) for level, ms in percentiles}


def figure(value: Any) -> float | None:
    """None for what the tool could not compute, and for an unlimited rate."""
    if value is None or not math.isfinite(number := float(value)):
        return None
    if number < 0:
        raise ValueError(f"{shown(value)} is negative")
    return number


def json_values(path: Path) -> Iterator[Any]:
    """One document, an array's items, or several documents in a row, as --append-result writes them."""
    text, at, decoder = "".join(read_chunks(path, MAX_DOCUMENT, legacy=True)), 0, json.JSONDecoder()
    while (gap := _GAP.match(text, at)) and gap.end() < len(text):
        try:
            value, at = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            cause = f"not valid JSON: {getattr(error, 'msg', 'it is nested too deeply, or has a huge number')}."
            fix = "it may have been cut short or edited: copy it again from the benchmark's output folder."
            raise bad_line(path, getattr(error, "lineno", 1), cause, fix) from None
        yield from value if isinstance(value, list) else [value]


@contextlib.contextmanager
def reading(path: Path, tool: str, line: int | None = None) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"not as {tool} writes it: {f'it has no {error}' if isinstance(error, KeyError) else error}."
        fix = f"use the unedited file; if this is it, run the benchmark again with a current {tool}."
        raise (bad_line(path, line, cause, fix) if line else bad_file(path, cause, fix)) from None
