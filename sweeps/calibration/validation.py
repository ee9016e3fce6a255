"""Scores `pdrun predict` on measured runs, each with overheads that were fitted without its model on its GPU."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from engines.sim.cost_constants import constants_of
from engines.sim.spec import cost_of
from engines.stack import Timing
from sweeps.calibration.fit import Fit
from sweeps.calibration.gpu_runs import GpuRun, TimedSteps
from sweeps.calibration.pairs import decision_table, find_pairs
from sweeps.calibration.replay import simulate
from sweeps.prediction.bands import COVERAGE
from sweeps.stats.error_bands import PAIRS

METRICS = ("ttft", "tpot", "throughput")
RESERVED = {
    *(("deepseek_r1", gpu) for gpu in ("h200", "b300", "gb300")),
    *((model, "h100") for model in ("gpt_oss_120b", "minimax_m25", "llama8b")),
    *((model, "h200") for model in ("qwen235b", "kimi_k25", "glm5")),
    *(("llama70b", "b200"), ("minimax_m25", "b300"), ("qwen397b", "b300")),
}
"""The groups that took no part in choosing the model's form. They are left out together."""
MOST_CORRECTED = 3000
"""In a run of more requests chance counts for little, so the closed form does well, and the simulator is slow."""
LEAST_FOR_BAND = 20

Map = Callable[..., Iterable[Any]]
"""map, or a pool's."""


def correct(fit: Fit, each: Map = map) -> None:
    """Sets the closed form's level by the simulator."""
    overheads = fit.solve(fit.guess, RESERVED)
    figures = fit.estimate(overheads)
    small = {index: run for index, run in enumerate(fit.runs) if run.requests <= MOST_CORRECTED}
    figures[list(small)] = list(each(simulate, small.values(), [overheads[run.engine] for run in small.values()]))
    fit.correct(overheads, figures)


def held_out(fit: Fit, each: Map = map) -> Iterator[dict[str, Any]]:
    """A record of each run. Every fit starts from the guess, so it owes nothing to the groups that it leaves out."""
    unseen = {run.group: frozenset(RESERVED if run.group in RESERVED else [run.group]) for run in fit.runs}
    folds = list(dict.fromkeys(unseen.values()))
    fitted = dict(zip(folds, each(partial(fit.solve, fit.guess), folds), strict=True))
    overheads = [fitted[unseen[run.group]][run.engine] for run in fit.runs]
    return map(_record, fit.runs, each(simulate, fit.runs, overheads))


def _record(run: GpuRun, predicted: Sequence[float]) -> dict[str, Any]:
    topology = run.serving.topology
    record: dict[str, Any] = {"source_row": run.row, "model": run.group[0], "hardware": run.group[1]}
    record |= {"engine": run.engine, "kind": run.kind, "topology": topology.label, "work": run.work, "date": run.date}
    record |= {"isl": run.isl[1], "osl": run.osl[1], "concurrency": run.concurrency}
    record |= {"users_per_gpu": run.concurrency / topology.gpus, "disaggregated": topology.disaggregated}
    record |= {"rows": "flags known" if run.flags_known else "layout known" if run.medians else "sampled"}
    record |= {"reserved": run.group in RESERVED, "speculative": bool(run.serving.model.speculative.method)}
    for metric, measured, guess in zip(METRICS, (run.ttft_ms, run.tpot_ms, run.tok_s_per_gpu), predicted, strict=True):
        record |= {f"{metric}_measured": measured, f"{metric}_predicted": guess}
    return record


def _ratios(records: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame({name: records[f"{name}_predicted"] / records[f"{name}_measured"] for name in METRICS})


def error_table(records: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Absolute errors in percent; and the median of predicted over measured."""
    ratios, keys = _ratios(records), [records[key] for key in by]
    errors = ((ratios - 1).abs() * 100).groupby(keys)
    parts = [errors.size().rename("count"), errors.mean().round(1).add_suffix("_mean")]
    parts += [
        errors.median().round(1).add_suffix("_median"),
        ratios.groupby(keys).median().round(2).add_suffix("_bias"),
    ]
    return pd.concat(parts, axis=1)


def _band(ratios: "pd.Series[float]") -> float:
    """The share within which the next ratio lies four times in five. With few ratios, that is beyond four in five."""
    misses = np.sort(np.abs(np.log(ratios.dropna().astype(float))))
    return round(math.expm1(misses[min(len(misses), math.ceil((len(misses) + 1) * COVERAGE)) - 1]), 3)


def _classes(records: pd.DataFrame) -> "pd.Series[str]":
    layout = records.disaggregated.map({True: "disaggregated", False: "aggregated"})
    return layout.where(records["rows"] != "sampled", "sampled")


def _band_of(rows: pd.DataFrame) -> dict[str, float]:
    """Of the runs with known flags, as a user's own are, if there are enough."""
    known = rows[rows["rows"] == "flags known"]
    ratios = _ratios(known if len(known) >= LEAST_FOR_BAND else rows).dropna(axis=1, how="all")
    band = {str(metric): _band(own) for metric, own in ratios.items()}
    # A TTFT is often far above its prediction and seldom far below, so that side ends at the last run in the band.
    farthest = ratios.ttft[ratios.ttft <= 1 + band["ttft"] + 1e-3].max() - 1
    return band | {"ttft_below": round(float(np.clip(farthest, min(band["tpot"], band["ttft"]), band["ttft"])), 3)}


def fit_bands(records: pd.DataFrame) -> dict[str, dict[str, dict[str, float]]]:
    """By kind of layout and engine. The sampled rows have more models and no flags, and a band of their own."""
    return {
        str(name): {str(engine): _band_of(own) for engine, own in rows.groupby("engine") if len(own) >= LEAST_FOR_BAND}
        | {"any": _band_of(rows)}
        for name, rows in records.groupby(_classes(records))
    }


def coverage(records: pd.DataFrame, bands: dict[str, dict[str, dict[str, float]]]) -> pd.DataFrame:
    """The percentage of these rows that the bands hold."""
    classes, ratios = _classes(records), _ratios(records)
    own = [bands[name].get(engine, bands[name]["any"]) for name, engine in zip(classes, records.engine, strict=True)]
    above = 1 + pd.DataFrame(own, index=records.index, columns=METRICS)
    below = above.assign(ttft=[1 + band["ttft_below"] for band in own])
    held = ((1 / ratios <= above) & (ratios <= below)).where(ratios.notna())
    return (held.astype(float).groupby([records["rows"], classes]).mean() * 100).round()


def step_errors(steps: Sequence[TimedSteps]) -> pd.DataFrame:
    """Predicted over measured, for step times that are in no fit."""
    rows = []
    for step in steps:
        serving = step.serving
        cost = cost_of(constants_of(serving), serving, serving.topology.agg, Timing())
        prefill_s, decode_s = (
            cost.step_s([work] * step.batch) for work in ((0, step.isl), (step.isl + step.osl // 2, 1))
        )
        ratios = (prefill_s * 1000 / step.prefill_ms, decode_s * 1000 / step.decode_ms)
        rows.append((serving.model.name, serving.hardware.name, *ratios))
    return (
        pd.DataFrame(rows, columns=["model", "hardware", "prefill", "decode"]).groupby(["model", "hardware"]).median()
    )


def _errors(records: pd.DataFrame) -> dict[str, Any]:
    errors = error_table(records.assign(layout=_classes(records)), ["rows", "layout"])
    return {", ".join(key): row.dropna().to_dict() for key, row in errors.iterrows()}


def summary(runs: Sequence[GpuRun], records: pd.DataFrame) -> dict[str, Any]:
    """What sweeps.prediction.bands and sweeps.stats.error_bands need, and the figures that the docs give."""
    pairs = find_pairs(records)
    loads = {"isl": [sum(run.isl) / 2 for run in runs], "osl": [sum(run.osl) / 2 for run in runs]}
    workers = [max(role.workers for role in run.serving.topology.roles.values()) for run in runs]
    loads["concurrency"] = [max(1, run.concurrency / count) for run, count in zip(runs, workers, strict=True)]
    return {
        "errors_percent": _errors(records),
        "reserved_errors_percent": _errors(records[records.reserved]),
        "decisions": decision_table(pairs).to_dict("index"),
        "bands": fit_bands(records),
        "ratio_bands": {
            kind: _band(own.predicted / own.measured) for kind in PAIRS if len(own := pairs[pairs.kind == kind])
        },
        "ranges": {name: [round(min(column)), round(max(column))] for name, column in loads.items()},
        "hardware": sorted({run.serving.hardware.name for run in runs}),
        "families": sorted({run.serving.model.shape.family or "" for run in runs}),
        "described_families": sorted({run.serving.model.shape.family or "" for run in runs if run.medians}),
    }
