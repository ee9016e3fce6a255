"""A measured run, predicted by the simulator of `pdrun predict`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from engines.sim.cost_constants import Constants, efficiencies
from engines.sim.spec import cost_of, worker_spec
from engines.stack import Timing
from sweeps.calibration.gpu_runs import GpuRun
from sweeps.prediction.cluster import ClusterSpec
from sweeps.prediction.point import predict_point
from sweeps.settings import Level, Load, Workload
from sweeps.traffic.material import Material

NO_LIMIT_S = 1e7


def simulate(run: GpuRun, overheads: Mapping[str, float]) -> tuple[float, float, float]:
    """TTFT and TPOT in ms, as medians or means like the run's; and tokens/s per GPU."""
    serving, constants = run.serving, Constants(**efficiencies(run.serving.hardware), **overheads)
    specs = {}
    for name, role in serving.topology.roles.items():
        timing = Timing() if name == "prefill" else run.timing
        specs[name] = replace(
            worker_spec(serving, role, timing), prefix_caching=False, cost=cost_of(constants, serving, role, timing)
        )
    workload = Workload(**_uniform("isl", *run.isl), **_uniform("osl", *run.osl), distribution="uniform", seed=0)
    load = Load([run.concurrency], requests=run.requests, min_requests=0, warmup_per_user=0, ramp_s=0)
    load = replace(load, timeout_s=NO_LIMIT_S, idle_timeout_s=NO_LIMIT_S)
    point = predict_point(
        replace(ClusterSpec.of(serving), specs=specs), Material(workload), load, Level(run.concurrency)
    )
    times = point.measured[["ttft_ms", "tpot_ms"]]
    ttft_ms, tpot_ms = times.median() if run.medians else times.mean()
    return ttft_ms, tpot_ms, point.measured.output_tokens.sum() / point.end_s / serving.topology.gpus


def _uniform(name: str, low: int, high: int) -> dict[str, Any]:
    return {name: (low + high) // 2, f"{name}_stdev": round((high - low) / 12**0.5)}
