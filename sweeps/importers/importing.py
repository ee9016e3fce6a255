"""Finds result files, sorts them into sweeps, and writes each sweep as a run folder."""

import contextlib
import re
from dataclasses import asdict
from pathlib import Path

from engines.problems import BadInput
from sweeps.audits.verdict import verdict
from sweeps.datasets.text import bad_file, read_chunks
from sweeps.importers import aiperf, guidellm, sglang_bench, vllm_bench
from sweeps.importers.audits import audits_of
from sweeps.importers.result import MAX_DOCUMENT, Result, json_values, reading, same_lengths
from sweeps.settings import Figures, Slo
from sweeps.stats.figures import scored
from sweeps.stats.metrics import summarise
from sweeps.store.results import CONTRACT_FIGURES, Point, ResultWriter
from sweeps.store.run_folder import RunFolder, write_json
from sweeps.store.run_info import Status

_READERS = (sglang_bench, vllm_bench, aiperf, guidellm)
TOOLS = "vllm bench serve, sglang.bench_serving, aiperf or guidellm"
_FIX = f"give a run folder, or the JSON results of {TOOLS}."
_ENDINGS = (".json", ".jsonl", ".json.gz", ".jsonl.gz")
_KNOWN = re.compile(r'"aiperf_version"|"guidellm_version"|"generative_benchmark"|"total_output_tokens_retokenized"')
_RESULT_LIKE = re.compile(r"ttft|time.to.first.token|tpot|inter.token|throughput|latency", re.I)


def is_result_file(path: Path) -> bool:
    """By its beginning, so that a folder's other JSON files are not parsed. aiperf repeats itself in phases/."""
    if not path.name.lower().endswith(_ENDINGS) or path.parent.parent.name == "phases":
        return False
    head = _head(path)
    return bool(_KNOWN.search(head)) or ('"num_prompts"' in head and '"request_throughput"' in head)


def passed_over(files: list[Path], read: list[Path]) -> list[Path]:
    """Those of one folder's files that look like results, and are neither read nor a part of one that is."""
    stems = tuple(re.sub(r"(_aiperf)?\.json.*$", "", file.name, flags=re.I) + mark for file in read for mark in "._")
    return [
        file
        for file in files
        if file.name.lower().endswith((*_ENDINGS, ".csv", ".yaml", ".yml"))
        and file.parent.parent.name != "phases"
        and not (file in read or (file.name.startswith(stems) and (file.suffix != ".json" or "aiperf" in file.name)))
        and not (read and file.name.startswith(("server_metrics", "gpu_telemetry", "inputs.")))
        and _RESULT_LIKE.search(_head(file))
    ]


def _head(path: Path) -> str:
    with contextlib.suppress(BadInput):
        return next(read_chunks(path, MAX_DOCUMENT, legacy=True, whole=False), "")
    return ""


def read_results(path: Path) -> list[Result]:
    if path.name.lower().endswith((".jsonl", ".jsonl.gz", ".csv")) and not is_result_file(path):
        path = aiperf.summary_beside(path) or path
    if path.suffix.lower() in (".csv", ".html", ".parquet"):
        raise bad_file(path, "pdrun report does not read this kind of file.", _FIX)
    results = []
    for content in json_values(path):
        keys = content.keys() if isinstance(content, dict) else set()
        if {"metadata", "metrics"} <= keys:
            cause = (
                "these are aiperf's requests, and its summary, which names the model and the load, is not beside them."
            )
            raise bad_file(path, cause, "put profile_export_aiperf.json in the same folder.")
        if not (reader := next((reader for reader in _READERS if set(reader.MARKS) <= keys), None)):
            raise bad_file(path, f"this is no result of {TOOLS}.", _FIX)
        with reading(path, reader.TOOL):
            results += reader.read(path, content)
    if not results:
        raise bad_file(path, "it is empty.", _FIX)
    return results


def sweeps_of(results: list[Result]) -> list[list[Result]]:
    """Results that differ only in their load are one sweep. A second result at the same load starts another."""
    sweeps: list[list[Result]] = []
    for result in results:
        if sweep := next((sweep for sweep in sweeps if _continues(sweep, result)), None):
            sweep.append(result)
        else:
            sweeps.append([result])
    return [sorted(sweep, key=lambda result: result.level.amount) for sweep in sweeps]


def _continues(sweep: list[Result], result: Result) -> bool:
    def kind(each: Result) -> tuple[object, ...]:
        return each.tool, each.model, each.name, each.gpus, each.level.open_loop, each.requests is None

    served = [each.figures for each in (*sweep, result) if each.figures["output_tokens_mean"]]
    return (
        kind(result) == kind(sweep[0])
        and all(result.level != each.level for each in sweep)
        and all(same_lengths(served[0], figures) for figures in served)
    )


def write_run(path: Path, name: str, sweep: list[Result], slo: Slo, gpus: int | None) -> RunFolder:
    """Nothing of the tool's command line is kept, since it may hold a key."""
    first, tool = sweep[0], sweep[0].tool
    gpus, lengths = first.gpus or gpus, max((each.figures for each in sweep), key=lambda f: f["requests"] - f["errors"])
    tokens_in, tokens_out = lengths["input_tokens_mean"] or 0, lengths["output_tokens_mean"] or 0
    warnings = [f"Results of {tool} have none of pdrun's audits of the server: no KV transfer is proven."]
    if first.requests is None:
        how = next(reader.FOR_REQUESTS for reader in _READERS if tool == reader.TOOL)
        warnings.append(f"A summary of {tool} has no single requests. {how} to get goodput.")
    info = {
        **{
            "status": Status.RUNNING,
            "error": None,
            "topology": first.name or name,
            "engine": tool,
            "model": first.model,
        },
        **{"source": "measured", "gpus": gpus, "command": "", "started": first.started, "hosts": []},
        "workload": f"{tokens_in:,.0f} tokens in, {tokens_out:,.0f} out",
        "imported_from": list(dict.fromkeys(f"{each.file.parent.name}/{each.file.name}" for each in sweep)),
        "summary_only": first.requests is None,
        **{"warnings": warnings, "versions": first.versions, "config": {"slo": asdict(slo)}},
    }
    folder = RunFolder.create(path, name, info)
    points = [_point(index, result, slo, gpus) for index, result in enumerate(sweep)]
    if first.requests is None:
        write_json(folder.points_file, [asdict(point) for point in points])
    else:
        writer = ResultWriter(folder)
        for index, (point, result) in enumerate(zip(points, sweep, strict=True)):
            writer.add(point, [] if result.requests is None else [result.requests.assign(point=index)])
        writer.close()
    folder.update(status=Status.DONE)
    return folder


def _point(index: int, result: Result, slo: Slo, gpus: int | None) -> Point:
    figures: Figures = dict.fromkeys((*CONTRACT_FIGURES, "slo_attainment", "goodput_req_s_per_gpu")) | result.figures
    figures |= {"point": index, "concurrency": result.level.concurrency, "rate": result.level.rate}
    if result.requests is None:
        tok_s, tpot_ms = figures["output_tok_s"], figures["tpot_ms_mean"]
        figures["output_tok_s_per_gpu"] = tok_s / gpus if tok_s and gpus else None
        figures["output_tok_s_per_user"] = 1000 / tpot_ms if tpot_ms else None
    else:
        measured = result.requests[~result.requests.warmup]
        computed = summarise(measured, None, gpus).items()
        figures |= {name: value for name, value in computed if not name.startswith(("itl_", "send_delay_"))}
        figures = scored(figures, measured, gpus, slo)
    audits = audits_of(result, figures)
    return Point(figures | verdict(audits), audits, {})
