"""How long a step and a KV transfer take, from the model's shape and the GPU's limits."""

from collections.abc import Iterable
from dataclasses import dataclass

from engines.hardware import Hardware
from engines.model import Model
from engines.topology import Role

RATES = ("bf16_tflops", "memory_gb_s", "link_gb_s", "network_gb_s")

# Round figures for the share of each peak that kernels reach, and for fixed costs. They are not fitted.
MATMUL_EFFICIENCY = 0.6
ATTENTION_EFFICIENCY = 0.45
MEMORY_EFFICIENCY = 0.8
LINK_EFFICIENCY = 0.7
STEP_S = 300e-6
LAYER_S = 30e-6
EAGER_LAYER_S = 350e-6  # the CPU launches each kernel, and the GPU waits when it is faster than that
COLLECTIVE_S = 12e-6
TRANSFER_S = 2e-3


@dataclass(frozen=True)
class CostModel:
    """For one worker. Every time is that of its slowest GPU, in seconds."""

    fixed_s: float
    floor_s: float
    matmul_s_per_token: float
    logits_s_per_sequence: float
    dense_read_s: float
    experts_read_s: float
    expert_miss: float
    """The chance that one token of each DP rank leaves a given expert unused."""
    attention_s_per_pair: float
    kv_read_s_per_token: float
    collective_s_per_token: float
    kv_bytes_per_token: float
    """Over all of the worker's TP ranks."""
    transfer_bytes_per_s: float

    def step_s(self, work: Iterable[tuple[int, int]]) -> float:
        """One forward pass. Each sequence is (tokens already in its KV, new tokens)."""
        sequences = tokens = context = pairs = 0
        for cached, new in work:
            sequences += 1
            tokens += new
            context += cached + new
            pairs += new * cached + new * (new + 1) // 2
        compute = tokens * self.matmul_s_per_token + sequences * self.logits_s_per_sequence
        weights = self.dense_read_s + self.experts_read_s * (1 - self.expert_miss**tokens)
        attention = max(pairs * self.attention_s_per_pair, context * self.kv_read_s_per_token)
        return max(
            self.floor_s, self.fixed_s + max(compute, weights) + attention + tokens * self.collective_s_per_token
        )

    def wire_s(self, tokens: int) -> float:
        """How long this much KV occupies the link. TRANSFER_S comes on top, and overlaps."""
        return tokens * self.kv_bytes_per_token / self.transfer_bytes_per_s


def cost_model(model: Model, hardware: Hardware, role: Role, peer_tp: int, crosses_nodes: bool) -> CostModel:
    """peer_tp is that of the other role; crosses_nodes says whether KV travels over the network."""
    shape, tp = model.shape, role.tp
    bf16_tflops, memory_gb_s, link_gb_s, network_gb_s = (getattr(hardware, rate) for rate in RATES)
    # A format that the GPU cannot multiply is widened first: smaller to read, no faster to compute.
    native = {"fp8": hardware.fp8_tflops, "nvfp4": hardware.fp4_tflops, "mxfp4": hardware.fp4_tflops}
    matmul_rate = (native.get(model.quantization or "") or bf16_tflops) * 1e12 * MATMUL_EFFICIENCY
    read_rate = memory_gb_s * 1e9 * MEMORY_EFFICIENCY
    link_rate = (link_gb_s if role.gpus_per_worker <= hardware.node_size else network_gb_s) * 1e9 * LINK_EFFICIENCY
    transfer_rate = (network_gb_s if crosses_nodes else link_gb_s) * 1e9 * LINK_EFFICIENCY

    routed_share = shape.experts_per_token / shape.experts if shape.experts else 0
    active_params = shape.dense_params + shape.expert_params * routed_share
    head_params = shape.vocab * shape.hidden
    # Two ring all-reduces a layer under TP; tokens go to their experts and back under DP; one hop a stage under PP.
    all_reduces = 2 * shape.layers if tp > 1 else 0
    exchanges = 2 * shape.moe_layers if role.dp > 1 else 0
    fan_out = min(role.dp, shape.experts_per_token) if role.ep > 1 else role.dp
    hidden_states_sent = all_reduces * 2 * (tp - 1) / tp + exchanges * fan_out / tp + role.pp - 1
    attention_flops = 2 * shape.layers * shape.heads * (2 * shape.head_dim + shape.rope_dim) / tp
    return CostModel(
        fixed_s=STEP_S + shape.layers * LAYER_S + (all_reduces + exchanges + role.pp - 1) * COLLECTIVE_S,
        floor_s=shape.layers * EAGER_LAYER_S if role.eager else 0,
        matmul_s_per_token=2 * active_params / tp / matmul_rate,
        logits_s_per_sequence=2 * head_params / tp / matmul_rate,
        dense_read_s=(shape.dense_params * model.weight_bytes + head_params * model.dtype_bytes) / tp / read_rate,
        experts_read_s=shape.expert_params * model.weight_bytes / (tp * role.dp) / read_rate,
        expert_miss=(1 - routed_share) ** role.dp,
        attention_s_per_pair=attention_flops / (bf16_tflops * 1e12 * ATTENTION_EFFICIENCY),
        kv_read_s_per_token=model.kv_bytes_per_token(tp) / read_rate,
        collective_s_per_token=hidden_states_sent * shape.hidden * model.dtype_bytes / link_rate,
        kv_bytes_per_token=model.kv_bytes_per_token(tp) * tp,
        transfer_bytes_per_s=transfer_rate * min(tp, peer_tp),
    )
