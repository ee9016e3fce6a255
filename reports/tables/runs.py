"""The tables that compare runs."""

from dataclasses import replace

from reports.comparison import Comparison
from reports.differences import differences
from reports.effects import MATTERED, effects
from reports.ranking import Ranking
from reports.regression import SAME, WORSE, Verdict
from reports.series import Series
from reports.tables.table import TOLD, Cell, Row, Table, amount, load, name_of, setting, told, words
from reports.wording import chance, change, exact, outcome, score, short_key, times
from sweeps.stats.ratio import UNKNOWN
from sweeps.telemetry.bottleneck import NONE

MAX_SETTING_COLUMNS, MAX_SCORE_COLUMNS, MAX_RUNS_AS_COLUMNS = 4, 2, 4


def ranking_table(ranking: Ranking) -> Table:
    """Each run's result, beside the settings that were varied. Any further ones are under What differs."""
    keys = [key for key in ranking.settings if key not in ("topology", "name")][:MAX_SETTING_COLUMNS]
    metrics = [(own.task, own.metric) for series in ranking.ordered for own in series.accuracy[0]]
    metrics = list(dict.fromkeys(metrics))[:MAX_SCORE_COLUMNS]
    table = Table(["Run", f"Goodput{' per GPU' * ranking.per_gpu}\nreq/s", "Against\nthe leader", "Ratio to\nbaseline"])
    table.headers.extend([*(f"{task}\n{metric}" for task, metric in metrics), *map(_heading, keys)])
    table.headers.extend([f"GPUs for\n{exact(round(ranking.target or 0, 2))} req/s", "Cost per\n1M tokens"])
    mixed = any(series.disaggregated for series in ranking.members)
    baseline = mixed and ranking.recommended and ranking.baseline_of(ranking.recommended)
    for series in ranking.ordered:
        notes = ["recommended"] * (series is ranking.recommended) + ["baseline"] * (series is baseline)
        goodput = amount(ranking.goodput(series)[0], ranking.interval(series))
        scores = {(own.task, own.metric): Cell(score(own), own.value) for own in series.accuracy[0]}
        cells = [
            replace(name_of(series), note=", ".join(notes)),
            goodput if series.best else Cell(series.shortfall, 0, style="thin"),
            _standing(ranking, series),
            _to_baseline(ranking, series) if mixed else Cell("-"),
            *(scores.get(metric, Cell("-")) for metric in metrics),
            *(setting(ranking.settings[key][series]) for key in keys),
            amount(ranking.gpus_needed(series)),
            amount(ranking.cost(series)),
        ]
        table.rows.append(Row(cells, "best" if series is ranking.recommended else "", series))
    return table.without_empty_columns()


def _heading(key: str) -> str:
    """It may break between its words."""
    return short_key(key).replace("_", "_\u200b").replace(".", ".\u200b")


def _standing(ranking: Ranking, series: Series) -> Cell:
    if series.failed or ranking.inaccuracy(series):
        return words("failed" if series.failed else "less accurate", "whole bad")
    if series is ranking.leader:
        return Cell("leader", 1, style="text")
    if not (ratio := ranking.against(series, ranking.leader)):
        return words("-")
    odds = f"{chance(ratio.chance)} that it is ahead" if ratio.outcome == UNKNOWN else ""
    return Cell(outcome(ratio), ratio.value, style="text whole", note=odds)


def _to_baseline(ranking: Ranking, series: Series) -> Cell:
    baseline = ranking.baseline_of(series)
    if not (ratio := ranking.against(series, baseline)):
        return Cell("-")
    span = "" if series is baseline else f"{times(ratio.low)} to {times(ratio.high)}"
    return Cell(f"{ratio.value:.2f}x", ratio.value, note=span)


def best_load_table(ranking: Ranking) -> Table:
    per_gpu = " per GPU" * ranking.per_gpu
    table = Table(
        ["Run", "GPUs", "Best load", "Serves up\nto req/s", f"Tokens/s\n{per_gpu}", "TTFT p90\nms", "TPOT p90\nms"]
    )
    table.headers.extend([*TOLD.values(), "Limited by"])
    for series in ranking.ordered:
        best, found = series.best or {}, series.bottleneck_at(series.limiting_row)
        figures = [f"output_tok_s{'_per_gpu' * ranking.per_gpu}", "ttft_ms_p90", "tpot_ms_p90"]
        cells = [name_of(series), amount(series.gpus), load(best) if best else words("-")]
        cells += [amount(series.capacity.served_req_s or None), *(amount(best.get(name)) for name in figures)]
        cells += [*told(best), words(found.name if found and found.name != NONE else "-")]
        table.rows.append(Row(cells, "best" if series is ranking.recommended else "", series))
    return table.without_empty_columns()


def effect_table(ranking: Ranking) -> Table:
    table = Table(["Setting", "Effect on\ngoodput", "Verdict", "Value", "Against", "Pairs", "Range over\nthe pairs"])
    for effect in effects(ranking):
        ratio, seen = effect.ratio, [pairing.value for pairing in effect.pairs]
        decisive = f"decides the SLO in {abs(effect.decisive)} more" if effect.decisive else ""
        cells = [
            words(_heading(effect.key), "code"),
            Cell(change(ratio.value), ratio.value, note=f"{change(ratio.low)} to {change(ratio.high)}")
            if ratio
            else Cell("-"),
            words(effect.outcome, "strong" if effect.outcome == MATTERED else ""),
            setting(effect.value),
            setting(effect.reference),
            replace(amount(len(seen)), note=decisive),
            Cell(f"{change(min(seen))} to {change(max(seen))}", max(seen) / min(seen)) if len(seen) > 1 else Cell("-"),
        ]
        table.rows.append(Row(cells))
    return table.without_empty_columns()


def difference_tables(comparison: Comparison) -> list[Table]:
    """With each run's result. A row for each run where they are many, so that the table grows downwards."""
    runs = [series for series in comparison.series if series.fact("config", "model")]
    columns = {key: list(map(setting, values)) for key, values in differences([series.run for series in runs]).items()}
    goodputs = [amount(series.goodput(comparison.per_gpu)[0] if series.best else None) for series in runs]
    result = f"Goodput{' per GPU' * comparison.per_gpu}"
    if not columns:
        return []
    if len(runs) <= MAX_RUNS_AS_COLUMNS:
        rows = [Row([words(_heading(key), "code"), *cells]) for key, cells in columns.items()]
        total = Row([words(result), *(words(cell.text) for cell in goodputs)])
        return [Table(["Setting", *(series.label for series in runs)], rows, total)]
    rows = [
        Row([name_of(series), goodput, *cells])
        for series, goodput, *cells in zip(runs, goodputs, *columns.values(), strict=True)
    ]
    return Table(["Run", result, *map(_heading, columns)], rows).in_parts(repeated=2, most=6)


def gate_table(verdict: Verdict) -> Table:
    """Regressions first."""
    table = Table(["Where", "Figure", "Baseline", "Now", "Change", "Verdict"])
    for check in sorted(verdict.checks, key=lambda check: (check.outcome != WORSE, check.outcome == SAME)):
        span = "" if check.low is None or check.high is None else f"{change(1 + check.low)} to {change(1 + check.high)}"
        moved = Cell("-" if check.change is None else f"{check.change:+.1%}", check.change, note=span)
        cells = [words(check.where), words(check.figure), amount(check.before), amount(check.after), moved]
        table.rows.append(Row([*cells, words(check.outcome)], "invalid" if check.outcome == WORSE else ""))
    return table
