"""What a page says of its question before the answer: the model, the machine, the traffic and the SLO."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines.plurals import counted
from reports.comparison import Comparison
from reports.differences import name_of
from reports.series import Series
from reports.wording import listed, load_with_unit, shorten
from sweeps.settings import Slo
from sweeps.store.run_folder import reading

_ENGINES = {"sim": "the simulator", "vllm": "vLLM", "sglang": "SGLang", "dynamo": "Dynamo", "trtllm": "TensorRT-LLM"}
_SLO_GLOSS = "This is the speed promised to users: TTFT is the wait for the first token, and TPOT for each later one."


@dataclass(frozen=True)
class Heading:
    title: str
    facts: dict[str, str]

    @classmethod
    def of(cls, comparison: Comparison) -> "Heading":
        infos = [comparison.info, *(series.run.info for series in comparison.series)]
        planned = comparison.info.get("plan", {}).get("config", {})

        def named(key: str) -> str:
            values = comparison.distinct(key) or [planned.get(key, {}).get("name")]
            return shorten(listed(map(str, filter(None, values)), 3), 120)

        def shared(key: str) -> str:
            given = {name_of(info, key) for info in infos[1:]} or {str(planned.get(key) or "")}
            return name_of(comparison.info, key) or (given.pop() if len(given) == 1 else "")

        engine, hardware = _ENGINES.get(named("engine"), named("engine")), named("hardware")
        server = listed(map(str, comparison.distinct("config", "endpoint")), 3)
        subject = named("model") + f" on {hardware.upper() if len(hardware) <= 6 else hardware}" * bool(hardware)
        subject += f", with {engine}" * (engine not in ("", "endpoint"))
        facts = {"Note": shared("note"), "Setup": subject if shared("name") else "", "Server": server}
        facts |= _question(comparison, planned)
        return cls(shared("name") or subject or "pdrun", {name: text for name, text in facts.items() if text})


def _question(comparison: Comparison, planned: dict[str, Any]) -> dict[str, str]:
    """Runs that differ in these say so beside their own answers."""
    if runs := comparison.featured:
        traffic = "" if "workloads" in comparison.mismatches else _traffic(runs[0], comparison)
        return {"Traffic": traffic, "SLO": "" if "SLOs" in comparison.mismatches else _slo(runs[0].run.slo)}
    if not comparison.plan or not planned:
        return {"Traffic": listed(map(str, comparison.distinct("workload")), 2)}
    with reading(Path("run.json")):
        return {"Traffic": str(comparison.plan.get("workload") or ""), "SLO": _slo(Slo(**planned["slo"]))}


def _traffic(series: Series, comparison: Comparison) -> str:
    """The requests that ran. A point sends only a part of a file, and each load another part."""
    row, workload = series.shown_row, series.fact("config", "workload") or {}
    points = [point.figures for each in comparison.with_points for point in each.run.points]
    total = f"{counted(sum(each['requests'] for each in points), 'request')} in {counted(len(points), 'load point')}"
    if not (file := workload.get("trace") or workload.get("prompts")):
        return f"{series.fact('workload')}; {total}" if series.fact("workload") else total
    lengths = f"{row['input_tokens_mean'] or 0:,.0f} tokens in and {row['output_tokens_mean'] or 0:,.0f} out"
    sent = f"{counted(row['requests'], 'request')} of {Path(str(file)).name} at {load_with_unit(row)}"
    return f"{sent}, with {lengths} on average; {total}"


def _slo(slo: Slo) -> str:
    return f"{slo.summary}. {_SLO_GLOSS}"
