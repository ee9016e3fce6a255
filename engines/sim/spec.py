"""All that one simulated worker needs to know, small enough for its command line."""

import json
import math
from dataclasses import asdict, dataclass

from engines.adapter import Serving
from engines.memory import batch_limits, block_size, memory_budget
from engines.sim.cost import CostModel, cost_model
from engines.sim.cost_constants import constants_of, stack_of
from engines.sim.scheduler import Limits
from engines.stack import STACKS, Stack
from engines.topology import Role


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

    def to_json(self) -> str:
        fields = asdict(self)
        fields["cost"] = {name: float(f"{value:.5g}") for name, value in fields["cost"].items()}
        return json.dumps(fields, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "WorkerSpec":
        fields = json.loads(text)
        parts = {"limits": Limits, "cost": CostModel, "stack": Stack}
        return cls(**fields | {name: part(**fields[name]) for name, part in parts.items()})


def worker_spec(serving: Serving, role: Role) -> WorkerSpec:
    model, hardware, topology = serving.model, serving.hardware, serving.topology
    stack, roles = stack_of(serving), list(topology.roles.values())
    limits, block = batch_limits(model, hardware, role), block_size(hardware, role)
    # A full pipeline has one batch in each stage, so it is modelled as pp schedulers that split the pool.
    pool_tokens = memory_budget(model, hardware, role).kv_tokens // role.pp
    peer_tp = min(other.tp for other in roles)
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
            kv_blocks=math.ceil(max(pool_tokens, model.context_len) / block),
            block_size=block,
            max_seqs=limits.seqs,
            max_batched_tokens=limits.tokens,
            chunked_prefill=role.chunked_prefill,
            prefill_first=stack.prefill_first,
            stages=role.pp,
        ),
        cost=cost_model(constants_of(serving), model, hardware, role, peer_tp, topology.gpus > hardware.node_size),
        stack=stack,
    )
