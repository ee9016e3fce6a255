"""Sweeps in the virtual-time simulator, for the experiments on the search and on the intervals."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from sweeps.prediction.point import predict_point
from sweeps.search.next_level import next_level
from sweeps.settings import Level
from sweeps.stats.metrics import BOUNDED, latency_figures, slo_scale
from sweeps.traffic.sessions import DRAWS
from tests.rigs.planning import job_for

COARSE_STEP, DENSE_STEP, DENSE_REACH = 1.3, 1.02, 1.1
SEARCH_CASES = (
    "topology=1p1d",
    "topology=agg workload=rag",
    "topology=2p1d workload=rag",
    "topology=agg workload=chat model=qwen32b",
    "topology=1p-tp4_1d-tp4 model=llama70b_fp8 workload=isl3000_osl150 slo=relaxed",
    "topology=1p1d workload=isl3000_osl150 load.rate=1",
    "topology=agg model=qwen32b load.rate=50",
    "topology=1p1d workload=rag load.rate=4",
    "topology=agg workload=code load.rate=10",
    "topology=2p-tp2_1d-tp4 model=llama70b_fp8 workload=isl3000_osl150 load.rate=20 slo=relaxed",
)
LONG_RUN_SEED, LONG_RUN_REQUESTS, FLOOD_USERS = 10**6, 2 * DRAWS, 400
COVERAGE_CASES = (
    ("topology=1p1d workload=rag", 0.6),
    ("topology=1p1d workload=rag", 0.9),
    ("topology=1p1d workload=rag", 0.95),
    ("topology=agg workload=rag", 0.9),
    ("topology=1p1d workload=rag", 48),
    ("topology=agg workload=rag", 16),
)


class Case:
    """A command line, with points of a full sweep's size."""

    def __init__(self, line):
        self.job = job_for(f"engine=sim hardware=h100 dry_run=true load=full {line}")
        self.load, self.slo = self.job.config.load, self.job.config.slo

    def point(self, level, seed, **load):
        job = self.job
        return predict_point(job.engine.serving, job.material, replace(self.load, **load), level, self.slo, seed)

    def meets(self, amount, seed):
        return (slo_scale(self.point(self.load.level_at(amount), seed).measured, self.slo) or math.inf) <= 1

    def search(self, seed):
        """The figures of its points."""
        finished = []
        while level := next_level(replace(self.load, search=True), self.slo, finished):
            finished.append(self.point(level, seed).figures)
        return finished

    def dense_answer(self, seed, amount=1):
        """The highest load that meets the SLO, in fine steps down from above the first miss of a coarse sweep."""
        while self.meets(amount, seed):
            amount *= 2 if amount < 4 else COARSE_STEP
        top = math.ceil(math.log(amount * DENSE_REACH, DENSE_STEP))
        grid = dict.fromkeys(self.load.level_at(DENSE_STEP**step).amount for step in range(top, -100, -1))
        return next((amount for amount in grid if self.meets(amount, seed)), None)


class Coverage(Case):
    """One load: a number of users, or a share of the rate that saturates the deployment.

    The SLO is moved to where the long run just meets it, since goodput and attainment are hardest to bound there.
    """

    def __init__(self, line, load, long_run_requests=LONG_RUN_REQUESTS):
        super().__init__(line)
        self.level = Level(load)
        if load < 1:
            flood = Level(min(FLOOD_USERS, long_run_requests // 50))
            flooded = self.point(flood, LONG_RUN_SEED, requests=long_run_requests // 10, timeout_s=1e9)
            self.level = Level(rate=load * flooded.figures["steady_req_s"])
        # The lengths of one seed repeat after DRAWS requests, so a longer run takes several seeds.
        count = min(long_run_requests, DRAWS) // (1 if load < 1 else 4)
        seeds = range(LONG_RUN_SEED, LONG_RUN_SEED + max(1, long_run_requests // DRAWS))
        runs = [self.point(self.level, seed, requests=count, timeout_s=1e9).measured for seed in seeds]
        middles = [run.iloc[count // 20 : -count // 20] for run in runs]
        long_run = pd.concat(middles, ignore_index=True)
        scale = slo_scale(long_run, self.slo)
        self.slo = replace(self.slo, ttft_ms=self.slo.ttft_ms * scale, tpot_ms=self.slo.tpot_ms * scale)
        req_s = self.level.rate or len(long_run) / sum(np.ptp(run.start_s.to_numpy()) for run in middles)
        self.truth = {name: value for name, value in latency_figures(long_run).items() if name in BOUNDED}
        self.truth |= {"req_s": req_s, "output_tok_s": req_s * long_run.output_tokens.mean(), "slo_scale": 1}
        self.truth |= {"slo_attainment": self.slo.attainment, "goodput_req_s": req_s * self.slo.attainment}

    def figures(self, seed):
        return self.point(self.level, seed).figures

    def shares(self, points):
        """By figure, of the points whose interval holds the long run's value."""
        return {
            name: np.mean([point[f"{name}_low"] <= value <= point[f"{name}_high"] for point in points])
            for name, value in self.truth.items()
        }
