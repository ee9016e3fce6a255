"""The arguments of `pdrun report`."""

import os
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from engines.problems import Problem, refuse_if_any
from engines.settings import limit_problems, setting
from orchestrator.commands.options import Parser, parse_options, share, split_arguments, switch
from reports.regression import DEFAULT_TOLERANCE
from sweeps.settings import Slo
from sweeps.sizing import Sizing
from sweeps.store.run_folder import out_problems

USAGE = """pdrun report PATH... [key=value ...]

A path is a run's, multirun's or comparison's folder, another load generator's result file, or a folder that holds
any of those. With one run folder and nothing else, rebuilds its report. Otherwise makes a comparison in a new folder,
and leaves the runs' own as they are.

slo=NAME                               score under this preset; default: the first run's SLO
slo.ttft_ms= slo.tpot_ms= slo.attainment= slo.joint=
sizing.rate= or sizing.multiple=       also give the GPUs for so many requests/s, or times the trace's rate
sizing.gpu_hour_price=                 also give the cost of a million tokens
baseline=PATH [tolerance=0.05]         exit with status 4 if the runs are worse than that one, and write
                                       gate.json and junit.xml
gpus=N                                 the GPUs of the server that another tool measured
out=DIR                                the comparison's folder"""
OPTIONS: dict[str, Parser] = {
    **{"slo": str, "slo.ttft_ms": float, "slo.tpot_ms": float, "slo.attainment": share, "slo.joint": switch},
    **{f"sizing.{spec.name}": float for spec in fields(Sizing)},
    **{"baseline": lambda text: Path(text).expanduser(), "tolerance": share, "gpus": int, "out": os.path.expanduser},
}


@dataclass
class Options:
    paths: list[Path]
    baseline: Path | None = None
    out: str | None = None
    tolerance: float = setting(DEFAULT_TOLERANCE, at_least=0, at_most=1)
    gpus: int | None = setting(None, at_least=1, at_most=10**6)
    slo: dict[str, Any] = field(default_factory=dict)
    sizing: dict[str, float] = field(default_factory=dict)
    """These two hold only what was given."""


def parse(argv: list[str]) -> Options:
    paths, texts = split_arguments(argv, USAGE)
    given = parse_options(texts, OPTIONS)

    def group(name: str) -> dict[str, float]:
        return {key.partition(".")[2]: given.pop(key) for key in list(given) if key.startswith(f"{name}.")}

    slo = (_preset(given.pop("slo")) if "slo" in given else {}) | group("slo")
    sizing = group("sizing")
    options = Options(paths, slo=slo, sizing=sizing, **given)
    problems = [*limit_problems(options), *out_problems(options.out)]
    problems += limit_problems(replace(Slo(), **options.slo), "slo.")
    problems += limit_problems(Sizing(**options.sizing), "sizing.")
    if "tolerance" in given and not options.baseline:
        problems.append(Problem("tolerance", "it belongs to a baseline, and there is none.", "add baseline=PATH."))
    refuse_if_any(problems)
    return options


def _preset(name: str) -> dict[str, float]:
    from orchestrator.config.compose import compose_group

    return asdict(compose_group("slo", [f"slo={name}"]))
