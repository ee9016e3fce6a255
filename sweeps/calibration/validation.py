"""Scores `pdrun predict` on measured runs, each with constants that were fitted without its whole group."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd

from engines.adapter import EngineSettings, Serving
from engines.hardware import Calibration
from engines.sim.cost_constants import Constants
from sweeps.calibration.closed_loop import ClosedLoops
from sweeps.calibration.fit import fit_constants
from sweeps.calibration.gpu_runs import LENGTH_SPREAD, REQUESTS_PER_USER, GpuRun, TimedSteps
from sweeps.prediction.bands import COVERAGE
from sweeps.prediction.point import predict_point
from sweeps.settings import Level, Load, Workload
from sweeps.traffic.material import Material

SCORED_ENGINES = ("vllm", "sglang")
METRICS = ("ttft", "tpot")
FOLDS = 10
DAY_S = 86_400.0


def simulate_ms(run: GpuRun, constants: Constants) -> tuple[float, float]:
    """The mean TTFT and TPOT that `pdrun predict` gives for this run."""
    spread = LENGTH_SPREAD / 3**0.5
    workload = Workload(
        isl=run.isl, isl_stdev=run.isl * spread, osl=run.osl, osl_stdev=run.osl * spread, distribution="uniform", seed=0
    )
    load = Load(
        concurrency=[run.concurrency],
        requests_per_user=REQUESTS_PER_USER,
        seconds_per_rate=1,
        min_requests=0,
        warmup_per_user=0,
        ramp_s=0,
        timeout_s=DAY_S,
        idle_timeout_s=DAY_S,
    )
    hardware = replace(run.hardware, calibration=Calibration(run.engine, asdict(constants)))
    serving = Serving(run.model, hardware, run.topology, EngineSettings(name=run.engine), "")
    requests = predict_point(serving, Material(workload), load, Level(run.concurrency)).measured
    return float(requests.ttft_ms.mean()), float(requests.tpot_ms.mean())


def held_out(runs: Sequence[GpuRun], steps: Sequence[TimedSteps]) -> Iterator[list[dict[str, Any]]]:
    """A record of each run of the scored engines, fold by fold. The groups are dealt to the folds in turn."""
    groups = sorted({run.group for run in runs if run.engine in SCORED_ENGINES})
    for fold in range(FOLDS):
        left_out = set(groups[fold::FOLDS])
        constants = fit_constants([run for run in runs if run.group not in left_out], steps)
        yield [_record(run, constants[run.engine]) for run in runs if run.group in left_out]


def _record(run: GpuRun, constants: Constants) -> dict[str, Any]:
    closed_form = [np.nan] * 2 if run.topology.disaggregated else ClosedLoops([run]).predict_ms(constants)[0]
    figures = {"measured": (run.ttft_ms, run.tpot_ms), "predicted": simulate_ms(run, constants), "closed": closed_form}
    record: dict[str, Any] = dict(zip(("model", "hardware", "engine", "tp"), run.group, strict=True))
    record |= {"source_row": run.row, "kind": run.kind, "isl": run.isl, "osl": run.osl, "concurrency": run.concurrency}
    return record | {
        f"{metric}_{name}": pair[at] for name, pair in figures.items() for at, metric in enumerate(METRICS)
    }


def error_table(records: pd.DataFrame, by: list[str], of: str = "predicted", against: str = "measured") -> pd.DataFrame:
    """Absolute errors, in percent."""
    errors = records.assign(
        **{metric: (records[f"{metric}_{of}"] / records[f"{metric}_{against}"] - 1).abs() * 100 for metric in METRICS}
    )
    columns = {f"{metric}_{how}": (metric, how) for how in ("mean", "median") for metric in METRICS}
    return errors.groupby(by).agg(rows=("source_row", "size"), **columns).dropna().round(1)


def summary(runs: Sequence[GpuRun], records: pd.DataFrame) -> dict[str, Any]:
    """What sweeps.prediction.bands needs, and the errors that the docs give."""
    fitted = [run for run in runs if not run.topology.disaggregated]

    def band(rows: pd.DataFrame, metric: str) -> float:
        misses = np.abs(np.log(rows[f"{metric}_predicted"] / rows[f"{metric}_measured"]))
        return round(float(np.expm1(misses.quantile(COVERAGE))), 3)

    values = {name: [getattr(run, name) for run in fitted] for name in ("isl", "osl", "concurrency")}
    return {
        "errors_percent": error_table(records, ["kind"]).to_dict("index"),
        "bands": {
            kind: {engine: {metric: band(own, metric) for metric in METRICS} for engine, own in rows.groupby("engine")}
            | {"any": {metric: band(rows, metric) for metric in METRICS}}
            for kind, rows in records.groupby("kind")
        },
        "ranges": {name: [min(column), max(column)] for name, column in values.items()},
        "hardware": sorted({run.hardware.name for run in fitted}),
        "families": sorted({run.model.shape.family or "" for run in fitted}),
    }
