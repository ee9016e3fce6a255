"""How long a step and a KV transfer take, from the model's shape and the GPU's limits."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from engines.hardware import RATES, Hardware
from engines.model import Model, Shape
from engines.problems import Problem
from engines.sim.cost_constants import Constants
from engines.topology import Role

NOMINAL_CPU_RATES = (0.1, 12.0, 2.0, 1.0)
"""Of one worker, until they are measured."""
MEASURED_SHARES = (0.72, 0.9, 0.85, 1.0)
"""What a large matmul or copy usually reaches of a GPU's data sheet, against which the efficiencies were fitted."""
STATE_BYTES = 4  # linear attention keeps its state in float32
INDEXER_SHARE = 128 / 576
SHARPNESS = 3


@dataclass(frozen=True)
class CostModel:
    """For one DP rank of a worker. Every time is that of its slowest GPU, in seconds.

    The arithmetic has no branch, so a fit can give it arrays in place of numbers.
    """

    fixed_s: float
    floor_s: float
    """The CPU's time to launch a pure decode step: none under a CUDA graph."""
    prefill_floor_s: float
    """What a step with a prompt in it adds to that."""
    sequence_s: float
    host_sequence_s: float
    token_s: float
    """Collectives, and the passes over each token's hidden state."""
    matmul_s_per_token: float
    logits_s_per_sequence: float
    dense_read_s: float
    experts_s_per_token: float
    experts_read_s: float
    expert_hits_per_token: float
    """How often one token of each DP rank chooses a given expert, on average."""
    routing_skew: float
    attention_s_per_pair: float
    kv_read_s_per_token: float
    request_fixed_s: float
    request_s_per_token: float
    admission_steps: float
    kv_bytes_per_token: float
    """Over all of the worker's TP ranks."""
    transfer_bytes_per_s: float
    transfer_s: float
    first_transfer_s: float
    host_sharpness: float = SHARPNESS
    """1 on a CPU, where one thread both launches the kernels and runs them, so that the two times add."""

    def step_s(self, work: Iterable[tuple[int, int]]) -> float:
        """One forward pass. Each sequence is (tokens already in its KV, new tokens)."""
        sequences = tokens = context = pairs = 0
        for cached, new in work:
            sequences += 1
            tokens += new
            context += cached + new
            pairs += new * cached + new * (new + 1) // 2
        return self.batch_s(sequences, tokens, context, pairs)

    def batch_s(self, sequences: float, tokens: float, context: float, pairs: float) -> float:
        """The same from a batch's sums: new tokens, all tokens, and pairs of a new token with one that it sees."""
        skew = self.routing_skew
        experts_used = 1 - (1 + skew * self.expert_hits_per_token * tokens) ** (-1 / skew)
        kernels = (
            self.fixed_s
            + tokens * self.token_s
            + _slower(tokens * self.matmul_s_per_token + sequences * self.logits_s_per_sequence, self.dense_read_s)
            + _slower(tokens * self.experts_s_per_token, experts_used * self.experts_read_s)
        )
        host = self.floor_s + (tokens > sequences) * self.prefill_floor_s + sequences * self.host_sequence_s
        return (
            _slower(kernels, host, self.host_sharpness)
            + sequences * self.sequence_s
            + context * self.kv_read_s_per_token
            + (pairs - context) * self.attention_s_per_pair
        )

    def decode_line(self, sequences: int) -> tuple[float, float]:
        """A pure decode step takes the first, plus the second for each token of context."""
        return self.batch_s(sequences, sequences, 0, 0), self.kv_read_s_per_token

    def request_s(self, prompt_tokens: float, running: float = 0) -> float:
        """From a request's arrival until the scheduler has it, while that runs so many sequences. No GPU is held."""
        polling_s = (running > 0) * self.admission_steps * self.batch_s(running, running, 0, 0)
        return self.request_fixed_s + prompt_tokens * self.request_s_per_token + polling_s

    def wire_s(self, tokens: int) -> float:
        """How long this much KV occupies the link. transfer_s comes on top, and overlaps."""
        return tokens * self.kv_bytes_per_token / self.transfer_bytes_per_s


def _slower(one_s: float, other_s: float, sharpness: float = SHARPNESS) -> float:
    """The longer of two times that overlap, with the corner rounded as on a measured roofline."""
    time_s: float = (one_s**sharpness + other_s**sharpness) ** (1 / sharpness)
    return time_s


def missing_rates(hardware: Hardware, user: str) -> Iterator[Problem]:
    if not hardware.is_cpu and (missing := [rate for rate in RATES if getattr(hardware, rate) is None]):
        fix = "set them, measure them with `pdrun doctor`, or choose a preset such as hardware=h100."
        yield Problem("hardware", f"{user} needs {', '.join(missing)} for {hardware.name}.", fix)


def cost_model(
    constants: Constants, model: Model, hardware: Hardware, role: Role, peer_tp: int, crosses_nodes: bool
) -> CostModel:
    """peer_tp is that of the other role; crosses_nodes says whether KV travels over the network."""
    shape, tp = model.shape, role.tp
    flops, memory, link, network = _peak_rates(hardware)
    expert_flops = flops * _speed_up(model.quantization, hardware)
    matmul_flops = expert_flops if model.dense_weight_bytes < 2 else flops
    matmul_rate = matmul_flops * constants.matmul_efficiency
    slowdown = 1 if hardware.fp4_tflops else constants.older_expert_slowdown
    expert_rate = expert_flops * constants.expert_efficiency
    expert_read_rate = memory * constants.expert_read_efficiency / slowdown
    read_rate, kv_rate = memory * constants.memory_efficiency, memory * constants.kv_efficiency
    routed_share = shape.experts_per_token / shape.experts if shape.experts else 0
    head_params, state_bytes = shape.vocab * shape.hidden, shape.hidden * model.dtype_bytes

    rounds, link_states, network_states = _communication(shape, role, hardware.node_size)
    stages = (
        shape.moe_layers + shape.linear_layers + shape.layers * (bool(shape.kv_lora_rank) + bool(shape.sparse_tokens))
    )
    copies = shape.moe_layers * shape.experts_per_token / max(1, role.ep // role.dp)
    passes = shape.layers * constants.activation_passes + copies * constants.expert_passes
    layer_s = constants.layer_s + (constants.quantise_s if matmul_flops > flops else 0)
    launch_s = (shape.layers + stages) * constants.launch_s
    eager = hardware.is_cpu if role.eager is None else role.eager
    pair_s, context_s, bounded_s = _attention(model, tp, flops * constants.attention_efficiency, kv_rate)
    return CostModel(
        fixed_s=shape.layers * layer_s + stages * constants.stage_s + rounds * constants.collective_s,
        floor_s=launch_s if eager else 0,
        prefill_floor_s=0 if eager else launch_s,
        sequence_s=shape.layers * constants.sequence_s + bounded_s,
        host_sequence_s=constants.host_sequence_s,
        token_s=state_bytes
        * ((link_states / link + network_states / network) / constants.link_efficiency + passes / memory),
        matmul_s_per_token=2 * shape.dense_params / tp / matmul_rate,
        logits_s_per_sequence=2 * head_params / tp / (flops * constants.matmul_efficiency),
        dense_read_s=(shape.dense_params * model.dense_weight_bytes + head_params * model.dtype_bytes) / tp / read_rate,
        experts_s_per_token=2 * shape.expert_params * routed_share / tp / expert_rate,
        experts_read_s=shape.expert_params * model.weight_bytes / (tp * role.dp) / expert_read_rate,
        expert_hits_per_token=routed_share * role.dp,
        routing_skew=constants.routing_skew,
        attention_s_per_pair=pair_s,
        kv_read_s_per_token=context_s,
        request_fixed_s=constants.request_s,
        request_s_per_token=constants.prompt_token_s,
        admission_steps=constants.admission_steps,
        kv_bytes_per_token=model.kv_bytes_per_token(tp) * tp,
        transfer_bytes_per_s=(network if crosses_nodes else link) * constants.transfer_efficiency * min(tp, peer_tp),
        transfer_s=constants.transfer_s,
        first_transfer_s=constants.first_transfer_s,
        host_sharpness=1 if hardware.is_cpu else SHARPNESS,
    )


def _peak_rates(hardware: Hardware) -> tuple[float, float, float, float]:
    """RATES, in operations and bytes a second."""
    rates = [getattr(hardware, name) for name in RATES]
    if hardware.is_cpu:
        rates = [rate or nominal for rate, nominal in zip(rates, NOMINAL_CPU_RATES, strict=True)]
    elif hardware.rates == "measured":
        rates = [rate / share for rate, share in zip(rates, MEASURED_SHARES, strict=True)]
    return rates[0] * 1e12, rates[1] * 1e9, rates[2] * 1e9, rates[3] * 1e9


def _speed_up(quantization: str | None, hardware: Hardware) -> float:
    """Over BF16. A format that the GPU cannot multiply is widened first: smaller to read, no faster to compute."""
    mixed = hardware.fp4_tflops and hardware.fp8_tflops  # MXFP4 weights meet 8-bit activations
    native = {"fp8": hardware.fp8_tflops, "nvfp4": hardware.fp4_tflops, "mxfp4": mixed}.get(quantization or "")
    return native / hardware.bf16_tflops if native and hardware.bf16_tflops else 1.0


def _communication(shape: Shape, role: Role, node_size: int) -> tuple[float, float, float]:
    """A step's rounds of latency, and the hidden states that a GPU sends for each token within and beyond its node.

    Two all-reduces a layer under TP; tokens go to their experts and back under DP; one hop a stage under PP.
    """
    tp, dp = role.tp, role.dp
    all_reduces, exchanges = 2 * shape.layers, 2 * shape.moe_layers if dp > 1 else 0
    fan_out = min(dp, shape.experts_per_token) if role.ep > 1 else dp
    sent = [
        (all_reduces * 2 * (tp - 1) / tp, tp),
        (exchanges * fan_out / tp, tp * dp),
        (role.pp - 1, role.gpus_per_worker),
    ]
    beyond = sum(states * max(0, 1 - node_size / gpus) for states, gpus in sent)
    rounds = all_reduces * math.log2(tp) + exchanges * math.log2(tp * dp) + role.pp - 1
    return rounds, sum(states for states, _ in sent) - beyond, beyond


def _attention(model: Model, tp: int, flops: float, read_rate: float) -> tuple[float, float, float]:
    """Seconds for each pair of a prompt's tokens, for each token of a decode's context, and for each sequence."""
    shape = model.shape
    heads = shape.full_layers * shape.heads / tp
    pair_s = 2 * heads * (shape.head_dim + shape.rope_dim + (shape.value_dim or shape.head_dim)) / flops
    # A latent cache is attended to as it lies: fewer bytes, but wider heads.
    decode_pair_s = 2 * heads * (2 * shape.kv_lora_rank + shape.rope_dim) / flops if shape.kv_lora_rank else pair_s
    context_s = _slower(model.kv_bytes_per_token(tp) / read_rate, decode_pair_s)

    windows_s = context_s / shape.full_layers * shape.window_layers * min(shape.window, model.context_len)
    states = shape.linear_layers * shape.linear_value_heads / tp * shape.linear_head_dim**2
    bounded_s = windows_s + 2 * states * STATE_BYTES / read_rate
    if shape.sparse_tokens:  # only the indexer, whose keys are a fraction of the KV, reads the whole context
        bounded_s += context_s * min(shape.sparse_tokens, model.context_len)
        context_s *= INDEXER_SHARE
    return pair_s, context_s, bounded_s
