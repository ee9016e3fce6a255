"""From a model's shape, a worker's layout and its GPU to the coefficients of a step."""

import math
from typing import NamedTuple

from engines.hardware import Hardware
from engines.model import WEIGHT_BYTES, Model
from engines.sim.cost.kernels import ramp_s
from engines.sim.cost.operators import Gpu, attention_costs, communication_costs
from engines.sim.cost.speculation import NO_DRAFTING, Drafting
from engines.sim.cost.step import SHARPNESS, CostModel
from engines.sim.cost_constants import Constants
from engines.topology import Role


def cost_model(
    constants: Constants,
    model: Model,
    hardware: Hardware,
    role: Role,
    peer_tp: int,
    crosses_nodes: bool,
    draft: Drafting = NO_DRAFTING,
    stream_interval: int = 1,
) -> CostModel:
    """peer_tp is that of the other role; crosses_nodes says whether KV travels over the network."""
    shape, tp, gpu = model.shape, role.tp, Gpu(constants, model, hardware)
    experts, dense = gpu.experts(), _dense(model, tp, gpu)
    attention = attention_costs(model, tp, gpu, draft.tokens, constants.draft_rereads)
    latency_s, link_s_per_byte = communication_costs(constants, shape, role, hardware.node_size, gpu)

    state_bytes = shape.hidden * model.dtype_bytes
    routed_share = shape.experts_per_token / shape.experts if shape.experts else 0
    copied_bytes = shape.moe_layers * shape.experts_per_token * (shape.expert_hidden or shape.hidden) * 2
    crowding = 1 + constants.expert_imbalance * math.log2(role.ep)
    widths = (shape.dense_params + shape.expert_params * routed_share) / shape.hidden**2 / tp
    passes = shape.layers * constants.activation_passes + widths * constants.width_passes
    ramps = 2 * shape.layers * gpu.kernels.curve("all_reduce").passes * constants.format_share

    stages = shape.moe_layers + 2 * shape.linear_layers
    stages += shape.layers * (bool(shape.kv_lora_rank) + 2 * bool(shape.sparse_tokens))
    layer_s = constants.layer_s + (gpu.speed_up(model.attention_format) > 1) * constants.quantise_s
    kernels_s = dense.fixed_s + shape.moe_layers * experts.fixed_s + shape.layers * gpu.attention("decode").fixed_s
    on_grace = gpu.kernels.gpu in ("gb200", "gb300")
    launch_s = (shape.layers + stages) * constants.launch_s * (constants.grace_slowdown if on_grace else 1)
    eager = hardware.is_cpu if role.eager is None else role.eager
    sampling_s = constants.stream_s / stream_interval + draft.tokens * constants.draft_sequence_s
    links = min(tp, peer_tp) * constants.transfer_efficiency
    return CostModel(
        fixed_s=shape.layers * layer_s + stages * constants.stage_s + kernels_s * constants.kernel_share + latency_s,
        floor_s=launch_s if eager else 0,
        prefill_floor_s=0 if eager else launch_s,
        sequence_s=shape.layers * constants.sequence_s + attention.sequence_s + sampling_s,
        host_sequence_s=constants.host_sequence_s,
        token_s=state_bytes * (link_s_per_byte + passes / gpu.memory) + dense.passes_s + attention.token_s,
        root_token_s=ramps * ramp_s(state_bytes * 2 * (tp - 1) / tp / gpu.link),
        matmul_s_per_token=dense.token_s,
        logits_s_per_sequence=dense.logits_s * (1 + draft.tokens + draft.passes),
        dense_read_s=dense.read_s + dense.head_read_s,
        experts_s_per_token=2 * shape.expert_params * routed_share / tp / experts.flops * crowding,
        expert_copies_s_per_token=copied_bytes * role.dp / role.ep * experts.pass_s_per_byte * crowding,
        experts_read_s=shape.expert_params * model.weight_bytes / (tp * role.dp) / experts.bytes_per_s,
        expert_hits_per_token=routed_share * role.dp,
        routing_skew=constants.routing_skew,
        expert_scatter=constants.expert_scatter * math.sqrt(2 * math.log(role.ep) * role.ep / max(1, shape.experts)),
        attention_s_per_pair=attention.pair_s,
        selected_s_per_pair=attention.selected_s,
        selected_tokens=shape.sparse_tokens,
        kv_read_s_per_token=attention.context_s * (1 + draft.passes / shape.layers),
        drafted=draft.tokens,
        draft_share=draft.passes / shape.layers,
        draft_s=draft.passes * dense.head_read_s + draft.tokens * constants.draft_s,
        request_fixed_s=constants.request_s,
        request_s_per_token=constants.prompt_token_s,
        admission_steps=constants.admission_steps,
        handover_steps=constants.lockstep_handover_steps if role.dp > 1 and shape.experts else constants.handover_steps,
        kv_bytes_per_token=model.kv_bytes_per_token(tp) * tp,
        transfer_bytes_per_s=(gpu.network if crosses_nodes else gpu.link) * links,
        transfer_s=constants.transfer_s,
        first_transfer_s=constants.first_transfer_s,
        host_sharpness=1 if hardware.is_cpu else SHARPNESS,
    )


class _Dense(NamedTuple):
    """Seconds on one TP rank, of the matmuls that every token passes through and of the output head."""

    fixed_s: float
    token_s: float
    passes_s: float
    read_s: float
    logits_s: float
    head_read_s: float


def _dense(model: Model, tp: int, gpu: Gpu) -> _Dense:
    shape, head = model.shape, gpu.matmul("bf16")
    mixers = shape.layers * (4 if shape.kv_lora_rank else 2)
    mlps = 2 * (shape.layers - (0 if shape.shared_experts else shape.moe_layers))
    fixed_s = token_s = passes_s = read_s = 0.0
    for matmuls, params, weights in (
        (mixers, shape.mixer_params / tp, model.attention_format),
        (mlps, shape.mlp_params / tp, model.mlp_format),
    ):
        matmul = gpu.matmul(weights)
        fixed_s += matmuls * matmul.fixed_s
        token_s += 2 * params / matmul.flops
        in_and_out = 2 * shape.layers * shape.hidden + params / shape.hidden
        passes_s += in_and_out * model.dtype_bytes * matmul.pass_s_per_byte
        read_s += params * (model.dtype_bytes if weights == "bf16" else WEIGHT_BYTES[weights]) / matmul.bytes_per_s
    head_params = shape.vocab * shape.hidden / tp
    head_read_s = head_params * model.dtype_bytes / head.bytes_per_s
    return _Dense(fixed_s, token_s, passes_s, read_s, 2 * head_params / head.flops, head_read_s)
