"""What an answer rests on, and what nobody checked."""

import re
from collections.abc import Iterator
from typing import Any

from reports.series import TRANSFER, Series
from reports.wording import listed, load_with_unit, score
from sweeps.search.levels import level_of

_ARRIVALS = {"poisson": "at random (Poisson)", "constant": "evenly, with no bursts", "bursty": "in bursts"}
_NUMBERS = re.compile(r"\d[\d,.]*")
_ASSUMED = re.compile("force=true|clipped|lengthened|guess")
NO_HEADROOM = (
    "The count of GPUs has no headroom for peaks or failures. Each role is grown to the target, in whole workers."
)


def assumptions_of_runs(chosen: Series, members: list[Series], sized: bool = False) -> list[str]:
    config = chosen.fact("config")
    found = list(of_records([series.run.info for series in members]))
    if chosen.layout.teams:
        found += precision(config)
    found += [*clipping(config, chosen.run.info), *_arrivals(chosen), *[NO_HEADROOM] * sized, *_extrapolation(chosen)]
    if scores := chosen.accuracy[0]:
        found.append(f"Its answers score {listed(f'{score(own)} on {own.task}' for own in scores)}.")
    unchecked = [f"the audit {name}" for name in chosen.unverified if name != TRANSFER]
    unchecked += ["the quality of the answers"] * (not scores)
    return found + [f"Not verified: {listed(unchecked, 6)}."] * bool(unchecked)


def of_records(infos: list[dict[str, Any]]) -> Iterator[str]:
    """The warnings of run.json files that the answer depends on."""
    warnings = dict.fromkeys(str(each) for info in infos for each in info.get("warnings") or [])
    yield from (warning for warning in warnings if _ASSUMED.search(warning))
    guessed = any(isinstance(size := info.get("model_size"), dict) and size.get("known") is False for info in infos)
    if guessed and not any("guess" in warning for warning in warnings):
        yield "The model's size is a guess, since pdrun does not know its architecture."


def _extrapolation(series: Series) -> Iterator[str]:
    """Reasons that differ only in a figure are one reason."""
    reasons = {_NUMBERS.sub("", str(each), count=1): str(each) for each in series.fact("error_band_reasons") or []}
    if reasons:
        words = (
            listed(reasons.values(), 3).replace("isl ", "the prompts' length ").replace("osl ", "the replies' length ")
        )
        yield f"The prediction is less sure than most, since {words}."


def precision(config: dict[str, Any]) -> Iterator[str]:
    model = config.get("model") or {}
    if weights := model.get("quantization"):
        kv = model.get("kv_dtype") or "auto"
        cache = "" if kv == "auto" else f", and the KV cache is {str(kv).upper()}"
        yield f"The model's weights are {str(weights).upper()}{cache}."
    if model.get("dummy_weights"):
        yield "The weights were random, so the model's text meant nothing."
    if method := (speculative := model.get("speculative") or {}).get("method"):
        length = speculative.get("accept_length")
        yield f"Decoding is speculative ({method}){f', and is taken to gain {length} tokens a step' if length else ''}."


def clipping(config: dict[str, Any], record: dict[str, Any]) -> Iterator[str]:
    """Of the user's own requests, where the record has no warning that counts them."""
    workload = config.get("workload") or {}
    if (workload.get("trace") or workload.get("prompts")) and "clipped" not in str(record.get("warnings")):
        for key, noun in (("isl_max", "Prompts"), ("osl_max", "Replies")):
            if isinstance(most := workload.get(key), int):
                yield f"{noun} are clipped to at most {most:,} tokens."


def _arrivals(series: Series) -> Iterator[str]:
    level = level_of(series.shown_row)
    if level.speed:
        yield "Today's traffic is the trace's mean rate. More traffic is that trace, bursts and all, sent faster."
    elif not level.open_loop:
        users = load_with_unit(series.shown_row)
        yield f"The load is a closed loop of {users}: a request is sent when one ends. Real traffic has more bursts."
    elif arrival := _ARRIVALS.get(series.fact("config", "load", "arrival")):
        yield f"Requests arrive {arrival}."
