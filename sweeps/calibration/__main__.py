"""Fits the cost model's overheads to public GPU measurements, and validates them. See docs/cost-model.md."""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd
from rich.progress import track

from engines.problems import BadInput
from sweeps.calibration import validation
from sweeps.calibration.fit import Fit
from sweeps.calibration.gpu_runs import read_decisions, read_runs, read_steps
from sweeps.calibration.pairs import decision_table, find_pairs
from sweeps.store.run_folder import write_json

CREDIT = [
    "Fitted to measurements by NVIDIA Corporation & Affiliates (ai-dynamo/aiconfigurator, Apache-2.0),",
    "SemiAnalysis LLC (InferenceX, https://github.com/SemiAnalysisAI/InferenceX, Apache-2.0)",
    "and dstack (dstackai/benchmarks, Apache-2.0).",
]


def main() -> None:
    parser = argparse.ArgumentParser("python -m sweeps.calibration", description=__doc__)
    parser.add_argument("runs", type=Path, help="measured_gpu_runs.csv")
    parser.add_argument("steps", type=Path, help="splitwise_perf_model.csv, which only checks the shipped model")
    parser.add_argument("described", type=Path, nargs="*", help="files of runs whose layouts and flags are described")
    parser.add_argument("--out", type=Path, help="for the overheads; pdrun reads engines/sim/cost_fitted.json")
    parser.add_argument("--rows", type=Path, help="for a CSV of every held-out prediction")
    parser.add_argument("--jobs", type=int, help="processes; by default one for each core")
    options = parser.parse_args()
    try:
        runs = [*read_runs(options.runs), *(run for file in options.described for run in read_decisions(file))]
        steps = read_steps(options.steps)
    except BadInput as error:
        parser.exit(2, f"Error: {error}\n")

    fit = Fit(runs)
    with ProcessPoolExecutor(options.jobs) as pool:
        validation.correct(fit, pool.map)
        constants = fit.solve(fit.guess)
        print(pd.DataFrame(constants).to_string(float_format="{:.3g}".format), flush=True)
        scored = validation.held_out(fit, pool.map)
        records = pd.DataFrame(track(scored, "Validating", len(runs), disable=not sys.stdout.isatty()))
    if options.rows:
        records.to_csv(options.rows, index=False)
    if options.out:
        write_json(
            options.out, {"credit": CREDIT, "constants": constants, "validation": validation.summary(runs, records)}
        )
    show(records)
    print(f"\nStep times, predicted over measured\n{validation.step_errors(steps).round(2).to_string()}")


def show(records: pd.DataFrame) -> None:
    reserved, others = records[records.reserved], records[~records.reserved]
    for title, own in (("The reserved groups", reserved), ("All groups", records)):
        if len(own):
            for by in (["rows", "disaggregated"], ["rows", "kind", "engine", "speculative"]):
                print(f"\n{title}: held-out error, %\n{validation.error_table(own, by).to_string(na_rep='')}")
            print(f"\n{title}: decisions\n{decision_table(find_pairs(own)).to_string()}")
    if len(reserved) and len(others):
        held = validation.coverage(reserved, validation.fit_bands(others))
        print(f"\nThe reserved rows within bands that were fitted to the others, %\n{held.to_string(na_rep='')}")
    held = validation.coverage(records, validation.fit_bands(records))
    print(f"\nAll rows within the shipped bands, %\n{held.to_string(na_rep='')}")


if __name__ == "__main__":
    main()
