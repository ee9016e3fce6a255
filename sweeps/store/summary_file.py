"""summary.csv: its columns, and cells that a spreadsheet will not run."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sweeps.settings import Figures
from sweeps.stats.error_bands import ERRORS
from sweeps.stats.metrics import BOUNDED, STATISTICS
from sweeps.store.run_folder import replacing

_FORMULA = re.compile(r"^(?=[\t\r])|(^|[;\t\r\n])(?=\s*[=+@-])")
IDENTITY = ("topology", "engine", "model", "source", "gpus")
CONTRACT_FIGURES = (
    *("concurrency", "rate", "requests", "errors"),
    *(f"{latency}_ms_{statistic}" for latency in ("ttft", "tpot", "itl", "e2e") for statistic in STATISTICS),
    *("output_tok_s", "output_tok_s_per_gpu", "goodput_req_s", "valid", "flags"),
)
SUMMARY_COLUMNS = (
    *IDENTITY,
    *CONTRACT_FIGURES,
    *("goodput_req_s_per_gpu", "slo_attainment", "req_s", "output_tok_s_per_user"),
    *(f"{latency}_ms_{statistic}" for latency in ("first_gap", "send_delay") for statistic in STATISTICS),
    *("steady_requests", "steady_duration_s", "steady_req_s", "steady_output_tok_s", "steady_goodput_req_s"),
    *(f"steady_{latency}_ms_{statistic}" for latency in ("ttft", "tpot") for statistic in STATISTICS),
    *("input_tokens_mean", "output_tokens_mean", "tokens_per_chunk", "peak_concurrency"),
    *("speed", "ramp_s", "clients", "duration_s", "point", "run"),
)
LATER_COLUMNS = (
    *("repeat", "p99_reliable", "served_share", "slo_scale", "slo_scale_typical", *ERRORS),
    *(f"{name}_{side}" for name in BOUNDED for side in ("low", "high")),
)
"""Left out when every point was written before they existed, so that an old summary is rebuilt as it was."""
OPTIONAL_COLUMNS = ("cache_hit_rate", "accept_length", "joules_per_token")
"""Left out in the same way."""


def write_rows(path: Path, rows: Sequence[tuple[Figures, dict[str, str]]]) -> list[str]:
    """Each row comes with the values of its run's swept keys. Returns the columns."""
    columns = _columns([figures for figures, _ in rows])
    columns += dict.fromkeys(key for _, swept in rows for key in swept if key not in columns)
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(csv_cell, columns))
        for figures, swept in rows:
            writer.writerow(csv_cell(figures.get(column, swept.get(column))) for column in columns)
    return columns


def append_row(path: Path, columns: list[str], row: Figures) -> bool:
    """False if the row needs more columns."""
    if fits := set(_columns([row])) <= set(columns):
        with path.open("a", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerow(csv_cell(row.get(column)) for column in columns)
    return fits


def _columns(rows: Sequence[Figures]) -> list[str]:
    columns = [*SUMMARY_COLUMNS]
    for added in (LATER_COLUMNS, OPTIONAL_COLUMNS):
        if not rows or any(column in row for row in rows for column in added):
            columns += added
    return columns


def csv_cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a ' in front, also after a mark that may split a cell."""
    if isinstance(value, float):
        return round(value, 6)
    return _FORMULA.sub(r"\g<0>'", value) if isinstance(value, str) else value
