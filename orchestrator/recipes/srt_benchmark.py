"""The `benchmark` of an srt-slurm recipe, as pdrun's workload and load."""

import math
import re
from pathlib import Path

from orchestrator.recipes.document import Section
from orchestrator.recipes.recipe import Recipe
from sweeps.datasets.text import shown
from sweeps.settings import MAX_TOKENS, MAX_USERS

SLOWEST_TOKEN_S = 0.2
SHORTEST_TIMEOUT_S = 1800
ACCURACY_TASKS = {"gsm8k": "gsm8k", "gsm8k-bench": "gsm8k", "gpqa": "gpqa_diamond_cot_zeroshot", "mmlu": "mmlu"}
_ACCURACY_KEYS = {
    "num_examples": "limit",
    "num_shots": "num_fewshot",
    "num_threads": "concurrency",
    "max_tokens": "gen_kwargs.max_gen_toks",
}


def read_benchmark(benchmark: Section, recipe: Recipe) -> None:
    kind, settings = benchmark.text("type", "manual").lower(), recipe.settings
    users = _concurrencies(benchmark)
    settings["load.concurrency"] = users or None
    for key, name in (("slo.ttft_ms", "ttft_threshold_ms"), ("slo.tpot_ms", "itl_threshold_ms")):
        settings[key] = benchmark.number(name, 1, most=1e9) if name in benchmark else None
    if kind == "sa-bench" and benchmark.text("dataset_name", "random") == "random":
        _read_sa_bench(benchmark, recipe, users)
    elif Path(trace := benchmark.text("trace_file") or "/").is_file():
        settings["workload.trace"] = trace
    elif kind in ACCURACY_TASKS:
        _read_accuracy(benchmark, recipe, kind)
    elif "agentic" in benchmark.text("command"):
        settings["workload"] = "agent"
        fix = "set workload.trace to the traces and load.concurrency to the sessions; until then they are synthetic"
        recipe.left_out.append(f"benchmark.command: the script that replays agents' traces is not run; {fix}.")
    elif kind != "manual":
        fix = "set workload.trace to its trace, or workload.isl and workload.osl; until then the workload is pdrun's"
        recipe.left_out.append(f"benchmark.type: pdrun does not run {shown(kind)}; {fix}.")


def _read_accuracy(benchmark: Section, recipe: Recipe, kind: str) -> None:
    recipe.settings["accuracy.tasks"] = [ACCURACY_TASKS[kind]]
    for name, key in _ACCURACY_KEYS.items():
        recipe.settings[f"accuracy.{key}"] = benchmark.count(name, most=MAX_TOKENS) if name in benchmark else None
    recipe.left_out.append(f"benchmark.type: lm-evaluation-harness scores {kind} after a sweep, with its own prompts.")


def _concurrencies(benchmark: Section) -> list[int]:
    key = "concurrencies" if "concurrencies" in benchmark else "concurrency"
    given = benchmark.get(key)
    words = list(map(str, given)) if isinstance(given, list) else re.split(r"\s*x\s*", benchmark.text(key).lower())
    if given is not None and not all(re.fullmatch("[0-9]{1,6}", word) and 0 < int(word) <= MAX_USERS for word in words):
        fix = f"write it like 4x16x64 or [4, 16, 64], with 1 to {MAX_USERS:,} in each."
        raise benchmark.bad(key, f"{shown(given)} is not a list of numbers of users.", fix)
    return list(dict.fromkeys(map(int, filter(None, words))))


def _read_sa_bench(benchmark: Section, recipe: Recipe, users: list[int]) -> None:
    """It draws each length evenly from a share of the nominal one up to that, and starts all users at once."""
    settings, ratio = recipe.settings, benchmark.number("random_range_ratio", 0.8, most=1)
    for name in ("isl", "osl"):
        if name not in benchmark:
            raise benchmark.missing(name, "the length in tokens")
        settings[f"workload.{name}"] = benchmark.count(name, least=1, most=MAX_TOKENS)
    if not users:
        raise benchmark.missing("concurrencies", "the numbers of users, such as 4x16x64")
    settings["workload.range_ratio"] = ratio if ratio < 1 else None
    each, rate = benchmark.count("num_prompts_mult", 10, least=1), benchmark.number("req_rate", math.inf)
    if rate < math.inf and len(users) == 1:
        settings |= {"load.rate": [rate], "load.requests": each * users[0]}
        recipe.left_out.append("benchmark.req_rate: it is kept, but pdrun's TTFT includes the wait for a free user.")
    else:
        settings |= {"load.requests_per_user": each, "load.min_requests": 0}
        settings["load.ramp_s"] = 0 if rate == math.inf else None
    if rate < math.inf and len(users) > 1:
        fix = f"-m load.rate={rate:g} load.max_concurrency={','.join(map(str, users))}"
        recipe.left_out.append(f"benchmark.req_rate: the users run in a closed loop; for the rate as well, add {fix}.")
    settings["load.warmup_per_user"] = benchmark.count("num_warmup_mult", 2)
    settings["load.timeout_s"] = max(SHORTEST_TIMEOUT_S, round(each * settings["workload.osl"] * SLOWEST_TOKEN_S))
    if benchmark.switch("use_chat_template"):
        recipe.left_out.append("benchmark.use_chat_template: prompts are sent bare; workload.api=chat applies it.")
