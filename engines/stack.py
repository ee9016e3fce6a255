"""How a serving stack runs its steps and hands a request from prefill to decode. The simulator does as this says."""

from dataclasses import dataclass
from typing import Literal

ALL_TOKENS = 2**31


@dataclass(frozen=True)
class Stack:
    dispatch: Literal["sequential", "dual"] = "sequential"
    """Decode hears of a request when prefill has finished; or both get it at once, and prefill begins when decode has
    reserved its KV."""
    first_token: Literal["decode", "relayed", "prefill"] = "decode"
    """Decode computes it; or prefill does, and decode sends it on when the KV is in; or prefill sends it itself."""
    transfer: Literal["whole", "chunks", "layers"] = "whole"
    """The pieces in which KV leaves prefill, each as soon as it is computed. All but whole need dual dispatch."""
    decode_caches: bool = True
    """Decode has a prefix cache, and what that holds is not transferred."""
    prefill_first: bool = False
    """Decoding waits while there is a prompt to run. Otherwise one step takes both."""
    cost_family: str | None = None
    """Whose constants in sim/cost_fitted.json time its steps. Default: those of the engine's name, or else vLLM's."""
    output_reserve: int = 0
    """A request begins only when the KV cache has room for so many tokens of each output. A full cache preempts."""
    ranks_in_turn: bool = False
    """A worker's DP ranks get requests in turn. Otherwise the one with the fewest gets the next."""


@dataclass(frozen=True)
class Timing:
    """What a role's flags change about when its tokens arrive."""

    recv_interval: int = 1
    """Decode steps between two looks for new requests."""
    stream_interval: int = 1
    """Tokens in a streamed chunk."""
    balance_steps: int = 0
    """Steps for which DP ranks hold prompts back, until each rank has one."""
    modelled: frozenset[str] = frozenset()
    """Those of the role's args, as typed, that a prediction takes into account."""


STACKS = {
    "vllm": Stack(cost_family="vllm"),
    "trtllm": Stack(first_token="relayed", cost_family="trtllm", output_reserve=ALL_TOKENS),
    "sglang": Stack(
        "dual",
        "relayed",
        "chunks",
        decode_caches=False,
        prefill_first=True,
        cost_family="sglang",
        output_reserve=512,
        ranks_in_turn=True,
    ),
    "lightllm": Stack("dual", "prefill", "chunks", prefill_first=True, cost_family="sglang"),
    "fastdeploy": Stack("dual", "relayed", "layers", cost_family="vllm"),
}
"""By the engine that runs the model, which under Dynamo and in the simulator is engine.backend."""
