"""The arguments of `pdrun report`."""

from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path

from engines.problems import BadInput, Problem, refuse_if_any, suggest
from engines.settings import limit_problems, setting
from reports.regression import DEFAULT_TOLERANCE
from sweeps.settings import Slo
from sweeps.sizing import Sizing
from sweeps.store.run_folder import out_problems

USAGE = """pdrun report PATH... [key=value ...]

A path is a run's, multirun's or comparison's folder, a result file of vllm bench serve or aiperf, or a folder that
holds any of those. With one run folder and nothing else, rebuilds its report. Otherwise makes a comparison in a new
folder, and leaves the runs' own as they are.

slo=NAME                               score under this preset; default: the first run's SLO
slo.ttft_ms= slo.tpot_ms= slo.attainment=
sizing.rate= sizing.gpu_hour_price=    also give the GPUs for so many requests/s, and the cost of a million tokens
baseline=PATH [tolerance=0.05]         exit with status 4 if the runs are worse than that one
gpus=N                                 behind the server that another tool measured
out=DIR                                the comparison's folder"""
_GROUPS = {"slo": Slo, "sizing": Sizing}
_NUMBERS = [*(f"{group}.{spec.name}" for group, kind in _GROUPS.items() for spec in fields(kind)), "tolerance", "gpus"]
_TEXTS = ["slo", "baseline", "out"]


@dataclass
class Options:
    paths: list[Path]
    baseline: Path | None = None
    out: str | None = None
    tolerance: float = setting(DEFAULT_TOLERANCE, at_least=0, at_most=1)
    gpus: int | None = setting(None, at_least=1, at_most=10**6)
    slo: dict[str, float] = field(default_factory=dict)
    sizing: dict[str, float] = field(default_factory=dict)
    """These two hold only what was given."""

    @property
    def only_paths(self) -> bool:
        return self == Options(self.paths)


def parse(argv: list[str]) -> Options:
    paths = [word for word in argv if "=" not in word or Path(word).exists()]
    given = dict(word.lstrip("+").split("=", 1) for word in argv if word not in paths)
    if not paths:
        raise BadInput(Problem("report", "no run folder was given.", USAGE.splitlines()[0]))
    keys = [*_NUMBERS, *_TEXTS]
    refuse_if_any(Problem(key, "pdrun report has no such key.", suggest(key, keys)) for key in given if key not in keys)
    refuse_if_any(Problem(key, "it is empty.", "give a value, or remove it.") for key in given if not given[key])
    numbers = {key: _number(key, value) for key, value in given.items() if key in _NUMBERS}

    def group(name: str) -> dict[str, float]:
        return {key.partition(".")[2]: value for key, value in numbers.items() if key.startswith(f"{name}.")}

    options = Options(
        paths=[Path(path).expanduser() for path in paths],
        baseline=Path(given["baseline"]).expanduser() if "baseline" in given else None,
        out=str(Path(given["out"]).expanduser()) if "out" in given else None,
        tolerance=numbers.get("tolerance", DEFAULT_TOLERANCE),
        gpus=int(numbers["gpus"]) if "gpus" in numbers else None,
        slo=(_preset(given["slo"]) if "slo" in given else {}) | group("slo"),
        sizing=group("sizing"),
    )
    problems = [*limit_problems(options), *out_problems(options.out)]
    problems += limit_problems(replace(Slo(), **options.slo), "slo.")
    problems += limit_problems(Sizing(**options.sizing), "sizing.")
    if "tolerance" in given and not options.baseline:
        problems.append(Problem("tolerance", "it belongs to a baseline, and there is none.", "add baseline=PATH."))
    refuse_if_any(problems)
    return options


def _number(key: str, text: str) -> float:
    share = key in ("tolerance", "slo.attainment") and text.endswith("%")
    try:
        return int(text) if key == "gpus" else float(text[:-1]) / 100 if share else float(text)
    except ValueError:
        kind, fix = (
            ("a whole number", "give one.") if key == "gpus" else ("a number", "give one, with a point for decimals.")
        )
        raise BadInput(Problem(key, f"'{text}' is not {kind}.", fix)) from None


def _preset(name: str) -> dict[str, float]:
    """Through Hydra, so that the user's own conf/slo/ counts."""
    from omegaconf import OmegaConf

    from orchestrator.config.compose import Composer

    _, [(_, config)] = Composer([f"slo={name}"]).jobs()
    slo = OmegaConf.to_object(config.slo)
    assert isinstance(slo, Slo)
    return asdict(slo)
