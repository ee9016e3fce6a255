"""The commands that an answer suggests, made from the command lines of its runs."""

import math
import shlex
from typing import Any

from engines.hardware import USUAL_GPUS_PER_NODE
from reports.answer.answer import Command
from reports.ranking import Ranking
from reports.series import Series
from sweeps.search.levels import level_of
from sweeps.search.pairing import Pairing
from sweeps.settings import lengthening_for
from sweeps.stats.ratio import UNKNOWN

STARTUP_MINUTES, SEARCH_POINTS = 5, 6
LONGER = (1, 2, 3, 4, 6, 10)
SIZES = ("requests", "duration_s")
_ONLY_FOR_SWEEPS = ("workload", "load", "slo", "sizing", "telemetry", "profile", "accuracy", "plan", "name", "note")
_NOT_FOR_SERVE = (*_ONLY_FOR_SWEEPS, "launcher.time_min", "launcher.detach", "launcher.parallel_jobs")
_NEVER = ("out", "dry_run", "launcher.nodes")


def deploy(series: Series) -> Command | None:
    """With the context that was measured: serve's default is the model's longest, which may not fit."""
    if (words := _words(series, on_gpus=True)) is None:
        return None
    words = _with(_without(words, *_NOT_FOR_SERVE), {"model.max_len": series.fact("config", "model", "max_len")})
    return Command("To deploy it", [shlex.join(["pdrun", "serve", *words])])


def settle(ranking: Ranking, chosen: Series, rival: Series | None, undecided: bool) -> Command | None:
    """The cheapest run that confirms a prediction, or that should decide between two measured runs."""
    runs = [series for series in (chosen, rival) if series]
    predicted, pairing = chosen.source == "predicted", rival and ranking.pairing(chosen, rival)
    longer = 1 if predicted else _longer(pairing) if undecided and pairing else None
    lines = [_words(series, on_gpus=predicted) for series in runs]
    if not longer or None in lines:
        return None
    search = _search(chosen, longer)
    commands = _together([_with(_without(words or [], "name"), search) for words in lines])
    title = "To settle it" if undecided else "To confirm it"
    minutes = [STARTUP_MINUTES + SEARCH_POINTS * _point_s(series, longer) / 60 for series in runs]
    cost = sum(own * (series.gpus or 0) for own, series in zip(minutes, runs, strict=True))
    return Command(title, commands, f"about {float(f'{cost:.2g}'):,.0f} GPU-minutes" if cost else "")


def _point_s(series: Series, longer: int) -> float:
    """Left to itself, a search may lengthen the points of what was a list of loads."""
    row, load = series.shown_row, series.fact("config", "load")
    repeats, sized = len(row["points"]), longer > 1 or row["speed"] or any(map(load.get, ("search", *SIZES)))
    factor = longer if sized else lengthening_for(row["requests"] / repeats)
    return float(row["duration_s"] / repeats * factor)


def _longer(pairing: Pairing) -> int | None:
    """How many times as long the points of a search must be. None if launches differ by more than the two do."""
    return next((factor for factor in LONGER if pairing.after(factor).outcome != UNKNOWN), None)


def _search(series: Series, longer: int) -> dict[str, Any]:
    """From the load that it is known to carry."""
    load, level = series.fact("config", "load"), level_of(series.shown_row)
    kind = "speed" if level.speed else "rate" if level.rate else "concurrency"
    keys: dict[str, Any] = {"search": "true", kind: f"[{level.amount:g}]"}
    if longer > 1:
        usual = {"speed": "repeats", "rate": "seconds_per_rate", "concurrency": "requests_per_user"}[kind]
        size = next((key for key in SIZES if load.get(key)), usual)
        keys |= {key: math.ceil(load[key] * longer) for key in (size, "timeout_s", "search_requests") if load.get(key)}
    return {f"load.{key}": value for key, value in keys.items()}


def _together(lines: list[list[str]]) -> list[str]:
    """One multirun, if the two differ in one plain value. Otherwise a sweep would run every mixture of them."""
    if len(lines) == 1:
        return [shlex.join(["pdrun", *lines[0]])]
    own = [[word for word in one if word not in other] for one, other in (lines, lines[::-1])]
    if all(len(words) == 1 for words in own):
        (key, first), (other_key, second) = (words[0].partition("=")[::2] for words in own)
        if key == other_key and not set(first + second) & set(",[]{}'\" "):
            return [shlex.join(["pdrun", "-m", *_with(lines[0], {key: f"{first},{second}"})])]
    folders = ["runs/first", "runs/second"]
    runs = [shlex.join(["pdrun", *words, f"out={out}"]) for words, out in zip(lines, folders, strict=True)]
    return [*runs, shlex.join(["pdrun", "report", *folders])]


def _words(series: Series, on_gpus: bool) -> list[str] | None:
    """The overrides that launch it again, on_gpus with a real engine. None if pdrun did not launch it from any."""
    try:
        program, *words = shlex.split(str(series.fact("command")))
    except ValueError:
        return None
    words = words[1:] if words[:1] == ["predict"] else words
    other_command = words and "=" not in words[0] and not words[0].startswith("-")
    if program != "pdrun" or other_command or series.fact("config", "endpoint") or not series.layout.teams:
        return None
    config, added = series.fact("config"), {}
    if on_gpus and series.source != "measured":
        added = {"hardware": series.fact("hardware")} if "hardware" not in map(_key, words) else {}
        added["engine"] = "vllm" if series.fact("engine") == "sim" else series.fact("engine")
        node_size = config["hardware"].get("gpus_per_node") or USUAL_GPUS_PER_NODE
        if (series.gpus or 0) > node_size:
            added["launcher"] = None if "launcher" in map(_key, words) else "slurm"
    return _with(_without(words, *_NEVER), added)


def _key(word: str) -> str:
    return word.lstrip("+~").partition("=")[0]


def _without(words: list[str], *groups: str) -> list[str]:
    return [word for word in words if not f"{_key(word)}.".startswith(tuple(f"{group}." for group in groups))]


def _with(words: list[str], values: dict[str, Any]) -> list[str]:
    values = {key: value for key, value in values.items() if value is not None}
    return [*(word for word in words if _key(word) not in values), *(f"{key}={value}" for key, value in values.items())]
