"""What cannot be predicted, and what a prediction leaves out."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from statistics import fmean

from engines.adapter import Serving
from engines.problems import Problem
from engines.sim.cost.operators import missing_rates
from engines.sim.cost_constants import constants_of
from engines.sim.spec import WorkerSpec, as_launched, drafting_of, size_problems, timing_of, worker_spec
from sweeps.settings import Level, Load
from sweeps.traffic.material import BYTES_PER_TOKEN, Material
from sweeps.traffic.sessions import draw_sessions

MAX_LANES = 4096
MAX_POINT_REQUESTS, MAX_SWEEP_REQUESTS = 1_000_000, 20_000_000
"""A point of that size takes about a gigabyte, and a minute."""
MAX_POINT_CHUNKS = 20_000_000


def prediction_problems(serving: Serving) -> Iterator[Problem]:
    constants_of(serving)  # it refuses a bad calibration
    yield from missing_rates(serving.hardware, "a prediction")
    yield from size_problems(serving)
    if (lanes := sum(role.workers * role.dp * role.pp for role in serving.topology.roles.values())) > MAX_LANES:
        cause = f"it has {lanes:,} DP ranks and pipeline stages in all, and a prediction takes at most {MAX_LANES:,}."
        yield Problem("topology", cause, "keep the ratio, and divide the workers and the load by one number.")


def load_problems(serving: Serving, material: Material, load: Load) -> Iterator[Problem]:
    """A prediction keeps every request of a point in memory, and takes each chunk of a prompt as a step."""
    serving, (isl, osl) = as_launched(serving), mean_lengths(material)
    teams = [(worker_spec(serving, role), role.workers) for role in serving.topology.roles.values()]

    def size(level: Level) -> float:
        warmup = (level.concurrency or 0) * load.warmup_per_user
        if requests := load.requests_at(level):
            return warmup + requests
        if level.speed:
            return len(material.trace.input_tokens) if material.trace else 0
        users, given_up_s = level.concurrency or 1, min(load.idle_timeout_s, load.request_timeout_s or math.inf)
        rate = level.rate or max(_most_rate(teams, users, isl, osl), users / given_up_s)
        return warmup + (load.duration_s or 0) * rate

    levels = [load.level_at(load.search_max or load.search_start)] if load.search else load.levels
    sizes = [size(level) for level in levels]
    largest, total = max(sizes), sum(sizes) * load.max_points / len(sizes)
    own = "duration_s" if load.duration_s else "requests" if load.requests else "rate" if load.rate else None
    key, fix = f"load.{own or 'requests_per_user'}", "lower it; a few thousand requests give steady figures."
    if largest > MAX_POINT_REQUESTS:
        cause = f"a point would have about {largest:,.0f} requests, and a prediction takes {MAX_POINT_REQUESTS:,}."
        yield Problem(key, cause, "give load.requests=10000, in place of any load.duration_s." if load.rate else fix)
    elif total > MAX_SWEEP_REQUESTS:
        cause = f"the sweep would have about {total:,.0f} requests, and a prediction takes {MAX_SWEEP_REQUESTS:,}."
        yield Problem(key, cause, "lower it, or give fewer loads or repeats.")
    elif (chunks := largest * isl / teams[0][0].limits.max_batched_tokens) > MAX_POINT_CHUNKS:
        cause = f"a point's prompts would take {chunks:,.0f} steps, and a prediction takes {MAX_POINT_CHUNKS:,}."
        key = f"topology.{next(iter(serving.topology.roles))}.max_num_batched_tokens"
        yield Problem(key, cause, "raise it, or give fewer requests with load.requests.")


def mean_lengths(material: Material) -> tuple[float, float]:
    """Of prompts and outputs, over the first sessions."""
    traffic = draw_sessions(material, 0)
    asks = list(islice((ask for number in range(200) for ask in traffic.session(0, number)), 5000))
    return fmean(ask.input_tokens for ask in asks), fmean(ask.output_tokens for ask in asks)


def within_limits(load: Load) -> Load:
    """A search that the user did not bound stops at the largest point that can be predicted."""
    if not load.search or load.search_max or load.speed or load.requests:
        return load
    for_each = (load.duration_s or load.seconds_per_rate) if load.rate else load.requests_per_user
    most = MAX_POINT_REQUESTS / for_each
    return replace(load, search_max=max(math.floor(most), load.search_start)) if most < load.search_range[1] else load


def _most_rate(teams: list[tuple[WorkerSpec, int]], users: int, isl: float, osl: float) -> float:
    """No closed loop is faster than users who meet no other, or than full batches."""
    (first, readers), (last, writers) = teams[0], teams[-1]
    steps, seqs = (osl - 1) / last.limits.accept_length, last.limits.max_seqs
    alone_s = first.cost.request_s(isl) + first.cost.decode_line(1)[0] + steps * last.cost.decode_line(1)[0]
    batch = min(first.limits.max_seqs, max(1, first.limits.max_batched_tokens // max(1, round(isl))))
    reading = readers * first.lanes * batch / first.cost.step_s([(0, round(isl))] * min(batch, 64))
    writing = writers * last.lanes * seqs / (max(1, steps) * last.cost.decode_line(seqs)[0])
    return min(users / alone_s, 2 * reading, writing)  # the cache may hold much of each prompt


def prediction_warnings(serving: Serving, material: Material) -> Iterator[str]:
    for name, role in serving.topology.roles.items():
        if ignored := [flag for flag in role.args if flag not in timing_of(serving, role).modelled]:
            yield f"These of topology.{name}.args have no effect on a prediction: {', '.join(ignored)}."
        draft, given = drafting_of(serving, role), serving.model.speculative.accept_length
        if draft.tokens and given != draft.accept_length:
            said = f"Speculation is taken to gain {draft.accept_length:g} tokens a step from {draft.tokens} drafted."
            if given is None:
                yield f"{said} Give your own as model.speculative.accept_length, or measure it for pdrun calibrate."
            elif given > draft.tokens + 1:
                yield f"{said} An accept length of {given:g} needs more model.speculative.tokens."
    if material.conversations:
        yield f"The prompts' lengths are guessed, at {BYTES_PER_TOKEN} bytes a token."
