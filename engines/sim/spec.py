"""All that one simulated worker needs to know, small enough for its command line."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from engines.adapter import Serving
from engines.memory import batch_limits, block_size, memory_budget
from engines.model import Speculative
from engines.problems import Problem
from engines.sim.cost.pricing import cost_model
from engines.sim.cost.speculation import Drafting, drafting
from engines.sim.cost.step import CostModel
from engines.sim.cost_constants import Constants, adapter_of, constants_of, stack_of
from engines.sim.scheduler import Limits
from engines.stack import STACKS, Stack, Timing
from engines.topology import Role, Topology

MAX_BLOCK_SIZE = 8192


@dataclass(frozen=True)
class WorkerSpec:
    model: str
    max_len: int
    vocab: int
    tp: int
    lanes: int
    """Schedulers that run side by side, each within limits: one per DP rank and pipeline stage."""
    prefix_caching: bool
    limits: Limits
    cost: CostModel
    stack: Stack = STACKS["vllm"]
    layers: int = 1
    prefill_chunk: int = 1
    """The most prompt tokens that the role which reads prompts takes in one step."""
    lockstep: bool = False
    """Its DP ranks take each step together, as those of a MoE model must."""
    balance_steps: int = 0
    stream_interval: int = 1
    """These two as in engines.stack.Timing."""

    @property
    def ranks_in_lockstep(self) -> int:
        return self.lanes // self.limits.stages if self.lockstep else 1

    def to_json(self) -> str:
        fields = asdict(self)
        fields["cost"] = {name: float(f"{value:.5g}") for name, value in fields["cost"].items()}
        return json.dumps(fields, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "WorkerSpec":
        fields = json.loads(text)
        parts = {"limits": Limits, "cost": CostModel, "stack": Stack}
        return cls(**fields | {name: part(**fields[name]) for name, part in parts.items()})


def size_problems(serving: Serving) -> Iterator[Problem]:
    for name, role in serving.topology.roles.items():
        if (role.block_size or 0) > MAX_BLOCK_SIZE:
            cause = f"the simulator takes blocks of at most {MAX_BLOCK_SIZE:,} tokens."
            yield Problem(f"topology.{name}.block_size", cause, "give a usual size, such as 16 or 128.")


def as_launched(serving: Serving) -> Serving:
    """With the limits that the engine gives each role, where the user gave none."""
    if not (adapter := adapter_of(serving)):
        return serving
    roles = {name: adapter.as_launched(name) for name in serving.topology.roles}
    return replace(serving, topology=Topology(serving.topology.name, **roles))


def speculation_of(serving: Serving, role: Role) -> Speculative:
    """A prefill worker runs no decode step, and so drafts nothing."""
    if role is serving.topology.prefill:
        return Speculative()
    adapter = adapter_of(serving)
    return adapter.speculation(role) if adapter else serving.model.speculative


def drafting_of(serving: Serving, role: Role) -> Drafting:
    speculative = speculation_of(serving, role)
    return drafting(speculative, constants_of(serving)) if speculative.method else Drafting()


def timing_of(serving: Serving, role: Role) -> Timing:
    adapter = adapter_of(serving)
    return adapter.timing(role) if adapter else Timing()


def cost_of(constants: Constants, serving: Serving, role: Role, timing: Timing) -> CostModel:
    topology, hardware = serving.topology, serving.hardware
    peer_tp, crosses_nodes = min(other.tp for other in topology.roles.values()), topology.gpus > hardware.node_size
    draft = drafting_of(serving, role)
    return cost_model(constants, serving.model, hardware, role, peer_tp, crosses_nodes, draft, timing.stream_interval)


def worker_spec(serving: Serving, role: Role, timing: Timing | None = None) -> WorkerSpec:
    """timing takes the place of what the role's flags say."""
    timing, draft = timing or timing_of(serving, role), drafting_of(serving, role)
    model, hardware, topology = serving.model, serving.hardware, serving.topology
    stack, roles = stack_of(serving), list(topology.roles.values())
    limits, block = batch_limits(model, hardware, role), block_size(hardware, role)
    # A full pipeline has one batch in each stage, so it is modelled as pp schedulers that split the pool.
    pool_tokens = memory_budget(model, hardware, role).kv_tokens // role.pp
    return WorkerSpec(
        model=model.path or "",
        max_len=model.context_len,
        vocab=model.shape.vocab,
        layers=model.shape.layers,
        tp=role.tp,
        lanes=role.dp * role.pp,
        prefix_caching=role.prefix_caching and (stack.decode_caches or role is not topology.decode),
        prefill_chunk=batch_limits(model, hardware, roles[0]).tokens,
        limits=Limits(
            kv_blocks=math.ceil(max(pool_tokens, model.context_len + draft.tokens) / block),
            block_size=block,
            max_seqs=limits.seqs,
            max_batched_tokens=limits.tokens,
            chunked_prefill=role.chunked_prefill,
            prefill_first=stack.prefill_first,
            stages=role.pp,
            recv_interval=timing.recv_interval if role.dp == 1 else 1,
            accept_length=draft.accept_length,
            output_reserve=stack.output_reserve,
        ),
        cost=cost_of(constants_of(serving), serving, role, timing),
        stack=stack,
        lockstep=bool(model.shape.experts),
        balance_steps=timing.balance_steps if role is topology.agg else 0,
        stream_interval=timing.stream_interval,
    )
