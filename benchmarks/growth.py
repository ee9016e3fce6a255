"""How the time of the file readers grows with their rows, and that of a sweep with its points.

Usage: python benchmarks/growth.py [--only files] [--rows 5000]
"""

import argparse
import contextlib
import gc
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from tables import ratio, row, table

from orchestrator import cli
from orchestrator.interrupts import Interrupts
from sweeps.settings import Workload
from sweeps.traffic.material import load_material

TURNS = 20
TEXT = "Explain what a KV cache is, and why it grows. " * 5


def lengths(n: int) -> dict[str, Any]:
    return {"timestamp": n * 300, "input_length": 4000, "output_length": 1 + n % 200}


def weka(n: int) -> dict[str, Any]:
    calls = [
        {"t": t * 5, "in": 640 + 64 * t, "out": 50, "hash_ids": [*range(10 + t)], "api_time": 2} for t in range(TURNS)
    ]
    return {"id": n, "block_size": 64, "requests": calls}


def chat(n: int) -> dict[str, Any]:
    return {"conversations": [{"from": "human", "value": f"{n} {TEXT}"}, {"from": "gpt", "value": TEXT}]}


def azure(path: Path, rows: int) -> None:
    lines = (
        f"2023-11-{1 + n // 86400:02} {n // 3600 % 24:02}:{n // 60 % 60:02}:{n % 60:02}.25,{1 + n % 4000},10\n"
        for n in range(rows)
    )
    path.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(lines))


def as_lines(record: Callable[[int], dict[str, Any]], per_record: int = 1) -> Callable[[Path, int], object]:
    return lambda path, rows: path.write_text("".join(json.dumps(record(n)) + "\n" for n in range(rows // per_record)))


def as_parquet(record: Callable[[int], dict[str, Any]]) -> Callable[[Path, int], object]:
    return lambda path, rows: pq.write_table(pa.Table.from_pylist([record(n) for n in range(rows)]), path)


FILES: dict[str, tuple[str, str, Callable[[Path, int], object]]] = {
    "Azure's CSV": ("trace", "csv", azure),
    "Mooncake, 8 ids a row": (
        "trace",
        "jsonl",
        as_lines(lambda n: lengths(n) | {"hash_ids": [0, *range(n * 7 + 1, n * 7 + 8)]}),
    ),
    "Parquet trace": ("trace", "parquet", as_parquet(lengths)),
    "Sessions with delays": (
        "trace",
        "jsonl",
        as_lines(lambda n: lengths(n) | {"session_id": n // TURNS, "delay": 500}),
    ),
    "Weka's sessions": ("trace", "jsonl", as_lines(weka, TURNS)),
    "ShareGPT array": (
        "prompts",
        "json",
        lambda path, rows: path.write_text(json.dumps([chat(n) for n in range(rows)])),
    ),
    "Parquet prompts": ("prompts", "parquet", as_parquet(chat)),
    "CSV prompts": ("prompts", "csv", lambda path, rows: path.write_text("prompt\n" + f'"{TEXT}"\n' * rows)),
    "A prompt a line": ("prompts", "txt", lambda path, rows: path.write_text(f"{TEXT}\n" * rows)),
}


def cpu_s(work: Callable[..., object], *arguments: object) -> float:
    began = time.process_time()
    work(*arguments)
    return time.process_time() - began


def predict(points: int, out: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        words = [
            "predict",
            "workload=short",
            "load.concurrency=2",
            "load.requests=8",
            f"load.repeats={points}",
            f"out={out}",
        ]
        cli._dispatch(words, Interrupts())


def readers(rows: int, scratch: Path) -> None:
    table("CPU seconds", "file", f"{rows:,} rows", f"{10 * rows:,} rows", "ratio")
    for name, (key, ending, write) in FILES.items():
        files = {count: scratch / f"{count}.{ending}" for count in (TURNS, rows, 10 * rows)}
        for count, path in files.items():
            write(path, count)
        # The first pays for the imports. The small file is read on both sides, since a shared machine's speed drifts.
        order = (TURNS, rows, rows, 10 * rows, rows, rows)
        times = [cpu_s(load_material, Workload(1, osl=1, **{key: str(files[count])})) for count in order]
        many = times.pop(order.index(10 * rows))
        few = statistics.mean(times[1:])
        row(name, f"{few:.2f}", f"{many:.2f}", ratio(many, few))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("files", "points"), help="run one part")
    parser.add_argument("--rows", type=int, default=5000, help="of the smaller files; default: 5000")
    args = parser.parse_args()
    gc.set_threshold(100_000)  # as the command does
    with tempfile.TemporaryDirectory() as scratch:
        if args.only != "points":
            readers(args.rows, Path(scratch))
        if args.only != "files":
            table("CPU seconds of pdrun predict, with its report", "100 points", "1,000 points", "ratio")
            _, few, many = (cpu_s(predict, points, Path(scratch, str(points))) for points in (2, 100, 1000))
            row(f"{few:.1f}", f"{many:.1f}", ratio(many, few))


if __name__ == "__main__":
    main()
