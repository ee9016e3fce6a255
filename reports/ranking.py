"""Runs that can be compared, in order of goodput within the SLO: how they stand to each other, and which to deploy."""

from dataclasses import dataclass, field
from functools import cached_property

from reports.differences import swept
from reports.series import Series
from sweeps.accuracy.scores import Score, clearly_under
from sweeps.search.levels import level_of
from sweeps.search.pairing import Pairing, pair
from sweeps.sizing import Sizing
from sweeps.stats.ratio import BETTER, Ratio
from sweeps.telemetry.bottleneck import NONE, Bottleneck

_SETUP = ("model", "engine", "hardware")


@dataclass(frozen=True)
class Ranking:
    members: list[Series]
    """They have points, and share a workload, an SLO and a source."""
    sizing: Sizing
    _pairings: dict[tuple[Series, Series], Pairing | None] = field(default_factory=dict)

    @property
    def per_gpu(self) -> bool:
        return all(series.gpus for series in self.members)

    @property
    def unit(self) -> str:
        return "requests/s per GPU" if self.per_gpu else "requests/s"

    @cached_property
    def obstacle(self) -> str | None:
        """Why there is no winner, whatever the figures."""
        if len(self.members) > 1 and any(series.fact("hardware") == "cpu" for series in self.members):
            return "Workers on a CPU share its cores"
        if not self.per_gpu and any(series.gpus for series in self.members):
            return "Only some have a GPU count (set it with gpus=N)"
        return None

    @cached_property
    def settings(self) -> dict[str, dict[Series, str | None]]:
        """Each run's value of the keys that were varied."""
        table = swept([series.run for series in self.members])
        return {key: dict(zip(self.members, values, strict=True)) for key, values in table.items()}

    def goodput(self, series: Series) -> tuple[float, float, float]:
        """In the ranking's unit, with its low and high."""
        return series.goodput(self.per_gpu)

    def interval(self, series: Series) -> tuple[float, float] | None:
        _, low, high = self.goodput(series)
        return (low, high) if series.best and low < high else None

    @cached_property
    def ordered(self) -> list[Series]:
        return self.members if self.obstacle else sorted(self.members, key=lambda series: -self.goodput(series)[0])

    @cached_property
    def contenders(self) -> list[Series]:
        """Those that can win: they met the SLO, did not fail, and answer as well as their baseline."""
        met = [] if self.obstacle else [series for series in self.ordered if series.best]
        return [series for series in met if not series.failed and not self.inaccuracy(series)]

    def inaccuracy(self, series: Series) -> list[tuple[Score, Score]]:
        """Its scores that lie clearly under those of an aggregated run, with that run's."""
        scored = [each for each in self.ordered if each.aggregated and each.accuracy[0]] if series.accuracy[0] else []
        alike = [each for each in scored if each.fact("model") == series.fact("model")]
        found = (clearly_under(series.accuracy[0], each.accuracy[0]) for each in alike or scored if each is not series)
        return next(filter(None, found), [])

    @property
    def leader(self) -> Series | None:
        return next(iter(self.contenders), None)

    def pairing(self, one: Series, other: Series) -> Pairing | None:
        """None unless both met the SLO."""
        if (one, other) not in self._pairings:
            self._pairings[one, other] = None if self.obstacle else pair(one.curve, other.curve)
        return self._pairings[one, other]

    def against(self, one: Series, other: Series | None) -> Ratio | None:
        if other is one and one.best:
            return Ratio.of(1)
        found = other and self.pairing(one, other)
        return found.ratio(len(self.contenders)) if found else None

    @cached_property
    def unbeaten(self) -> dict[Series, Ratio]:
        """The leader's ratio to each contender that it is not shown to be better than, itself included."""
        ratios = {series: self.against(self.contenders[0], series) for series in self.contenders}
        return {series: ratio for series, ratio in ratios.items() if ratio and ratio.outcome != BETTER}

    @cached_property
    def recommended(self) -> Series | None:
        """The simplest of the leader and those too close to it."""
        return min((each for each, ratio in self.unbeaten.items() if ratio.too_close), key=_intricacy, default=None)

    @cached_property
    def rival(self) -> Series | None:
        """What the recommended run is held against: the other kind's best, an open contest, or the best it beats."""
        if not (chosen := self.recommended):
            return None
        others = [series for series in self.ordered if series is not chosen and series.scored]
        others.sort(key=lambda series: series not in self.contenders)
        if chosen.disaggregated and (baseline := self.baseline_of(chosen)):
            return baseline
        split = [series for series in others if chosen.aggregated and series.disaggregated]
        undecided = [series for series in others if series in self.unbeaten and not self.unbeaten[series].too_close]
        beaten = [series for series in others if series not in self.unbeaten]
        return next(iter(split or undecided or beaten or others), None)

    def baseline_of(self, series: Series) -> Series | None:
        """The strongest aggregated run: of the same model, engine and hardware, if there is one."""
        aggregated = [each for each in self._aggregated if not self.obstacle]
        alike = [each for each in aggregated if all(each.fact(key) == series.fact(key) for key in _SETUP)]
        return next(iter(alike or aggregated), None)

    @cached_property
    def _aggregated(self) -> list[Series]:
        scored = [series for series in self.ordered if series.aggregated and series.scored]
        return sorted(scored, key=lambda series: series not in self.contenders)

    def ratio(self, series: Series) -> float | None:
        """To its baseline."""
        baseline = self.baseline_of(series)
        return self.goodput(series)[0] / self.goodput(baseline)[0] if baseline and baseline.best else None

    @cached_property
    def trace_rate(self) -> float | None:
        return next(filter(None, (series.trace_rate for series in self.members)), None)

    @property
    def target(self) -> float | None:
        return self.sizing.target(self.trace_rate)

    def gpus_needed(self, series: Series) -> int | None:
        """In whole workers; or in whole deployments, where its workers are not known."""
        target, served = self.target, series.capacity.served_req_s
        if not (target and served and series.gpus):
            return None
        copies = Sizing.workers(target, served, {"": 1})[""]
        return series.layout.grown(target, served).gpus or copies * series.gpus

    def cost(self, series: Series) -> float | None:
        """Of a million output tokens of requests that meet the SLO, with the deployment kept at its best load."""
        tokens = series.best and series.best.get("output_tokens_mean")
        return self.sizing.per_million_tokens(series.gpus, series.capacity.goodput_req_s * (tokens or 0))

    @property
    def limit(self) -> tuple[str, Bottleneck] | None:
        """What holds the recommended run back, and a sentence that says so."""
        series = self.recommended or self.ordered[0]
        found = None if self.obstacle or series.failed else series.bottleneck_at(series.limiting_row)
        if not found or found.name == NONE:
            return None
        return f"The bottleneck of {series.label} at {level_of(series.limiting_row)}: {found.name}.", found


def _intricacy(series: Series) -> tuple[bool, int, int]:
    """Disaggregation counts most, then the features that need care, then the size."""
    features = (
        series.fact("config", "engine", "routing") not in (None, "round_robin", "least_loaded", "random"),
        series.fact("config", "model", "kv_dtype") not in (None, "auto"),
        series.fact("config", "model", "quantization") not in (None, "bf16", "fp16"),
        bool(series.fact("config", "model", "speculative", "method")),
    )
    return series.disaggregated, sum(features), series.gpus or 0
