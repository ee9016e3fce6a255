"""What a worker needs of each GPU, and what that leaves for the KV cache."""

import math
from dataclasses import dataclass, replace

from engines.hardware import GIB, Hardware
from engines.model import Model
from engines.topology import Role

RUNTIME_BYTES = 0.75 * GIB  # CUDA context and library workspaces
CPU_KV_TOKENS = 8192
USUAL_MEMORY_FRACTION = 0.92


@dataclass(frozen=True)
class BatchLimits:
    seqs: int
    tokens: int


def batch_limits(model: Model, hardware: Hardware, role: Role) -> BatchLimits:
    """The role's limits, or those that vLLM chooses for a GPU of this size."""
    memory_gib = hardware.memory_gib or 0
    if hardware.is_cpu:
        seqs, tokens = 128, 2048
    elif memory_gib >= 160:
        seqs, tokens = 1024, 16384
    elif memory_gib >= 70 and "a100" not in hardware.name.lower():
        seqs, tokens = 1024, 8192
    else:
        seqs, tokens = 256, 2048
    if role.chunked_prefill is False:
        tokens = max(tokens, role.max_len or model.context_len)
    tokens = role.max_num_batched_tokens or max(tokens, role.max_num_seqs or 0)
    return BatchLimits(role.max_num_seqs or min(seqs, tokens), tokens)


def memory_fraction(role: Role) -> float:
    """The role's, or else vLLM's default."""
    return role.static_memory_fraction or role.gpu_memory_utilization or USUAL_MEMORY_FRACTION


def block_size(hardware: Hardware, role: Role) -> int:
    return role.block_size or (128 if hardware.is_cpu else 16)


@dataclass(frozen=True)
class MemoryBudget:
    """Bytes on one GPU of a worker."""

    allowed: float
    weights: float
    activations: float
    kv_per_token: float
    fixed_kv_tokens: int | None
    per_sequence: float = 0
    """Its windows and recurrent states, which come out of the pool too."""

    @property
    def kv_tokens(self) -> int:
        """The size of the KV pool of one DP rank."""
        return self.fixed_kv_tokens or max(0, int((self.allowed - self.weights - self.activations) / self.kv_per_token))

    def needed_for(self, tokens: int) -> float:
        cache = self.kv_per_token * (self.fixed_kv_tokens or tokens) + self.per_sequence
        return self.weights + self.activations + cache


def memory_budget(model: Model, hardware: Hardware, role: Role) -> MemoryBudget:
    shape, limits = model.shape, batch_limits(model, hardware, role)
    # Multi-token prediction loads layers of its own, which a checkpoint's size includes.
    drafting = 1 + (shape.draft_layers / shape.layers if model.speculative.method == "mtp" else 0)
    weights = model.loaded_bytes(role.dp) * (1 if model.stored.bytes else drafting) / (role.tp * role.pp)

    # The peak is one MLP of a full batch, plus the sampler's three float32 copies of every sequence's logits.
    width = max(shape.intermediate, shape.experts_per_token * shape.expert_intermediate)
    mlp = limits.tokens * (3 * shape.hidden + 3 * width / role.tp) * model.dtype_bytes
    logits = 3 * limits.seqs * shape.vocab * 4
    activations = mlp + logits + RUNTIME_BYTES

    memory, static, kv_tokens = (hardware.memory_gib or 0) * GIB, role.static_memory_fraction, role.kv_tokens
    if kv_tokens is None and hardware.is_cpu:  # workers share the machine's memory, so none may take "the rest"
        kv_tokens = max(CPU_KV_TOKENS, 2 * model.context_len)
    allowed = memory * static + activations if static else memory * memory_fraction(role)
    if role.free_memory_fraction:  # of what the weights and activations leave
        allowed = min(memory, weights + activations + role.free_memory_fraction * (memory - weights - activations))
    return MemoryBudget(
        allowed=allowed,
        weights=weights,
        activations=activations,
        kv_per_token=model.kv_bytes_per_token(role.tp) * math.ceil(shape.layers / role.pp) / shape.layers,
        fixed_kv_tokens=kv_tokens,
        per_sequence=model.sequence_bytes(role.tp) / role.pp,
    )


def with_engine_kv_dtype(model: Model, hardware: Hardware) -> Model:
    """vLLM and SGLang keep some sparse-attention caches in FP8 unless told otherwise."""
    on_blackwell = int(hardware.capability or 0) == 10
    if model.shape.family == "deepseek_v4" or (model.shape.family == "glm_moe_dsa" and on_blackwell):
        return replace(model, stored=replace(model.stored, kv_dtype=model.stored.kv_dtype or "fp8"))
    return model
