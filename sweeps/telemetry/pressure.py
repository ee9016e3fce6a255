"""How full each stage was during a point: the figures that the bottleneck rules go by."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from engines.problems import BadInput
from sweeps.search.levels import meets_slo
from sweeps.store.results import Point, Run
from sweeps.store.telemetry_file import SCHEMA, load_telemetry
from sweeps.telemetry.breakdown import Breakdown, mean_ms, total, ttft_breakdown

LIMITED = {"ttft_ms": "TTFT", "tpot_ms": "TPOT"}
FULL_POOL = 0.95
MIN_UNSET_BATCH_LIMIT = 32
"""No engine's default is smaller, so a batch that levels off below this does so for another reason."""
NEARLY_ALL_USERS = 0.9


@dataclass(frozen=True)
class Pressure:
    run: Run
    point: Point
    breakdown: Breakdown

    @classmethod
    def at(cls, run: Run, point: Point) -> "Pressure | None":
        breakdown = ttft_breakdown(point)
        return cls(run, point, breakdown) if breakdown and point.figures.get("duration_s") else None

    @property
    def config(self) -> Any:
        return self.run.info["config"]

    @property
    def on_cpu(self) -> bool:
        return bool(self.config["hardware"]["kind"] == "cpu")

    @property
    def roles(self) -> tuple[str, ...]:
        return ("agg",) if "agg" in self.point.counters else ("prefill", "decode")

    @property
    def reader(self) -> str:
        """The role that computes the prompts."""
        return self.roles[0]

    @property
    def generator(self) -> str:
        return self.roles[-1]

    @property
    def requests(self) -> int:
        return int(self.point.figures["requests"])

    @property
    def duration_s(self) -> float:
        return float(self.point.figures["duration_s"])

    @property
    def step_ms(self) -> float:
        return float(self.point.figures["tpot_ms_mean"] or 0)

    @property
    def generation_ms(self) -> float:
        return float(self.point.figures["e2e_ms_mean"] - self.breakdown.ttft_ms)

    @property
    def prefill_wait_ms(self) -> float:
        return self.ms("prefill intake", "prefill queue")

    @property
    def generator_wait_ms(self) -> float:
        return self.ms("decode queue" if self.generator == "decode" else "prefill queue") + self._untimed_wait_ms

    @property
    def outside_ms(self) -> float:
        """The part of TTFT that passed at no worker."""
        return self.breakdown.unexplained_ms + self.ms("client", "router") - self._untimed_wait_ms

    @property
    def _untimed_wait_ms(self) -> float:
        """An engine whose timer misses the wait for KV blocks still shows it in its queue's length."""
        role = self.generator
        waiting = self._gauges[self._gauges.role == role].waiting_for_kv.mean()
        if self.total(role, "admission_count") or pd.isna(waiting):
            return 0.0
        return float(waiting) * self.workers(role) * self.duration_s * 1000 / self.requests

    @cached_property
    def _latencies(self) -> pd.DataFrame:
        if meets_slo(self.point.figures, self.run.slo):
            return pd.DataFrame(columns=list(LIMITED), dtype=float)
        return self.run.measured(self.point.figures["point"], list(LIMITED))

    @cached_property
    def misses(self) -> dict[str, float]:
        """Where the SLO was missed, the share of the requests over each of its limits."""
        over = {name: self._latencies[name] > getattr(self.run.slo, name) for name in LIMITED}
        return {name: float(own.sum() / self.requests) for name, own in over.items()}

    @property
    def misses_only_tpot(self) -> bool:
        """TTFT by itself would have met the SLO."""
        return self.misses["tpot_ms"] > self.misses["ttft_ms"] <= 1 - self.run.slo.attainment + 1e-9

    @property
    def slow_tpot_ms(self) -> float:
        """The median of those over the limit."""
        return self._median_over("tpot_ms")

    def _median_over(self, latency: str) -> float:
        values = self._latencies[latency]
        return float(values[values > getattr(self.run.slo, latency)].median())

    def over_limit(self, latency: str) -> str:
        return (
            f"{self.misses[latency]:.0%} of the requests had a {LIMITED[latency]} over the SLO's "
            f"{getattr(self.run.slo, latency):g} ms (typically {self._median_over(latency):,.1f})"
        )

    def settings(self, role: str) -> Any:
        return self.config["topology"][role]

    def workers(self, role: str) -> int:
        return max(1, int(self.settings(role)["workers"]))

    def total(self, role: str, counter: str) -> float:
        return total(self.point.counters, role, counter)

    def ms(self, *terms: str) -> float:
        return sum(self.breakdown.terms_ms.get(term, 0) for term in terms)

    def part_of_ttft(self, ms: float) -> str:
        return f"{ms:,.0f} ms ({ms / self.breakdown.ttft_ms:.0%} of TTFT)"

    def is_long(self, wait_ms: float, share_of_ttft: float, steps: float = 0) -> bool:
        return wait_ms >= max(share_of_ttft * self.breakdown.ttft_ms, steps * self.step_ms)

    def at_once(self, role: str, stay_ms: float) -> float:
        """How many requests a scheduler of that role had in a stage on average, by Little's law."""
        schedulers = self.workers(role) * int(self.settings(role)["dp"])
        return self.requests * stay_ms / 1000 / self.duration_s / schedulers

    def wait_ms_by_worker(self, role: str) -> dict[str, float]:
        waits = {
            name: mean_ms({role: {name: own}}, role, "admission" if "admission_s" in own else "queue")
            for name, own in self.point.counters.get(role, {}).items()
        }
        return {name: wait for name, wait in waits.items() if wait is not None}

    def full_batch(self, role: str) -> tuple[int, float] | None:
        """The batch's limit, and the share of the samples with a queue in which it was reached."""
        queued, settings = self._queued(role), self.settings(role)
        if queued.empty:
            return None
        lanes, limit = settings["dp"], settings["max_num_seqs"]
        if limit is None:  # the engine's default shows as a ceiling, while the pool still has room
            limit = round(queued.running.max() / lanes)
            if limit < MIN_UNSET_BATCH_LIMIT or (queued.kv_usage >= FULL_POOL).mean() > 0.5:
                return None
            if self.batches_hold_all_users(role):
                return None
        return limit, float((queued.running >= lanes * (limit - limit // 32)).mean())

    def batches_hold_all_users(self, role: str) -> bool:
        """They then level off for want of users, and a request waits only for steps to end."""
        users, queued = self.point.figures.get("concurrency"), self._queued(role)
        return bool(users and queued.running.max() * self.workers(role) >= NEARLY_ALL_USERS * users)

    def full_pool_share(self, role: str) -> float:
        """Of the samples with a queue, those in which one more request of the usual size would not have fitted."""
        queued = self._queued(role)
        if queued.empty:
            return 0.0
        held = queued.running + queued.transferring.fillna(0) + queued.waiting_for_batch.fillna(0)
        with_another = queued.kv_usage * (1 + 1 / held.clip(lower=1))
        return float(((queued.kv_usage >= FULL_POOL) | (with_another > 1)).mean())

    @property
    def decode_awaits_prefill(self) -> bool:
        """Most of its pool is reserved for prompts that are still at prefill, as when both get a request at once."""
        queued = self._queued("decode")
        reserved = queued.transferring.mean()
        return bool(
            reserved > queued.running.mean() and self.prefill_wait_ms + self.ms("prefill") > self.ms("transfer")
        )

    def _queued(self, role: str) -> pd.DataFrame:
        """The role's samples in which a request waited for something other than its transfer."""
        gauges = self._gauges
        return gauges[(gauges.role == role) & (gauges.waiting > gauges.transferring.fillna(0))]

    @property
    def router_cores(self) -> float:
        cores = self._rows[(self._rows.role == "router") & (self._rows.metric == "cpu_cores")].value
        return float(cores.mean()) if len(cores) else 0.0

    @cached_property
    def _rows(self) -> pd.DataFrame:
        try:
            return load_telemetry(self.run.folder, self.point.figures["point"])
        except BadInput:  # the report says so; the counters still tell most
            return SCHEMA.empty_table().to_pandas()

    @cached_property
    def _gauges(self) -> pd.DataFrame:
        names = ["waiting", "running", "kv_usage", "waiting_for_kv", "transferring", "waiting_for_batch"]
        wide = self._rows.groupby(["role", "worker", "time_s", "metric"], observed=True).value.mean().unstack()
        wide.columns = list(wide.columns)
        return wide.reindex(columns=names).astype(float).reset_index().dropna(subset=["running"])
