"""Every way to lay workers out on a number of GPUs."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from engines.adapter import EngineSettings, Serving
from engines.memory import batch_limits
from engines.topology import Role, Topology

PIPELINES = (2, 4, 8)
MOST_SEQS = 1024
MOST_TP = 16
"""Across the nodes of an NVLink rack."""
DP_STEP, MOST_STEPPED_DP = 8, 72
KV_AWARE = ("engine.routing=kv_aware", "engine.router=native")
TOKEN_LIMIT_DIVISORS = {"agg": (4, 16), "prefill": (4,), "decode": ()}
LEAST_TOKEN_LIMIT = 512
_LIMITS = ("max_num_batched_tokens", "max_num_seqs")

Accepts = Callable[["Candidate"], bool]
"""Whether preflight lets it run."""


class WorkerType(NamedTuple):
    """A kind of worker. A limit of None leaves it as the user or the engine has it."""

    role: str
    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1
    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None
    kv_aware: bool = False
    """Requests are routed to it by what it has cached, and not as the user has it."""

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.tp, self.pp, self.dp, self.ep

    @property
    def limits(self) -> dict[str, int]:
        return {name: value for name in _LIMITS if (value := getattr(self, name))}

    def applied_to(self, template: Topology, workers: int) -> Role:
        sizes = {"workers": workers, "tp": self.tp, "pp": self.pp, "dp": self.dp, "ep": self.ep}
        role: Role = replace(getattr(template, self.role), **sizes, **self.limits)
        return role


@dataclass(frozen=True)
class Candidate:
    teams: tuple[tuple[WorkerType, int], ...]
    """Each kind of worker with their number: prefill and decode, or aggregated alone."""

    @property
    def gpus(self) -> int:
        return sum(kind.gpus * workers for kind, workers in self.teams)

    @property
    def disaggregated(self) -> bool:
        return len(self.teams) > 1

    @property
    def kv_aware(self) -> bool:
        return self.teams[0][0].kv_aware

    @property
    def family(self) -> tuple[bool, bool]:
        """What it takes to operate. The simplest sorts first."""
        return self.disaggregated, self.kv_aware

    @cached_property
    def name(self) -> str:
        return self.topology(Topology()).label

    @property
    def overrides(self) -> list[str]:
        """The words that ask for it on a command line."""
        limits = [f"topology.{kind.role}.{key}={value}" for kind, _ in self.teams for key, value in kind.limits.items()]
        return [f"topology={self.name}", *limits, *KV_AWARE * self.kv_aware]

    def topology(self, template: Topology) -> Topology:
        """template has the user's other settings for each role."""
        return Topology(None, **{kind.role: kind.applied_to(template, workers) for kind, workers in self.teams})

    def engine(self, settings: EngineSettings) -> EngineSettings:
        return replace(settings, routing="kv_aware", router="native") if self.kv_aware else settings

    def serving(self, template: Serving) -> Serving:
        return replace(template, topology=self.topology(template.topology), engine=self.engine(template.engine))

    def routed_by_cache(self) -> "Candidate":
        (kind, workers), *others = self.teams
        return Candidate(((kind._replace(kv_aware=True), workers), *others))


def enumerate_layouts(
    serving: Serving, gpus: int, accepts: Accepts, sized_roles: frozenset[str], vary_routing: bool = False
) -> list[Candidate]:
    """Those that leave no room for another worker. A size or a limit that serving.topology sets is kept."""

    @cache
    def runs(*kinds: WorkerType) -> bool:
        return accepts(Candidate(tuple((kind, 1) for kind in kinds)))

    def shapes_of(role: str, pipelined: bool) -> list[WorkerType]:
        given: Role = getattr(serving.topology, role)
        if role in sized_roles or given.gpus_per_worker > 1 or serving.hardware.is_cpu:
            return [WorkerType(role, given.tp, given.pp, given.dp, given.ep)]
        return list(_shapes(serving, role, gpus, pipelined))

    def accepted(*roles: str) -> list[tuple[WorkerType, ...]]:
        # A pipeline is slower than the same GPUs without one, so it is only for a model that needs it.
        for pipelined in (False, True):
            shapes = itertools.product(*(shapes_of(role, pipelined) for role in roles))
            if found := [kinds for kinds in shapes if sum(kind.gpus for kind in kinds) <= gpus and runs(*kinds)]:
                limited = (itertools.product(*(_with_limits(serving, kind) for kind in kinds)) for kinds in found)
                return [kinds for variants in limited for kinds in variants if runs(*kinds)]
        return []

    layouts = [Candidate(((kind, gpus // kind.gpus),)) for (kind,) in accepted("agg")]
    for prefill, decode in accepted("prefill", "decode"):
        for prefills in range(1, (gpus - decode.gpus) // prefill.gpus + 1):
            decodes, left = divmod(gpus - prefills * prefill.gpus, decode.gpus)
            if left < prefill.gpus:
                layouts.append(Candidate(((prefill, prefills), (decode, decodes))))
    routed = [layout.routed_by_cache() for layout in layouts if vary_routing and layout.teams[0][1] > 1]
    return layouts + [layout for layout in routed if runs(*(kind for kind, _ in layout.teams))]


def _shapes(serving: Serving, role: str, gpus: int, pipelined: bool) -> Iterator[WorkerType]:
    hardware, sizes = serving.hardware, [2**power for power in range(gpus.bit_length())]
    in_node = [size for size in sizes if size <= hardware.node_size]
    linked = [size for size in sizes if size in in_node or (hardware.multi_node_nvlink and size <= MOST_TP)]
    yield from (WorkerType(role, tp) for tp in linked)
    if pipelined:
        yield from (WorkerType(role, in_node[-1], pp) for pp in PIPELINES)
    if experts := serving.model.shape.experts:
        yield from (WorkerType(role, tp, ep=tp) for tp in linked[1:] if experts % tp == 0)
        ranks = sorted({*sizes[1:], *range(DP_STEP, min(gpus, MOST_STEPPED_DP) + 1, DP_STEP)})
        yield from (WorkerType(role, dp=size, ep=size) for size in ranks if size <= experts)


def _with_limits(serving: Serving, kind: WorkerType) -> Iterator[WorkerType]:
    """Smaller batches of prompt tokens stall decoding for less time; more sequences use KV that would lie idle."""
    role = kind.applied_to(serving.topology, 1)
    usual = batch_limits(serving.model, serving.hardware, role)
    yield kind
    if serving.hardware.is_cpu:
        return
    if role.max_num_batched_tokens is None and role.chunked_prefill:
        for divisor in TOKEN_LIMIT_DIVISORS[kind.role]:
            if usual.tokens // divisor >= max(LEAST_TOKEN_LIMIT, role.max_num_seqs or 0):
                yield kind._replace(max_num_batched_tokens=usual.tokens // divisor)
    if kind.role == "decode" and role.max_num_seqs is None and usual.seqs < MOST_SEQS:
        yield kind._replace(max_num_seqs=MOST_SEQS)
