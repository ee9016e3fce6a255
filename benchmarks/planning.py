"""Whether the planner finds the best layout, and at what cost, when the truth is not what it believes.

The truth is the simulator with other constants, a cost that the model lacks, noise, and perhaps another policy.
Usage: python benchmarks/planning.py [FIRST LAST]     (seeds; default 100 119. The planner was tuned on 0 to 19)
"""

import math
import sys
from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np
from tables import row, table, verdict

from engines.hardware import Calibration
from engines.sim.cost.step import CostModel
from engines.sim.cost_constants import constants_for
from engines.topology import Topology
from orchestrator.config.compose import Composer
from orchestrator.preflight.auto import resolve_auto
from orchestrator.preflight.checks import preflight
from orchestrator.preflight.fit import fit_problems
from sweeps.calibration.refit import TERMS
from sweeps.phases import measured_phase
from sweeps.planner.belief import Measurement
from sweeps.planner.layouts import Candidate
from sweeps.planner.planner import STARTUP_MINUTES, Planner, Trial
from sweeps.planner.question import PlannerInput
from sweeps.planner.settings import Planning
from sweeps.prediction.client import Client
from sweeps.prediction.cluster import Cluster, ClusterSpec
from sweeps.prediction.lane import Request
from sweeps.prediction.point import predict_point
from sweeps.search.capacity import capacity
from sweeps.search.next_level import next_level
from sweeps.settings import Level, Slo
from sweeps.traffic.sessions import draw_sessions

MOST_SCALE_ERROR = 1.3
RUN_TO_RUN_NOISE = 0.015
TRUTH_SEEDS = (101, 102, 103)
"""The truth is judged on other requests than those that the planner measured."""
GRID, LEAST_STEPS = 1.015, 260
MOST_REGRET, LEAST_FOUND_SHARE, MOST_TIME_SHARE = 0.03, 0.9, 0.1


@dataclass(frozen=True)
class TrueCosts:
    """The model's times, and a cost that grows faster than the batch."""

    model: CostModel
    crowding_s: float
    pace: float

    def batch_s(self, sequences, *sums):
        return self.pace * (self.model.batch_s(sequences, *sums) + self.crowding_s * (sequences / 64) ** 1.5)

    def decode_line(self, sequences):
        return self.batch_s(sequences, sequences, 0, 0), self.pace * self.model.kv_read_s_per_token

    def __getattr__(self, name):
        return getattr(self.model, name)


class Judge(Client):
    """Ends a point as soon as too many requests have missed the SLO, which is most of an exhaustive search's points."""

    def goodput(self, slo: Slo) -> float:
        self._slo, self._misses, self._allowed = slo, 0, (1 - slo.attainment) * self._phase.sessions + 1e-9
        requests = self.run()
        return 0.0 if self._misses > self._allowed else (len(requests) - self._misses) / self._clock.now

    def _on_end(self, request: Request) -> None:
        super()._on_end(request)
        gaps = max(1, request.ask.output_tokens - 1)
        ttft_s, tpot_s = request.first - request.start, (request.end - request.first) / gaps
        self._misses += not (ttft_s <= self._slo.ttft_ms / 1000 and tpot_s <= self._slo.tpot_ms / 1000)
        if self._misses > self._allowed:
            self._clock.stop()


class Problem:
    def __init__(self, seed: int) -> None:
        self.seed, random = seed, np.random.default_rng(seed)
        model, hardware = (
            random.choice(["llama70b", "llama70b_fp8", "qwen32b"]),
            random.choice(["h100", "h200", "a100"]),
        )
        isl, osl = random.choice([3000, 5000, 8000]), random.choice([100, 200, 400])
        ttft_ms = isl * random.choice([0.5, 1]) * (2 if hardware == "a100" else 1)
        tpot_ms = random.choice([20, 30, 60]) * (2 if hardware == "a100" else 1)
        self.gpus = {"qwen32b": 12, "llama70b_fp8": 24, "llama70b": 32}[model]
        self.title = f"{model}, {self.gpus} {hardware}, {isl}/{osl}, {ttft_ms:.0f}/{tpot_ms} ms"
        composer = Composer(
            [
                *(f"model={model}", f"hardware={hardware}", "engine=vllm", "topology=agg-tp8", "dry_run=true"),
                *(f"workload.isl={isl}", f"workload.isl_stdev={isl // 4}", f"workload.osl={osl}"),
                *(f"workload.osl_stdev={osl // 4}", f"slo.ttft_ms={ttft_ms}", f"slo.tpot_ms={tpot_ms}"),
                *("load.min_requests=300", "load.seconds_per_rate=30"),
            ]
        )
        job = preflight(resolve_auto(composer, *composer.jobs()[1][0], []).config, [], False, [])
        serving = replace(job.engine.serving, topology=Topology())
        self.question = PlannerInput(serving, job.material, job.config.load, job.config.slo)

        constants = asdict(constants_for(serving.hardware, "vllm"))
        for names in TERMS.values():
            factor = MOST_SCALE_ERROR ** random.uniform(-1, 1)
            constants |= {name: constants[name] * factor ** (-1 if "efficiency" in name else 1) for name in names}
        self._true = replace(serving, hardware=replace(serving.hardware, calibration=Calibration(None, constants)))
        self._crowding_s, self.prefill_first = random.uniform(0.5e-3, 3e-3), seed % 3 == 2

    def accepts(self, layout: Candidate) -> bool:
        serving = layout.serving(self.question.serving)
        return not any(fit_problems(serving.model, serving.hardware, serving.topology, self.question.material))

    def cluster_spec(self, layout: Candidate, pace: float = 1.0) -> ClusterSpec:
        cluster_spec = ClusterSpec.of(layout.serving(self._true))
        specs = {
            role: replace(
                spec,
                cost=TrueCosts(spec.cost, self._crowding_s, pace),
                limits=replace(spec.limits, prefill_first=self.prefill_first),
            )
            for role, spec in cluster_spec.specs.items()
        }
        return replace(cluster_spec, specs=specs)

    def measure(self, trial: Trial) -> Measurement:
        """The search that a real run makes."""
        question, rows, minutes = self.question, [], STARTUP_MINUTES
        random = np.random.default_rng([self.seed, *describe(trial.layout).encode()])
        cluster_spec = self.cluster_spec(trial.layout, math.exp(random.normal(0, RUN_TO_RUN_NOISE)))
        while level := next_level(trial.load, question.slo, rows):
            point = predict_point(cluster_spec, question.material, trial.load, level, question.slo, index=len(rows))
            rows.append(point.figures)
            minutes += point.end_s / 60
        rows.sort(key=lambda figures: figures["rate"])
        found = capacity(rows, question.slo, trial.layout.gpus)
        return Measurement(trial.layout, found, rows, minutes * trial.layout.gpus)

    def goodput_at(self, layout: Candidate, step: int, seed: int) -> float:
        """For each GPU of the budget, at GRID**step requests/s for each; 0 where the SLO is missed."""
        question, level = self.question, Level(rate=GRID**step * self.gpus)
        material = replace(question.material, workload=replace(question.material.workload, seed=seed))
        phase, traffic = measured_phase(question.load, level, None, 1, seed), draw_sessions(material, 0)
        judge = Judge(phase, Cluster(self.cluster_spec(layout)), partial(traffic.session, 1))
        return judge.goodput(question.slo) / self.gpus

    def true_goodput(self, layout: Candidate, step: int, stride: int, seed: int) -> tuple[float, int]:
        """And its step, by bisection from that guess."""
        low, high, best, least = -math.inf, math.inf, 0.0, step - LEAST_STEPS
        while high - low > 1 and step > least:
            if goodput := self.goodput_at(layout, step, seed):
                low, best = step, max(best, goodput)
            else:
                high = step
            step = low + stride if high == math.inf else (low + high) // 2 if best else high - stride
            stride *= 2
        return best, step

    def exhaustive(self, order: list[Candidate], guess: float) -> dict[Candidate, float]:
        """The mean over seeds, for every layout that could be the best. Goodput is well below the rate at the limit."""
        values: dict[Candidate, float] = {}
        for layout in order:
            best = max(values.values(), default=0)
            if best and not self.goodput_at(layout, step_of(best), TRUTH_SEEDS[0]):
                continue
            first, step = self.true_goodput(layout, step_of(best or guess) + 8, 8, TRUTH_SEEDS[0])
            if first >= 0.95 * best:
                others = [self.true_goodput(layout, step, 2, seed)[0] for seed in TRUTH_SEEDS[1:]]
                values[layout] = float(np.mean([first, *others]))
        return values


def step_of(rate: float) -> int:
    return math.floor(math.log(rate, GRID))


def describe(layout: Candidate) -> str:
    return " ".join([layout.name, *(str(limit) for kind, _ in layout.teams for limit in kind.limits.values())])


def main() -> None:
    first, last = map(int, sys.argv[1:] or (100, 119))
    columns = ("problem (ISL/OSL, TTFT/TPOT)", "other policy", "layouts", "runs", "GPU time", "pick", "best")
    table("Seeded problems", "seed", *columns, "pick's loss", "loss by prediction alone")
    regrets, shares, aggregated = [], [], 0
    for seed in range(first, last + 1):
        problem = Problem(seed)
        planner = Planner(problem.question, problem.gpus, problem.accepts)
        believed = planner.predicted()[0].layout
        measurements, _ = planner.run(problem.measure, Planning())
        pick = max(measurements, key=lambda each: each.capacity.goodput_req_s)
        guess = pick.capacity.goodput_req_s / problem.gpus or 0.1
        order = dict.fromkeys([pick.layout, *(estimate.layout for estimate in planner.rank(measurements))])
        values = problem.exhaustive(list(order), guess)
        best = max(values, key=values.get)
        unaided = values.get(believed) or problem.exhaustive([believed], guess)[believed]
        losses = [1 - value / values[best] if values[best] else 0.0 for value in (values[pick.layout], unaided)]
        # Measuring every layout is taken to be as quick, for each GPU, as the planner's well-aimed searches.
        shares.append(sum(each.layout.gpus for each in measurements) / sum(each.gpus for each in planner.layouts))
        regrets.append(losses[0])
        aggregated += not best.disaggregated
        row(
            *(seed, problem.title, "yes" if problem.prefill_first else "", len(planner.layouts), len(measurements)),
            *(f"{shares[-1]:.1%}", describe(pick.layout), describe(best), *(f"{loss:.1%}" for loss in losses)),
        )
    found = sum(regret <= MOST_REGRET for regret in regrets)
    print()
    seen = f"{found} of {len(regrets)}; aggregation is best in {aggregated}"
    verdict(found >= LEAST_FOUND_SHARE * len(regrets), f"within {MOST_REGRET:.0%} of the best in 18 of 20", seen)
    seen = f"mean {np.mean(shares):.1%}, most {max(shares):.1%}"
    verdict(max(shares) <= MOST_TIME_SHARE, "at most a tenth of the exhaustive GPU time", seen)


if __name__ == "__main__":
    main()
