"""What a GPU's matmuls, experts, attention and collectives reach for one model."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from engines.hardware import RATES, Hardware
from engines.model import KV_BYTES, Model
from engines.problems import Problem
from engines.shape import Shape
from engines.sim.cost.kernels import Kernels, peak_tflops
from engines.sim.cost.step import least
from engines.sim.cost_constants import Constants
from engines.topology import Role

NOMINAL_CPU_RATES = (0.1, 12.0, 2.0, 1.0)
"""Of one worker, until they are measured."""
MEASURED_SHARES = (0.72, 0.9, 0.85, 1.0)
"""What a large matmul or copy usually reaches of a GPU's data sheet, against which the efficiencies were fitted."""
INDEXER_BYTES, INDEXER_ARITHMETIC = 128 / 576, 0.15
"""A sparse model's indexer goes through the whole context, at these shares of what attention would take."""
SPARSE_HEADS = 64
"""Sparse kernels pad a rank's heads to this many."""


def missing_rates(hardware: Hardware, user: str) -> Iterator[Problem]:
    if not hardware.is_cpu and (missing := [rate for rate in RATES if getattr(hardware, rate) is None]):
        fix = "set them, measure them with `pdrun doctor`, or choose a preset such as hardware=h100."
        yield Problem("hardware", f"{user} needs {', '.join(missing)} for {hardware.name}.", fix)


class Operator(NamedTuple):
    """What one kind of kernel reaches in one format."""

    fixed_s: float
    flops: float
    bytes_per_s: float
    pass_s_per_byte: float


class Gpu:
    """The constants give each operator's efficiency in 16 bits, and the curves how a format differs from that."""

    def __init__(self, constants: Constants, model: Model, hardware: Hardware) -> None:
        self._constants, self._model, self._hardware, self.kernels = constants, model, hardware, Kernels(hardware)
        rates = [getattr(hardware, name) for name in RATES]
        if hardware.is_cpu:
            rates = [rate or nominal for rate, nominal in zip(rates, NOMINAL_CPU_RATES, strict=True)]
        elif hardware.rates == "measured":
            rates = [rate / share for rate, share in zip(rates, MEASURED_SHARES, strict=True)]
        self.flops: float = rates[0] * 1e12
        self.memory, self.link, self.network = (rate * 1e9 for rate in rates[1:])

    def speed_up(self, weights: str) -> float:
        return peak_tflops(self._hardware, weights) / (self._hardware.bf16_tflops or 1) or 1.0

    def matmul(self, weights: str) -> Operator:
        constants = self._constants
        own = self._weighted("matmul", weights, constants.matmul_efficiency, constants.memory_efficiency)
        return own._replace(pass_s_per_byte=own.pass_s_per_byte * constants.format_share)

    def experts(self) -> Operator:
        constants, weights = self._constants, self._model.quantization or "bf16"
        read = constants.expert_read_efficiency / (1 if self._hardware.fp4_tflops else constants.older_expert_slowdown)
        own, usual = (
            self._weighted("experts", weights, constants.expert_efficiency, read),
            self.kernels.curve("experts"),
        )
        passes = constants.expert_passes * self._ratio(own.pass_s_per_byte * self.memory, usual.passes)
        return own._replace(pass_s_per_byte=(passes + constants.routing_passes) / self.memory)

    def attention(self, phase: str) -> Operator:
        model, constants = self._model, self._constants
        cache = "fp8" if KV_BYTES.get(model.cache_dtype, 2) < 2 else "bf16"
        own = self.kernels.curve(f"latent_{phase}" if model.shape.kv_lora_rank else phase, cache)
        usual = self.kernels.curve(phase)
        flops = self.flops * constants.attention_efficiency * self._ratio(own.compute, usual.compute)
        rate = self.memory * constants.kv_efficiency * self._ratio(own.read, usual.read)
        return Operator(own.fixed_s, flops, rate, own.passes * constants.attention_passes / self.memory)

    def _weighted(self, operator: str, weights: str, compute: float, read: float) -> Operator:
        own = self.kernels.curve(operator, "fp8_block" if weights == "fp8" and self._model.fp8_block else weights)
        usual = self.kernels.curve(operator)
        flops = self.flops * self.speed_up(weights) * compute * self._ratio(own.compute, usual.compute)
        rate = self.memory * read * self._ratio(own.read, usual.read)
        return Operator(own.fixed_s, flops, rate, own.passes / self.memory)

    def _ratio(self, own: float, usual: float) -> float:
        return 1 + (own / usual - 1) * self._constants.format_share


def communication_costs(
    constants: Constants, shape: Shape, role: Role, node_size: int, gpu: Gpu
) -> tuple[float, float]:
    """A step's latency, and the seconds for each byte of a token's hidden state.

    Two all-reduces a layer under TP; tokens go to their experts and back under DP; one hop a stage under PP.
    """
    tp, dp = role.tp, role.dp
    all_reduces, exchanges = 2 * shape.layers, 2 * shape.moe_layers if dp > 1 else 0
    reached = 1 - (1 - 1 / dp) ** shape.experts_per_token if role.ep > 1 else 1

    def link_s(gpus: int) -> float:
        beyond = max(0, 1 - node_size / gpus)
        return float((1 - beyond) / gpu.link + beyond / gpu.network) / constants.link_efficiency

    # An all-reduce over several nodes sends each node's sum over all of its network ports at once.
    between_nodes_s = 2 * max(0, 1 - node_size / tp) / node_size / gpu.network / constants.link_efficiency
    per_byte_s = (
        all_reduces * (2 * (tp - 1) / tp * link_s(1) + between_nodes_s)
        + exchanges * (dp - 1) * reached / tp * link_s(tp * dp) * constants.exchange_passes
        + (role.pp - 1) * link_s(role.gpus_per_worker)
    )
    on_network = tp * dp > node_size and gpu.network < gpu.link
    latency_s = (
        (all_reduces * math.log2(tp) + role.pp - 1) * constants.collective_s
        + exchanges * constants.exchange_s
        + on_network * (all_reduces * (tp > node_size) * constants.network_s + exchanges * constants.network_exchange_s)
    )
    return latency_s, per_byte_s


class AttentionCosts(NamedTuple):
    """Seconds for each pair of a prompt's tokens, and each that an indexer selects; for each token of a decode's
    context; for each sequence; and for each new token."""

    pair_s: float
    selected_s: float
    context_s: float
    sequence_s: float
    token_s: float


def attention_costs(model: Model, tp: int, gpu: Gpu, drafted: int, rereads: float) -> AttentionCosts:
    shape, prompt, decode = model.shape, gpu.attention("prompt"), gpu.attention("decode")
    heads = shape.full_layers * shape.heads / tp
    pair_s = 2 * heads * (shape.head_dim + shape.rope_dim + (shape.value_dim or shape.head_dim)) / prompt.flops
    # A latent cache is attended to as it lies: fewer bytes, but wider heads.
    in_place_s = 2 * heads * (2 * shape.kv_lora_rank + shape.rope_dim) / prompt.flops if shape.kv_lora_rank else pair_s
    read_s = model.kv_bytes_per_token(tp) / decode.bytes_per_s * (1 + drafted * rereads)
    arithmetic_s = in_place_s * (1 + drafted) / shape.kv_compression
    context_s = read_s + arithmetic_s - least(read_s, arithmetic_s)

    query_bytes = (shape.full_layers + shape.window_layers) * shape.heads / tp * shape.head_dim * 2
    windows_s = pair_s / shape.full_layers * shape.window_layers * min(shape.window, model.context_len)
    token_s = query_bytes * prompt.pass_s_per_byte + windows_s
    states_s = (model.sequence_bytes(tp) + shape.state_values(tp) * 4) / decode.bytes_per_s  # a state is written too
    sequence_s = states_s + query_bytes * decode.pass_s_per_byte
    pair_s = pair_s / shape.kv_compression
    if not shape.sparse_tokens:
        return AttentionCosts(pair_s, 0, context_s, sequence_s, token_s)
    selected_s = context_s * min(shape.sparse_tokens * shape.kv_compression, model.context_len)
    in_place_s = in_place_s * max(1, SPARSE_HEADS * tp / shape.heads)
    return AttentionCosts(
        pair_s * INDEXER_ARITHMETIC, in_place_s, read_s * INDEXER_BYTES, sequence_s + selected_s, token_s
    )
