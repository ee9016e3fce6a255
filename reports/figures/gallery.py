"""Which figures a report has. Their number does not grow with the number of runs."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from reports.comparison import Comparison
from reports.figures.against_load import latency_charts, throughput_charts
from reports.figures.charts import BarChart, LineChart
from reports.figures.drawing import Drawing, draw
from reports.figures.legend import Legend
from reports.figures.timelines import timeline_charts
from reports.figures.within_points import breakdown_chart, distribution_charts
from sweeps.stats.metrics import PERCENTILES
from sweeps.store.telemetry_file import load_telemetry


@dataclass
class Gallery:
    sections: dict[str, dict[str, list[Drawing]]] = field(default_factory=dict)
    """By section and tab. The first tab is the one that is open."""

    @classmethod
    def of(cls, comparison: Comparison, legend: Legend) -> "Gallery":
        gallery, runs = cls(), comparison.with_points
        if not runs:
            return gallery
        gallery._add("throughput", "", throughput_charts(comparison, legend))
        nearest_slo_first = sorted(PERCENTILES, key=lambda level: abs(level - 100 * runs[0].run.slo.attainment))
        for level in nearest_slo_first if len(runs) > 1 else [None]:
            gallery._add("latency", f"p{level}", latency_charts(comparison, legend, level))
        gallery._add("distributions", "", distribution_charts(runs, legend))
        gallery._add("breakdown", "", [breakdown_chart(runs)])
        for place, series in enumerate(comparison.featured):
            if not series.telemetry_problem:
                telemetry, suffix = load_telemetry(series.run.folder), f"-{place + 1}" * bool(place)
                gallery._add("timelines", series.label, timeline_charts(series, telemetry, suffix))
        return gallery

    def _add(self, section: str, tab: str, charts: Iterable[LineChart | BarChart]) -> None:
        if drawings := [draw(chart) for chart in charts if not chart.empty]:
            self.sections.setdefault(section, {})[tab] = drawings

    @property
    def drawings(self) -> list[Drawing]:
        return [drawing for tabs in self.sections.values() for drawings in tabs.values() for drawing in drawings]
