"""Fits the cost model's constants to public GPU measurements, and validates them. See docs/cost-model.md."""

import argparse
import sys
from pathlib import Path

import pandas as pd
from rich.progress import track

from engines.problems import BadInput
from sweeps.calibration.fit import FITTED, fit_constants
from sweeps.calibration.gpu_runs import read_runs, read_steps
from sweeps.calibration.validation import FOLDS, error_table, held_out, summary
from sweeps.store.run_folder import write_json

CREDIT = [
    "Fitted to measurements by NVIDIA Corporation & Affiliates (ai-dynamo/aiconfigurator, Apache-2.0)",
    "and by Patel et al., Splitwise, ISCA 2024 (Mutinifni/splitwise-sim, MIT).",
]


def main() -> None:
    parser = argparse.ArgumentParser("python -m sweeps.calibration", description=__doc__)
    parser.add_argument("runs", type=Path, help="measured_gpu_runs.csv")
    parser.add_argument("steps", type=Path, help="splitwise_perf_model.csv")
    parser.add_argument("--out", type=Path, help="for the constants; pdrun reads engines/sim/cost_fitted.json")
    parser.add_argument("--rows", type=Path, help="for a CSV of every held-out prediction")
    options = parser.parse_args()
    try:
        runs, steps = read_runs(options.runs), read_steps(options.steps)
    except BadInput as error:
        parser.exit(2, f"Error: {error}\n")

    constants = {
        engine: {name: float(f"{getattr(own, name):.3g}") for name in FITTED}
        for engine, own in fit_constants(runs, steps).items()
    }
    print(pd.DataFrame(constants).to_string(float_format="{:.3g}".format), flush=True)
    progress = track(held_out(runs, steps), "Validating", FOLDS, disable=not sys.stdout.isatty())
    records = pd.DataFrame([record for fold in progress for record in fold])
    for by in (["kind"], ["kind", "engine"], ["kind", "engine", "model"]):
        print(f"\nHeld-out error, %\n{error_table(records, by).to_string()}")
    agreement = error_table(records, ["kind"], of="closed", against="predicted")
    print(f"\nThe fit's closed form against the simulator, %\n{agreement.to_string()}")
    if options.rows:
        records.to_csv(options.rows, index=False)
    if options.out:
        write_json(options.out, {"credit": CREDIT, "constants": constants, "validation": summary(runs, records)})


if __name__ == "__main__":
    main()
