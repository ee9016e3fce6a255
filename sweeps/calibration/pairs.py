"""The decisions in the measurements: two layouts on one work, compared at equal users per GPU."""

import itertools
import math

import numpy as np
import pandas as pd

from sweeps.stats.error_bands import PAIRS

CLEAR = 0.05
"""Two measurements that differ by less are no test of an order."""
SAME_MONTHS_DAYS = 62
COLUMNS = ["kind", "reserved", "same_months", "measured", "predicted"]


def find_pairs(records: pd.DataFrame) -> pd.DataFrame:
    """A row for each run that lies within another layout's loads, with the ratios of their tokens/s per GPU."""
    pairs = []
    for _, work in records.dropna(subset="throughput_measured").groupby("work"):
        layouts = [own.sort_values("users_per_gpu") for _, own in work.groupby("topology")]
        for pair in itertools.combinations(layouts, 2):
            # A disaggregated run goes on top; of two of a kind, the longer curve is the one to read between points.
            one, other = sorted(pair, key=lambda own: (not own.disaggregated.iloc[0], len(own)))
            kind = PAIRS[int(one.disaggregated.iloc[0]) + int(other.disaggregated.iloc[0])]
            for run in one.to_dict("records"):
                if other.users_per_gpu.min() <= run["users_per_gpu"] <= other.users_per_gpu.max():
                    sides = ("throughput_measured", "throughput_predicted")
                    ratios = [run[side] / _along(other, other[side], run["users_per_gpu"]) for side in sides]
                    days = (pd.to_datetime(other.date) - pd.to_datetime(run["date"])).dt.days.abs() + 1
                    near = _along(other, days, run["users_per_gpu"]) <= SAME_MONTHS_DAYS
                    pairs.append((kind, run["reserved"], near, *ratios))
    return pd.DataFrame(pairs, columns=COLUMNS)


def _along(curve: pd.DataFrame, values: "pd.Series[float]", load: float) -> float:
    return math.exp(np.interp(math.log(load), np.log(curve.users_per_gpu), np.log(values.astype(float))))


def decision_table(pairs: pd.DataFrame) -> pd.DataFrame:
    """bias is the geometric mean of the predicted ratio over the measured one."""
    same_months = pairs[(pairs.kind == PAIRS[1]) & pairs.same_months].assign(kind=f"{PAIRS[1]}, same months")
    pairs = pd.concat([pairs, same_months, pairs.assign(kind="all")])
    measured, predicted = np.log(pairs.measured.astype(float)), np.log(pairs.predicted.astype(float))
    clear = measured.abs() > math.log1p(CLEAR)
    judged = pairs.assign(clear=clear, right=clear & (measured * predicted > 0), miss=predicted - measured)
    table = judged.groupby("kind").agg(
        pairs=("miss", "size"), clear=("clear", "sum"), right=("right", "sum"), bias=("miss", "mean")
    )
    return table.assign(bias=np.exp(table.bias).round(2))
