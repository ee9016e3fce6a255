"""How a serving stack hands a request from prefill to decode. The simulator does whatever this data says."""

from dataclasses import dataclass
from typing import Literal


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


STACKS = {
    "vllm": Stack(),
    "trtllm": Stack(first_token="relayed"),
    "sglang": Stack("dual", "relayed", "chunks", decode_caches=False),
    "lightllm": Stack("dual", "prefill", "chunks"),
    "fastdeploy": Stack("dual", "relayed", "layers"),
}
"""By the engine that runs the model, which under Dynamo and in the simulator is engine.backend."""
