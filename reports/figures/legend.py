"""How each run is told apart in every figure, and what a figure says of where its numbers come from."""

from collections.abc import Iterable
from dataclasses import replace

from reports.comparison import Comparison
from reports.figures.charts import COLOURS, DASHES, PALE, Entry, Line, Look, Mark, look_of
from reports.series import Series


class Legend:
    """The recommended run, its rival and the best have colours. The rest are grey: no eye tells fifty apart."""

    def __init__(self, comparison: Comparison) -> None:
        runs = comparison.with_points
        named = [each for ranking in comparison.rankings for each in (ranking.recommended, ranking.rival) if each]
        chosen = list(dict.fromkeys([*named, *runs]))
        chosen = chosen if len(runs) <= len(COLOURS) else chosen[: len(COLOURS) - 1]
        self.coloured = [series for series in runs if series in chosen]
        self._bounded = comparison.featured  # the intervals of more would hide the curves
        self._others = Entry("others", f"{len(runs) - len(chosen)} other runs", Look(PALE, "o", width=0.8))

    def entry(self, series: Series) -> Entry:
        if series not in self.coloured:
            return self._others
        look = look_of(self.coloured.index(series))
        return Entry(series.key, series.label, replace(look, dashes=DASHES[1 if series.aggregated else 0]))

    def line(self, series: Series, marks: list[Mark]) -> Line:
        marks = marks if series in self._bounded else [replace(mark, interval=None) for mark in marks]
        if series in self.coloured:
            return Line(self.entry(series), marks)
        return Line(self._others, marks, (series.key,), behind=True)


def source_of(runs: Iterable[Series]) -> str:
    sources = {series.source for series in runs}
    return ("partly " if "measured" in sources and len(sources) > 1 else "") + ", ".join(sorted(sources - {"measured"}))
