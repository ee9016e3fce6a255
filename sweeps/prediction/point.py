"""One load point, predicted: the same warm-up, ramp and measured phase as sweeps.sweep runs against a server."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from engines.adapter import Serving
from sweeps.audits.evidence import Counters
from sweeps.client.phase import Phase, no_collections
from sweeps.phases import measured_phase, natural_ramp_s, warmup_phase
from sweeps.prediction.client import Client, request_table
from sweeps.prediction.cluster import Cluster, ClusterSpec
from sweeps.prediction.lane import Request
from sweeps.settings import Figures, Level, Load, Slo
from sweeps.stats.figures import point_figures
from sweeps.stats.metrics import PERCENTILES
from sweeps.store.telemetry_file import Reading
from sweeps.traffic.material import Material
from sweeps.traffic.sessions import draw_sessions

MAX_SAMPLES, MAX_READINGS = 500, 100_000


@dataclass(frozen=True)
class Prediction:
    """Tables and figures are made when they are first read."""

    index: int
    level: Level
    phase: Phase
    gpus: int
    slo: Slo
    warmup_requests: list[Request]
    requests: list[Request]
    gaps: list[float]
    counters: Counters
    readings: list[Reading]
    end_s: float
    cut_short: bool
    stream_interval: int = 1

    @cached_property
    def warmup(self) -> pd.DataFrame:
        return request_table(self.warmup_requests, self.index, warmup=True)

    @cached_property
    def measured(self) -> pd.DataFrame:
        return request_table(self.requests, self.index, warmup=False)

    @cached_property
    def figures(self) -> Figures:
        """As a measured point's, before its audits."""
        figures = point_figures(self.index, self.level, self.phase, self.measured, self._itl_ms(), self.gpus, self.slo)
        return figures | {"clients": None, "valid": True, "flags": ""}

    def _itl_ms(self) -> list[float] | None:
        seconds, counts = np.array(self.gaps).reshape(-1, 2).T
        if not len(seconds) or not (self.measured.output_tokens > 1).any():
            return None
        order = np.argsort(seconds)
        running = np.cumsum(counts[order])
        ranks = np.searchsorted(running, [running[-1] * percentile / 100 for percentile in PERCENTILES])
        scale = 1000 * self.stream_interval
        return [seconds @ counts / running[-1] * scale, *seconds[order][ranks] * scale]


def predict_point(
    deployment: Serving | ClusterSpec,
    material: Material,
    load: Load,
    level: Level,
    slo: Slo | None = None,
    seed: int | None = None,
    sample_s: float | None = None,
    *,
    index: int = 0,
    start_s: float = 0.0,
) -> Prediction:
    """On a deployment whose caches are empty. seed takes the place of the workload's; sample_s asks for readings."""
    cluster_spec = deployment if isinstance(deployment, ClusterSpec) else ClusterSpec.of(deployment)
    if seed is not None:
        material = replace(material, workload=replace(material.workload, seed=seed))
    cluster, traffic = Cluster(cluster_spec), draw_sessions(material, level.repeat)
    cluster.clock.now = start_s
    phase = measured_phase(load, level, material.trace, traffic.mean_turns, material.workload.seed or 0)
    readings: list[Reading] = []
    with no_collections():
        warmup = Client(warmup_phase(load, level, phase), cluster, partial(traffic.session, 0)).run()
        if load.ramp_s is None and not level.open_loop:
            phase = replace(phase, ramp_s=natural_ramp_s(request_table(warmup, index, warmup=True), phase))
        cluster.counters()
        cluster.gaps.clear()
        if sample_s:
            _sample(cluster, sample_s, readings)
        client = Client(phase, cluster, partial(traffic.session, 1))
        requests = client.run()
    return Prediction(
        *(index, level, phase, cluster_spec.gpus, slo or Slo(), warmup, requests),
        *(cluster.gaps, cluster.counters(), readings, cluster.clock.now, client.cut_short),
        max(spec.stream_interval for role, spec in cluster_spec.specs.items() if role != "prefill"),
    )


def _sample(cluster: Cluster, interval_s: float, readings: list[Reading]) -> None:
    """Whenever there are too many samples, every other one goes and the interval doubles."""
    clock, start = cluster.clock, cluster.clock.now

    def take(interval_s: float) -> None:
        sample = [Reading(clock.now - start, *gauge) for gauge in cluster.gauges()]
        if len(readings) >= max(2 * len(sample), min(MAX_SAMPLES * len(sample), MAX_READINGS)):
            readings[:] = [reading for at, reading in enumerate(readings) if at // len(sample) % 2 == 0]
            interval_s *= 2
        readings.extend(sample)
        clock.at(clock.now + interval_s, take, interval_s)

    take(interval_s)
